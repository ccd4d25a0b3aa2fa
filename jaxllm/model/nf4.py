"""NF4, as bitsandbytes defines it: a matrix as 4-bit codes, with a scale for each block of them."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt8

GROUP = 256  # scales that double quantisation treats as one block

CODES = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
_LEVELS = [10 ** (i - 6) * (0.1 + 0.9 * (j + 0.5) / 2**i) for i in range(7) for j in range(2**i)]
_SCALE_CODES = np.sort(np.array([0, 1, *_LEVELS, *np.negative(_LEVELS)], np.float32))


class Nf4(NamedTuple):
    block: int = 64
    double: bool = True  # the scales are quantised too


class Packed(NamedTuple):
    """Blocks run through the matrix row after row. The last three need double quantisation."""

    codes: Any  # uint8 [out, in / 2]; the earlier of two elements is in the high nibble
    scales: Any  # [blocks]: float32, or else uint8 indices into scale_codes
    group_scales: Any = None  # [blocks / GROUP]
    scale_codes: Any = None  # [256]
    offset: Any = None  # [1]: the mean of the scales


def layout(shape: tuple[int, int], nf4: Nf4) -> Packed:
    """The shape and the type of each part."""
    codes, blocks = ((shape[0], shape[1] // 2), "uint8"), math.prod(shape) // nf4.block
    if not nf4.double:
        return Packed(codes, ((blocks,), "float32"))
    sizes = -(-blocks // GROUP), len(_SCALE_CODES), 1
    return Packed(codes, ((blocks,), "uint8"), *(((size,), "float32") for size in sizes))


def _nearest(
    blocks: Float[Array, "n size"], codes: np.ndarray, method: str
) -> tuple[UInt8[Array, " n*size"], Float[Array, " n"]]:
    scales = jnp.abs(blocks).max(axis=1, keepdims=True)
    # bitsandbytes multiplies by the reciprocal, and the last bit decides between two codes.
    scaled = blocks * jnp.where(scales > 0, 1 / scales, 0)
    borders = (codes[:-1] + codes[1:]) / 2
    if method == "compare":  # one pass, with nothing wider than a byte in memory
        return sum((scaled > border).astype(jnp.uint8) for border in borders).ravel(), scales[:, 0]  # type: ignore[union-attr]
    return jnp.searchsorted(borders, scaled.ravel()).astype(jnp.uint8), scales[:, 0]


@functools.partial(jax.jit, static_argnums=1)
def quantise(matrix: Float[Array, "out in"], nf4: Nf4) -> Packed:
    indices, scales = _nearest(matrix.astype(jnp.float32).reshape(-1, nf4.block), CODES, "compare")
    pairs = indices.reshape(len(matrix), -1, 2)
    codes = pairs[..., 0] << 4 | pairs[..., 1]
    if not nf4.double:
        return Packed(codes, scales)
    offset = scales.mean(keepdims=True)
    groups = jnp.pad(scales - offset, (0, -len(scales) % GROUP)).reshape(-1, GROUP)
    indices, group_scales = _nearest(groups, _SCALE_CODES, "search")
    return Packed(codes, indices[: len(scales)], group_scales, jnp.array(_SCALE_CODES), offset)


def _scales(packed: Packed) -> Float[Array, " blocks"]:
    if packed.group_scales is None:
        return packed.scales
    spread = jnp.repeat(packed.group_scales, GROUP)[: len(packed.scales)]
    # No code exceeds 1. The minimum only keeps XLA from fusing two roundings into one.
    return jnp.minimum(packed.scale_codes[packed.scales] * spread, spread) + packed.offset


@functools.partial(jax.jit, static_argnums=(1, 2))
def dequantise(
    packed: Packed, shape: tuple[int, int], dtype: Any, corner: tuple[Any, Any] = (0, 0)
) -> Float[Array, "out in"]:
    """The part of a matrix of `shape` that starts at `corner`, and whose codes are given.

    The scales are always the whole matrix's, so a shard may end inside a block.
    """
    rows, columns = len(packed.codes), 2 * packed.codes.shape[1]
    block = math.prod(shape) // len(packed.scales)
    run = math.gcd(block, columns)  # this many neighbours share a scale, wherever the shard lies
    scales = jnp.repeat(_scales(packed), block // run).reshape(shape[0], -1)
    scales = lax.dynamic_slice(scales, (corner[0], corner[1] // run), (rows, columns // run))
    nibbles = packed.codes[..., None].astype(jnp.int32) >> (4 - 4 * jnp.arange(2)) & 15
    values = jnp.asarray(CODES).at[nibbles].get(mode="promise_in_bounds").reshape(rows, -1, run)
    return (values * lax.optimization_barrier(scales)[..., None]).reshape(rows, -1).astype(dtype)
