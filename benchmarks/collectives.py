"""Reads the collectives out of a compiled program, and says which ones its mesh calls for."""

import ast
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxllm.parallel.mesh import AXES, CONTEXT, DATA, FSDP, PIPELINE, TENSOR
from jaxllm.training.plan import Plan

_KINDS = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
_BYTES = {"f32": 4, "s32": 4, "u32": 4, "bf16": 2, "u8": 1, "pred": 1}


class Collective(NamedTuple):
    kind: str
    axes: tuple[str, ...]
    size: int  # bytes of its result
    asynchronous: bool  # XLA makes one synchronous if it has nothing to run beside it
    in_layers: bool


def _axes(line: str, mesh: jax.sharding.Mesh) -> tuple[str, ...]:
    if named := re.search(r"replica_groups=mesh\[[^]]*\] \{([^}]*)\}", line):
        return tuple(a for a in AXES if f"'{a}'" in named[1] and mesh.shape[a] > 1)
    listed = re.search(r"(?:replica_groups|source_target_pairs)=\{(\{[\d,]+\})", line)
    assert listed, line
    places = np.unravel_index(list(ast.literal_eval(listed[1])), mesh.devices.shape)
    return tuple(axis for axis, place in zip(AXES, places, strict=True) if len(set(place)) > 1)


def collectives_in(text: str, mesh: jax.sharding.Mesh) -> Iterator[Collective]:
    for line in text.splitlines():
        if found := re.search(rf" = (.*?) ({_KINDS})(-start)?\(", line):
            arrays = re.findall(r"(\w+)\[([\d,]*)\]", found[1])
            arrays = arrays[len(arrays) // 2 :] if found[3] else arrays  # a start lists its inputs
            size = sum(
                _BYTES[t] * math.prod(map(int, filter(None, s.split(",")))) for t, s in arrays
            )
            in_layers = bool(re.search(r'op_name="[^"]*/(attention|mlp)/', line))
            yield Collective(found[2], _axes(line, mesh), size, bool(found[3]), in_layers)


def expected_collectives(plan: Plan, program: str) -> Callable[[Collective], bool]:
    """Replicas meet in `apply` alone, and that moves nothing but sums."""
    own = {
        "all-gather": {FSDP, TENSOR, CONTEXT, PIPELINE},  # weights, tokens, targets
        "reduce-scatter": {FSDP, TENSOR, CONTEXT, PIPELINE},  # their gradients
        "all-to-all": {FSDP, CONTEXT, TENSOR},  # embeddings, heads
        "all-reduce": {TENSOR, CONTEXT, PIPELINE},  # softmax, losses, the last stage's output
        "collective-permute": {PIPELINE},
    }
    in_layers = own | {"all-reduce": set()}
    in_layers |= dict.fromkeys(("all-gather", "reduce-scatter"), {FSDP, TENSOR})  # noqa: RUF024
    allowed = {"all-reduce": {DATA, *AXES}} if program == "apply" else own
    return lambda c: set(c.axes) <= (in_layers if c.in_layers else allowed).get(c.kind, set())


def layer_budget(plan: Plan) -> dict[tuple[str, str], float]:
    """The most bytes that a layer should receive in both passes, by kind and axis."""
    arch, mesh = plan.models.trained, plan.mesh.shape
    states = 2 * plan.shapes[-1].tokens * arch.width / mesh[CONTEXT]
    weights = arch.layer_parameters / mesh[TENSOR] * (0.5 if arch.nf4 else 2)
    heads = states / arch.width * 2 * (arch.heads + arch.kv_heads) * arch.head_size / mesh[TENSOR]
    again = plan.how.recompute in ("matmuls", "all")
    return {
        ("all-gather", FSDP): 2 * weights,  # once for each pass
        ("reduce-scatter", FSDP): 0 if arch.lora else weights / mesh[FSDP],
        ("all-gather", TENSOR): 6 * states,  # two blocks: forward, recomputed, and the gradient
        ("reduce-scatter", TENSOR): (4 + again) * states / mesh[TENSOR],
        ("all-to-all", CONTEXT): 3 * heads,
    }
