"""Attention on GPU. cuDNN knows packed documents but no trees, so each path becomes a document."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

# The public `jax.nn.dot_product_attention` has no packed offsets.
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jaxtyping import Array, Int

from jaxllm.batch import Forest

KERNEL_PRIMITIVE = "dot_product_attention_fwd_wrapper"  # for recomputation policies


def supports(device: jax.Device, dtype: jnp.dtype, head_size: int) -> bool:
    """Packed offsets need Hopper or later, and 16 bits."""
    nvidia = "NVIDIA" in device.device_kind
    fits = dtype == jnp.bfloat16 and head_size % 8 == 0 and head_size <= 256
    return nvidia and fits and float(device.compute_capability) >= 9


def _take(x: Array, index: Int[Array, " n"]) -> Array:
    """Rows of x; an index past the end gives zeros."""
    return x.at[index].get(mode="fill", fill_value=0)


@jax.custom_vjp
def _move(x: Array, index: Int[Array, " n"], inverse: Int[Array, " m"]) -> Array:
    """`_take`, where each row of x matters in one place alone: the gradient needs no scatter."""
    return _take(x, index)


_move.defvjp(
    lambda x, index, inverse: (_take(x, index), inverse),
    lambda inverse, gradient: (_take(gradient, inverse), None, None),
)


@jax.custom_vjp
def _clear_gradient(x: Array, keep: Array) -> Array:
    return x


_clear_gradient.defvjp(
    lambda x, keep: (x, keep), lambda keep, gradient: (jnp.where(keep, gradient, 0), None)
)


def prepare(forest: Forest, window: int | None) -> Callable[..., Array]:
    used = forest.path_lengths > 0
    lengths = jnp.where(used, forest.path_lengths, -1)[None]
    ends = jnp.where(used, jnp.cumsum(forest.path_lengths), -1)
    offsets = jnp.pad(ends, (1, 0))[None]

    def documents(q: Array, k: Array, v: Array) -> Array:
        """Past the last document, the output and the gradients hold whatever was in memory."""
        return cudnn.dot_product_attention(
            q[None],
            k[None],
            v[None],
            q_seqlen=lengths,
            kv_seqlen=lengths,
            q_offsets=offsets,
            kv_offsets=offsets,
            scale=q.shape[-1] ** -0.5,
            mask_type=cudnn.MaskType.PADDING_CAUSAL,
            sliding_window_length=window,
        )[0]

    tokens, paths, firsts = len(forest.ends), forest.path_tokens, forest.first_copies
    if paths is None or firsts is None:
        real = (jnp.arange(tokens) < forest.path_lengths.sum())[:, None, None]
        return lambda *qkv: jnp.where(real, documents(*(_clear_gradient(x, real) for x in qkv)), 0)

    first_only = jnp.where(_take(firsts, paths) == jnp.arange(len(paths)), paths, tokens)

    def attend(q: Array, k: Array, v: Array) -> Array:
        # A shared key's gradient is a sum over its copies, which 16 bits would round badly.
        k, v = (_take(x.astype(jnp.float32), paths).astype(x.dtype) for x in (k, v))
        return _move(documents(_move(q, paths, firsts), k, v), firsts, first_only)

    return attend
