"""The decoder. It runs inside `shard_map`, on one row and one device's shards."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxllm.batch import Row
from jaxllm.model.architecture import Architecture
from jaxllm.model.linear import Linear, named
from jaxllm.model.rope import rotate
from jaxllm.model.weights import Maker, Weight, fsdp_axis, named_values, parameter
from jaxllm.ops import noise
from jaxllm.ops.attention import Attend, Attention
from jaxllm.ops.attention_cudnn import KERNEL_PRIMITIVE
from jaxllm.ops.head import Head
from jaxllm.ops.matmul import whole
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


class Route(NamedTuple):
    """Which layers each token passes over, and after which of them its state is wanted."""

    skipped: Bool[Array, "L T"] | None
    slots: Int[Array, " L"]  # each layer's output goes to this slot, and the last to arrive stays
    exits: int  # the number of slots


def _keep(names: tuple[str, ...]) -> Callable[..., bool]:
    by_name = jax.checkpoint_policies.save_only_these_names(*names)

    def policy(primitive: Any, *args: Any, **params: Any) -> bool:
        # cuDNN's results arise inside JAX's own derivative rule, where we cannot name them.
        if primitive.name == KERNEL_PRIMITIVE:
            return ATTENTION_RESULTS in names
        return by_name(primitive, *args, **params)

    return policy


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


class Layer(nnx.Module):
    """Holds all layers, stacked; `lax.scan` hands `__call__` one of them."""

    def __init__(self, make: Maker, arch: Architecture) -> None:
        linear = functools.partial(Linear, make, arch)

        def norm(name: str, size: int = arch.width) -> Norm:
            return Norm(
                make, arch, f"model.layers.*.{name}", ("layers", arch.layers), ("vector", size)
            )

        self.head_size, self.clip = arch.head_size, arch.clip
        self.attention_norm = norm("input_layernorm")
        self.q = linear("self_attn.q_proj")
        self.k = linear("self_attn.k_proj")
        self.v = linear("self_attn.v_proj")
        self.q_norm = norm("self_attn.q_norm", arch.head_size) if arch.head_norm else None
        self.k_norm = norm("self_attn.k_norm", arch.head_size) if arch.head_norm else None
        self.o = linear("self_attn.o_proj")
        self.mlp_norm = norm("post_attention_layernorm")
        self.gate = linear("mlp.gate_proj")
        self.up = linear("mlp.up_proj")
        self.down = linear("mlp.down_proj")

    def __call__(
        self,
        x: Float[Array, "T/tensor D"],
        angles: Array,
        attend: Attend,
        keys: UInt32[Array, " T"] | None,
    ) -> Float[Array, "T/tensor D"]:
        with jax.named_scope("attention"):
            h = collectives.gather_sequence(self.attention_norm(x))
            q, k, v = (
                linear(h, keys, "projections").reshape(len(h), -1, self.head_size)
                for linear in (self.q, self.k, self.v)
            )
            if self.clip is not None:
                q, k, v = (jnp.clip(part, -self.clip, self.clip) for part in (q, k, v))
            if self.q_norm and self.k_norm:
                q, k = self.q_norm(q), self.k_norm(k)
            h = attend(rotate(q, angles), rotate(k, angles), v)
            x = named(x + self.o(h.reshape(len(h), -1), keys), "projections")
        with jax.named_scope("mlp"):
            h = collectives.gather_sequence(self.mlp_norm(x))
            gate, up = self.gate(h, keys, "mlp"), self.up(h, keys, "mlp")
            return x + self.down((jax.nn.silu(gate.astype(jnp.float32)) * up).astype(x.dtype), keys)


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

    def stack(
        self, x: Float[Array, "T/tensor D"], row: Row, how: Execution, route: Route | None = None
    ) -> Float[Array, "*exits T/tensor D"]:
        """Runs the layers. Returns the last one's output, or else the route's slots."""
        forest, turn, lora = row.forest, row.turn, self.arch.lora
        angles = self.arch.rope.angles(forest.positions)
        # A window as long as the longest sequence hides nothing.
        windows = [w if w and w < how.attention.longest else None for w in self.arch.windows]
        kinds = list(dict.fromkeys(windows))
        attends = [how.attention.over(forest, window) for window in kinds]
        # A token's dropout follows its id and position, so sequences can still share a prefix.
        drops = turn and lora and lora.dropout
        keys = noise.fold(*turn, row.tokens, forest.positions) if drops else None  # type: ignore[misc]

        policy = _keep(RECOMPUTE[how.recompute])

        @functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
        def run(x: Array, layer: Layer, number: Array, kind: Array, skipped: Array | None) -> Array:
            attend = functools.partial(lax.switch, kind, attends)
            y = layer(x, angles, attend, None if keys is None else noise.fold(keys, number))
            return y if skipped is None else jnp.where(skipped[:, None], x, y)

        def step(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
            (x, exits), (slot, *arguments) = carry, inputs
            x = run(x, *arguments)
            return (x, route and lax.dynamic_update_index_in_dim(exits, x, slot, 0)), None

        per_layer = (
            route and route.slots,
            self.layers,
            jnp.arange(self.arch.layers),
            jnp.array([kinds.index(window) for window in windows]),
            route and jax.tree.map(collectives.own_tokens, route.skipped),
        )
        exits = route and jnp.zeros((route.exits, *x.shape), x.dtype)
        (x, exits), _ = lax.scan(step, (x, exits), per_layer)
        return x if exits is None else exits

    def states(
        self, row: Row, how: Execution, route: Route | None = None
    ) -> Float[Array, "*exits T D"]:
        """The normalised state of every token, ready for the head."""
        x = self.stack(self.embed(row.tokens, how.dtype), row, how, route)
        return collectives.gather_sequence(self.norm(x))

    def head_matrix(self, dtype: jnp.dtype) -> Float[Array, "V D"]:
        table = self.embedding if self.output is None else self.output
        return whole(table[...], fsdp_axis(table), dtype)

    def head(self, hidden: Float[Array, "N D"], used: Int[Array, ""], how: Execution) -> Head:
        return Head(hidden, self.head_matrix(how.dtype), used, how.head_chunk)

    def __call__(self, row: Row, how: Execution) -> Head:
        return self.head(self.states(row, how)[row.targets.sources], row.targets.used, how)


def weights_of(arch: Architecture) -> list[Weight]:
    return list(named_values(Decoder(arch, lambda _: 0)))


def trained(arch: Architecture, make: Maker) -> Decoder:
    """The part of a model that training changes: its adapters, or else all of it."""
    return Decoder(arch, lambda w: make(w) if arch.learns(w) else None)


def base(arch: Architecture, make: Maker) -> Decoder:
    """The part that `trained` leaves out."""
    return Decoder(arch, lambda w: None if arch.learns(w) else make(w))


def joined(first: Decoder, second: Decoder) -> Decoder:
    return Decoder(first.arch, (named_values(first) | named_values(second)).__getitem__)
