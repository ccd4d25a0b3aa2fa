"""A frozen model runs once: its results for each sequence are kept in a tensorstore."""

import base64
import itertools
import math
import uuid
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import grain
import jax
import numpy as np
import tensorstore as ts

from jaxllm import progress
from jaxllm.batch import Targets
from jaxllm.data.loader import MicroBatch, Update, prefetch
from jaxllm.data.packing import Example
from jaxllm.errors import UserError
from jaxllm.files import write_text
from jaxllm.model.decoder import Decoder
from jaxllm.parallel import hosts
from jaxllm.storage import Folder, kvstore_of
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

    def __init__(self, root: Folder, key: str, record: np.dtype) -> None:
        self._root, self._folder, self._record = root, root.address(f"frozen/{key}"), record
        root.local.mkdir(parents=True, exist_ok=True)
        self._store = ts.KvStore.open(
            {"driver": "ocdbt", "base": kvstore_of(self._folder)},
            context=ts.Context({"cache_pool": {"total_bytes_limit": 2**26}}),
        ).result()

    def is_shared(self) -> bool:
        """Whether all hosts see one cache. They must, since an example's host keeps changing."""
        if self._root.remote or jax.process_count() == 1:
            return True
        mark = self._root.local / "hosts" / hosts.exchange(uuid.uuid4().hex)[0]
        mark.parent.mkdir(exist_ok=True)
        hosts.from_leader(lambda: write_text(mark, ""))
        seen = hosts.exchange(mark.exists())
        mark.unlink(missing_ok=True)
        return all(seen)

    def _lacks(self, examples: Iterable[Example], must_fit: bool) -> str | None:
        """A flag for each sequence, as text. None if they must fit in half the disk, and do not."""
        known, lacks = set(self._store.list().result()), bytearray()
        free = self._root.free_bytes
        room = free / 2 if must_fit and free is not None else math.inf  # half is for checkpoints
        for sequence in (sequence for example in examples for sequence in example.read()):
            lacks.append((digest := sequence.digest) not in known)
            known.add(digest)
            room -= lacks[-1] * sequence.is_target.sum() * self._record.itemsize
            if room < 0:
                return None
        return base64.b64encode(zlib.compress(lacks)).decode()

    def backlog(self, needs: Callable[[], Iterable[Example]], must_fit: bool) -> Backlog | None:
        """The leader decides, since another job may be adding to the cache."""
        if (text := hosts.from_leader(lambda: self._lacks(needs(), must_fit))) is None:
            return None
        lacks = iter(zlib.decompress(base64.b64decode(text)))
        missing = ((e.corpus, tuple(key for key in e.sequences if next(lacks))) for e in needs())
        return [(corpus, keys) for corpus, keys in missing if keys]

    def _write(
        self, batch: MicroBatch, observed: dict[str, jax.Array], own: Sequence[int]
    ) -> ts.Future:
        """A replica that spans hosts is written by the one that has its first device."""
        records, rows = np.empty(batch.rows.targets.weights.shape, self._record), set()
        for name, array in observed.items():
            for shard in (shard for shard in array.addressable_shards if shard.replica_id == 0):
                rows.add(row := own.index(shard.index[0].start or 0))
                records[name][row] = np.asarray(shard.data)[0]
        transaction = ts.Transaction(atomic=True)
        store = self._store.with_transaction(transaction)
        for row in rows:
            sequences = batch.sequences[row]
            ends = np.cumsum([sequence.is_target.sum() for sequence in sequences], dtype=int)
            values = np.split(records[row, _slots(batch.rows.targets, row)], ends)
            for sequence, value in zip(sequences, values, strict=False):
                store[sequence.digest] = value.tobytes()
        return transaction.commit_async()

    def fill(self, backlog: Backlog, programs: Programs, batch_size: int, frozen: Decoder) -> None:
        """Packs like training, so the same programs serve. Writing overlaps with computing."""
        order = grain.MapDataset.source(list(itertools.batched(backlog, batch_size)))
        order = order.map(lambda batch: [corpus.joined(keys) for corpus, keys in batch])
        updates = prefetch(order, programs.plan.shapes, programs.plan.seats)
        queued = (
            (batch, programs.observe(frozen, batch.shape, programs.put(batch.rows)))
            for update in progress.bar(updates, "Frozen model", len(order), "batch")
            for batch in update.micro_batches
        )
        commits: list[ts.Future] = []
        try:
            ahead: Iterable[Any] = itertools.chain(queued, [None])
            for (batch, observed), _ in itertools.pairwise(ahead):
                commits.append(self._write(batch, observed, programs.plan.seats.own))
                if len(commits) > 8:
                    commits.pop(0).result()
            for commit in commits:
                commit.result()
        except ValueError as error:  # how tensorstore reports a failed write
            raise UserError(
                f"Cannot write to {self._folder}. Make room, or set train.frozen=inline. "
                f"({str(error)[:300]})"
            ) from None
        hosts.exchange(None)  # nobody reads before all have written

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
