"""Each weight's name, shape and placement, known before it exists."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxllm.parallel.mesh import FSDP, RULES, partition


class Weight(NamedTuple):
    """Matrices are [out, in], as in Hugging Face files; layers are stacked on a first axis."""

    name: str  # the Hugging Face name, with * for the layer's number
    shape: tuple[int, ...]
    axes: tuple[str, ...]  # logical axes, which `RULES` maps to the mesh
    layers: tuple[int, ...] = ()  # the layer at each place of a stack
    part: str = ""  # of an NF4 matrix: the field of `Packed` that this is
    dtype: str = ""  # and that field's type

    @staticmethod
    def of(name: str, *axes: tuple[str, Any]) -> "Weight":
        """Each axis comes with its size or, for the layers, with their order."""
        names, sizes = zip(*axes, strict=True)
        if names[0] == "layers":
            return Weight(name, (len(sizes[0]), *sizes[1:]), names, sizes[0])
        return Weight(name, sizes, names)

    @property
    def in_adapter(self) -> bool:
        return ".lora_" in self.name

    @property
    def stacked(self) -> bool:
        return self.axes[0] == "layers"

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) - self.stacked == 2

    def stored_as(self, dtype: jnp.dtype) -> jnp.dtype:
        """Small weights stay float32, so a frozen copy of a model computes what the model does."""
        small = self.in_adapter or not self.is_matrix
        return jnp.dtype(self.dtype or ("float32" if small else dtype))

    @property
    def spec(self) -> PartitionSpec:
        return partition(self.axes)

    @property
    def tensor_names(self) -> list[str]:
        """Its tensors in a checkpoint, in the order of the stack."""
        return [self.name.replace("*", str(layer)) for layer in self.layers or (0,)]


# Gives a weight its value: an array, or a stand-in such as a shape or a partition spec. None
# leaves the weight out, which is how a model splits into a trained part and a fixed one.
type Maker = Callable[[Weight], Any]


def parameter(make: Maker, name: str, *axes: tuple[str, Any]) -> nnx.Param:
    weight = Weight.of(name, *axes)
    return nnx.Param(make(weight), weight=weight)


def named_values(model: nnx.Module) -> dict[Weight, Any]:
    parameters = jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, nnx.Param))
    return {p.get_metadata("weight"): x for p in parameters if (x := p.get_value()) is not None}


def fsdp_axis(matrix: nnx.Param) -> int:
    """Counted from the end, so that it holds for one layer of a stack too."""
    axes = [RULES[axis] for axis in matrix.get_metadata("weight").axes]
    return axes.index(FSDP) - len(axes)


def abstract_weights(mesh: Mesh, dtype: jnp.dtype, memory: str | None = None) -> Maker:
    return lambda w: jax.ShapeDtypeStruct(
        w.shape, w.stored_as(dtype), sharding=NamedSharding(mesh, w.spec, memory_kind=memory)
    )


def random_values(name: str, shape: tuple[int, ...], seed: Any, deviation: float) -> Array:
    if len(shape) == 1:
        return jnp.full(shape, name.endswith(".weight"), jnp.float32)
    key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
    return deviation * jax.random.normal(key, shape)


def random_weights(mesh: Mesh, dtype: jnp.dtype, seed: int, deviation: float) -> Maker:
    """Starts weights as transformers does, with the same values on any mesh."""

    def make(weight: Weight) -> Array:
        sharding = NamedSharding(mesh, weight.spec)
        if not weight.is_matrix:
            value = weight.name.endswith(".weight")
            return jnp.full(weight.shape, value, weight.stored_as(dtype), device=sharding)

        def draw(seed: Array) -> Array:
            shape = (len(set(weight.layers)), *weight.shape[1:]) if weight.stacked else weight.shape
            values = random_values(weight.name, shape, seed, deviation).astype(dtype)
            in_order = weight.layers == tuple(range(len(weight.layers)))
            return values if in_order else values[jnp.array(weight.layers)]

        return jax.jit(draw, out_shardings=sharding)(jnp.uint32(seed))

    return make
