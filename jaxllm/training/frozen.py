"""A frozen model runs once: its results for each sequence are kept in a tensorstore."""

import itertools
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import grain
import jax
import numpy as np
import tensorstore as ts
from tqdm import tqdm

from jaxllm.batch import Shape, Targets
from jaxllm.data.corpus import Corpus
from jaxllm.data.loader import MicroBatch, Update, prefetch
from jaxllm.data.packing import Example
from jaxllm.errors import UserError
from jaxllm.model.decoder import Decoder
from jaxllm.parallel.mesh import replicas
from jaxllm.training.step import Programs


class Backlog(NamedTuple):
    """The sequences of a corpus that a run needs and the cache lacks, by example."""

    corpus: Corpus
    examples: list[tuple[int, ...]]

    @property
    def targets(self) -> int:
        return int(self.corpus.sequences["targets"][list(itertools.chain(*self.examples))].sum())


def _slots(targets: Targets, row: int) -> np.ndarray:
    """A row's used targets, sequence after sequence."""
    used = np.count_nonzero(targets.weights[row])
    return np.argsort(targets.groups[row, :used], kind="stable")


class FrozenCache:
    """Maps a sequence's digest to one record for each of its targets.

    The folder's name stands for the weights and the settings. A micro-batch's entries are
    written in one transaction, so an interrupted pass loses only what was in flight.
    """

    def __init__(self, folder: Path, record: np.dtype) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._record = folder, record
        self._store = ts.KvStore.open(
            {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder.resolve()}/"}},
            context=ts.Context({"cache_pool": {"total_bytes_limit": 2**26}}),
        ).result()

    def backlogs(
        self, needs: Sequence[tuple[Corpus, Iterable[Sequence[Example]]]]
    ) -> list[Backlog]:
        known = set(self._store.list().result())

        def missing(corpus: Corpus, example: Example) -> Iterator[int]:
            for number in example.sequences:
                if (digest := corpus.sequences["digest"][number].tobytes()) not in known:
                    known.add(digest)
                    yield number

        return [
            Backlog(
                corpus,
                [found for batch in order for e in batch if (found := tuple(missing(corpus, e)))],
            )
            for corpus, order in needs
        ]

    def has_room_for(self, backlogs: Sequence[Backlog]) -> bool:
        """Leaves half of the free disk to checkpoints and everything else."""
        size = sum(backlog.targets for backlog in backlogs) * self._record.itemsize
        return size <= shutil.disk_usage(self._folder).free / 2

    def _write(
        self, corpus: Corpus, batch: MicroBatch, observed: dict[str, jax.Array]
    ) -> ts.Future:
        records = np.empty(batch.rows.targets.weights.shape, self._record)
        for name, array in observed.items():
            records[name] = np.asarray(array)
        transaction = ts.Transaction(atomic=True)
        store = self._store.with_transaction(transaction)
        for row, numbers in enumerate(batch.sequences):
            entries = corpus.sequences[numbers]
            values = np.split(
                records[row, _slots(batch.rows.targets, row)], entries["targets"].cumsum()
            )
            for digest, value in zip(entries["digest"], values, strict=False):
                store[digest.tobytes()] = value.tobytes()
        return transaction.commit_async()

    def fill(
        self,
        backlog: Backlog,
        programs: Programs,
        frozen: Decoder,
        shapes: Sequence[Shape],
        batch_size: int,
    ) -> None:
        """Packs like training, so the same programs serve. Writing overlaps with computing."""
        corpus = backlog.corpus
        order = grain.MapDataset.source(list(itertools.batched(backlog.examples, batch_size)))
        order = order.map(lambda batch: list(map(corpus.joined, batch)))
        updates = prefetch(corpus, order, shapes, replicas(programs.mesh))
        queued = (
            (batch, programs.observe(frozen, batch.shape, programs.put(batch.rows)))
            for update in tqdm(
                updates, "Frozen model", len(order), unit="batch", delay=1, leave=False
            )
            for batch in update.micro_batches
        )
        commits: list[ts.Future] = []
        try:
            for current, _ in itertools.pairwise(itertools.chain(queued, [None])):
                commits.append(self._write(corpus, *current))  # type: ignore[misc]
                if len(commits) > 8:
                    commits.pop(0).result()
            for commit in commits:
                commit.result()
        except ValueError as error:  # how tensorstore reports a failed write
            raise UserError(
                f"Cannot write to {self._folder}. Make room, or set train.frozen=inline. "
                f"({str(error)[:300]})"
            ) from None

    def attach(self, corpus: Corpus, update: Update) -> Update:
        """Gives each micro-batch what `Programs.observe` would compute."""

        def read(batch: MicroBatch) -> MicroBatch:
            records = np.zeros(batch.rows.targets.weights.shape, self._record)
            reads = [
                [
                    self._store.read(digest.tobytes())
                    for digest in corpus.sequences["digest"][numbers]
                ]
                for numbers in batch.sequences
            ]
            for row, futures in enumerate(reads):
                stored = np.frombuffer(b"".join(f.result().value for f in futures), self._record)
                slots = _slots(batch.rows.targets, row)
                if len(stored) != len(slots):
                    raise UserError(f"{self._folder} lost entries. Run the same command again.")
                records[row, slots] = stored
            names = self._record.names or ()
            return batch._replace(observed={name: records[name].copy() for name in names})

        return update._replace(micro_batches=list(map(read, update.micro_batches)))
