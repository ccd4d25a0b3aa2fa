"""Preference losses over pairs of a chosen and a rejected answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxllm.batch import Row, Totals
from jaxllm.errors import UserError
from jaxllm.model.architecture import Architecture
from jaxllm.model.decoder import Decoder, Execution
from jaxllm.objectives.base import Objective, Observation, Observed
from jaxllm.ops.head import Sums

type Pairs = Float[Array, "pairs 2"]  # chosen, then rejected


def _gap(values: Pairs) -> Float[Array, " pairs"]:
    return values[:, 0] - values[:, 1]


@dataclass(frozen=True)
class Dpo(Objective):
    """The mean preference loss of the pairs, plus the token-mean cross-entropy of the chosen."""

    kind: str
    beta: float
    sft_weight: float
    label_smoothing: float
    simpo_margin: float

    pairs = True

    @classmethod
    def build(cls, models: Sequence[Architecture], **settings: Any) -> Self:
        return cls(settings.pop("loss"), **settings)

    def __post_init__(self) -> None:
        if self.label_smoothing and self.kind not in ("sigmoid", "simpo"):
            raise UserError(f"dpo.label_smoothing does not apply to dpo.loss={self.kind}.")
        if self.terms:
            raise UserError("data.terms does not apply to DPO, whose loss is a mean over pairs.")

    def metrics(self, step: int | None = 0) -> tuple[str, ...]:
        rewards = "chosen_reward", "rejected_reward", "reward_margin", "reward_accuracy"
        return "loss", "preference_loss", "cross_entropy", *rewards

    @property
    def needs_reference(self) -> bool:
        return self.kind not in ("simpo", "orpo")

    def observation(self, frozen_width: int, dtype: np.dtype) -> Observation:
        return Observation(np.dtype([("log_prob", "<f4")]))

    def observe(self, frozen: Decoder, row: Row, how: Execution) -> Observed:
        return {"log_prob": frozen(row, how).log_probs(row.targets.tokens)}

    def compare(self, sums: Pairs, lengths: Pairs) -> tuple[Float[Array, " pairs"], Pairs]:
        """Each pair's loss and rewards, from summed log-probabilities less the reference's."""
        means = sums / lengths
        rewards = self.beta * (sums if self.needs_reference else means)
        if self.kind == "hinge":
            return jax.nn.relu(1 - _gap(rewards)), rewards
        if self.kind == "ipo":
            return (_gap(means) - 1 / (2 * self.beta)) ** 2, rewards
        if self.kind == "orpo":
            log_odds = means - jnp.log(-jnp.expm1(jnp.minimum(means, -1e-7)))
            return -self.beta * jax.nn.log_sigmoid(_gap(log_odds)), rewards
        lead = _gap(rewards) - (self.simpo_margin if self.kind == "simpo" else 0)
        right, flipped = jax.nn.log_sigmoid(lead), jax.nn.log_sigmoid(-lead)
        return -(1 - self.label_smoothing) * right - self.label_smoothing * flipped, rewards

    def loss(
        self,
        model: Decoder,
        frozen: Decoder | None,
        row: Row,
        observed: Observed,
        totals: Totals,
        how: Execution,
    ) -> Sums:
        targets = row.targets
        groups = jnp.arange(row.forest.path_lengths.size)[:, None] == targets.groups

        def by_answer(values: Float[Array, " N"]) -> Pairs:
            return jnp.where(groups, values * targets.weights, 0).sum(axis=1).reshape(-1, 2)

        log_probs = model(row, how).log_probs(targets.tokens)
        lengths = by_answer(jnp.ones_like(log_probs))
        # Subtracting token by token keeps the small difference of two large sums exact.
        ratios = by_answer(log_probs - observed.get("log_prob", 0))
        losses, rewards = self.compare(ratios, jnp.maximum(lengths, 1))

        def mean(values: Float[Array, " pairs"]) -> Float[Array, ""]:
            return jnp.where(lengths[:, 0] > 0, values, 0).sum() / totals.examples

        cross_entropy = -by_answer(log_probs)[:, 0].sum() / totals.first_targets
        sft_weight = self.sft_weight + (self.kind == "orpo")  # the term is part of ORPO itself
        return {
            "loss": mean(losses) + sft_weight * cross_entropy,
            "preference_loss": mean(losses),
            "cross_entropy": cross_entropy,
            "chosen_reward": mean(rewards[:, 0]),
            "rejected_reward": mean(rewards[:, 1]),
            "reward_margin": mean(_gap(rewards)),
            "reward_accuracy": mean(_gap(rewards) > 0),
        }
