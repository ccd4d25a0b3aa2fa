"""Several sources in one run, and which of their examples each update holds."""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import grain

from jaxllm.batch import Shape
from jaxllm.data.corpus import Corpus
from jaxllm.data.packing import Example
from jaxllm.data.windows import Windows
from jaxllm.files import digest_of

_EVALUATION_BATCH = 512  # examples packed together; it does not change the result


class Part(NamedTuple):
    corpus: Corpus | Windows
    name: str = ""  # empty if the data is a single source
    weight: float = 1.0


def _counts(total: int, weights: Sequence[Fraction]) -> Iterator[int]:
    """How many of the first `total` examples each source gives. No count ever falls as it grows."""
    for number, weight in enumerate(weights):
        count = round(total * weight / sum(weights[number:]))
        total -= count
        yield count


class Mixture:
    """Each example comes from one source, by weight.

    With `terms`, each source is a loss term, and gives every update a whole batch. An epoch is then
    one pass over the first.
    """

    def __init__(self, parts: Sequence[Part], terms: bool = False) -> None:
        self.parts, self.terms = parts, terms

    def __len__(self) -> int:
        """The examples of an epoch."""
        return sum(len(part.corpus) for part in self.parts[: 1 if self.terms else None])

    def _each(self, key: str) -> list[Any]:
        return [part.corpus.summary[key] for part in self.parts]

    @property
    def names(self) -> list[str]:
        return [part.name for part in self.parts]

    @property
    def largest(self) -> Shape:
        """A row that holds any one example."""
        return Shape(*map(max, zip(*(part.corpus.largest for part in self.parts), strict=True)))

    @property
    def longest(self) -> int:
        return max(self._each("longest"))

    @property
    def stops(self) -> list[str]:
        return sorted(set().union(*self._each("stops")))

    @property
    def digest(self) -> str:
        digests = self._each("digest")
        return digests[0] if len(digests) == 1 else digest_of([digests, self.shares])

    @property
    def shares(self) -> list[float]:
        """Of each update's batch size."""
        total = math.fsum(part.weight for part in self.parts)
        return [1.0 if self.terms else part.weight / total for part in self.parts]

    def _stream(self, source: int, seed: int, shuffle: bool) -> Callable[[int], Example]:
        """A source's examples, pass after pass."""
        corpus = self.parts[source].corpus
        numbers = grain.MapDataset.range(size := len(corpus))
        stream = (numbers.shuffle((seed + source) % 2**32) if shuffle else numbers).repeat()
        labels: Any = {"source": source, "term": source * self.terms}
        return lambda i: corpus.example(stream[i], seed, i // size)._replace(**labels)

    def training_order(self, batch_size: int, seed: int, shuffle: bool) -> grain.MapDataset:
        """The examples of update 1, 2, ..., without end: a function of the seed alone."""
        streams = [self._stream(source, seed, shuffle) for source in range(len(self.parts))]
        weights = [Fraction(share) for share in self.shares]
        size = len(self)

        def positions(step: int) -> list[range]:
            start = step * batch_size
            if len(streams) > 1 and not self.terms:
                return list(
                    map(range, _counts(start, weights), _counts(start + batch_size, weights))
                )
            # An epoch drops its last, partial batch. Data smaller than one batch simply repeats.
            epoch, batch = divmod(step, size // batch_size) if size >= batch_size else (0, step)
            firsts = [epoch * size + batch * batch_size] + [start] * (len(streams) - 1)
            return [range(first, first + batch_size) for first in firsts]

        def examples(step: int) -> list[Example]:
            drawn = (get(i) for get, own in zip(streams, positions(step), strict=True) for i in own)
            return [example._replace(number=number) for number, example in enumerate(drawn)]

        return grain.MapDataset.range(2**40).map(examples)

    def evaluation_order(self, batch_size: int = _EVALUATION_BATCH) -> grain.MapDataset:
        """Every example once, in batches, and always with the same answers."""
        batches = [
            (part.corpus, range(len(part.corpus))[start : start + batch_size])
            for part in self.parts
            for start in range(0, len(part.corpus), batch_size)
        ]
        return grain.MapDataset.source(batches).map(lambda x: list(map(x[0].example, x[1])))
