"""The interface between an objective and the training loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxllm.batch import Row, Targets, Totals
from jaxllm.errors import UserError
from jaxllm.model.architecture import Architecture
from jaxllm.model.decoder import Decoder, Execution
from jaxllm.ops.head import Sums

type Observed = dict[str, Array]  # each has an entry for each target


class Observation(NamedTuple):
    """What an objective takes from its frozen model at each target."""

    record: np.dtype  # the names, types and shapes
    settings: tuple = ()  # all that decides the values, besides the model and the sequence
    sufficient: bool = True  # the loss needs nothing else of the frozen model, so it can be cached


@dataclass(frozen=True)
class Objective:
    """The methods that take a row are pure, and see one replica's inside `shard_map`."""

    # By source, the weights of separate token means. Empty for one mean over all.
    terms: Mapping[str, float] = field(default_factory=dict, kw_only=True)

    pairs: ClassVar[bool] = False  # an example is a better and a worse answer

    @classmethod
    def build(cls, models: Sequence[Architecture], **settings: Any) -> Self:
        """From the trained model, any teacher, and the objective's section of the config."""
        try:
            return cls(**settings)
        except TypeError as error:
            raise UserError(f"{cls.__name__} cannot take its settings: {error}") from None

    @property
    def needs_reference(self) -> bool:
        """Whether the model, as it starts, is the frozen one."""
        return False

    @property
    def learns_prompts(self) -> bool:
        return False

    @property
    def shares_prefixes(self) -> bool:
        return True

    def exits(self, step: int | None) -> int:
        """How often each target goes through the head, in an update or (None) in evaluation."""
        return 1

    def metrics(self, step: int | None = 0) -> tuple[str, ...]:
        """The keys of `loss`'s result (0), or those that an update or evaluation (None) reports."""
        return ("loss", *(f"loss_{name}" for name in self.terms if step is not None))

    def averaged(self, row: Row, totals: Totals) -> Targets:
        """The row's targets, weighted so that a sum over all rows gives the loss's token mean."""
        scale = 1 / totals.targets
        if self.terms and row.turn:
            scale = (jnp.array([*self.terms.values()]) / totals.term_targets)[row.targets.terms]
        return row.targets._replace(weights=row.targets.weights * scale)

    def sums(self, weighted: Float[Array, " C"], targets: Targets) -> Sums:
        """From each target's loss, times its `averaged` weight, to the loss and its terms."""
        return {"loss": weighted.sum()} | {
            f"loss_{name}": jnp.where(targets.terms == term, weighted, 0).sum() / weight
            for term, (name, weight) in enumerate(self.terms.items())
        }

    def observation(self, frozen_width: int, dtype: np.dtype) -> Observation:
        """Called only if the run has a frozen model, as is `observe`."""
        raise NotImplementedError

    def observe(self, frozen: Decoder, row: Row, how: Execution) -> Observed:
        raise NotImplementedError

    def loss(
        self,
        model: Decoder,
        frozen: Decoder | None,
        row: Row,
        observed: Observed,
        totals: Totals,
        how: Execution,
    ) -> Sums:
        """This row's share of each metric: the shares of an update's rows add up to its value."""
        raise NotImplementedError
