"""Where metrics go: metrics.jsonl, the progress bar and, if a project is named, wandb."""

import contextlib
import functools
import json
import math
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from jaxllm import progress
from jaxllm.errors import UserError
from jaxllm.files import write_text
from jaxllm.parallel.hardware import Hardware
from jaxllm.storage import Folder
from jaxllm.training.wandb_log import WandbLog

FILE, SAMPLES_FILE, SCORES_FILE = FILES = "metrics.jsonl", "samples.jsonl", "scores.jsonl"
_PUSH_SECONDS = 60  # between uploads of metrics.jsonl to a bucket


@functools.cache
def peak_flops(hardware: Hardware, dtype: jnp.dtype) -> float:
    """The maker's figure where we know it, and otherwise the rate of a large matrix product."""
    if hardware.flops:
        return hardware.flops
    size = 1024 if hardware.platform == "cpu" else 8192
    matrix = jnp.ones((size, size), dtype)

    def seconds() -> float:
        start = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        return time.perf_counter() - start

    sharers = jax.local_device_count() if hardware.platform == "cpu" else 1
    return 2 * size**3 / min(seconds() for _ in range(5)) / sharers


def read_lines(folder: Folder, name: str) -> list[dict[str, Any]]:
    """Leaves out a last line that is not whole."""
    folder.pull(name)
    path = folder.local / name
    texts = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        return [json.loads(text) for text in texts if text.strip()]
    except ValueError as error:
        raise UserError(f"{folder}/{name} has a damaged line: {error}.") from None


def is_evaluation(line: dict[str, Any]) -> bool:
    return any(key.startswith("eval_") for key in line)


def _keep_until(folder: Folder, name: str, step: int) -> list[dict[str, Any]]:
    lines = [line for line in read_lines(folder, name) if line["step"] <= step]
    write_text(folder.local / name, "".join(json.dumps(line) + "\n" for line in lines))
    return lines


class Metrics:
    """On opening, forgets lines past update `done`: those updates are about to run again.

    Hosts other than the leader have no folder, and record nothing.
    """

    def __init__(
        self, folder: Folder | None, done: int, steps: int, wandb: WandbLog | None = None
    ) -> None:
        self._folder, self._file, self._pushed = folder, None, time.monotonic()
        self._bar: tqdm | None = None
        self.evaluations: list[dict[str, Any]] = []  # those of earlier jobs
        if folder:
            lines = _keep_until(folder, FILE, done or -1)
            self.evaluations = list(filter(is_evaluation, lines))
            folder.pull(SAMPLES_FILE)
            if (folder.local / SAMPLES_FILE).exists():
                _keep_until(
                    folder, SAMPLES_FILE, max((x["step"] for x in self.evaluations), default=-1)
                )
            self._file = (folder.local / FILE).open("a", buffering=1)
        self._wandb = wandb
        self._steps = steps

    def push(self) -> None:
        if self._folder:
            self._folder.push(SAMPLES_FILE)
            self._folder.push(FILE)
        self._pushed = time.monotonic()

    def write_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        """Before the line of their evaluation, without which a resumed run forgets them."""
        if not (self._folder and samples):
            return
        with (self._folder.local / SAMPLES_FILE).open("a") as file:
            file.writelines(json.dumps({"step": step} | sample) + "\n" for sample in samples)
        if self._wandb:
            self._wandb.write_samples(step, samples)

    def write(self, line: dict[str, Any]) -> None:
        if not self._file:
            return
        valid = {key: value if math.isfinite(value) else None for key, value in line.items()}
        self._file.write(json.dumps(valid) + "\n")
        if time.monotonic() > self._pushed + _PUSH_SECONDS:
            with contextlib.suppress(UserError):  # the next checkpoint insists
                self.push()
        if self._wandb:
            self._wandb.write(line)
        if "loss" in line:
            shown = "loss {loss:.4f}, norm {grad_norm:.3g}, {tokens_per_second:,.0f} tokens/s"
            shown += ", accuracy {reward_accuracy:.0%}" * ("reward_accuracy" in line)
            shown += ", MFU {mfu:.0%}"
            self._show(line["step"], shown.format(**line))

    def _show(self, step: int, text: str) -> None:
        """The bar starts with the first update, so that compilation is no part of its estimate."""
        if self._bar is None:
            options = {"initial": step, "postfix": text, "delay": 0, "leave": True}
            self._bar = progress.bar(None, "Training", self._steps, "update", **options)
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update(step - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._file:
            self._file.close()
        if self._wandb:
            self._wandb.close(failed=sys.exception() is not None)
        self.push()
