"""Compiles full-size steps for H100s on a machine without any, and checks what comes out.

    make compile-check

It needs JAX's CUDA build, but no driver. Nothing runs, so this says nothing about speed.
"""

import argparse
import json
import math
import os
import pickle
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"

import jax
import numpy as np
from jax.experimental import topologies

from benchmarks.shapes import CONFIGS, TINY_TOKENIZER, write_model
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


def compile_for_h100s(flags: list[str], count: int, memory: int) -> tuple[Plan, Programs]:
    layout = f"1x{math.ceil(count / 8)}x{min(count, 8)}"
    target = topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology=layout)
    job = Job(cli.parse(argparse.ArgumentParser(), flags)[0], target.devices)
    plan = job.plan(cached=False, device_bytes=memory)
    programs = job.programs(plan)
    with mock.patch.object(cudnn, "check_compute_capability", return_value=True):
        programs.compile(
            plan.shapes[-1:], observe=job.frozen is not None, evaluate=False, platform="cuda"
        )
    return plan, programs


def peak_bytes(programs: Programs) -> int:
    """All that stays on a device, plus the largest program's scratch space."""
    kept = jax.tree.leaves((programs.state, programs.partial, programs.fixed))
    resident = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in kept)
    analyses = [program.memory_analysis() for program in programs.compiled.values()]
    return resident + max(
        a.temp_size_in_bytes + a.output_size_in_bytes - a.alias_size_in_bytes for a in analyses
    )


def most_products(plan: Plan, program: str) -> int:
    """A layer has seven and the head one. Each gradient, and each recomputation, adds as many."""
    if program != "accumulate":
        return 8
    again = {"none": 0, "mlp": 2}.get(plan.how.recompute, 6)  # the last is never needed again
    lora = plan.models.trained.lora
    return 2 * 8 + again + len(lora.targets) * 6 + 2 * again + 1 if lora else 3 * 8 + again


def problems(plan: Plan, programs: Programs, memory: int) -> list[str]:
    found = []
    peak = peak_bytes(programs)
    print(f"  {plan}\n  peak {peak / 2**30:.1f} GiB a device, of {memory / 2**30:.1f}")
    if peak > memory:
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
        if (count := text.count('custom_call_target="__cublas')) > most_products(plan, name):
            found.append(f"{name} repeats a matrix product: it has {count}")
        for dims in set(re.findall(r"\b(?:f32|bf16|s32|pred)\[([\d,]+)\]", text)):
            sizes = [int(size) for size in dims.split(",")]
            for vocabulary in vocabularies.intersection(sizes):
                rows = math.prod(sizes) // vocabulary
                if rows > plan.how.head_chunk and rows not in widths:
                    found.append(f"{name} holds logits of shape [{dims}]")
    return found


def jobs(root: Path) -> Iterator[tuple[str, int, int, str, dict[str, Any]]]:
    """Each has a title, its devices and the bytes of each, a recipe and settings."""
    for name in CONFIGS:
        write_model(root / name, name, TINY_TOKENIZER)
    # The worst case: a shared prompt, and every sequence at the length limit.
    rng = np.random.default_rng(0)
    answers = ["".join(rng.choice(list("QXZ"), 4096)) for _ in range(64)]
    rows = [{"question_zh": "How many? " * 20, "answer_zh": answer} for answer in answers]
    (root / "data.json").write_text(json.dumps(rows))
    for student, teacher, count, tensor in (("7b", "14b", 8, 2), ("1.5b", "7b", 1, 1)):
        chosen: dict[str, Any] = {
            "model.path": root / f"qwen2.5-{student}",
            "teacher.path": root / f"qwen2.5-{teacher}",
            "data.train": root / "data.json",
            "mesh.tensor": tensor,
        }
        yield f"Qwen2.5 {teacher} into {student}", count, USABLE_BYTES, "distill:qwen2.5-7b", chosen

    pairs = [{"context": text[:64], "positive": text[64:]} for text in answers]
    (root / "merit.pt").write_bytes(pickle.dumps((pairs, answers)))
    chosen = {"model.path": root / "llama2-70b", "data.train": root / "merit.pt"}
    chosen |= {"train.steps": 1, "train.batch_size": 64, "train.row_tokens": 8 * 512}
    yield "QLoRA, Llama 2 70B, 8 x 512 tokens", 1, 60 * 2**30, "qlora:llama2-70b", chosen

    (root / "text.json").write_text(json.dumps([{"text": text} for text in answers]))
    chosen = {"model.path": root / "llama3.1-8b", "data.train": root / "text.json"}
    chosen |= {"lora.rank": 8, "train.batch_size": 2, "train.row_tokens": 2 * 2048}
    yield "QLoRA, Llama 3.1 8B, 2 x 2,048 tokens", 1, 9 * 2**30, "qlora", chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the titles to check")
    only, found = parser.parse_args().only, []
    with tempfile.TemporaryDirectory() as scratch:
        for title, count, memory, recipe, chosen in jobs(Path(scratch)):
            if only in title:
                print(f"{title}, on {count} x H100")
                chosen |= {"cache_dir": Path(scratch, "cache")}
                flags = [f"--config={recipe}", *(f"--config.{k}={x}" for k, x in chosen.items())]
                found += problems(*compile_for_h100s(flags, count, memory), memory)
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
