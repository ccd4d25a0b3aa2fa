"""A Hugging Face checkpoint on disk, and loading it straight into shards."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from safetensors import SafetensorError, safe_open

from jaxllm.errors import UserError
from jaxllm.files import digest_of, file_digest
from jaxllm.model import hub
from jaxllm.model.architecture import read_architecture
from jaxllm.model.decoder import Decoder
from jaxllm.model.weights import Weight, named_values

log = logging.getLogger(__name__)

_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
_READABLE = ("F32", "BF16", "F16")


def _override(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merges one level deep. RoPE settings go to the spelling that transformers prefers."""
    merged = config | {
        key: (config.get(key) or {}) | value if isinstance(value, dict) else value
        for key, value in overrides.items()
    }
    if overrides.keys() & {"rope_parameters", "rope_scaling", "rope_theta"}:
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        for key, value in overrides.items():
            if key == "rope_theta":
                rope = rope | {key: value}
            elif key in ("rope_parameters", "rope_scaling"):
                rope = rope | (value or {"rope_type": "default"})
        merged |= {"rope_parameters": rope, "rope_scaling": None}
    return merged


class Pretrained:
    """Reads config.json at once. Weights are fetched and checked by `open_weights`."""

    def __init__(self, path: str, setting: str, overrides: Mapping[str, Any] = {}) -> None:
        self._path, self._setting = path, setting
        self.folder = hub.locate(path, setting)
        self.config = _override(hub.read_json(self.folder / "config.json"), overrides)
        self.arch = read_architecture(self.config)
        self._files: dict[str, Path] = {}  # by tensor

    def open_weights(self) -> None:
        """Checks every tensor's presence, type and shape, from the files' headers."""
        folder = hub.locate(self._path, self._setting, weights=True)
        single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        if single.exists():
            files = {single}
        elif index.exists():
            files = {folder / name for name in hub.read_json(index)["weight_map"].values()}
        else:
            raise UserError(f"{self._path} has no model.safetensors, and no index of its shards.")
        found = {}
        for path in sorted(files):
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118
                        tensor = file.get_slice(name)
                        found[name] = tensor.get_dtype(), tuple(tensor.get_shape())
                        self._files[name] = path
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is missing or damaged: {error}") from None

        if self.arch.tied and {_EMBEDDING, _OUTPUT} <= found.keys():
            if np.array_equal(self._read(_EMBEDDING), self._read(_OUTPUT)):
                del found[_OUTPUT]
            else:  # as transformers does
                log.warning(f"{self._path} claims a tied head but has its own; it stays untied.")
                self.arch = dataclasses.replace(self.arch, tied=False)

        for weight in named_values(Decoder(self.arch, lambda _: 0)):
            for name in weight.tensor_names:
                if name not in found:
                    raise UserError(f"{self._path} lacks the tensor {name}.")
                dtype, shape = found.pop(name)
                if dtype not in _READABLE or shape != weight.shape[weight.stacked :]:
                    raise UserError(
                        f"{self._path}: {name} is {dtype} {shape}, but config.json implies floats "
                        f"of shape {weight.shape[weight.stacked :]}."
                    )
        if unused := [name for name in found if not name.endswith("rotary_emb.inv_freq")]:
            log.warning(f"{self._path}: config.json has no use for {', '.join(unused[:3])}.")

    def digest(self, cache_dir: Path) -> str:
        """Changes whenever the weights do."""
        files = [file_digest(path, cache_dir) for path in sorted(set(self._files.values()))]
        return digest_of(files)

    def _read(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> np.ndarray:
        with safe_open(self._files[name], "numpy") as file:
            whole = all(part == slice(None) for part in index)
            return file.get_tensor(name) if whole else file.get_slice(name)[index]

    def _shard(self, weight: Weight, dtype: np.dtype, index: tuple[slice, ...]) -> np.ndarray:
        shape = [len(range(size)[part]) for size, part in zip(weight.shape, index, strict=True)]
        shard = np.empty(shape, dtype)
        layers = shard if weight.stacked else shard[None]

        def fill(layer: np.ndarray, name: str) -> None:
            layer[...] = self._read(name, index[weight.stacked :])

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(fill, layers, weight.tensor_names))
        return shard

    def load(self, mesh: Mesh, dtype: np.dtype) -> Decoder:
        """The host holds one weight's shards at a time."""

        def read(weight: Weight) -> jax.Array:
            sharding = NamedSharding(mesh, weight.spec)
            shard = functools.partial(self._shard, weight, dtype)
            return jax.make_array_from_callback(weight.shape, sharding, shard).block_until_ready()

        return Decoder(self.arch, read)
