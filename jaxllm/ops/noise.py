"""Random draws as hashes of what they belong to, so packing and the mesh cannot change them."""

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, UInt32

type Keys = UInt32[Array, "..."]


def fold(key: ArrayLike, *values: ArrayLike) -> Keys:
    """A key for each combination of the values, which broadcast.

    It is MurmurHash3's finaliser. Dropout draws for every activation, where Threefry's twenty
    rounds would cost more than the adapter's own products.
    """
    x = jnp.asarray(key, jnp.uint32)
    for value in values:
        x += (jnp.asarray(value, jnp.uint32) + 1) * np.uint32(0x9E3779B9)
        x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
        x ^= x >> 16
    return x


def chance(keys: Keys, rate: float | np.ndarray) -> Bool[Array, "..."]:
    """True for this share of the keys, which is below 1."""
    return keys < np.asarray(rate * 2**32).astype(np.uint32)
