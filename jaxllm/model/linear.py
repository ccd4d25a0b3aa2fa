"""A projection of every layer: a matrix or its NF4 codes, and perhaps a LoRA adapter."""

import zlib
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, UInt32

from jaxllm.model import nf4
from jaxllm.model.architecture import Architecture
from jaxllm.model.weights import Maker, Weight, fsdp_axis, parameter
from jaxllm.ops import noise
from jaxllm.ops.matmul import matmul, whole
from jaxllm.parallel import collectives


class Mode(NamedTuple):
    """What only the pass that learns may have."""

    keys: UInt32[Array, " T"] | None = None  # they seed the tokens' dropout
    fp8: bool = False


def named(x: Array, name: str) -> Array:
    """A recomputation policy can keep `x` by this name."""
    # Without the barrier, XLA on GPU runs a product twice: once to keep it, and once to use it.
    return checkpoint_name(lax.optimization_barrier(x), name)


class Quantised(nnx.Module):
    """The codes are split like the matrix. The scales, a byte a block, are on every device."""

    def __init__(self, make: Maker, dense: Weight, kind: nf4.Nf4) -> None:
        layers, rows, columns = dense.shape
        self.shape = rows, columns
        self.parts: nnx.List[nnx.Param] = nnx.List()
        for part, form in nf4.layout(self.shape, kind)._asdict().items():
            if form:
                axes = dense.axes if part == "codes" else ("layers", "vector")
                weight = dense._replace(
                    shape=(layers, *form[0]), axes=axes, part=part, dtype=form[1]
                )
                self.parts.append(nnx.Param(make(weight), weight=weight))

    def __call__(self, dtype: jnp.dtype) -> Float[Array, "out in"]:
        codes, *scales = (part[...] for part in self.parts)
        codes = whole(codes, fsdp_axis(self.parts[0]), codes.dtype)
        sizes = len(codes), 2 * codes.shape[1]
        corner = tuple(
            collectives.first_id(size) if size < full else 0
            for size, full in zip(sizes, self.shape, strict=True)
        )
        return nf4.dequantise(nf4.Packed(codes, *scales), self.shape, dtype, corner)


class Adapter(nnx.Module):
    """(alpha / rank) * dropout(x) @ a.T @ b.T. FSDP leaves it whole, so it needs no collective."""

    def __init__(self, make: Maker, arch: Architecture, dense: Weight) -> None:
        assert arch.lora
        axes = ("vector" if axis == "width" else axis for axis in dense.axes)
        layers, (_, outputs, inputs) = arch.layer_axis, zip(axes, dense.shape, strict=True)
        prefix, rank = dense.name.removesuffix(".weight"), ("vector", arch.lora.rank)
        self.a = parameter(make, f"{prefix}.lora_A.weight", layers, rank, inputs)
        self.b = parameter(make, f"{prefix}.lora_B.weight", layers, outputs, rank)
        self.scale, self.dropout = arch.lora.scale, arch.lora.dropout
        self.salt, self.split = zlib.crc32(prefix.encode()), inputs[0] != "vector"

    def __call__(
        self, x: Float[Array, "T in"], keys: UInt32[Array, " T"] | None
    ) -> Float[Array, "T out"]:
        scale, size = self.scale, x.shape[1]
        if keys is not None:
            features = jnp.arange(size) + (collectives.first_id(size) if self.split else 0)
            draws = noise.fold(noise.fold(keys, self.salt)[:, None], features)
            x = jnp.where(noise.chance(draws, self.dropout), 0, x)
            scale /= 1 - self.dropout
        low = named(matmul(x, self.a[...], None), "projections")
        return matmul((low * jnp.float32(scale)).astype(x.dtype), self.b[...], None)


class Linear(nnx.Module):
    """One that writes the width sums over the tensor group."""

    def __init__(self, make: Maker, arch: Architecture, name: str) -> None:
        (outputs, inputs), layers = arch.projections[name], arch.layer_axis
        prefix, module = f"model.layers.*.{name}", name.split(".")[-1]
        dense = Weight.of(f"{prefix}.weight", layers, outputs, inputs)
        self.writes_width = outputs[0] == "width"
        self.matrix = None if arch.nf4 else nnx.Param(make(dense), weight=dense)
        self.quantised = Quantised(make, dense, arch.nf4) if arch.nf4 else None
        adapted = arch.lora and module in arch.lora.targets
        self.adapter = Adapter(make, arch, dense) if adapted else None
        bias_axis = ("vector", outputs[1]) if self.writes_width else outputs
        biased = module in arch.biased
        self.bias = parameter(make, f"{prefix}.bias", layers, bias_axis) if biased else None

    def __call__(
        self, x: Float[Array, "T in"], mode: Mode, name: str = ""
    ) -> Float[Array, "T out"]:
        """Recomputation can keep the result by `name`."""
        if self.quantised:
            y = matmul(x, self.quantised(x.dtype), None, mode.fp8)
        else:
            assert self.matrix is not None
            y = matmul(x, self.matrix[...], fsdp_axis(self.matrix), mode.fp8)
        if self.adapter:
            y += self.adapter(x, mode.keys)
        if name:
            y = named(y, name)
        if self.writes_width:
            y = collectives.scatter_sequence(y)
        return y if self.bias is None else (y + self.bias[...]).astype(x.dtype)
