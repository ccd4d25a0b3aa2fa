"""The decoder. It runs inside `shard_map`, on one row and one device's shards."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import Offloadable, checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from jaxllm.batch import Forest, Row
from jaxllm.model.architecture import Architecture
from jaxllm.model.linear import Linear, Mode, named
from jaxllm.model.rope import rotate
from jaxllm.model.weights import Maker, Weight, fsdp_axis, named_values, parameter
from jaxllm.ops import noise
from jaxllm.ops.attention import Attend, Attention
from jaxllm.ops.attention_cudnn import KERNEL_PRIMITIVE
from jaxllm.ops.head import Head
from jaxllm.ops.matmul import whole
from jaxllm.ops.visibility import ATTENTION_RESULTS
from jaxllm.parallel import collectives, heads, pipeline
from jaxllm.parallel.collectives import SEQUENCE
from jaxllm.parallel.mesh import CONTEXT, FSDP, TENSOR
from jaxllm.parallel.runtime import PLATFORMS

# By what the backward pass recomputes: the named results that a layer keeps besides its input.
# Norms, activations and gathered weights are never kept.
RECOMPUTE = {
    "none": (ATTENTION_RESULTS, "projections", "mlp"),
    "mlp": (ATTENTION_RESULTS, "projections"),
    "matmuls": (ATTENTION_RESULTS,),
    "all": (),
}


def mlp_piece(tokens: float, recompute: str, platform: str) -> int:
    """For a device's tokens of a long row: how many the MLP takes at a time. 0 means all."""
    enough = PLATFORMS[platform].row_tokens
    return enough // 2 if tokens > enough and "mlp" not in RECOMPUTE[recompute] else 0


class Execution(NamedTuple):
    """How to compute. Apart from rounding, none of it changes the result."""

    dtype: jnp.dtype
    attention: Attention
    recompute: str
    head_chunk: int
    offload: bool = False  # what the backward pass needs waits in host memory
    mlp_piece: int = 0  # see `mlp_piece`
    fp8: bool = False  # for the projections of the pass that learns


class Route(NamedTuple):
    """Which layers each token passes over, and after which of them its state is wanted."""

    skipped: Bool[Array, "L *M T"] | None
    # Each layer's output goes to this slot; to none if that is `exits`. Later layers do not run.
    slots: Int[Array, " layers"]
    exits: int  # the number of slots

    @staticmethod
    def after(layers: int) -> "Route":
        """One exit, and nothing skipped."""
        return Route(None, (jnp.arange(layers) < layers - 1).astype(int), 1)


def _keep(how: Execution) -> Callable[..., Any]:
    names = RECOMPUTE[how.recompute] + ("input",) * how.offload
    by_name = jax.checkpoint_policies.save_only_these_names(*names)

    def policy(primitive: Any, *args: Any, **params: Any) -> Any:
        # cuDNN's results arise inside JAX's own derivative rule, where we cannot name them.
        kernel = primitive.name == KERNEL_PRIMITIVE
        kept = ATTENTION_RESULTS in names if kernel else by_name(primitive, *args, **params)
        return Offloadable("device", "pinned_host") if kept and how.offload else kept

    return policy


class Norm(nnx.Module):
    def __init__(self, make: Maker, arch: Architecture, name: str, *axes: tuple[str, Any]) -> None:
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
            return Norm(make, arch, f"model.layers.*.{name}", arch.layer_axis, ("vector", size))

        self.heads, self.head_size = (arch.heads, arch.kv_heads), arch.head_size
        self.clip = arch.clip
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
        x: Float[Array, "T/context/tensor D"],
        attend: Attend,
        mode: Mode,
        piece: int = 0,
    ) -> Float[Array, "T/context/tensor D"]:
        """With a `piece`, the MLP takes at most that many tokens at a time."""
        with jax.named_scope("attention"):
            h = collectives.gather_sequence(self.attention_norm(x))
            way = heads.split(*self.heads, {axis: collectives.count(axis) for axis in SEQUENCE})
            q, k, v = (
                heads.whole_heads(linear(h, mode, "projections"), way)
                for linear in (self.q, self.k, self.v)
            )
            q, k, v = (part.reshape(len(part), -1, self.head_size) for part in (q, k, v))
            if self.clip is not None:
                q, k, v = (jnp.clip(part, -self.clip, self.clip) for part in (q, k, v))
            if self.q_norm and self.k_norm:
                q, k = self.q_norm(q), self.k_norm(k)
            x = named(x + self.o(heads.across(attend, q, k, v, way), mode), "projections")
        with jax.named_scope("mlp"):
            count = -(-len(x) * collectives.count(TENSOR) // piece) if piece else 1
            return self._mlp(x, mode) if count == 1 else self._mlp_in_pieces(x, mode, count)

    def _mlp(self, x: Float[Array, "t D"], mode: Mode) -> Float[Array, "t D"]:
        h = collectives.gather_sequence(self.mlp_norm(x))
        gate, up = self.gate(h, mode, "mlp"), self.up(h, mode, "mlp")
        return x + self.down((jax.nn.silu(gate.astype(jnp.float32)) * up).astype(x.dtype), mode)

    def _mlp_in_pieces(self, x: Float[Array, "t D"], mode: Mode, count: int) -> Float[Array, "t D"]:
        """The backward pass computes each piece again, so no wide activation exists whole."""

        def cut(y: Array) -> Array:
            """A piece has the same part of each tensor shard."""
            rest = y.shape[1:]
            y = y.reshape(-1, len(x), *rest)
            y = jnp.pad(y, [(0, 0), (0, -len(x) % count)] + [(0, 0)] * len(rest))
            return y.reshape(len(y), count, -1, *rest).swapaxes(0, 1).reshape(count, -1, *rest)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def one(inputs: tuple[Array, Array | None]) -> Array:
            return self._mlp(inputs[0], mode._replace(keys=inputs[1]))

        return lax.map(one, jax.tree.map(cut, (x, mode.keys))).reshape(-1, x.shape[1])[: len(x)]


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
    def embed(self, tokens: Int[Array, "*M T"], dtype: jnp.dtype) -> Float[Array, "*M t D"]:
        """Moves the looked-up vectors between devices, which are far smaller than the table."""
        table, tokens = self.embedding[...], collectives.own(tokens, CONTEXT)
        ids = collectives.gather(tokens.ravel(), FSDP, 0) - collectives.first_id(len(table))
        # Masked by hand: added into a reference, the gradient of mode="fill" wraps negative ids.
        local = jnp.clip(ids, 0, len(table) - 1)
        found = jnp.where((ids == local)[:, None], table[local], 0)
        found = collectives.return_rows(found.astype(dtype))
        return collectives.scatter_sequence(found.reshape(*tokens.shape, -1))

    def layer(self, place: Int[Array, ""]) -> Layer:
        """The one at this place of the device's stack."""
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, place, 0, False), self.layers)

    def attention(self, forest: Forest, how: Execution) -> Callable[..., Array]:
        """Gives attend(layer's number, q, k, v) for one row."""
        angles = self.arch.rope.angles(forest.positions)
        # A window as long as the longest sequence hides nothing.
        windows = [w if w and w < how.attention.longest else None for w in self.arch.windows]
        kinds = list(dict.fromkeys(windows))
        attends = [how.attention.over(forest, window) for window in kinds]

        def attend(number: Array, q: Array, k: Array, v: Array) -> Array:
            kind = jnp.array(list(map(kinds.index, windows)))[number]
            return lax.switch(kind, attends, rotate(q, angles), rotate(k, angles), v)

        return attend

    def stack(
        self, x: Float[Array, "*M t D"], row: Row, how: Execution, route: Route | None = None
    ) -> Float[Array, "... t D"]:
        """Runs the layers on this device's t tokens. Gives the last output, or a route's."""
        layers, lora, keys = self.arch.layers, self.arch.lora, None
        if row.turn and lora and lora.dropout:
            # A token's dropout follows its id and position, so sequences can still share a prefix.
            keys = collectives.own(noise.fold(*row.turn, row.tokens, row.forest.positions), CONTEXT)
        skipped, slots, exits = route or Route.after(layers)
        skipped = None if skipped is None else collectives.own(skipped, SEQUENCE)
        fp8 = how.fp8 and row.turn is not None
        recomputed = functools.partial(jax.checkpoint, policy=_keep(how), prevent_cse=False)

        def run(x: Array, layer: Layer, number: Array, attend: Callable, at: tuple) -> Array:
            x = checkpoint_name(x, "input")
            own_keys = None if keys is None else noise.fold(keys[at], number)
            y = layer(x, functools.partial(attend, number), Mode(own_keys, fp8), how.mlp_piece)
            return y if skipped is None else jnp.where(skipped[number, *at][:, None], x, y)

        if self.arch.stages > 1:

            def tick(x: Array, place: Array, number: Array, which: Array) -> Array:
                forest = jax.tree.map(operator.itemgetter(which), row.forest)
                return run(x, self.layer(place), number, self.attention(forest, how), (which,))

            results = pipeline.run(recomputed(tick), x, slots, exits)
            return results if route else results[0]

        one = recomputed(functools.partial(run, attend=self.attention(row.forest, how), at=()))

        def step(carry: tuple, inputs: tuple[Layer | None, Array]) -> tuple[tuple, None]:
            layer, number = inputs
            x, results = one(carry[0], layer or self.layer(number), number), carry[1]
            results = route and lax.dynamic_update_index_in_dim(results, x, slots[number], 0)
            return (x, results), None

        start = x, route and jnp.zeros((exits + 1, *x.shape), x.dtype)
        every = self.layers if len(slots) == layers else None  # slicing the stack would copy it
        (x, kept), _ = lax.scan(step, start, (every, jnp.arange(len(slots))))
        return x if kept is None else kept[:exits]

    def states(
        self, row: Row, how: Execution, route: Route | None = None
    ) -> Float[Array, "*exits MT D"]:
        """The normalised state of every token, ready for the head."""
        x = self.stack(self.embed(row.tokens, how.dtype), row, how, route)
        x = collectives.gather(self.norm(x), SEQUENCE, -2)
        return x.reshape(*x.shape[: bool(route)], row.tokens.size, -1)

    def head_matrix(self, dtype: jnp.dtype) -> Float[Array, "V D"]:
        table = self.embedding if self.output is None else self.output
        return whole(table[...], fsdp_axis(table), dtype)

    def head(self, hidden: Float[Array, "N D"], used: Int[Array, ""], how: Execution) -> Head:
        return Head(hidden, self.head_matrix(how.dtype), used, how.head_chunk)

    def __call__(self, row: Row, how: Execution) -> Head:
        return self.head(self.states(row, how)[row.targets.sources], row.targets.used, how)


@functools.cache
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
