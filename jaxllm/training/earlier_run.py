"""Opens whatever a user may name as a model: a checkpoint, an adapter, or a run of ours."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxllm.errors import UserError
from jaxllm.files import digest_of
from jaxllm.model import hub, peft
from jaxllm.model.pretrained import Pretrained, RandomWeights
from jaxllm.model.tensors import Tensors
from jaxllm.training.checkpoints import Checkpoints
from jaxllm.training.run_dir import MODEL_FILES


class Run:
    """One checkpoint of a run. A run folder stands for its newest."""

    def __init__(self, folder: Path, step: int | None) -> None:
        self.folder, self.description = folder, folder / MODEL_FILES
        self._checkpoints = Checkpoints(folder / "checkpoints", read_only=True)
        self.step = self._checkpoints.latest if step is None else step

    def tensors(self, field: str = "model") -> Tensors:
        if self.step not in self._checkpoints.steps:
            raise UserError(f"{self.folder} has no such complete checkpoint.")
        return self._checkpoints.tensors(self.step, field)

    def moments(self) -> peft.Moments:
        applied = self._checkpoints.read(self.step, {"applied": 0})["applied"]
        return self.tensors("first_moment"), self.tensors("second_moment"), int(applied)

    def digest(self, cache_dir: Path) -> str:
        return digest_of([json.loads((self.folder / "run.json").read_bytes())["id"], self.step])


def find_run(path: str) -> Run | None:
    """If `path` is a run folder, or one of its checkpoints."""
    folder, step = Path(path).expanduser(), None
    if folder.name.isdigit() and folder.parent.name == "checkpoints":
        folder, step = folder.resolve().parents[1], int(folder.name)
    return Run(folder, step) if (folder / "run.json").is_file() else None


class _FullRun(Pretrained):
    def __init__(self, run: Run, setting: str, overrides: Mapping[str, Any]) -> None:
        super().__init__(str(run.description), setting, overrides)
        self._run, self.moments = run, run.moments
        self._path = self.address = str(run.folder.resolve() / "checkpoints" / str(run.step))

    def _find_tensors(self) -> Tensors:
        return self._run.tensors()

    def _base_digest(self, cache_dir: Path) -> str:
        return self._run.digest(cache_dir)


def _find_adapter(path: str, setting: str) -> peft.Adapter | None:
    run = find_run(path)
    folder = run.description if run else hub.locate(path, setting)
    if not (folder / peft.CONFIG).exists():
        return None
    if not run:
        return peft.read(folder)
    tensors = run.tensors()
    return peft.Adapter(
        folder, *peft.read_config(folder, tensors), tensors, run.digest, run.moments
    )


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
    elif adapter and not any(adapter.folder.glob(hub.WEIGHT_FILES[0])):
        path, setting = adapter.base.path, f"{setting}: the adapter's base"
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
