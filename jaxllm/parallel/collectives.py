"""Every collective of a step. They run inside `shard_map`, and vanish on an axis of size 1.

Each transposes to its linear adjoint, so differentiating on every device gives the gradient of
the devices' summed losses with respect to that device's own copy of each weight.
"""

from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm.parallel.mesh import FSDP, TENSOR


def gather(x: Array, mesh_axis: str, axis: int) -> Array:
    if lax.axis_size(mesh_axis) == 1:
        return x
    return lax.all_gather(x, mesh_axis, axis=axis % x.ndim, tiled=True)


def scatter(x: Array, mesh_axis: str, axis: int) -> Array:
    """Sums over the mesh axis, and leaves each device its part."""
    if lax.axis_size(mesh_axis) == 1:
        return x
    return lax.psum_scatter(x, mesh_axis, scatter_dimension=axis % x.ndim, tiled=True)


def gather_sequence(x: Float[Array, "... T/tensor D"]) -> Float[Array, "... T D"]:
    """Between blocks, the devices of a tensor group each hold a part of the sequence."""
    return gather(x, TENSOR, -2)


def scatter_sequence(x: Float[Array, "T D"]) -> Float[Array, "T/tensor D"]:
    return scatter(x, TENSOR, 0)


def own_tokens(x: Array) -> Array:
    """This device's part of a last axis that runs over the whole row."""
    size = x.shape[-1] // lax.axis_size(TENSOR)
    return lax.dynamic_slice_in_dim(x, first_id(size), size, axis=-1)


def tensor_sum(x: Array) -> Array:
    return x if lax.axis_size(TENSOR) == 1 else lax.psum(x, TENSOR)


def tensor_max(x: Array) -> Array:
    return x if lax.axis_size(TENSOR) == 1 else lax.pmax(x, TENSOR)


def first_id(shard_size: int) -> Int[Array, ""] | int:
    """Where this device's share starts, of an axis that the tensor group splits."""
    return 0 if lax.axis_size(TENSOR) == 1 else lax.axis_index(TENSOR) * shard_size


def return_rows(x: Float[Array, "fsdp*T D/fsdp"]) -> Float[Array, "T D"]:
    """Trades a slice of the width of all the FSDP group's rows for the whole of our own."""
    return x if lax.axis_size(FSDP) == 1 else lax.all_to_all(x, FSDP, 0, 1, tiled=True)
