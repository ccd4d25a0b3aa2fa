"""A model's logits on a fixed sequence, computed with one layer in memory at a time."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from jaxllm.batch import Forest, Row
from jaxllm.errors import UserError
from jaxllm.model import tensors
from jaxllm.model.decoder import Decoder, Execution
from jaxllm.model.pretrained import Pretrained
from jaxllm.ops.attention import Attention
from jaxllm.parallel.mesh import make_mesh
from jaxllm.parallel.runtime import full_precision

TOKENS = 32
_HOW = Execution(jnp.dtype("float32"), Attention("xla", TOKENS, TOKENS), "none", TOKENS)
_HEAD_ROWS = 4096
_EXACT = 1e-3  # of the largest logit: a float32 export that differs by more is wrong


@functools.partial(jax.jit, static_argnums=0)
def _one_layer(mesh: jax.sharding.Mesh, model: Decoder, x: Array) -> tuple[Array, Array]:
    """The layer's output, and that after the final norm."""

    def run(model: Decoder, x: Array) -> tuple[Array, Array]:
        forest = Forest(jnp.arange(TOKENS), jnp.full(TOKENS, TOKENS), jnp.array([TOKENS]), None)
        x = model.stack(x, Row(None, forest, None, None), _HOW)  # type: ignore[arg-type]
        return x, model.norm(x)

    with full_precision(_HOW.dtype):
        return jax.shard_map(run, mesh=mesh, out_specs=P(), check_vma=False)(model, x)


def logits(source: Pretrained) -> Float[np.ndarray, "T V"]:
    """In float32, through the code that training runs. The weights must be open."""
    arch, found = source.arch, source.tensors
    mesh = make_mesh(jax.local_devices()[:1], {})
    ids = np.random.default_rng(0).integers(arch.vocabulary, size=TOKENS)
    x = found["model.embed_tokens.weight"][tensors.WHOLE][ids].astype(np.float32)
    for layer, window in enumerate(arch.windows):
        prefix = f"model.layers.{layer}."
        own = {n.replace(prefix, "model.layers.0."): t for n, t in found.items() if prefix in n}
        load = tensors.loader({**found, **own}, arch.nf4, mesh, _HOW.dtype)
        single = dataclasses.replace(arch, layers=1, windows=(window,))
        model = Decoder(single, lambda w, load=load: None if "vocabulary" in w.axes else load(w))  # type: ignore[misc]
        x, states = jax.device_get(_one_layer(mesh, model, x))
        del model
    table = found["model.embed_tokens.weight" if arch.tied else "lm_head.weight"][tensors.WHOLE]
    parts = np.split(table, range(_HEAD_ROWS, len(table), _HEAD_ROWS))
    return np.hstack([states @ part.astype(np.float32).T for part in parts])


def compare(expected: Float[np.ndarray, "T V"], written: Pretrained, exact: bool) -> str:
    """Says how far an export's logits are from those that it should give."""
    difference, largest = (np.abs(x).max() for x in (logits(written) - expected, expected))
    report = f"Largest logit difference: {difference:.2g}, on logits of up to {largest:.3g}"
    if not difference <= (_EXACT if exact else np.inf) * largest:
        raise UserError(f"The export is not the checkpoint's model. {report}.")
    return report
