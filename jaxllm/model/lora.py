"""Adapters as named tensors: their settings, their start, and merging them into a base."""

import functools
import zlib

import numpy as np

from jaxllm.errors import UserError
from jaxllm.model.architecture import Architecture, Lora
from jaxllm.model.decoder import weights_of
from jaxllm.model.tensors import WHOLE, Index, Lazy, Tensor, Tensors


def from_settings(
    arch: Architecture, rank: int, alpha: float, dropout: float, targets: str
) -> Lora | None:
    if not rank:
        return None
    known = {name: (name.split(".")[-1],) for name in (*arch.projections, *arch.matrices)}
    known["all-linear"] = tuple(arch.matrices)  # type: ignore[assignment]
    asked = [name.strip() for name in targets.split(",") if name.strip()] or [""]
    if wrong := [name for name in asked if name not in known]:
        raise UserError(f"lora.targets has {wrong[0]!r}; choose among {', '.join(arch.matrices)}.")
    names = sorted({name for key in asked for name in known[key]})
    most = max(min(arch.matrices[name]) for name in names)
    if rank > most:
        raise UserError(
            f"lora.rank is {rank}, but no matrix in lora.targets has a rank above {most}."
        )
    return Lora(rank, alpha, tuple(names), dropout)


def fresh(arch: Architecture, seed: int) -> dict[str, Tensor]:
    """As PEFT starts them: A is uniform on ±1/sqrt(inputs), and B is zero."""

    def read(name: str, shape: tuple[int, ...], index: Index) -> np.ndarray:
        bound = shape[1] ** -0.5 if ".lora_A." in name else 0
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        return rng.uniform(-bound, bound, shape)[index]

    return {
        name: Lazy("float32", weight.shape[1:], functools.partial(read, name, weight.shape[1:]))
        for weight in weights_of(arch)
        if weight.in_adapter
        for name in weight.tensor_names
    }


def merged(tensors: Tensors, scale: float) -> dict[str, Tensor]:
    """Adds each adapter to its matrix, in float32."""

    def read(matrix: Tensor, a: Tensor, b: Tensor, index: Index) -> np.ndarray:
        rows, columns = (*index, slice(None))[:2]
        change = scale * b[WHOLE][rows].astype(np.float32) @ a[WHOLE][:, columns].astype(np.float32)
        change += matrix[index]
        return change

    result = dict(tensors)
    for prefix in [name.split(".lora_A.")[0] for name in tensors if ".lora_A." in name]:
        matrix, a, b = (result.pop(f"{prefix}{p}.weight") for p in ("", ".lora_A", ".lora_B"))
        result[f"{prefix}.weight"] = Lazy(
            "float32", matrix.shape, functools.partial(read, matrix, a, b)
        )
    return result
