"""An estimate of each device's memory. benchmarks/compile_check.py compares it with XLA's."""

from collections.abc import Callable

from jaxllm.model.architecture import Architecture
from jaxllm.model.decoder import RECOMPUTE, mlp_piece, weights_of
from jaxllm.model.weights import Weight
from jaxllm.ops.visibility import ATTENTION_RESULTS
from jaxllm.parallel.mesh import CONTEXT, FSDP, PIPELINE, TENSOR, Sizes
from jaxllm.parallel.runtime import PLATFORMS
from jaxllm.training.request import Layout, Request, elements


def _sum(arch: Architecture, mesh: Sizes, itemsize: Callable[[Weight], int]) -> float:
    return sum(elements(weight, mesh) * itemsize(weight) for weight in weights_of(arch))


def learned_bytes(arch: Architecture, mesh: Sizes) -> float:
    """The float32 weights that learn. Each moment, and the gradient, takes as much."""
    return _sum(arch, mesh, lambda weight: 4 * arch.learns(weight))


def resident(request: Request, mesh: Sizes) -> dict[str, float]:
    """What stays on a device between programs, by part."""
    arch, frozen, *_ = request.models.in_stages(mesh[PIPELINE])
    dtype, learned = request.wishes.dtype, learned_bytes(arch, mesh)
    fixed = _sum(arch, mesh, lambda w: w.stored_as(dtype).itemsize * (not arch.learns(w)))
    other = frozen and _sum(frozen, mesh, lambda w: w.stored_as(dtype).itemsize)
    return {
        "weights": learned + fixed,
        "gradient": learned,
        "optimizer": 0 if request.wishes.offload_optimizer else 2 * learned,
        "frozen model": other if other and not request.models.shares_base else 0,
    }


def _kept(request: Request, layout: Layout) -> float:
    """What the backward pass needs of all layers."""
    arch, mesh = request.models.trained, layout.mesh
    queries, keys = arch.heads * arch.head_size, arch.kv_heads * arch.head_size
    ranks = arch.lora.rank * len(arch.lora.targets) * mesh[TENSOR] if arch.lora else 0
    widths = {
        ATTENTION_RESULTS: 1.5 * queries,  # paths may be gathered, and cuDNN keeps statistics
        "projections": queries + 2 * keys + arch.width + ranks,
        "mlp": 2 * arch.mlp_width,
    }
    width = arch.width + sum(widths[name] for name in RECOMPUTE[layout.recompute])
    ticks = arch.layers + mesh[PIPELINE] - 1
    tokens = layout.row_tokens / mesh[CONTEXT] / mesh[TENSOR]
    return ticks * tokens * width * request.wishes.dtype.itemsize


def _scratch(
    request: Request, layout: Layout, arch: Architecture, exits: int, learning: bool
) -> float:
    """The head's buffers or a layer's, which are never in use together."""
    mesh, size = layout.mesh, request.wishes.dtype.itemsize
    table = arch.vocabulary * arch.width / mesh[TENSOR]
    chunk = PLATFORMS[request.hardware.platform].head_chunk * arch.vocabulary / mesh[TENSOR]
    full = learning and not arch.lora
    states = layout.row_tokens * mesh[PIPELINE] * arch.width * size
    head = table * (size * (full or mesh[FSDP] > 1) + 4 * full) + chunk * (4 + size * learning)
    tokens = layout.row_tokens / mesh[CONTEXT]
    piece = mlp_piece(tokens, layout.recompute, request.hardware.platform) or tokens
    mlp = (5 if learning else 3) * arch.mlp_width / mesh[TENSOR]
    per_token = mlp * piece / tokens + 6 * arch.width
    matrices = arch.layer_parameters / mesh[TENSOR] * (2 if learning else 1)
    matrices *= 4 if mesh[FSDP] > 1 and full else 1  # with those that are on their way
    return max(head + 4 * exits * states, (tokens * per_token + matrices) * size)


def parts(request: Request, layout: Layout) -> dict[str, float]:
    """Bytes on each device, at the fullest moment of the run."""
    models, held = request.models, resident(request, layout.mesh)
    arch = models.in_stages(layout.mesh[PIPELINE]).trained
    stays = held | {"frozen model": 0.0 if models.cached else held["frozen model"]}
    kept = 0 if request.wishes.offload_activations else _kept(request, layout)
    phases: list[dict[str, float]] = [
        stays
        | {"activations": kept, "scratch": _scratch(request, layout, arch, models.exits, True)},
        stays | {"scratch": _scratch(request, layout, arch, models.evaluated_exits, False)},
    ]
    if request.wishes.offload_optimizer:  # AdamW brings the moments in, a few weights at a time
        largest = max(elements(w, layout.mesh) for w in weights_of(arch) if arch.learns(w))
        phases.append(stays | {"scratch": 3 * 4 * largest})
    if models.frozen:
        before = {
            "weights": held["weights"] if arch.lora else 0.0,
            "frozen model": held["frozen model"],
        }
        scratch = _scratch(request, layout, models.frozen, 1, False)
        phases.append((before if models.cached else held) | {"scratch": scratch})
    return max(phases, key=lambda phase: sum(phase.values()))


def offloaded(request: Request, layout: Layout) -> float:
    """Bytes of host memory for each device. A checkpoint being written holds another copy."""
    wishes = request.wishes
    moments = 2 * resident(request, layout.mesh)["gradient"] * wishes.offload_optimizer
    return moments + _kept(request, layout) * wishes.offload_activations
