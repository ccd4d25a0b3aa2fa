"""Reads a pickle or what `torch.save` wrote, without PyTorch and without running its code."""

import collections
import pickle
import struct
import zipfile
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from jaxllm.errors import UserError


def _tensor(storage: np.ndarray, offset: int, shape: tuple, strides: tuple, *_: Any) -> np.ndarray:
    """NumPy refuses a view that would reach outside its storage."""
    size = storage.itemsize
    steps = [size * stride for stride in strides]
    return np.ndarray(shape, storage.dtype, storage.view(np.uint8), size * offset, steps)


_STORAGES: dict[str, Any] = {"Float": "float32", "Double": "float64", "Half": "float16"}
_STORAGES |= {
    "BFloat16": ml_dtypes.bfloat16,
    "Long": "int64",
    "Int": "int32",
    "Byte": "uint8",
    "Bool": "bool",
}
_FUNCTIONS = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
}
_CONTAINERS = {
    **{f"collections.{k.__name__}": k for k in (collections.OrderedDict, collections.defaultdict)},
    **{
        f"{module}.{kind.__name__}": kind
        for module in ("builtins", "__builtin__")
        for kind in (set, frozenset, list, dict)
    },
}


class _Unpickler(pickle.Unpickler):
    """Builds plain containers, and arrays that are views of the mapped file."""

    def __init__(self, path: Path, file: IO[bytes], archive: Any = None) -> None:
        super().__init__(file)
        self._path, self._archive, self._root = path, archive, file.name.removesuffix("data.pkl")
        self._bytes = np.asarray(np.memmap(path, np.uint8, "r"))

    def find_class(self, module: str, name: str) -> Any:
        if container := _CONTAINERS.get(f"{module}.{name}"):
            return container
        if module == "torch" and name.removesuffix("Storage") in _STORAGES:
            return _STORAGES[name.removesuffix("Storage")]
        if function := _FUNCTIONS.get(f"{module}.{name}"):
            return lambda *args: function(*args)  # a copy: a pickle can alter what it is given
        raise UserError(
            f"{self._path} holds {module}.{name}; only tensors and plain data are read."
        )

    def persistent_load(self, saved: Any) -> np.ndarray:
        _, dtype, key, *_ = saved
        entry = self._archive.getinfo(f"{self._root}data/{key}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise UserError(f"{self._path} was compressed after PyTorch wrote it.")
        # A zip entry's data follows a header of 30 bytes, which ends with two further lengths.
        start = entry.header_offset + 30
        start += sum(struct.unpack("<HH", self._bytes[start - 4 : start].tobytes()))
        return self._bytes[start : start + entry.file_size].view(dtype)


def load(path: Path) -> Any:
    try:
        if not zipfile.is_zipfile(path):
            with path.open("rb") as file:
                return _Unpickler(path, file).load()
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return _Unpickler(path, archive.open(name), archive).load()
    except (UserError, FileNotFoundError):
        raise
    except Exception as error:  # a damaged pickle or archive can raise nearly anything
        raise UserError(f"{path} is damaged, or not from PyTorch 1.6 or later: {error}") from None
