"""Attention needs whole rows, so devices that split a row trade tokens for heads."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.parallel import collectives
from jaxllm.parallel.mesh import CONTEXT, TENSOR, Sizes


class Split(NamedTuple):
    """Each key head is copied, and its queries are dealt to the copies. Empty heads fill up."""

    axes: tuple[str, ...]  # of the devices that trade
    copies: int
    queries: int  # for each copy
    keys: int  # on each device, copies included

    @property
    def heads(self) -> tuple[int, int]:
        """The query and the key heads that one device attends with."""
        return self.keys * self.queries, self.keys


def split(heads: int, kv_heads: int, mesh: Sizes) -> Split:
    """The way with the fewest query heads on a device."""
    group, devices, axes = heads // kv_heads, mesh[CONTEXT] * mesh[TENSOR], collectives.SEQUENCE
    if kv_heads % mesh[TENSOR] == 0:  # the projections give each device whole heads already
        kv_heads, devices, axes = kv_heads // mesh[TENSOR], mesh[CONTEXT], (CONTEXT,)  # type: ignore[assignment]
    ways = (
        Split(axes, n, -(-group // n), -(-kv_heads * n // devices)) for n in range(1, group + 1)
    )
    return min(ways, key=lambda way: way.heads)


def whole_heads(x: Float[Array, "T features"], way: Split) -> Array:
    """From a projection's output, which the tensor group may have split inside a head."""
    return collectives.trade(x, TENSOR, 0, 1) if TENSOR in way.axes else x


def across(attend: Callable[..., Array], q: Array, k: Array, v: Array, way: Split) -> Array:
    """Takes `whole_heads` as [T, heads, E], and gives the output projection's input."""
    devices = collectives.count(way.axes)
    if devices == 1:
        return attend(q, k, v).reshape(len(q), -1)
    tokens, keys, size = k.shape
    group, used = q.shape[1] // keys, keys * way.copies

    def padded(x: Array, axis: int, length: int) -> Array:
        return jnp.pad(x, [(0, length - n if i == axis else 0) for i, n in enumerate(x.shape)])

    def traded(x: Array) -> Array:
        x = padded(x.reshape(tokens, used, -1, size), 1, devices * way.keys)
        return collectives.trade(x, way.axes, 1, 0).reshape(devices * tokens, -1, size)

    q = padded(q.reshape(tokens, keys, group, size), 2, way.copies * way.queries)
    out = attend(traded(q), *(traded(jnp.repeat(x, way.copies, axis=1)) for x in (k, v)))
    out = collectives.trade(out, way.axes, 0, 1)[:, : used * way.queries]
    out = out.reshape(tokens, keys, -1, size)[:, :, :group].reshape(tokens, -1)
    return collectives.trade(out, TENSOR, 1, 0) if TENSOR in way.axes else out
