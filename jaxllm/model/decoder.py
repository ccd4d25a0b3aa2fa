"""The decoder. It runs inside `shard_map`, on one row and one device's shards."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxllm.batch import Forest, Row
from jaxllm.model.architecture import Architecture
from jaxllm.model.rope import rotate
from jaxllm.model.weights import Maker, fsdp_axis, parameter
from jaxllm.ops.attention import Attend, Attention
from jaxllm.ops.attention_cudnn import KERNEL_PRIMITIVE
from jaxllm.ops.head import Head
from jaxllm.ops.matmul import matmul, whole
from jaxllm.ops.visibility import ATTENTION_RESULTS
from jaxllm.parallel import collectives
from jaxllm.parallel.mesh import FSDP

# By what the backward pass recomputes: the named results that a layer keeps besides its input.
# Norms, activations and gathered weights are never kept.
RECOMPUTE = {
    "none": (ATTENTION_RESULTS, "projections", "mlp"),
    "mlp": (ATTENTION_RESULTS, "projections"),
    "matmuls": (ATTENTION_RESULTS,),
    "all": (),
}


class Execution(NamedTuple):
    """How to compute. Apart from rounding, none of it changes the result."""

    dtype: jnp.dtype
    attention: Attention
    recompute: str
    head_chunk: int


def _keep(names: tuple[str, ...]) -> Callable[..., bool]:
    named = jax.checkpoint_policies.save_only_these_names(*names)

    def policy(primitive: Any, *args: Any, **params: Any) -> bool:
        # cuDNN's results arise inside JAX's own derivative rule, where we cannot name them.
        if primitive.name == KERNEL_PRIMITIVE:
            return ATTENTION_RESULTS in names
        return named(primitive, *args, **params)

    return policy


def _named(x: Array, name: str) -> Array:
    # Without the barrier, XLA on GPU runs a product twice: once to keep it, and once to use it.
    return checkpoint_name(lax.optimization_barrier(x), name)


class Norm(nnx.Module):
    def __init__(self, make: Maker, arch: Architecture, name: str, *axes: tuple[str, int]) -> None:
        self.scale = None if arch.plain_norm else parameter(make, f"{name}.weight", *axes)
        self.epsilon = arch.norm_epsilon

    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        wide = x.astype(jnp.float32)
        if self.scale is None:
            wide -= wide.mean(axis=-1, keepdims=True)
        wide *= lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        return (wide if self.scale is None else wide * self.scale[...]).astype(x.dtype)


class Linear(nnx.Module):
    """A projection of every layer. One that writes the width sums over the tensor group."""

    def __init__(
        self,
        make: Maker,
        arch: Architecture,
        name: str,
        outputs: tuple[str, int],
        inputs: tuple[str, int],
    ) -> None:
        prefix, layers = f"model.layers.*.{name}", ("layers", arch.layers)
        self.writes_width = outputs[0] == "width"
        self.matrix = parameter(make, f"{prefix}.weight", layers, outputs, inputs)
        bias_axis = ("vector", outputs[1]) if self.writes_width else outputs
        biased = name.split(".")[-1] in arch.biased
        self.bias = parameter(make, f"{prefix}.bias", layers, bias_axis) if biased else None

    def __call__(self, x: Float[Array, "T in"], name: str = "") -> Float[Array, "T out"]:
        """A recomputation policy can keep the product by `name`."""
        y = matmul(x, self.matrix[...], fsdp_axis(self.matrix))
        if name:
            y = _named(y, name)
        if self.writes_width:
            y = collectives.scatter_sequence(y)
        return y if self.bias is None else (y + self.bias[...]).astype(x.dtype)


class Layer(nnx.Module):
    """Holds all layers, stacked; `lax.scan` hands `__call__` one of them."""

    def __init__(self, make: Maker, arch: Architecture) -> None:
        width, mlp = ("width", arch.width), ("mlp", arch.mlp_width)
        queries = ("heads", arch.heads * arch.head_size)
        keys = ("heads", arch.kv_heads * arch.head_size)
        linear = functools.partial(Linear, make, arch)

        def norm(name: str, size: int = arch.width) -> Norm:
            return Norm(
                make, arch, f"model.layers.*.{name}", ("layers", arch.layers), ("vector", size)
            )

        self.head_size, self.clip = arch.head_size, arch.clip
        self.attention_norm = norm("input_layernorm")
        self.q = linear("self_attn.q_proj", queries, width)
        self.k = linear("self_attn.k_proj", keys, width)
        self.v = linear("self_attn.v_proj", keys, width)
        self.q_norm = norm("self_attn.q_norm", arch.head_size) if arch.head_norm else None
        self.k_norm = norm("self_attn.k_norm", arch.head_size) if arch.head_norm else None
        self.o = linear("self_attn.o_proj", width, queries)
        self.mlp_norm = norm("post_attention_layernorm")
        self.gate = linear("mlp.gate_proj", mlp, width)
        self.up = linear("mlp.up_proj", mlp, width)
        self.down = linear("mlp.down_proj", width, mlp)

    def __call__(
        self, x: Float[Array, "T/tensor D"], angles: Array, attend: Attend
    ) -> Float[Array, "T/tensor D"]:
        with jax.named_scope("attention"):
            h = collectives.gather_sequence(self.attention_norm(x))
            q, k, v = (
                linear(h, "projections").reshape(len(h), -1, self.head_size)
                for linear in (self.q, self.k, self.v)
            )
            if self.clip is not None:
                q, k, v = (jnp.clip(part, -self.clip, self.clip) for part in (q, k, v))
            if self.q_norm and self.k_norm:
                q, k = self.q_norm(q), self.k_norm(k)
            h = attend(rotate(q, angles), rotate(k, angles), v)
            x = _named(x + self.o(h.reshape(len(h), -1)), "projections")
        with jax.named_scope("mlp"):
            h = collectives.gather_sequence(self.mlp_norm(x))
            gate, up = self.gate(h, "mlp"), self.up(h, "mlp")
            return x + self.down((jax.nn.silu(gate.astype(jnp.float32)) * up).astype(x.dtype))


class Decoder(nnx.Module):
    """A pre-norm SwiGLU transformer. `make` supplies each weight."""

    def __init__(self, arch: Architecture, make: Maker) -> None:
        table = ("vocabulary", arch.vocabulary), ("width", arch.width)
        self.arch = arch
        self.embedding = parameter(make, "model.embed_tokens.weight", *table)
        self.layers = Layer(make, arch)
        self.norm = Norm(make, arch, "model.norm", ("vector", arch.width))
        self.output = None if arch.tied else parameter(make, "lm_head.weight", *table)

    @jax.named_scope("embedding")
    def embed(self, tokens: Int[Array, " T"], dtype: jnp.dtype) -> Float[Array, "T/tensor D"]:
        """Moves the looked-up vectors between devices, which are far smaller than the table."""
        table = self.embedding[...]
        ids = collectives.gather(tokens, FSDP, 0) - collectives.first_id(len(table))
        # Masked by hand: added into a reference, the gradient of mode="fill" wraps negative ids.
        local = jnp.clip(ids, 0, len(table) - 1)
        found = jnp.where((ids == local)[:, None], table[local], 0)
        return collectives.scatter_sequence(collectives.return_rows(found.astype(dtype)))

    def states(
        self, tokens: Int[Array, " T"], forest: Forest, how: Execution
    ) -> Float[Array, "T D"]:
        """The final, normalised state of every token."""
        angles = self.arch.rope.angles(forest.positions)
        # A window as long as the longest sequence hides nothing.
        windows = [w if w and w < how.attention.longest else None for w in self.arch.windows]
        kinds = list(dict.fromkeys(windows))
        attends = [how.attention.over(forest, window) for window in kinds]

        policy = _keep(RECOMPUTE[how.recompute])

        @functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
        def step(x: Array, inputs: tuple[Layer, Array]) -> tuple[Array, None]:
            layer, kind = inputs
            return layer(x, angles, functools.partial(lax.switch, kind, attends)), None

        per_layer = self.layers, jnp.array([kinds.index(window) for window in windows])
        x, _ = lax.scan(step, self.embed(tokens, how.dtype), per_layer)
        return collectives.gather_sequence(self.norm(x))

    def head_matrix(self, dtype: jnp.dtype) -> Float[Array, "V D"]:
        table = self.embedding if self.output is None else self.output
        return whole(table[...], fsdp_axis(table), dtype)

    def __call__(self, row: Row, how: Execution) -> Head:
        hidden = self.states(row.tokens, row.forest, how)[row.targets.sources]
        used = jnp.count_nonzero(row.targets.weights)
        return Head(hidden, self.head_matrix(how.dtype), used, how.head_chunk)
