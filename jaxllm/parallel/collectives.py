"""Every collective of a step. They run inside `shard_map`, and vanish on an axis of size 1.

Each transposes to its linear adjoint, so differentiating on every device gives the gradient of
the devices' summed losses with respect to that device's own copy of each weight.
"""

import math

from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm.parallel.mesh import CONTEXT, FSDP, PIPELINE, TENSOR

type Axes = str | tuple[str, ...]  # of the mesh; several act as one, with the first as the slowest

SEQUENCE = (CONTEXT, TENSOR)  # between blocks, a row's tokens are split over both


def count(axes: Axes) -> int:
    return math.prod(map(lax.axis_size, (axes,) if isinstance(axes, str) else axes))


def rank(axes: Axes) -> Int[Array, ""] | int:
    return 0 if count(axes) == 1 else lax.axis_index(axes)


def own(x: Array, axes: Axes, axis: int = -1) -> Array:
    """This device's part of an array that all of them have."""
    size = x.shape[axis] // count(axes)
    return lax.dynamic_slice_in_dim(x, rank(axes) * size, size, axis % x.ndim)


def gather(x: Array, axes: Axes, axis: int) -> Array:
    return x if count(axes) == 1 else lax.all_gather(x, axes, axis=axis % x.ndim, tiled=True)


def scatter(x: Array, axes: Axes, axis: int) -> Array:
    """Sums over the mesh axes, and leaves each device its part."""
    if count(axes) == 1:
        return x
    return lax.psum_scatter(x, axes, scatter_dimension=axis % x.ndim, tiled=True)


def trade(x: Array, axes: Axes, split: int, join: int) -> Array:
    """Gives up all but a part of the axis `split`, for the whole of the axis `join`."""
    return x if count(axes) == 1 else lax.all_to_all(x, axes, split, join, tiled=True)


def total[T](x: T, axes: Axes) -> T:
    return x if count(axes) == 1 else lax.psum(x, axes)


def gather_sequence(x: Float[Array, "T/tensor D"]) -> Float[Array, "T D"]:
    return gather(x, TENSOR, -2)


def scatter_sequence(x: Float[Array, "... T D"]) -> Float[Array, "... T/tensor D"]:
    return scatter(x, TENSOR, -2)


def tensor_max(x: Array) -> Array:
    return x if count(TENSOR) == 1 else lax.pmax(x, TENSOR)


def first_id(shard_size: int) -> Int[Array, ""] | int:
    """Where this device's share starts, of an axis that the tensor group splits."""
    return rank(TENSOR) * shard_size


def return_rows(x: Float[Array, "fsdp*T D/fsdp"]) -> Float[Array, "T D"]:
    """Trades a slice of the width of all the FSDP group's rows for the whole of our own."""
    return trade(x, FSDP, 0, 1)


def to_next_stage(x: Array) -> Array:
    stages = count(PIPELINE)
    return lax.ppermute(x, PIPELINE, [(stage, (stage + 1) % stages) for stage in range(stages)])
