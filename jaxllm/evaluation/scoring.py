"""Sums over each sequence's targets, in rows that are packed as for training."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from jaxllm import progress
from jaxllm.batch import Row, Shape, TokenSequence, round_up
from jaxllm.data.corpus import Item, Sequences, make_chunk
from jaxllm.data.loader import micro_batch
from jaxllm.data.packing import UNLIMITED, Deal, Example, pack
from jaxllm.evaluation.site import Site, program
from jaxllm.model.decoder import Decoder, Route
from jaxllm.ops.head import Logits
from jaxllm.parallel import collectives
from jaxllm.parallel.mesh import REPLICAS, put_rows, seats_on

type Group = Sequence[TokenSequence]  # they lie in one row, so share what they start with
type Measure = Callable[[Site, Decoder, Row], Float[Array, " N"]]

_TOGETHER = 1024  # groups that are indexed and packed at once


def log_probs(site: Site, model: Decoder, row: Row) -> Float[Array, " N"]:
    states = model.states(row, site.how, Route.after(site.layers))[0, row.targets.sources]
    return model.head(states, row.targets.used, site.how).map(Logits.log_prob, row.targets.tokens)


def oracle_layers(site: Site, model: Decoder, row: Row) -> Float[Array, " N"]:
    """The fewest layers after which the likeliest token is the same as after all."""

    def likeliest(states: Array) -> Array:
        head = model.head(states[row.targets.sources], row.targets.used, site.how)
        return head.map(lambda logits, _: logits.top_k(1, model.arch.vocabulary)[1][:, 0])

    route = Route(None, jnp.arange(site.layers), site.layers)
    ids = lax.map(likeliest, model.states(row, site.how, route))
    return 1.0 + (ids == ids[-1]).argmax(axis=0)


def sums(site: Site, measure: Measure, model: Decoder, rows: Row) -> Float[Array, "replicas M P"]:
    row = jax.tree.map(lambda x: x[0], rows)
    values = jnp.where(row.targets.weights != 0, measure(site, model, row), 0)
    paths = row.forest.path_lengths
    totals = jax.ops.segment_sum(values, row.targets.groups, paths.size)
    return collectives.gather(totals.reshape(1, -1, paths.shape[-1]), REPLICAS, 0)


def _examples(groups: Sequence[Group]) -> Iterator[Example]:
    numbers = itertools.count()
    for batch in itertools.batched(groups, _TOGETHER):
        chunk = make_chunk(list(map(Item, batch)), Counter())
        held = Sequences(chunk.ids, chunk.is_target, chunk.sequences)
        for first, count, *_ in chunk.items.tolist():
            yield held.joined(tuple(range(first, first + count)))._replace(number=next(numbers))


def _pack(examples: Sequence[Example], tokens: int, gathered: int, rows: int) -> list[Deal]:
    """Each batch's last micro-batch is packed again with the next, so only one is part empty."""
    roomy, deals = [Shape(tokens, gathered, UNLIMITED, UNLIMITED)], list[Deal]()
    for batch in itertools.batched(examples, _TOGETHER):
        left = itertools.chain(*deals.pop().rows) if deals else ()
        deals += pack([*left, *batch], roomy, rows)
    return deals


class Scorer:
    """Packs once, into one shape, and can then measure any weights. All hosts get all results."""

    def __init__(self, site: Site, groups: Sequence[Group], measure: Measure = log_probs) -> None:
        self._site = site.up_to(max(len(s.ids) for group in groups for s in group))
        self._measure, self._seats, self._count = measure, seats_on(site.mesh), len(groups)
        examples, rows = list(_examples(groups)), self._seats.replicas * self._seats.stages
        least = max(sum(example.pieces.values()) for example in examples)
        most = max(site.path_tokens, *(example.length for example in examples))
        most = most if site.how.attention.backend == "cudnn" else UNLIMITED  # no other gathers
        deals = _pack(examples, max(least, site.row_tokens), most, rows)
        # Rows that are a little shorter may fill the last micro-batch too.
        even = 1.02 * sum(deal.used.tokens for deal in deals) / len(deals)
        if (shorter := site.row_length(max(least, even))) < site.row_tokens:
            others = _pack(examples, shorter, most, rows)
            deals = others if len(others) <= len(deals) else deals
        tokens, gathered, paths, targets = map(max, zip(*(d.used for d in deals), strict=True))
        shape = Shape(
            site.row_length(tokens),
            site.row_length(gathered),
            round_up(paths, 8),
            round_up(targets, site.how.head_chunk),
        )
        self.deals = [deal._replace(shape=shape) for deal in deals]

    def __call__(
        self, model: Decoder, check: Callable[[], None] = lambda: None
    ) -> list[Float[np.ndarray, " sequences"]]:
        """For each group. `check` is called between micro-batches, and may raise."""
        site, seats = self._site, self._seats
        run = program(sums, site, P(), self._measure)
        queued: list[Array] = []
        for deal in progress.bar(self.deals, "Scoring", len(self.deals), "batch"):
            rows = put_rows(site.mesh, seats.own, micro_batch(deal, seats).rows)
            jax.block_until_ready(queued[-2:-1])
            check()
            queued.append(run(model, rows))

        results = [np.empty(0)] * self._count
        for deal, totals in zip(self.deals, jax.device_get(queued), strict=True):
            for number, examples in enumerate(deal.rows):
                stage, replica = divmod(number, seats.replicas)
                ends = np.cumsum([len(example.sequences) for example in examples], dtype=int)
                parts = np.split(totals[replica, stage].astype(float), ends)
                for example, part in zip(examples, parts, strict=False):
                    results[example.number] = part
        return results
