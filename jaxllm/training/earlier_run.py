"""Another run's checkpoint, as the model to start from."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxllm.errors import UserError
from jaxllm.files import digest_of
from jaxllm.model.decoder import Decoder
from jaxllm.model.pretrained import Moments, Pretrained
from jaxllm.model.weights import abstract_weights
from jaxllm.training.checkpoints import Checkpoints
from jaxllm.training.run_dir import MODEL_FILES


def find_run(path: str) -> Path | None:
    """The run folder, if `path` is one or one of its checkpoints."""
    folder = Path(path).expanduser()
    folder = (
        folder.resolve().parents[1]
        if folder.name.isdigit() and folder.parent.name == "checkpoints"
        else folder
    )
    return folder if (folder / "run.json").is_file() else None


class EarlierRun(Pretrained):
    """A run folder stands for its newest checkpoint."""

    has_moments = True

    def __init__(self, run: Path, path: str, setting: str, overrides: Mapping[str, Any]) -> None:
        super().__init__(str(run / MODEL_FILES), setting, overrides)
        self._run = run
        self._checkpoints = Checkpoints(run / "checkpoints", read_only=True)
        name = Path(path).name
        self._step = (
            int(name)
            if not (Path(path).expanduser() / "run.json").exists()
            else self._checkpoints.latest
        )

    def open_weights(self) -> None:
        if self._step not in self._checkpoints.steps:
            raise UserError(f"{self._setting}: {self._run} has no such complete checkpoint.")

    def digest(self, cache_dir: Path) -> str:
        return digest_of([json.loads((self._run / "run.json").read_bytes())["id"], self._step])

    def load(self, mesh: Mesh, dtype: jnp.dtype) -> Decoder:
        like = Decoder(self.arch, abstract_weights(mesh, dtype))
        return self._checkpoints.read(self._step, {"model": like})["model"]

    def load_moments(self, mesh: Mesh) -> Moments:
        like = Decoder(self.arch, abstract_weights(mesh, jnp.dtype("float32")))
        parts = {"first_moment": like, "second_moment": like, "applied": 0}
        first, second, applied = self._checkpoints.read(self._step, parts).values()
        return Moments(first, second, int(applied))
