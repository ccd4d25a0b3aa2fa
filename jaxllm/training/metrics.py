"""Where metrics go: metrics.jsonl, the progress bar and, if a project is named, wandb."""

import functools
import json
import logging
import math
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from jaxllm.errors import UserError
from jaxllm.files import write_text

log = logging.getLogger(__name__)

# Dense bfloat16 operations a second, by a part of the device's name; the first match counts.
_PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "A100": 312e12,
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5": 459e12,
    "TPU v6 lite": 918e12,
}


@functools.cache
def peak_flops(device: jax.Device, dtype: jnp.dtype) -> float:
    """The maker's figure where we know it, and otherwise the rate of a large matrix product."""
    for name, flops in _PEAK_FLOPS.items():
        if name in device.device_kind:
            return flops
    size = 1024 if device.platform == "cpu" else 8192
    matrix = jnp.ones((size, size), dtype, device=device)

    def seconds() -> float:
        start = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        return time.perf_counter() - start

    sharers = jax.local_device_count() if device.platform == "cpu" else 1
    return 2 * size**3 / min(seconds() for _ in range(5)) / sharers


def start_wandb(settings: dict[str, str], run_id: str, folder: Path, config: dict[str, Any]) -> Any:
    """Returns None unless a project is named. A resumed run keeps its id."""
    if not settings["project"]:
        return None
    import wandb

    named = {key: value for key, value in settings.items() if value}
    try:
        run = wandb.init(id=run_id, resume="allow", dir=folder, config=config, **named)  # type: ignore[arg-type]
    except wandb.Error as error:
        raise UserError(
            f"wandb did not start: {error} Unset wandb.project to go without."
        ) from None
    # wandb drops values at steps that it has seen, so ours is an ordinary metric used as the axis.
    run.define_metric("*", step_metric="step")
    return run


def _panel(key: str) -> str:
    """wandb groups its charts by what precedes a slash."""
    return (
        key
        if key == "step"
        else key.replace("_", "/", 1)
        if key.startswith("eval_")
        else f"train/{key}"
    )


class Metrics:
    """On opening, forgets lines past update `done`: those updates are about to run again."""

    def __init__(self, path: Path, done: int, steps: int, wandb_run: Any = None) -> None:
        lines = path.read_text().splitlines(keepends=True) if done and path.exists() else []
        kept = [line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= done]
        write_text(path, "".join(kept))
        self._file = path.open("a", buffering=1)
        self._wandb = wandb_run
        self._span = done, steps

    @functools.cached_property
    def _bar(self) -> tqdm:
        """Appears with the first update, so that compilation does not count as time left."""
        done, steps = self._span
        interval = 0.1 if sys.stderr.isatty() else 10
        return tqdm(
            None,
            "Training",
            steps,
            initial=done + 1,
            unit="update",
            dynamic_ncols=True,
            mininterval=interval,
        )

    def write(self, line: dict[str, Any]) -> None:
        valid = {key: value if math.isfinite(value) else None for key, value in line.items()}
        self._file.write(json.dumps(valid) + "\n")
        if self._wandb:
            self._wandb.log({_panel(key): value for key, value in line.items()})
        if "loss" in line:
            shown = "loss {loss:.4f}, {tokens_per_second:,.0f} tokens/s, MFU {mfu:.0%}"
            if "reward_accuracy" in line:
                shown += ", accuracy {reward_accuracy:.0%}"
            self._bar.set_postfix_str(shown.format(**line), refresh=self._bar.n == line["step"])
            self._bar.update(line["step"] - self._bar.n)

    def close(self) -> None:
        if "_bar" in vars(self):
            self._bar.close()
        self._file.close()
        if self._wandb:
            self._wandb.finish(exit_code=int(sys.exception() is not None))
