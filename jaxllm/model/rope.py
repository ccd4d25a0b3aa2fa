"""Rotary position embeddings, with the scaling rules that transformers defines."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxllm.errors import UserError, choose

type Frequencies = Float[np.ndarray, " E/2"]


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    gain: float  # multiplies queries and keys

    def angles(self, positions: Int[Array, " T"]) -> Float[Array, "2 T 1 2 E/2"]:
        """Cosines and sines for both halves of a head, in float32 whatever the compute type."""
        frequencies = jnp.array(self.frequencies, jnp.float32)
        angles = positions[:, None, None, None] * jnp.stack([-frequencies, frequencies])
        return self.gain * jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def rotate(x: Float[Array, "T H E"], angles: Float[Array, "2 T 1 2 E/2"]) -> Float[Array, "T H E"]:
    cos, sin = angles
    halves = x.reshape(*x.shape[:2], 2, -1).astype(jnp.float32)
    return (halves * cos + jnp.flip(halves, 2) * sin).reshape(x.shape).astype(x.dtype)


def _llama3(base: Frequencies, p: Mapping[str, Any]) -> tuple[Frequencies, float]:
    turns = p["original_max_position_embeddings"] * base / (2 * math.pi)
    low, high = p["low_freq_factor"], p["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return base * (kept + (1 - kept) / p["factor"]), 1.0


def _yarn(base: Frequencies, p: Mapping[str, Any]) -> tuple[Frequencies, float]:
    if p.get("mscale") or not p.get("truncate", True):
        raise UserError("YaRN with mscale or without truncation is not supported.")

    def index_with(turns: float) -> float:
        wavelength = p["original_max_position_embeddings"] / turns
        return len(base) * math.log(wavelength / (2 * math.pi), p["rope_theta"])

    low = max(math.floor(index_with(p.get("beta_fast") or 32)), 0)
    high = min(math.ceil(index_with(p.get("beta_slow") or 1)), 2 * len(base) - 1)
    scaled = np.clip((np.arange(len(base)) - low) / (high - low or 1e-3), 0, 1)
    gain = p.get("attention_factor") or 1 + 0.1 * math.log(max(p["factor"], 1))
    return base * (1 - scaled + scaled / p["factor"]), gain


_SCALINGS = {
    "default": lambda base, p: (base, 1.0),
    "linear": lambda base, p: (base / p["factor"], 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}


def make_rope(parameters: Mapping[str, Any], head_size: int) -> Rope:
    """Takes a transformers config's `rope_parameters`."""
    if parameters.get("partial_rotary_factor", 1) != 1:
        raise UserError("A partial_rotary_factor other than 1 is not supported.")
    scale = choose("The model's RoPE type", parameters["rope_type"], _SCALINGS)
    try:
        # Rounded where transformers rounds: far into a sequence, the last bit shows in the logits.
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
        base = 1 / (parameters["rope_theta"] ** exponents.astype(np.float64)).astype(np.float32)
        frequencies, gain = scale(base, parameters)
    except (TypeError, KeyError):
        raise UserError(f"The RoPE settings {parameters} lack a number.") from None
    return Rope(tuple(frequencies.tolist()), gain)
