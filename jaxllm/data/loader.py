"""Serves updates: which examples each one holds, and their packed rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import grain
import jax
import numpy as np

from jaxllm.batch import Row, Shape, Totals
from jaxllm.data.corpus import Corpus
from jaxllm.data.packing import Example, pack
from jaxllm.data.rows import lay_out

_EVALUATION_BATCH = 512  # examples packed together; it does not change the result


class MicroBatch(NamedTuple):
    """The arrays have a leading axis of replicas."""

    shape: Shape
    rows: Row
    sequences: list[list[int]]  # for each row, the corpus's number of each group
    observed: Any = None  # the frozen model's results, if they come from its cache


class Update(NamedTuple):
    micro_batches: list[MicroBatch]
    totals: Totals
    tokens: int  # the sequences' summed lengths, however they are packed
    row_tokens: int  # tokens in the rows, after sharing and without padding
    attended: int  # pairs of a query and a key, for counting operations

    @property
    def capacity(self) -> int:
        return sum(batch.rows.tokens.size for batch in self.micro_batches)


def training_order(corpus: Corpus, batch_size: int, seed: int, shuffle: bool) -> grain.MapDataset:
    """The examples of update 1, 2, ..., without end: a function of the seed and nothing else.

    Each epoch drops its last, partial batch.
    """
    size = len(corpus)
    numbers = grain.MapDataset.range(size)
    stream = (numbers.shuffle(seed) if shuffle else numbers).repeat()
    per_epoch = size // batch_size

    def examples(step: int) -> list[Example]:
        # A corpus smaller than one batch has no whole epoch, and simply repeats.
        epoch, batch = divmod(step, per_epoch) if per_epoch else (0, step)
        start = epoch * size + batch * batch_size
        return [
            corpus.example(stream[i], seed, i // size) for i in range(start, start + batch_size)
        ]

    return grain.MapDataset.range(2**40).map(examples)


def evaluation_order(corpus: Corpus, batch_size: int = _EVALUATION_BATCH) -> grain.MapDataset:
    """Every example once, in batches, and always with the same answers."""
    return grain.MapDataset.range(0, len(corpus), batch_size).map(
        lambda start: [corpus.example(i) for i in range(len(corpus))[start : start + batch_size]]
    )


def totals_of(examples: Iterable[Example]) -> Totals:
    sums: Any = np.sum(
        [(1, example.targets, example.first_targets) for example in examples], axis=0
    )
    return Totals(*sums.tolist())


def build_update(
    corpus: Corpus, examples: Sequence[Example], shapes: Sequence[Shape], replicas: int
) -> Update:
    micro_batches = []
    row_tokens = attended = 0
    for shape, members, _ in pack(examples, shapes, replicas):
        numbers = [[n for example in row for n in example.sequences] for row in members]
        rows = [lay_out(list(map(corpus.sequence, row)), shape) for row in numbers]
        for row in rows:
            used = int(row.targets.sources.max()) + 1 if row.targets.weights[0] else 0
            row_tokens += used
            attended += int(row.forest.positions[:used].sum(dtype=np.int64)) + used
        stacked = jax.tree.map(lambda *parts: np.stack(parts), *rows)
        micro_batches.append(MicroBatch(shape, stacked, numbers))
    tokens = sum(example.length + len(example.sequences) for example in examples)
    return Update(micro_batches, totals_of(examples), tokens, row_tokens, attended)


def prefetch(
    corpus: Corpus,
    order: grain.MapDataset,
    shapes: Sequence[Shape],
    replicas: int,
    finish: Callable[[Corpus, Update], Update] | None = None,
) -> Iterator[Update]:
    """Packs the updates of `order`, and passes them through `finish`, on a background thread."""
    updates = order.map(lambda examples: build_update(corpus, examples, shapes, replicas))
    if finish:
        updates = updates.map(lambda update: finish(corpus, update))
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    return iter(updates.to_iter_dataset(options))
