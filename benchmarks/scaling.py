"""Times whole commands, with empty caches: on unlike data, and at ten times the size.

python -m benchmarks.scaling DATA_DIR
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

UNLIKE = {
    "Chinese": ("sft", "chat/alpaca_zh_from_dpo.json"),
    "tool calls": ("sft", "chat/glaive_toolcall_en_demo.json"),
    "long documents": ("sft", "text/wikipedia.txt"),
    "long prompts": ("dpo", "preference/dpo_en_demo.json"),
}
SHALLOW = {"model.init": "random", "model.overrides": '{"num_hidden_layers": 2}'}
NARROW = SHALLOW | {
    "model.overrides": '{"num_hidden_layers": 2, "hidden_size": 72, "intermediate_size": 128}'
}


def run(name: str, recipe: str, chosen: dict[str, Any], devices: int = 1) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        own = {"run_dir": f"{scratch}/run", "cache_dir": f"{scratch}/cache", "train.steps": 3}
        flags = [f"--config.{key}={value}" for key, value in (own | chosen).items()]
        began = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "jaxllm.train", f"--config={recipe}", *flags],
            env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        if status:
            sys.exit(f"{name} failed.")
        lines = map(json.loads, Path(scratch, "run/metrics.jsonl").read_text().splitlines())
        timed = [line for line in lines if "loss" in line][1:]
    each, rate, mfu = (
        statistics.mean(line[key] for line in timed)
        for key in ("step_seconds", "tokens_per_second", "mfu")
    )
    print(
        f"{name:22}{seconds:5.0f} s in all{each:7.2f} s/update{rate:7.0f} tokens/s{mfu:5.0%} MFU"
        f"{usage.ru_maxrss / 2**20:6.1f} GiB",
        flush=True,
    )


def main() -> None:
    data = Path(sys.argv[1])
    for name, (recipe, file) in UNLIKE.items():
        run(name, recipe, {"data.train": data / file, "train.batch_size": 2})
    gsm8k = data / "gsm8k/train.jsonl"
    for copies in (2, 20):
        with tempfile.NamedTemporaryFile(suffix=".jsonl", buffering=0) as many:
            many.write(copies * gsm8k.read_bytes())
            run(f"{copies} x GSM8K", "sft", NARROW | {"data.train": many.name})
    text = {"data.train": data / "text/shakespeare.txt", "train.batch_size": 1}
    for length in (800, 8000):
        run(f"{length} tokens long", "sft", SHALLOW | text | {"data.max_length": length})
    for devices in (2, 20):
        batch = {"data.train": gsm8k, "train.batch_size": 2 * devices}
        run(f"{devices} devices", "sft", NARROW | batch, devices)


if __name__ == "__main__":
    main()
