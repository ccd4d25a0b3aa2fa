"""Attention on TPU: splash with a dynamic mask, which skips empty tiles."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from jaxllm.batch import Forest
from jaxllm.ops.visibility import ATTENTION_RESULTS, visible


def prepare(
    forest: Forest, window: int | None, block: int, interpret: bool
) -> Callable[..., Array]:
    """The row's length must be a multiple of `block`."""
    # Pallas takes a second to import, and only TPUs need it.
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    index = jnp.arange(len(forest.ends))
    kernel = splash.make_splash_mha_single_device(
        visible(forest, index, index, window)[None],
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            block_q_dq=block,
            block_kv_dq=block,
        ),
        residual_checkpoint_name=ATTENTION_RESULTS,
        interpret=interpret,
    )
    # Splash turns this flag into a tracer and then branches on it.
    for name in ("fwd_mask_info", "dq_mask_info", "dkv_mask_info"):
        setattr(kernel, name, getattr(kernel, name)._replace(is_dynamic_mask=True))

    def attend(q: Array, k: Array, v: Array) -> Array:
        q = (q.astype(jnp.float32) * q.shape[-1] ** -0.5).astype(q.dtype)
        return kernel(*(x.swapaxes(0, 1) for x in (q, k, v))).swapaxes(0, 1)

    return attend
