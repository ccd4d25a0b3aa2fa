"""A frozen model runs once: its results for each sequence are kept in a tensorstore."""

import itertools
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import grain
import jax
import numpy as np
import tensorstore as ts
from tqdm import tqdm

from jaxllm.batch import Shape, Targets
from jaxllm.data.loader import MicroBatch, Update, prefetch
from jaxllm.data.packing import Example
from jaxllm.errors import UserError
from jaxllm.model.decoder import Decoder
from jaxllm.parallel.mesh import replicas
from jaxllm.training.step import Programs

# For each example whose results the cache lacks, its corpus and the keys of those sequences.
type Backlog = list[tuple[Any, tuple]]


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

    def backlog(self, needs: Iterable[Sequence[Example]], must_fit: bool) -> Backlog | None:
        """None if it has to fit in half of the free disk, and does not."""
        known, backlog = set(self._store.list().result()), []
        room = shutil.disk_usage(self._folder).free / 2  # the rest is for checkpoints
        for example in itertools.chain.from_iterable(needs):
            missing = []
            for key, sequence in zip(example.sequences, example.read(), strict=True):
                if (digest := sequence.digest) not in known:
                    known.add(digest)
                    missing.append(key)
                    room -= sequence.is_target.sum() * self._record.itemsize
            if must_fit and room < 0:
                return None
            backlog += [(example.corpus, tuple(missing))] if missing else []
        return backlog

    def _write(self, batch: MicroBatch, observed: dict[str, jax.Array]) -> ts.Future:
        records = np.empty(batch.rows.targets.weights.shape, self._record)
        for name, array in observed.items():
            records[name] = np.asarray(array)
        transaction = ts.Transaction(atomic=True)
        store = self._store.with_transaction(transaction)
        for row, sequences in enumerate(batch.sequences):
            ends = np.cumsum([sequence.is_target.sum() for sequence in sequences], dtype=int)
            values = np.split(records[row, _slots(batch.rows.targets, row)], ends)
            for sequence, value in zip(sequences, values, strict=False):
                store[sequence.digest] = value.tobytes()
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
        order = grain.MapDataset.source(list(itertools.batched(backlog, batch_size)))
        order = order.map(lambda batch: [corpus.joined(keys) for corpus, keys in batch])
        updates = prefetch(order, shapes, replicas(programs.mesh))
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
                commits.append(self._write(*current))  # type: ignore[misc]
                if len(commits) > 8:
                    commits.pop(0).result()
            for commit in commits:
                commit.result()
        except ValueError as error:  # how tensorstore reports a failed write
            raise UserError(
                f"Cannot write to {self._folder}. Make room, or set train.frozen=inline. "
                f"({str(error)[:300]})"
            ) from None

    def attach(self, update: Update) -> Update:
        """Gives each micro-batch what `Programs.observe` would compute."""

        def read(batch: MicroBatch) -> MicroBatch:
            records = np.zeros(batch.rows.targets.weights.shape, self._record)
            reads = [[self._store.read(s.digest) for s in row] for row in batch.sequences]
            for row, futures in enumerate(reads):
                stored = np.frombuffer(b"".join(f.result().value for f in futures), self._record)
                slots = _slots(batch.rows.targets, row)
                if len(stored) != len(slots):
                    raise UserError(f"{self._folder} lost entries. Run the same command again.")
                records[row, slots] = stored
            names = self._record.names or ()
            return batch._replace(observed={name: records[name].copy() for name in names})

        return update._replace(micro_batches=list(map(read, update.micro_batches)))
