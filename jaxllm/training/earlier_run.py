"""Opens whatever a user may name as a model: a checkpoint, an adapter, or a run of ours."""

import contextlib
import functools
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm.errors import UserError
from jaxllm.files import digest_of
from jaxllm.model import export, hub, peft
from jaxllm.model.pretrained import Pretrained, RandomWeights
from jaxllm.model.tensors import Tensors
from jaxllm.storage import Folder
from jaxllm.training.best import STEP
from jaxllm.training.checkpoints import Checkpoint, complete_steps
from jaxllm.training.metrics import FILE, SCORES_FILE, read_lines
from jaxllm.training.run_dir import MODEL_FILES, read_record


class Run:
    """One checkpoint of a run. A run folder stands for its newest."""

    def __init__(self, folder: Folder, run_id: str, step: str) -> None:
        self.folder, self._id, self.description = folder, run_id, folder.local / MODEL_FILES
        folder.pull(MODEL_FILES)
        self._steps = complete_steps(folder.address("checkpoints"))
        if step == "best" and not self.best:
            raise UserError(
                f"{folder} has no best checkpoint. A run keeps one if checkpoint.best is set, from "
                "its first evaluation after an update."
            )
        self.step = self.best if step == "best" else int(step or max(self._steps, default=0))

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        self.folder.pull("config.json")
        return hub.read_json(self.folder.local / "config.json")

    @functools.cached_property
    def best(self) -> int:
        """0 if there is none."""
        named = (line.get(STEP) for line in reversed(read_lines(self.folder, FILE)))
        return next((step for step in named if step in self._steps), 0)

    def keep_scores(self, line: dict[str, Any]) -> None:
        """For the report. The folder may be someone else's to write, and then it goes without."""
        if not self.folder.remote:
            with contextlib.suppress(OSError), (self.folder.local / SCORES_FILE).open("a") as file:
                file.write(json.dumps(line) + "\n")

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        if self.step not in self._steps:
            raise UserError(
                f"{self.folder} has no such complete checkpoint, but {self._steps[-9:] or 'none'}."
            )
        return Checkpoint(self.folder.address("checkpoints"), self.step)

    def moments(self) -> peft.Moments:
        return self.checkpoint.moments()

    def digest(self, cache_dir: Path) -> str:
        return digest_of([self._id, self.step])


@functools.cache
def _copies() -> tempfile.TemporaryDirectory:
    """For the small files of runs in a bucket. It goes when the process ends."""
    return tempfile.TemporaryDirectory()


def find_run(path: str) -> Run | None:
    """If `path` is a run folder, or one of its checkpoints."""
    step = ""
    if found := re.fullmatch(r"(|.*/)checkpoints/(\d+|best)/*", path):
        path, step = found[1] or ".", found[2]
    folder = Folder(path, Path(_copies().name)) if path.startswith("gs://") else Folder(path)
    record = read_record(folder) if folder.local.is_dir() or path.startswith("gs://") else None
    if folder.remote and not record:
        raise UserError(f"{path} holds no run. In a bucket, only a run or its checkpoint serves.")
    return record and Run(folder, record["id"], step)  # type: ignore[return-value]


class _FullRun(Pretrained):
    lasting = False

    def __init__(self, run: Run, setting: str, overrides: Mapping[str, Any]) -> None:
        super().__init__(str(run.description), setting, overrides)
        self._run, self.moments = run, run.moments
        self._path = self.address = run.folder.address(f"checkpoints/{run.step}")

    def _find_tensors(self) -> Tensors:
        return self._run.checkpoint.tensors()

    def _base_digest(self, cache_dir: Path) -> str:
        return self._run.digest(cache_dir)


def _find_adapter(path: str, setting: str) -> peft.Adapter | None:
    run = find_run(path)
    folder = run.description if run else hub.locate(path, setting)
    if not (folder / peft.CONFIG).exists():
        return None
    if not run:
        return peft.read(path, folder)
    tensors = run.checkpoint.tensors()
    return peft.Adapter(
        path, folder, *peft.read_config(folder, tensors), tensors, run.digest, run.moments
    )


def keep_base(model: Pretrained, folder: Path) -> None:
    """Adapters need their base for good, and another run may delete its checkpoint any time."""
    if not folder.exists():
        whole = open_model(model.address, "model.path")
        whole.open_weights()
        export.export(folder, whole.folder, whole.tensors, np.dtype("float32"))
    model.address = str(folder.resolve())


def open_model(
    path: str,
    setting: str,
    overrides: Mapping[str, Any] = {},
    adapter_path: str = "",
    random_seed: int | None = None,
) -> Pretrained:
    """An adapter at `path` names its own base. One at `adapter_path` has `path` as its base."""
    adapter = _find_adapter(path, setting)
    if adapter_path:
        if adapter or not (adapter := _find_adapter(adapter_path, "The adapter")):
            raise UserError(f"{adapter_path} must be an adapter, and {path} a model without one.")
    elif adapter and not hub.weight_entry(adapter.folder):
        path, setting = (
            adapter.base.path,
            f"{setting}: the adapter's base (if it has moved, see model.adapter, or --base)",
        )
        if not path:
            raise UserError(f"{setting} is not named in {adapter.folder / peft.CONFIG}.")
    overrides = {**(adapter.base.overrides if adapter else {}), **overrides}
    run = find_run(path)
    if random_seed is not None:
        return RandomWeights(str(run.description) if run else path, setting, overrides, random_seed)
    model = _FullRun(run, setting, overrides) if run else Pretrained(path, setting, overrides)
    if adapter:
        model.attach(adapter)
    return model
