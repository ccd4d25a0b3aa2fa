"""Named tensors on disk: checking them against a decoder, and loading them straight into shards."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from safetensors import SafetensorError, safe_open

from jaxllm import torch_files
from jaxllm.errors import UserError
from jaxllm.files import refuse_pointer
from jaxllm.model import nf4
from jaxllm.model.weights import Maker, Weight

FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_TYPES = FLOATS | {"F64": "float64", "U8": "uint8"}
WHOLE = (slice(None),)

type Index = tuple[slice, ...]


@dataclass(frozen=True)
class Lazy:
    """Like a mapped array, it is read, or worked out, when sliced."""

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[Index], Any]

    def __getitem__(self, index: Index) -> Any:
        return self.read(index)


@dataclass(frozen=True)
class Coded(Lazy):
    """A matrix that is stored as NF4. Slicing decodes it."""

    kind: nf4.Nf4
    packed: Callable[[], nf4.Packed]


type Tensor = Lazy | np.ndarray
type Tensors = Mapping[str, Tensor]


def coded(shape: tuple[int, ...], kind: nf4.Nf4, packed: Callable[[], nf4.Packed]) -> Coded:
    def read(index: Index) -> np.ndarray:
        return np.asarray(nf4.dequantise(packed(), shape, jnp.float32))[index]

    return Coded("float32", shape, read, kind, packed)


def as_nf4(tensor: Tensor, kind: nf4.Nf4) -> Coded:
    if isinstance(tensor, Coded) and tensor.kind == kind:
        return tensor
    return coded(tensor.shape, kind, lambda: nf4.quantise(tensor[WHOLE], kind))


def _stored(path: Path, data_start: int, entry: Mapping[str, Any]) -> Lazy:
    dtype, shape = _TYPES.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"])
    start = data_start + entry["data_offsets"][0]
    return Lazy(dtype, shape, lambda at: np.asarray(np.memmap(path, dtype, "r", start, shape)[at]))


def _safetensors(path: Path) -> dict[str, Tensor]:
    """The library checks the file. It would copy each tensor once more, so we map them."""
    try:
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            return {name: _stored(path, file.tell(), header[name]) for name in checked.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is damaged: {error}") from None


def in_file(path: Path) -> dict[str, Tensor]:
    if not path.exists():
        raise UserError(f"{path} is missing.")
    refuse_pointer(path)
    if path.suffix == ".safetensors":
        return _safetensors(path)
    stored = torch_files.load(path)
    if not (isinstance(stored, dict) and all(isinstance(x, np.ndarray) for x in stored.values())):
        raise UserError(
            f"{path} holds no named tensors, or is in the format from before PyTorch 1.6."
        )
    return {str(name): tensor for name, tensor in stored.items()}


def check(tensors: Tensors, weights: Iterable[Weight], owner: str) -> list[str]:
    """Checks each weight's presence, type and shape. Returns the names of the other tensors."""
    others = dict(tensors)
    for weight in weights:
        expected = weight.shape[weight.stacked :]
        for name in dict.fromkeys(weight.tensor_names):
            if (tensor := others.pop(name, None)) is None:
                alike = (
                    f", but has {key}" for key in others if key.endswith(name.partition(".")[2])
                )
                raise UserError(f"{owner} lacks the tensor {name}{next(alike, '')}.")
            if "float" not in str(tensor.dtype) or tensor.shape != expected:
                raise UserError(
                    f"{owner}: {name} is {tensor.dtype} {tensor.shape}, but the config implies "
                    f"floats of shape {expected}."
                )
    return list(others)


def _shard(tensors: Tensors, weight: Weight, dtype: np.dtype, index: Index) -> np.ndarray:
    shape = [len(range(size)[part]) for size, part in zip(weight.shape, index, strict=True)]
    shard = np.empty(shape, dtype)

    def fill(layer: np.ndarray, name: str) -> None:
        layer[...] = tensors[name][index[weight.stacked :]]

    with ThreadPoolExecutor(8) as pool:
        names = weight.tensor_names[index[0] if weight.stacked else slice(None)]
        list(pool.map(fill, shard if weight.stacked else shard[None], names))
    return shard


def _packed_layers(tensors: Tensors, weight: Weight, kind: nf4.Nf4) -> dict[str, np.ndarray]:
    """Every part of a projection, stacked. Few of its matrices are ever in memory uncoded."""
    names = weight.tensor_names
    forms = nf4.layout(tensors[names[0]].shape, kind)._asdict()  # type: ignore[arg-type]
    stacks = {part: np.empty((len(names), *f[0]), f[1]) for part, f in forms.items() if f}

    def fill(layer: int) -> None:
        packed = as_nf4(tensors[names[layer]], kind).packed()
        for part, stack in stacks.items():
            stack[layer] = getattr(packed, part)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(fill, range(len(names))))
    return stacks


def loader(
    tensors: Tensors, kind: nf4.Nf4 | None, mesh: Mesh, dtype: jnp.dtype, memory: str | None = None
) -> Maker:
    """A host reads its own devices' shards alone, and holds one weight's at a time."""
    parts: dict[str, np.ndarray] = {}

    def read(weight: Weight) -> jax.Array:
        shard: Callable = functools.partial(_shard, tensors, weight, weight.stored_as(dtype))
        shard = functools.cache(shard)  # copies of a shard are read once
        if kind and weight.part:
            parts.update(parts or _packed_layers(tensors, weight, kind))
            shard = parts.pop(weight.part).__getitem__
        sharding = NamedSharding(mesh, weight.spec, memory_kind=memory)
        return jax.make_array_from_callback(weight.shape, sharding, shard).block_until_ready()

    return read
