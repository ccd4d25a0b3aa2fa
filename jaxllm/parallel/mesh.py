"""The mesh, and the one table that says where each weight lives on it."""

import math
from collections.abc import Mapping, Sequence

import jax
from jax.sharding import Mesh, PartitionSpec

from jaxllm.errors import UserError

DATA, FSDP, TENSOR = AXES = ("data", "fsdp", "tensor")  # slowest links first
REPLICAS = (DATA, FSDP)  # each position on these axes gets a row of its own

RULES: dict[str, str | None] = {
    "layers": None,
    "width": FSDP,  # gathered a layer at a time, just before use
    "heads": TENSOR,
    "mlp": TENSOR,
    "vocabulary": TENSOR,
    "vector": None,  # norm scales and output biases are too small to split
}


def partition(axes: Sequence[str]) -> PartitionSpec:
    return PartitionSpec(*(RULES[axis] for axis in axes))


def replicas(mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in REPLICAS)


def make_mesh(
    devices: Sequence[jax.Device],
    sizes: Mapping[str, int],
    dimensions: Mapping[str, tuple[str, int]],
    wanted_fsdp: int = 1,
) -> Mesh:
    """Builds a mesh that uses every device and divides the models.

    Args:
        devices: All devices of the job.
        sizes: The user's size for each mesh axis; 0 leaves data or FSDP to us.
        dimensions: By description, the logical axis and size of everything that gets split.
        wanted_fsdp: The FSDP size below which memory is tight.
    """
    shape = {axis: max(sizes[axis], 1) for axis in AXES}
    spare, remainder = divmod(len(devices), math.prod(shape.values()))
    if remainder:
        asked = " x ".join(f"mesh.{axis}={size}" for axis, size in shape.items())
        raise UserError(
            f"{asked} does not divide the {len(devices)} device(s) found. Change the mesh; "
            "on a CPU, JAX_NUM_CPU_DEVICES sets the number of devices."
        )
    if not sizes[FSDP]:
        widths = [size for axis, size in dimensions.values() if RULES[axis] == FSDP]
        most = math.gcd(spare, *widths)
        enough = (n for n in range(wanted_fsdp, most) if most % n == 0)
        shape[FSDP] = most if sizes[DATA] else next(enough, most)
        spare //= shape[FSDP]
    shape[DATA] *= spare

    for description, (logical, size) in dimensions.items():
        axis = RULES[logical]
        if axis and size % shape[axis]:
            fits = math.gcd(*(n for other, n in dimensions.values() if RULES[other] == axis))
            raise UserError(
                f"mesh.{axis}={shape[axis]} does not divide {description} ({size}). "
                f"Use a divisor of {fits}."
            )
    return jax.make_mesh(tuple(shape.values()), AXES, devices=devices)
