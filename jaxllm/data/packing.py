"""Deals an update's examples into rows, from an index of lengths and without reading tokens."""

import functools
import heapq
import statistics
import sys
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxllm.batch import Shape, TokenSequence, round_up

MAX_SHAPES = 4
_LONG_ROW = 8192  # rows this long, whose padding is dear, may have three times as many shapes
UNLIMITED = sys.maxsize
_SHAPE_WORTH = 512  # padding tokens that a shape must save over the run to repay its compilation
_ROW_WORTH = 512  # a further micro-batch goes over all weights, which costs as many tokens do
_SHARING_WORTH = 0.02  # share of tokens that prefix sharing must save to repay its gathers


class Example(NamedTuple):
    """Sequences that must lie in one row, and the room that they take."""

    corpus: Any  # it has `sequence(key)` and `joined(keys)`
    sequences: tuple[Any, ...]  # keys in the corpus
    tokens: int  # as the metrics count them
    length: int  # input tokens, with nothing shared
    targets: int
    first_targets: int  # of the first sequence, which in a pair is the chosen one
    # The lengths of the pieces that make up the sequences. Equal keys mean equal tokens after an
    # equal prefix, so a row holds each key once.
    pieces: dict[Hashable, int]
    number: int = 0  # in its update
    source: int = 0  # in a mixture
    term: int = 0  # of the loss

    def read(self) -> list[TokenSequence]:
        return list(map(self.corpus.sequence, self.sequences))


@dataclass
class _Bin:
    """A row being filled. `used` is an upper bound: the layout may find more to share."""

    examples: list[Example] = field(default_factory=list)
    used: Shape = Shape(0, 0, 0, 0)  # noqa: RUF009
    pieces: set[Hashable] = field(default_factory=set)

    def add(self, example: Example, shape: Shape) -> bool:
        """Adds the example if it fits."""
        tokens, gathered = example.length, 0
        if shape.gathered:
            tokens = sum(size for key, size in example.pieces.items() if key not in self.pieces)
            gathered = example.length
        used = Shape(
            self.used.tokens + tokens,
            self.used.gathered + gathered,
            self.used.paths + len(example.sequences),
            self.used.targets + example.targets,
        )
        if any(map(int.__gt__, used, shape)):
            return False
        self.used = used
        self.examples.append(example)
        self.pieces.update(example.pieces)
        return True


class Deal(NamedTuple):
    """The examples of one micro-batch."""

    shape: Shape
    rows: list[list[Example]]  # one list a replica, which may be empty
    used: Shape  # the most that any row takes of each capacity


def _deal(
    examples: list[Example], shape: Shape, replicas: int, all_or_none: bool = False
) -> tuple[Deal, list[Example]]:
    """Gives each example to the emptiest row. Returns the rows and what did not fit."""
    bins = [_Bin() for _ in range(replicas)]
    emptiest = [(0, number) for number in range(replicas)]
    left = []
    for example in examples:
        number = emptiest[0][1]
        if bins[number].add(example, shape):
            heapq.heapreplace(emptiest, (bins[number].used.tokens, number))
        else:
            left.append(example)
            if all_or_none:
                break
    used = Shape(*map(max, zip(*(row.used for row in bins), strict=True)))
    return Deal(shape, [row.examples for row in bins], used), left


def _smallest(examples: list[Example], shapes: Iterable[Shape], replicas: int) -> Deal | None:
    """In the first shape that holds them all."""
    tries = (_deal(examples, shape, replicas, all_or_none=True) for shape in shapes)
    return next((deal for deal, left in tries if not left), None)


def _ending(examples: list[Example], whole: Deal, shapes: Sequence[Shape]) -> list[Deal]:
    """The micro-batch that holds them all, or two that are shorter together."""
    room, replicas = whole.shape.tokens - _ROW_WORTH, len(whole.rows)
    for shape in reversed(shapes):
        if seconds := [s for s in shapes if whole.used.tokens <= shape.tokens + s.tokens <= room]:
            first, left = _deal(examples, shape, replicas)
            if second := _smallest(left, seconds, replicas):
                return [first, second]
    return [whole]


def pack(examples: Sequence[Example], shapes: Sequence[Shape], replicas: int) -> list[Deal]:
    """Fills the largest of the ascending `shapes` until smaller ones hold all that is left."""
    deals: list[Deal] = []
    left = sorted(examples, key=lambda example: -example.length)
    while left:
        deal, rest = _smallest(left, shapes[:-1], replicas), list[Example]()
        if not deal:
            deal, rest = _deal(left, shapes[-1], replicas)
        assert len(rest) < len(left), f"an example of {left[0].length} tokens fits no shape"
        deals += [deal] if rest else _ending(left, deal, shapes)
        left = rest
    return deals


def _ladder(sizes: list[int], price: float, most: int) -> tuple[int, ...]:
    """The rungs that give the least total when each size rounds up to one, and each has a price."""
    sizes = sorted(sizes)
    below = {size: count for count, size in enumerate(sizes, 1)}

    @functools.cache
    def best(top: int, rungs: int) -> tuple[float, tuple[int, ...]]:
        options: list[tuple[float, tuple[int, ...]]] = [(top * below[top] + price, (top,))]
        for lower in (size for size in below if size < top and rungs > 1):
            cost, ladder = best(lower, rungs - 1)
            options.append((cost + top * (below[top] - below[lower]) + price, (*ladder, top)))
        return min(options)

    return best(sizes[-1], most)[1]


def choose_shapes(
    updates: Sequence[Sequence[Example]],
    largest: Shape,
    *,
    steps: int,
    replicas: int,
    row_tokens: int,
    multiple: int,
    head_chunk: int,
    may_share: bool = True,
) -> list[Shape]:
    """Picks the few shapes that waste the least on a run of `steps` updates like `updates`.

    Args:
        updates: A sample of the run's updates.
        largest: A bound on any one example. The last shape holds it, even past `row_tokens`.
        steps: The run's length, which decides how many compilations pay off.
        replicas: Rows in a micro-batch.
        row_tokens: The most tokens that a row should hold.
        multiple: Row lengths are multiples of this.
        head_chunk: Target capacities are multiples of this.
        may_share: Whether sequences may share a prefix.
    """
    limit = max(row_tokens // multiple * multiple, round_up(largest.tokens, multiple))

    def needs(gathered: int) -> list[Shape]:
        roomy = [Shape(limit, gathered, UNLIMITED, UNLIMITED)]
        return [batch.used for update in updates for batch in pack(update, roomy, replicas)]

    plain = needs(0)
    shared = needs(UNLIMITED) if may_share else plain
    share = sum(n.tokens for n in shared) < (1 - _SHARING_WORTH) * sum(n.tokens for n in plain)
    needed = shared if share else plain
    top = max(needed)
    # An update outside the sample that just overflowed the last shape would need a second row.
    usual = (
        statistics.median(need.tokens for need in needed) if len(updates) < steps else top.tokens
    )
    room = min(limit, top.tokens + (top.tokens - usual) / 2) / top.tokens
    needed[needed.index(top)] = Shape(*map(max, (int(room * x) for x in top), top, largest))

    sizes = [round_up(need.tokens, multiple) for need in needed]
    worth = max(0.005 * sum(sizes), _SHAPE_WORTH * len(updates) / steps)

    shapes = []
    for size in _ladder(sizes, worth, MAX_SHAPES * (3 if limit >= _LONG_ROW else 1)):
        _, gathered, paths, targets = map(
            max, zip(*(need for need in needed if need.tokens <= size), strict=True)
        )
        # Updates outside the sample need slack, which is cheap in these three capacities.
        gathered = round_up(max(1.05 * gathered, size), multiple) if share else 0
        targets = round_up(min(1.1 * targets, gathered or size), head_chunk)
        shapes.append(Shape(size, gathered, round_up(paths, 8), targets))
    return shapes
