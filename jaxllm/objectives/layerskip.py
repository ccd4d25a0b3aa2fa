"""LayerSkip: examples skip layers at random, and early layers learn to predict through the head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxllm.batch import Row, Targets, Totals
from jaxllm.errors import UserError
from jaxllm.model.architecture import Architecture
from jaxllm.model.decoder import Decoder, Execution, Route
from jaxllm.objectives.base import Objective, Observed
from jaxllm.ops import noise
from jaxllm.ops.head import Logits, Sums

# From a layer's depth, 0 to 1, to its share of the highest skip rate.
CURVES = {"linear": lambda depth: depth, "exponential": lambda depth: 2**depth - 1}
_SALT = 2**31  # apart from the token ids that seed an adapter's dropout


@dataclass(frozen=True)
class LayerSkip(Objective):
    """The weighted mean of the active exits' cross-entropies.

    Evaluation skips no layer and scores every exit; its loss is the last one's.
    """

    layers: int
    dropout: float
    curve: str
    scale: float
    rotation: int

    @classmethod
    def build(cls, models: Sequence[Architecture], **settings: Any) -> Self:
        return cls(models[0].layers, **settings)

    def __post_init__(self) -> None:
        if self.layers < 2:
            raise UserError("LayerSkip needs a model with two layers or more.")

    @property
    def shares_prefixes(self) -> bool:
        return not self.dropout

    @property
    def skip_rates(self) -> Float[np.ndarray, " L"]:
        return self.dropout * CURVES[self.curve](np.linspace(0, 1, self.layers))

    @property
    def exit_weights(self) -> Float[np.ndarray, " L"]:
        weights = self.scale * np.arange(self.layers).cumsum()
        weights[-1] = self.layers - 1 + weights[-2]
        return weights

    def active(self, step: Any) -> Any:
        """Whether each layer is an exit in this update, which may be traced. None is evaluation."""
        layers = np.arange(self.layers)
        period = 1 if step is None else max(self.rotation, 1)
        phase = 0 if step is None else (step - 1) % period
        return (phase == layers % period) | (layers == self.layers - 1)

    def exits(self, step: int | None) -> int:
        return int(self.active(step).sum())

    def metrics(self, step: int | None = 0) -> tuple[str, ...]:
        layers = np.flatnonzero(self.active(step or None))
        return (*super().metrics(step), *(f"loss_exit_{layer}" for layer in layers))

    def skipped(self, row: Row) -> Bool[Array, "L *M T"] | None:
        if not (row.turn and self.dropout):
            return None
        layers = np.arange(self.layers).reshape(-1, *[1] * row.owners.ndim)
        keys = noise.fold(*row.turn, np.uint32(_SALT), layers, row.owners)
        return noise.chance(keys, self.skip_rates[layers])

    def loss(
        self,
        model: Decoder,
        frozen: Decoder | None,
        row: Row,
        observed: Observed,
        totals: Totals,
        how: Execution,
    ) -> Sums:
        # The active exits are data, so one program serves every phase. Update 1 has the most.
        active = jnp.asarray(self.active(row.turn and row.turn.step))
        room = self.exits(row.turn and 1)
        weights = active * self.exit_weights if row.turn else jnp.zeros(self.layers).at[-1].set(1)
        weights /= weights.sum()
        route = Route(self.skipped(row), jnp.where(active, active.cumsum() - 1, room), room)
        states = model.states(row, how, route)

        # The exits' targets follow each other without gaps, so the head stops after the last.
        targets = self.averaged(row, totals)
        count, slots = targets.used, jnp.arange(room * len(targets.tokens))
        exits, index = jnp.divmod(slots, jnp.maximum(count, 1))
        targets = Targets(*(field[index] for field in targets))
        targets = targets._replace(weights=jnp.where(exits < active.sum(), targets.weights, 0))
        layers = jnp.flatnonzero(active, size=room).at[exits].get(mode="clip")
        hidden = states.at[exits, targets.sources].get(mode="fill", fill_value=0)

        def chunk(logits: Logits, inputs: tuple[Targets, Array]) -> Sums:
            targets, layers = inputs
            losses = -targets.weights * logits.log_prob(targets.tokens)
            by_exit = jnp.where(layers == jnp.arange(self.layers)[:, None], losses, 0).sum(axis=1)
            return self.sums(weights[layers] * losses, targets) | {"exits": by_exit}

        sums = model.head(hidden, count * active.sum(), how).sum(chunk, (targets, layers))
        return {f"loss_exit_{layer}": x for layer, x in enumerate(sums.pop("exits"))} | sums
