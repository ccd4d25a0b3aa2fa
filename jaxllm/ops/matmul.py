"""The product of activations and a weight that FSDP has split."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxllm.parallel import collectives
from jaxllm.parallel.mesh import FSDP


def whole(shard: Array, axis: int | None, dtype: jnp.dtype) -> Array:
    """The weight in the compute type, with its shards along `axis` joined. None means unsplit."""
    shard = shard.astype(dtype)
    return shard if axis is None else collectives.gather(shard, FSDP, axis)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(x: Float[Array, "T in"], shard: Float[Array, "out in"], axis: int | None) -> Array:
    return jnp.einsum("ti,oi->to", x, whole(shard, axis, x.dtype))


def _backward(axis: int | None, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, shard = saved
    # Asked for the weight's own type, a GPU adds the product straight into the running gradient.
    # Between devices it travels in the compute type, at half the bytes.
    split = axis is not None and lax.axis_size(FSDP) > 1
    d_weight = jnp.einsum("to,ti->oi", dy, x, preferred_element_type=(x if split else shard).dtype)
    if axis is not None:
        d_weight = collectives.scatter(d_weight, FSDP, axis).astype(shard.dtype)
    return dy @ whole(shard, axis, x.dtype), d_weight


matmul.defvjp(lambda x, shard, axis: (matmul(x, shard, axis), (x, shard)), _backward)
