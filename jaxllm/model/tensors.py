"""Named tensors on disk: checking them against a decoder, and loading them straight into shards."""

import functools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from safetensors import SafetensorError, safe_open

from jaxllm.errors import UserError
from jaxllm.model.architecture import Architecture
from jaxllm.model.decoder import Decoder
from jaxllm.model.weights import Weight, named_values

_FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


@dataclass(frozen=True)
class Stored:
    """A tensor in a safetensors file. Like a mapped array, it is read when sliced."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        with safe_open(self.path, "numpy") as file:
            whole = all(part == slice(None) for part in index)
            return file.get_tensor(self.name) if whole else file.get_slice(self.name)[index]


type Tensors = Mapping[str, Stored | np.ndarray]


def list_safetensors(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: Stored(
                    path, name, _FLOATS.get(s.get_dtype(), s.get_dtype()), tuple(s.get_shape())
                )
                for name, s in slices.items()
            }
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from None


def check(tensors: Tensors, arch: Architecture, owner: str) -> list[str]:
    """Checks each weight's presence, type and shape. Returns the names of the other tensors."""
    others = dict(tensors)
    for weight in named_values(Decoder(arch, lambda _: 0)):
        expected = weight.shape[weight.stacked :]
        for name in weight.tensor_names:
            if (tensor := others.pop(name, None)) is None:
                raise UserError(f"{owner} lacks the tensor {name}.")
            if str(tensor.dtype) not in _FLOATS.values() or tensor.shape != expected:
                raise UserError(
                    f"{owner}: {name} is {tensor.dtype} {tensor.shape}, but the config implies "
                    f"floats of shape {expected}."
                )
    return list(others)


def _shard(
    tensors: Tensors, weight: Weight, dtype: np.dtype, index: tuple[slice, ...]
) -> np.ndarray:
    shape = [len(range(size)[part]) for size, part in zip(weight.shape, index, strict=True)]
    shard = np.empty(shape, dtype)

    def fill(layer: np.ndarray, name: str) -> None:
        layer[...] = tensors[name][index[weight.stacked :]]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fill, shard if weight.stacked else shard[None], weight.tensor_names))
    return shard


def load(tensors: Tensors, arch: Architecture, mesh: Mesh, dtype: jnp.dtype) -> Decoder:
    """The host holds one weight's shards at a time."""

    def read(weight: Weight) -> jax.Array:
        shard = functools.partial(_shard, tensors, weight, weight.stored_as(dtype))
        sharding = NamedSharding(mesh, weight.spec)
        return jax.make_array_from_callback(weight.shape, sharding, shard).block_until_ready()

    return Decoder(arch, read)
