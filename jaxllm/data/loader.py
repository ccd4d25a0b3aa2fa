"""Serves updates as packed rows."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import grain
import jax
import numpy as np

from jaxllm.batch import Row, Shape, TokenSequence, Totals
from jaxllm.data.packing import Deal, Example, pack
from jaxllm.data.rows import lay_out

_GOLDEN = (5**0.5 - 1) / 2


class MicroBatch(NamedTuple):
    """The arrays have a leading axis of replicas."""

    shape: Shape
    rows: Row
    sequences: list[list[TokenSequence]]  # of each row, by group
    observed: Any = None  # the frozen model's results, if they come from its cache


class Update(NamedTuple):
    micro_batches: list[MicroBatch]
    totals: Totals
    examples: Counter[int]  # by source
    tokens: Counter[int]  # by source, however they are packed
    row_tokens: int  # tokens in the rows, after sharing and without padding
    attended: int  # pairs of a query and a key, for counting operations

    @property
    def capacity(self) -> int:
        return sum(batch.rows.tokens.size for batch in self.micro_batches)


def totals_of(examples: Iterable[Example]) -> Totals:
    counts: Any = np.array([(e.term, e.targets, e.first_targets) for e in examples])
    terms, targets, first_targets = counts.T
    by_term: Any = np.bincount(terms, targets)
    return Totals(len(counts), targets.sum().item(), first_targets.sum().item(), by_term)  # type: ignore[arg-type]


def deal(
    examples: Sequence[Example], shapes: Sequence[Shape], replicas: int, step: int
) -> list[Deal]:
    """Decides each replica's rows, from the index alone.

    Packing favours the first rows with the longest examples, so the rows rotate from update to
    update. The golden ratio falls in step with no mixture's period, so every host sees its shares.
    """
    paths = shapes[-1].paths
    pieces = [
        e.corpus.joined(part)._replace(number=e.number, source=e.source, term=e.term)
        if len(e.sequences) > paths
        else e
        for e in examples
        for part in itertools.batched(e.sequences, paths)
    ]
    turn = int(step * _GOLDEN % 1 * replicas)
    return [d._replace(rows=d.rows[turn:] + d.rows[:turn]) for d in pack(pieces, shapes, replicas)]


def build_update(
    examples: Sequence[Example], shapes: Sequence[Shape], replicas: int, step: int = 0
) -> Update:
    micro_batches = []
    row_tokens = attended = 0
    for shape, members, _ in deal(examples, shapes, replicas, step):
        sequences = [[s for example in row for s in example.read()] for row in members]
        labels = [[(e.number, e.term) for e in row for _ in e.sequences] for row in members]
        rows = list(map(lay_out, sequences, itertools.repeat(shape), labels))
        for row in rows:
            used = int(row.targets.sources.max()) + 1 if row.targets.weights[0] else 0
            row_tokens += used
            attended += int(row.forest.positions[:used].sum(dtype=np.int64)) + used
        stacked = jax.tree.map(lambda *parts: np.stack(parts), *rows)
        micro_batches.append(MicroBatch(shape, stacked, sequences))
    tokens: Counter[int] = Counter()
    for example in examples:
        tokens[example.source] += example.tokens
    counts = Counter(example.source for example in examples)
    return Update(micro_batches, totals_of(examples), counts, tokens, row_tokens, attended)


def prefetch(
    order: grain.MapDataset,
    shapes: Sequence[Shape],
    replicas: int,
    finish: Callable[[Update], Update] | None = None,
    span: slice = slice(None),
) -> Iterator[Update]:
    """Packs a span of the updates, and passes them through `finish`, on a background thread."""
    updates = order.map_with_index(lambda n, batch: build_update(batch, shapes, replicas, n))[span]
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    return iter((updates.map(finish) if finish else updates).to_iter_dataset(options))
