"""AdamW with clipping, its schedules, and the guard against non-finite updates."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxllm.model.decoder import Decoder, trained

# From the share of the decay that has passed to the share of the way down that remains.
SCHEDULES = {
    "constant": lambda x: 1.0,
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
}


class State(NamedTuple):
    """All that training changes, in float32. Under LoRA that is the adapters alone."""

    model: Decoder
    first_moment: Decoder
    second_moment: Decoder
    applied: Int[Array, ""]  # updates, less the skipped ones


def _projections(model: Decoder) -> Decoder:
    """True for all weights but the embedding, norms and biases."""
    return trained(model.arch, lambda w: w.is_matrix and "embed_tokens" not in w.name)


@dataclass(frozen=True)
class Optimizer:
    learning_rate: float
    schedule: str
    warmup: int
    warmup_share: float
    warmup_start: float
    floor: float
    b1: float
    b2: float
    eps: float
    weight_decay: float
    decay_all: bool
    clip_norm: float

    def rate(self, step: int, steps: int) -> float:
        """The rate of update `step`, from 1: it peaks at `warmup` and is lowest at `steps`."""
        warmup = self.warmup or math.floor(round(self.warmup_share * steps, 6))
        if step <= warmup:
            low, height = self.warmup_start, step / warmup
        else:
            passed = (step - warmup) / (steps - warmup)
            low, height = self.floor, SCHEDULES[self.schedule](passed)
        return self.learning_rate * (low + (1 - low) * height)

    def apply(
        self, state: State, gradient: Decoder, loss: Float[Array, ""], rate: Float[Array, ""]
    ) -> tuple[State, Float[Array, ""]]:
        """Returns the next state and the norm before clipping.

        If the loss or the norm is not finite, the state stays exactly as it was.
        """
        norm = optax.tree.norm(gradient)
        if self.clip_norm:
            gradient = optax.tree.scale(jnp.minimum(1, self.clip_norm / (norm + 1e-6)), gradient)
        decays = None if self.decay_all else _projections
        adamw = optax.adamw(
            rate, self.b1, self.b2, self.eps, weight_decay=self.weight_decay, mask=decays
        )
        adam = optax.ScaleByAdamState(state.applied, state.first_moment, state.second_moment)
        _, *stateless = adamw.init(state.model)
        changes, (adam, *_) = adamw.update(gradient, (adam, *stateless), state.model)
        updated = State(optax.apply_updates(state.model, changes), adam.mu, adam.nu, adam.count)
        healthy = jnp.isfinite(norm) & jnp.isfinite(loss)
        return jax.tree.map(lambda new, old: jnp.where(healthy, new, old), updated, state), norm
