"""A rough estimate of an update's time. It assumes that no transfer overlaps with computing."""

import math

from jaxllm.model.architecture import Architecture
from jaxllm.model.decoder import weights_of
from jaxllm.parallel.mesh import AXES, CONTEXT, DATA, FSDP, PIPELINE, REPLICAS, TENSOR, size
from jaxllm.training import memory
from jaxllm.training.request import Layout, Request, elements

_EFFICIENCY = 0.55  # of the peak, over all operations of a step; an H100 gave this
_LINK_EFFICIENCY = 0.7
_UNKNOWN_FLOPS = {"cpu": 2e11, "gpu": 1e14, "tpu": 2e14}
_LAYER_SECONDS = 2e-4  # for a layer's kernels, however short the row
_HOP_SECONDS = 5e-6
_HOST_LINK = 25e9  # bytes a second


def _rate(request: Request, layout: Layout, axis: str) -> float:
    """Bytes a second for each device. A ring that leaves its node uses every member's adapter."""
    hardware, inner = request.hardware, size(layout.mesh, AXES[AXES.index(axis) + 1 :])
    inside = inner * layout.mesh[axis] <= hardware.node
    members = 1 if axis == PIPELINE else max(1, hardware.node // inner)
    return _LINK_EFFICIENCY * min(hardware.link, math.inf if inside else members * hardware.network)


def _traffic(
    request: Request, layout: Layout, arch: Architecture, learning: bool
) -> dict[str, float]:
    """Bytes that a device sends for one micro-batch, by mesh axis."""
    mesh, dtype = layout.mesh, request.wishes.dtype
    ticks, others = arch.layers + mesh[PIPELINE] - 1, {a: 1 - 1 / n for a, n in mesh.items()}
    tokens = ticks * layout.row_tokens / mesh[CONTEXT] * dtype.itemsize
    gathered = sum(
        elements(w, {TENSOR: mesh[TENSOR]}) * w.stored_as(dtype).itemsize
        for w in weights_of(arch)
        if FSDP in w.spec
    )
    heads = 2 * (arch.heads + arch.kv_heads) * arch.head_size / mesh[TENSOR]
    passes = 3 if learning else 1  # forward, again while recomputing, and backward
    return {
        FSDP: others[FSDP] * gathered * (passes - bool(learning and arch.lora)),
        TENSOR: others[TENSOR] * tokens * arch.width * (10 if learning else 4),
        CONTEXT: others[CONTEXT] * tokens * heads * passes,
        PIPELINE: bool(others[PIPELINE]) * tokens * arch.width / mesh[TENSOR] * (1 + learning),
    }


def _flops(request: Request, layout: Layout, arch: Architecture, learning: bool) -> float:
    work = request.work
    sizes = work.tokens, work.tokens * work.longest // 2
    flops = arch.flops(*sizes, work.targets * (request.models.exits if learning else 1), learning)
    mlp = arch.width * arch.mlp_width / arch.layer_parameters
    again = {"none": 0, "mlp": 2 * mlp}.get(layout.recompute, 1 - mlp) * learning
    if learning and layout.recompute == "all":  # attention too
        flops += arch.flops(0, sizes[1], 0, False)
    idle = (layout.mesh[PIPELINE] - 1) / arch.layers
    return (flops + again * arch.flops(work.tokens, 0, 0, False)) * (1 + idle)


def micro_batches(request: Request, layout: Layout) -> int:
    rows = size(layout.mesh, (*REPLICAS, PIPELINE))
    return math.ceil(request.work.tokens / rows / layout.row_tokens)


def seconds(request: Request, layout: Layout) -> dict[str, float]:
    """For computing and for each mesh axis. A frozen model counts even where it runs beforehand."""
    hardware, mesh, count = request.hardware, layout.mesh, micro_batches(request, layout)
    runs = list(zip(request.models.all, (True, False), strict=False))
    peak = _EFFICIENCY * (hardware.flops or _UNKNOWN_FLOPS[hardware.platform])
    held = memory.resident(request, mesh)
    # Each micro-batch reads the weights twice and adds to the gradient; AdamW goes over all.
    passes = (
        count * mesh[PIPELINE] * 2 * (held["weights"] + held["gradient"]) + 8 * held["gradient"]
    )
    arch = request.models.trained
    if arch.nf4:  # each pass also writes the decoded matrices, and reads them
        passes += count * 8 * arch.layers * arch.layer_parameters / mesh[TENSOR]
    launches = count * arch.layers * _LAYER_SECONDS
    computing = (
        launches + sum(_flops(request, layout, *run) for run in runs) / request.devices / peak
    )
    result = {"computing": computing + passes / hardware.bandwidth}
    for axis in (FSDP, TENSOR, CONTEXT, PIPELINE):
        sent = count * sum(_traffic(request, layout, *run)[axis] for run in runs)
        result[axis] = sent / _rate(request, layout, axis)
    # A layer's weights go round the ring about six times in all, a hop after another.
    result[FSDP] += count * arch.layers * 6 * (mesh[FSDP] - 1) * _HOP_SECONDS
    result[DATA] = 0
    copies = (DATA, CONTEXT, FSDP) if request.models.trained.lora else (DATA, CONTEXT)
    for axis in copies:  # the one reduction of the gradient
        result[axis] += 2 * (1 - 1 / mesh[axis]) * held["gradient"] / _rate(request, layout, axis)
    moments = 2 * held["gradient"] * request.wishes.offload_optimizer
    moved = moments + count * (memory.offloaded(request, layout) - moments)
    return result | {"offload": 2 * moved / _HOST_LINK}
