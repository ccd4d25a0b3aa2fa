"""Fits a job to the devices: the mesh, the kernels and the micro-batch shapes."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.batch import Shape, TokenSequence, round_up
from jaxllm.data.packing import Example, choose_shapes
from jaxllm.data.rows import lay_out
from jaxllm.errors import UserError, choose
from jaxllm.model.decoder import RECOMPUTE, Execution
from jaxllm.ops import attention
from jaxllm.parallel.mesh import TENSOR, make_mesh, replicas
from jaxllm.parallel.runtime import PLATFORMS
from jaxllm.training.memory import Footprint, Models

_DTYPES = {name: jnp.dtype(name) for name in ("float32", "bfloat16")}


class Wishes(NamedTuple):
    """The user's choices; "auto" and 0 leave one to us."""

    mesh: Mapping[str, int]
    dtype: jnp.dtype
    attention: str = "auto"
    recompute: str = "auto"
    row_tokens: int = 0
    may_share: bool = True  # prefixes


class Plan(NamedTuple):
    models: Models
    mesh: jax.sharding.Mesh
    how: Execution
    shapes: list[Shape]

    def __str__(self) -> str:
        mesh = " x ".join(f"{axis} {size}" for axis, size in self.mesh.shape.items())
        return (
            f"{self.mesh.size} x {self.mesh.devices.flat[0].device_kind} as {mesh}; "
            f"{self.how.dtype.name}; {self.how.attention.backend} attention; recomputing "
            f"{self.how.recompute}; rows of {', '.join(str(s.tokens) for s in self.shapes)} tokens"
        )


def compute_type(name: str, device: jax.Device) -> jnp.dtype:
    return choose(
        "model.dtype", name, {"auto": _DTYPES[PLATFORMS[device.platform].dtype]} | _DTYPES
    )


def make_plan(
    models: Models,
    wishes: Wishes,
    devices: Sequence[jax.Device],
    memory: int,
    updates: Sequence[Sequence[Example]],
    largest: Shape,
    longest: int,
    steps: int,
) -> Plan:
    """`updates` samples the run's `steps`; `largest` bounds an example, `longest` a sequence."""
    platform, dtype = PLATFORMS[devices[0].platform], wishes.dtype
    best = {attention.best_backend(devices[0], dtype, arch.head_size) for arch in models.all}
    fastest = best.pop() if len(best) == 1 else "xla"
    backend = choose(
        "model.attention", wishes.attention, {"auto": fastest, fastest: fastest, "xla": "xla"}
    )
    choose("model.recompute", wishes.recompute, {"auto": ()} | RECOMPUTE)

    footprint = Footprint(models, dtype, platform.head_chunk)
    dimensions = models.trained.split_dimensions("model")
    dimensions |= models.frozen.split_dimensions("teacher") if models.frozen else {}
    fsdp = footprint.wanted_fsdp(max(wishes.mesh[TENSOR], 1), memory)
    mesh = make_mesh(devices, wishes.mesh, dimensions, fsdp)
    weights = footprint.weight_bytes(mesh.shape)
    if weights > memory:
        raise UserError(
            f"The weights and the optimizer's state need {weights / 2**30:.0f} GiB on each device, "
            f"which has {memory / 2**30:.0f}. Use more devices (mesh.fsdp), adapters "
            "(lora.rank) on a 4-bit base (model.quantize=nf4), or smaller models."
        )

    def shapes_up_to(row_tokens: int) -> list[Shape]:
        return choose_shapes(
            updates,
            largest,
            steps=steps,
            replicas=replicas(mesh),
            row_tokens=row_tokens,
            multiple=math.lcm(platform.row_multiple, mesh.shape[TENSOR]),
            head_chunk=platform.head_chunk,
            may_share=wishes.may_share,
        )

    shapes = shapes_up_to(wishes.row_tokens or platform.row_tokens)
    wanted = shapes[-1].tokens
    least = wanted if wishes.row_tokens else largest.tokens
    recompute, row_tokens = footprint.plan(mesh.shape, memory, wishes.recompute, least, wanted)
    if row_tokens < wanted:
        shapes = shapes_up_to(row_tokens)
    kernel = attention.Attention(backend, platform.attention_block, round_up(longest, 64))
    return Plan(models, mesh, Execution(dtype, kernel, recompute, platform.head_chunk), shapes)


def check_attention(plan: Plan) -> None:
    """Stops the run unless the kernel agrees with the reference on a small forest."""
    kernel, dtype = plan.how.attention._replace(longest=160), plan.how.dtype
    stem = np.arange(70)
    branches = [
        np.append(stem[:n], np.full(m, -m)) for n, m in ((70, 90), (70, 3), (20, 40), (0, 9))
    ]
    sequences = [TokenSequence(ids, np.ones(len(ids), bool)) for ids in branches]
    size = round_up(384, kernel.block)
    gathered = size if plan.shapes[-1].gathered else 0
    row = lay_out(sequences, Shape(size, gathered, max(8, plan.shapes[-1].paths), size))
    tokens = int(row.targets.sources.max()) + 1
    tensor = plan.mesh.shape[TENSOR]
    cases = {
        ((a.heads // tensor, a.kv_heads // tensor, a.head_size), window and min(window, 50))
        for a in plan.models.all
        for window in a.windows
    }
    for heads, window in cases:
        errors = attention.errors_against_reference(
            kernel, row.forest, tokens, heads, dtype, window
        )
        attention.require_agreement(kernel, errors, dtype)
