"""The weights that a run starts from."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxllm.errors import UserError
from jaxllm.files import digest_of, file_digest
from jaxllm.model import hub, olmo, tensors, torch_files
from jaxllm.model.architecture import read_architecture, resolve
from jaxllm.model.decoder import Decoder
from jaxllm.model.weights import random_weights

log = logging.getLogger(__name__)

_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


class Moments(NamedTuple):
    """Adam's state, from an earlier training."""

    first: Decoder
    second: Decoder
    applied: int


def _rope_override(rope: dict[str, Any], change: Any) -> dict[str, Any]:
    """A new type of scaling starts without the old one's parameters."""
    if not isinstance(change, dict | None):
        raise UserError("model.overrides: RoPE scaling must be an object, or null.")
    change = dict(change or {"rope_type": "default"})
    kind = change.pop("type", None) or change.get("rope_type", rope["rope_type"])
    if kind == "default" and change.keys() - {"rope_type", "rope_theta"}:
        raise UserError("model.overrides: the model has no RoPE scaling, so name a rope_type.")
    kept = rope if kind == rope["rope_type"] else {"rope_theta": rope["rope_theta"]}
    return kept | change | {"rope_type": kind}


def _override(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """RoPE settings, in any spelling, are merged into the one that transformers prefers."""
    if not overrides:
        return config
    resolved, merged = resolve(config), dict(config)
    rope = resolved.rope_parameters
    for key, value in overrides.items():
        if key in ("rope_theta", "rope_parameters", "rope_scaling"):
            rope = _rope_override(rope, {key: value} if key == "rope_theta" else value)
            merged |= {"rope_parameters": rope, "rope_scaling": None}
        elif hasattr(resolved, key):
            merged[key] = value
        else:
            raise UserError(f"model.overrides: a {config['model_type']} config has no {key}.")
    return merged


class Pretrained:
    """A Hugging Face checkpoint, or one of OLMo's trainer.

    The config is read at once. Weights are fetched and checked by `open_weights`.
    """

    has_moments = False

    def __init__(self, path: str, setting: str, overrides: Mapping[str, Any] = {}) -> None:
        self._path, self._setting = path, setting
        self.folder = folder = hub.locate(path, setting)
        if (folder / "config.yaml").exists() and not (folder / "config.json").exists():
            config = olmo.read_config(folder / "config.yaml")
        else:
            config = hub.read_json(folder / "config.json")
        self.config = _override(config, overrides)
        self.arch = read_architecture(self.config)

    def _find_tensors(self) -> tuple[list[Path], tensors.Tensors]:
        folder = hub.locate(self._path, self._setting, weights=True)
        single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        if single.exists():
            files = [single]
        elif index.exists():
            files = sorted({folder / name for name in hub.read_json(index)["weight_map"].values()})
        elif (original := folder / "model.pt").exists() and self.config["model_type"] == "olmo":
            return [original], olmo.renamed(torch_files.load(original), self.arch)
        else:
            raise UserError(f"{self._path} has no model.safetensors, and no index of its shards.")
        return files, {k: v for file in files for k, v in tensors.list_safetensors(file).items()}

    def open_weights(self) -> None:
        self._files, self._tensors = self._find_tensors()
        self.has_moments = (
            self.config["model_type"] == "olmo" and (self.folder / "optim.pt").exists()
        )
        embedding, output = (self._tensors.get(name) for name in (_EMBEDDING, _OUTPUT))
        both = self.arch.tied and embedding is not None and output is not None
        if both and not np.array_equal(embedding[(slice(None),)], output[(slice(None),)]):  # type: ignore[index]
            log.warning(f"{self._path} claims a tied head but has its own; it stays untied.")
            self.arch = dataclasses.replace(self.arch, tied=False)  # as transformers does
        others = tensors.check(self._tensors, self.arch, self._path)
        if unused := [name for name in others if not name.endswith(("inv_freq", _OUTPUT))]:
            log.warning(f"{self._path}: the config has no use for {', '.join(unused[:3])}.")

    def digest(self, cache_dir: Path) -> str:
        """Changes whenever the weights do."""
        return digest_of([file_digest(path, cache_dir) for path in self._files])

    def load(self, mesh: Mesh, dtype: jnp.dtype) -> Decoder:
        return tensors.load(self._tensors, self.arch, mesh, dtype)

    def load_moments(self, mesh: Mesh) -> Moments:
        path = self.folder / "optim.pt"
        *moments, applied = olmo.read_adam(path, self.arch)
        for moment in moments:
            tensors.check(moment, self.arch, str(path))
        first, second = (tensors.load(m, self.arch, mesh, jnp.dtype("float32")) for m in moments)
        return Moments(first, second, applied)


class RandomWeights(Pretrained):
    """Another model's config and tokenizer, without its weights."""

    def __init__(self, shape_of: Pretrained, seed: int) -> None:
        self.folder, self.config, self.arch = shape_of.folder, shape_of.config, shape_of.arch
        self._draw = seed, resolve(self.config).initializer_range

    def open_weights(self) -> None:
        pass

    def digest(self, cache_dir: Path) -> str:
        return digest_of(["random", self._draw])

    def load(self, mesh: Mesh, dtype: jnp.dtype) -> Decoder:
        return Decoder(self.arch, random_weights(mesh, dtype, *self._draw))
