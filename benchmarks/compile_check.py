"""Compiles full-size steps for H100s on a machine without any, and checks what comes out.

    make compile-check

It needs JAX's CUDA build, but no driver. Nothing runs, so this says nothing about speed.
"""

import argparse
import json
import math
import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"

import jax
import numpy as np
from jax.experimental import topologies

from benchmarks.shapes import TINY_TOKENIZER, write_model
from jaxllm import cli
from jaxllm.job import Job
from jaxllm.ops.attention_cudnn import cudnn
from jaxllm.training.plan import Plan
from jaxllm.training.step import Programs

H100_BYTES = 84_942_979_072
USABLE_BYTES = int(0.9 * H100_BYTES)  # the share that JAX takes
_DEVICE = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 49152,
    "shared_memory_per_block_optin": 232448,
    "shared_memory_per_core": 233472,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": H100_BYTES,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
}
_TARGET = (
    'platform_name:"CUDA" device_description_str:"NVIDIA H100 80GB HBM3" '
    "dnn_version_info{major:9,minor:19} runtime_version{major:13} gpu_device_info{"
    + " ".join(f"{key}:{value}" for key, value in _DEVICE.items())
    + " cuda_compute_capability{major:9,feature_extension:ACCELERATED_FEATURES}}"
)


def compile_for_h100s(flags: list[str], count: int) -> tuple[Plan, Programs]:
    layout = f"1x{math.ceil(count / 8)}x{min(count, 8)}"
    target = topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology=layout)
    job = Job(cli.parse(argparse.ArgumentParser(), flags)[0], target.devices)
    plan = job.plan(cached=False, device_bytes=USABLE_BYTES)
    programs = job.programs(plan)
    with mock.patch.object(cudnn, "check_compute_capability", return_value=True):
        programs.compile(
            plan.shapes[-1:], observe=job.frozen is not None, evaluate=False, platform="cuda"
        )
    return plan, programs


def peak_bytes(programs: Programs) -> int:
    """All that stays on a device, plus the largest program's scratch space."""
    kept = jax.tree.leaves((programs.state, programs.partial, programs.frozen))
    resident = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in kept)
    analyses = [program.memory_analysis() for program in programs.compiled.values()]
    return resident + max(
        a.temp_size_in_bytes + a.output_size_in_bytes - a.alias_size_in_bytes for a in analyses
    )


def problems(plan: Plan, programs: Programs) -> list[str]:
    found = []
    peak = peak_bytes(programs)
    print(f"  {plan}\n  peak {peak / 1e9:.1f} GB a device")
    if peak > USABLE_BYTES:
        found.append("it does not fit")
    archs = plan.models.all
    vocabularies = {arch.vocabulary // n for arch in archs for n in (1, plan.mesh.shape["tensor"])}
    widths = {arch.width // n for arch in archs for n in (1, plan.mesh.shape["fsdp"])}
    for (name, _), program in programs.compiled.items():
        text = program.as_text()
        collectives = re.findall(r" (all-\w+|all-to-all|reduce-scatter)(?:-start)?\(", text)
        print(f"  {name}: {dict(Counter(collectives))}")
        if name != "apply" and "__cudnn$fmha" not in text:
            found.append(f"{name} has no cuDNN attention")
        # Seven products a layer and one in the head; with a gradient, three times as many.
        if text.count('custom_call_target="__cublas') > {"accumulate": 24}.get(name, 8):
            found.append(f"{name} repeats a matrix product")
        for dims in set(re.findall(r"\b(?:f32|bf16|s32|pred)\[([\d,]+)\]", text)):
            sizes = [int(size) for size in dims.split(",")]
            for vocabulary in vocabularies.intersection(sizes):
                rows = math.prod(sizes) // vocabulary
                if rows > plan.how.head_chunk and rows not in widths:
                    found.append(f"{name} holds logits of shape [{dims}]")
    return found


def main() -> None:
    rng = np.random.default_rng(0)
    found = []
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for name in ("qwen2.5-1.5b", "qwen2.5-7b", "qwen2.5-14b"):
            write_model(root / name, name, TINY_TOKENIZER)
        # The worst case: a shared prompt, and every sequence at the length limit.
        answers = ("".join(rng.choice(list("QXZ"), 4096)) for _ in range(64))
        rows = [{"question_zh": "How many? " * 20, "answer_zh": answer} for answer in answers]
        (root / "data.json").write_text(json.dumps(rows))
        for student, teacher, count, tensor in (("7b", "14b", 8, 2), ("1.5b", "7b", 1, 1)):
            print(f"Qwen2.5 {teacher} into {student}, on {count} x H100")
            flags = [
                "--config=distill:qwen2.5-7b",
                f"--config.model.path={root}/qwen2.5-{student}",
                f"--config.teacher.path={root}/qwen2.5-{teacher}",
                f"--config.data.train={root}/data.json",
                f"--config.cache_dir={root}/cache",
                f"--config.mesh.tensor={tensor}",
            ]
            found += problems(*compile_for_h100s(flags, count))
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
