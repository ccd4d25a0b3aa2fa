"""Serves updates: which examples each one holds, and their packed rows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import grain
import jax
import numpy as np

from jaxllm.batch import Row, Shape
from jaxllm.data.corpus import Corpus
from jaxllm.data.packing import Example, pack
from jaxllm.data.rows import lay_out


class Update(NamedTuple):
    """One update's micro-batches. A row's arrays have a leading axis of replicas."""

    micro_batches: list[tuple[Shape, Row]]
    examples: int
    targets: int
    tokens: int  # the sequences' summed lengths, however they are packed
    row_tokens: int  # tokens in the rows, after sharing and without padding
    attended: int  # pairs of a query and a key, for counting operations

    @property
    def capacity(self) -> int:
        return sum(rows.tokens.size for _, rows in self.micro_batches)


def training_order(corpus: Corpus, batch_size: int, seed: int | None) -> grain.MapDataset:
    """The examples of update 1, 2, ..., without end: a function of the seed and nothing else.

    Each epoch drops its last, partial batch. With no seed, examples come in file order.
    """
    size = len(corpus)
    numbers = grain.MapDataset.range(size)
    stream = (numbers if seed is None else numbers.shuffle(seed)).repeat()
    per_epoch = size // batch_size

    def examples(step: int) -> list[Example]:
        # A corpus smaller than one batch has no whole epoch, and simply repeats.
        epoch, batch = divmod(step, per_epoch) if per_epoch else (0, step)
        start = epoch * size + batch * batch_size
        return [corpus.example(stream[i]) for i in range(start, start + batch_size)]

    return grain.MapDataset.range(2**40).map(examples)


def evaluation_order(corpus: Corpus, batch_size: int) -> grain.MapDataset:
    """Every example once, in batches."""
    return grain.MapDataset.range(0, len(corpus), batch_size).map(
        lambda start: [corpus.example(i) for i in range(len(corpus))[start : start + batch_size]]
    )


def build_update(
    corpus: Corpus, examples: Sequence[Example], shapes: Sequence[Shape], replicas: int
) -> Update:
    micro_batches = []
    row_tokens = attended = 0
    for shape, members, _ in pack(examples, shapes, replicas):
        rows = [
            lay_out([corpus.sequence(s) for example in row for s in example.sequences], shape)
            for row in members
        ]
        for row in rows:
            used = int(row.targets.sources.max()) + 1 if row.targets.weights[0] else 0
            row_tokens += used
            attended += int(row.forest.positions[:used].sum(dtype=np.int64)) + used
        micro_batches.append((shape, jax.tree.map(lambda *parts: np.stack(parts), *rows)))
    return Update(
        micro_batches,
        examples=len(examples),
        targets=sum(example.targets for example in examples),
        tokens=sum(example.length + len(example.sequences) for example in examples),
        row_tokens=row_tokens,
        attended=attended,
    )


def prefetch(
    corpus: Corpus, order: grain.MapDataset, shapes: Sequence[Shape], replicas: int
) -> Iterator[Update]:
    """Packs the updates of `order` on a background thread."""
    updates = order.map(lambda examples: build_update(corpus, examples, shapes, replicas))
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    return iter(updates.to_iter_dataset(options))
