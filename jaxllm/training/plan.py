"""Turns a request into a plan for real devices: the mesh, the kernels and the rows' shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxllm.batch import Shape, TokenSequence, round_up
from jaxllm.data.loader import Seats
from jaxllm.data.packing import Example, choose_shapes
from jaxllm.data.rows import lay_out
from jaxllm.errors import UserError, choose
from jaxllm.model.decoder import Execution
from jaxllm.ops import attention
from jaxllm.parallel import heads
from jaxllm.parallel.mesh import PIPELINE, REPLICAS, make_mesh, own_replicas, size
from jaxllm.parallel.runtime import PLATFORMS
from jaxllm.training import memory, sizing
from jaxllm.training.request import Layout, Models, Request


class Plan(NamedTuple):
    request: Request
    layout: Layout
    mesh: jax.sharding.Mesh
    how: Execution
    shapes: list[Shape]

    @property
    def models(self) -> Models:
        return self.request.models.in_stages(self.mesh.shape[PIPELINE])

    @property
    def seats(self) -> Seats:
        shape = self.mesh.shape
        return Seats(size(shape, REPLICAS), shape[PIPELINE], own_replicas(self.mesh))

    def __str__(self) -> str:
        mesh = " x ".join(f"{axis} {n}" for axis, n in self.mesh.shape.items() if n > 1)
        return (
            f"{self.mesh.size} x {self.mesh.devices.flat[0].device_kind}{mesh and ' as '}{mesh}; "
            f"{self.how.dtype.name}; {self.how.attention.backend} attention; recomputing "
            f"{self.how.recompute}; rows of {', '.join(str(s.tokens) for s in self.shapes)} tokens"
        )


def make_plan(
    request: Request,
    devices: Sequence[jax.Device],
    updates: Sequence[Sequence[Example]],
    largest: Shape,
    steps: int,
) -> Plan:
    """`updates` samples the run's `steps`, and `largest` bounds an example."""
    models, wishes, work, hardware, _ = request
    platform, dtype = PLATFORMS[hardware.platform], wishes.dtype
    best = {attention.best_backend(hardware, dtype, arch.head_size) for arch in models.all}
    fastest = best.pop() if len(best) == 1 else "xla"
    backend = choose(
        "model.attention", wishes.attention, {"auto": fastest, fastest: fastest, "xla": "xla"}
    )
    layout = sizing.lay_out(request)
    # Only this much is certain. What the estimate adds to it is left for the device to refuse.
    held = memory.resident(request, layout.mesh)
    other = held.pop("frozen model")
    need = max(sum(held.values()), other) if models.cached else sum(held.values()) + other
    if need > hardware.memory:
        raise UserError(
            f"The weights and the optimizer's state need {need / 2**30:.0f} GiB on each device, "
            f"which has {hardware.memory / 2**30:.0f}. {sizing.advised(sizing.advice(request))}"
        )
    shapes = choose_shapes(
        updates,
        largest,
        steps=steps,
        replicas=size(layout.mesh, (*REPLICAS, PIPELINE)),
        row_tokens=layout.row_tokens,
        multiple=sizing.row_multiple(request, layout.mesh),
        head_chunk=platform.head_chunk,
        may_share=wishes.may_share,
    )
    kernel = attention.Attention(backend, platform.attention_block, round_up(work.longest, 64))
    how = Execution(
        dtype, kernel, layout.recompute, platform.head_chunk, wishes.offload_activations
    )
    layout = layout._replace(row_tokens=shapes[-1].tokens)
    return Plan(request, layout, make_mesh(devices, layout.mesh), how, shapes)


def check_attention(plan: Plan) -> None:
    """Stops the run unless the kernel agrees with the reference on a small forest."""
    kernel, dtype = plan.how.attention._replace(longest=160), plan.how.dtype
    stem = np.arange(70)
    branches = [
        np.append(stem[:n], np.full(m, -m)) for n, m in ((70, 90), (70, 3), (20, 40), (0, 9))
    ]
    sequences = [TokenSequence(ids, np.ones(len(ids), bool)) for ids in branches]
    room = round_up(384, kernel.block)
    gathered = room if plan.shapes[-1].gathered else 0
    row = lay_out(sequences, Shape(room, gathered, max(8, plan.shapes[-1].paths), room))
    tokens = int(row.targets.sources.max()) + 1
    cases = {
        ((*heads.split(a.heads, a.kv_heads, plan.mesh.shape).heads, a.head_size), w and min(w, 50))
        for a in plan.models.all
        for w in a.windows
    }
    for sizes, window in cases:
        errors = attention.errors_against_reference(
            kernel, row.forest, tokens, sizes, dtype, window
        )
        attention.require_agreement(kernel, errors, dtype)
