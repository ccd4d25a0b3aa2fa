"""Times jaxllm and TRL on the same batches, one after the other, on one device.

    python -m benchmarks.compare --config=configs/distill.py --config.data.train=gsm8k/train.jsonl

Flags that it does not know go to jaxllm. Each side runs in a process of its own.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
WARM_UP = 2  # updates that are left out of the timing: torch.compile works during them
VARIANTS = {
    "cpu": ("default", "tuned", "packed"),
    "gpu": ("default", "tuned", "compiled", "liger"),
}
# What TRL can compute too: forward KL over the whole vocabulary, without cross-entropy.
SAME_LOSS = ("--config.distill.top_k=0", "--config.distill.weight=1.0")
_QUIET = {
    "TRL_EXPERIMENTAL_SILENCE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PYTHONWARNINGS": "ignore",
}

type Results = dict[str, dict[str, Any]]


def peer_python() -> str:
    """The PyTorch environment that `make peer` sets up, or else this one."""
    own = ROOT / ".venv-peer/bin/python"
    return str(own) if own.exists() else sys.executable


def run_ours(flags: Sequence[str], updates: int, out: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.ours", f"--updates={updates}", f"--out={out}"]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path}
    subprocess.run([*command, *flags, "--config.data.eval="], check=True, env=env)
    return json.loads(out.read_text())


def compare(flags: Sequence[str], updates: int, variants: Sequence[str] = ()) -> Results:
    with tempfile.TemporaryDirectory() as scratch:
        job = Path(scratch, "job.json")
        results = {"jaxllm, recipe's loss": run_ours(flags, updates, job)}
        results["jaxllm"] = ours = run_ours([*flags, *SAME_LOSS], updates, job)
        on_cpu = ours["device"] == "cpu"
        variants = variants or VARIANTS["cpu" if on_cpu else "gpu"]
        # A process reports one peak of host memory, so on a CPU each variant gets its own.
        for group in [[variant] for variant in variants] if on_cpu else [variants]:
            command = [peer_python(), str(ROOT / "benchmarks/peer.py"), str(job), *group]
            subprocess.run(command, check=False, env=os.environ | _QUIET)
        for variant in variants:
            file = job.with_suffix(f".{variant}")
            result = json.loads(file.read_text()) if file.exists() else {"failed": "see above"}
            results[f"TRL {variant}"] = result
    return results


def seconds(result: dict[str, Any]) -> float:
    return statistics.mean(result["seconds"][WARM_UP:])


def table(results: Results) -> str:
    ours = results["jaxllm"]
    lines = [
        ours["plan"],
        " " * 22
        + "s/update  examples/s  jaxllm is   MFU  peak GiB  start-up s  first loss  last loss",
    ]
    for name, result in results.items():
        if "failed" in result:
            lines.append(f"{name:22}failed: {result['failed']}")
            continue
        each = seconds(result)
        flops = [line["mfu"] * line["step_seconds"] for line in result.get("lines", [])[WARM_UP:]]
        mfu = f"{statistics.mean(flops) / each:.0%}" if flops else ""
        start_up = result["start_up"] + max(0, sum(result["seconds"][:WARM_UP]) - WARM_UP * each)
        lines.append(
            f"{name:22}{each:8.3f}{len(ours['batches'][0]) / each:12.2f}"
            f"{each / seconds(ours):10.2f}x{mfu:>6}{result['peak_bytes'] / 2**30:10.1f}"
            f"{start_up:12.0f}{result['losses'][0]:12.5f}{result['losses'][-1]:11.5f}"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--updates", type=int, default=6)
    parser.add_argument("--variants", nargs="+", default=(), help="see peer.py")
    own, flags = parser.parse_known_args()
    print(table(compare(flags, own.updates, own.variants)))


if __name__ == "__main__":
    main()
