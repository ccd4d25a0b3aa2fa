"""The product of activations and a weight that FSDP has split."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxllm.parallel import collectives
from jaxllm.parallel.mesh import FSDP


def whole(shard: Array, axis: int, dtype: jnp.dtype) -> Array:
    """The weight in the compute type, with its shards along `axis` joined."""
    return collectives.gather(shard.astype(dtype), FSDP, axis)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(x: Float[Array, "T in"], shard: Float[Array, "out in"], axis: int) -> Array:
    return jnp.einsum("ti,oi->to", x, whole(shard, axis, x.dtype))


def _backward(axis: int, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, shard = saved
    # Asked for the weight's own type, a GPU adds the product straight into the running gradient.
    # Between devices it travels in the compute type, at half the bytes.
    dtype = shard.dtype if lax.axis_size(FSDP) == 1 else x.dtype
    d_weight = jnp.einsum("to,ti->oi", dy, x, preferred_element_type=dtype)
    d_shard = collectives.scatter(d_weight, FSDP, axis).astype(shard.dtype)
    return dy @ whole(shard, axis, x.dtype), d_shard


matmul.defvjp(lambda x, shard, axis: (matmul(x, shard, axis), (x, shard)), _backward)
