"""Checkpoints that bitsandbytes has quantised."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm.errors import UserError
from jaxllm.model import nf4
from jaxllm.model.tensors import WHOLE, Coded, Tensor, Tensors, coded

_STATE = ".quant_state.bitsandbytes__nf4"
_PARTS = {"scales": "absmax", "group_scales": "nested_absmax", "scale_codes": "nested_quant_map"}


def declared(config: Mapping[str, Any]) -> nf4.Nf4 | None:
    """What config.json says. The block size, and any matrix left out, show only in the tensors."""
    settings = config.get("quantization_config")
    if not settings:
        return None
    if not (settings.get("load_in_4bit") and settings.get("bnb_4bit_quant_type") == "nf4"):
        raise UserError("Quantised checkpoints must be bitsandbytes' NF4; use the 16-bit original.")
    return nf4.Nf4(double=bool(settings.get("bnb_4bit_use_double_quant")))


def _matrix(name: str, stored: dict[str, Tensor]) -> Coded:
    """Takes the matrix's tensors out of `stored`."""
    state = json.loads(stored.pop(name + _STATE)[WHOLE].tobytes())
    shape, kind = tuple(state["shape"]), nf4.Nf4(state["blocksize"], "nested_offset" in state)
    if not np.array_equal(stored.pop(f"{name}.quant_map")[WHOLE], nf4.CODES):
        raise ValueError("its codes are not NF4's")
    if state.get("nested_blocksize", nf4.GROUP) != nf4.GROUP or math.prod(shape) % kind.block:
        raise ValueError(f"its block size does not fit the shape {shape}")
    forms, codes = nf4.layout(shape, kind), stored.pop(name)
    parts = {p: stored.pop(f"{name}.{suffix}") for p, suffix in _PARTS.items() if getattr(forms, p)}
    if any(tensor.shape != getattr(forms, part)[0] for part, tensor in parts.items()):
        raise ValueError("its scales have the wrong shape")

    def packed() -> nf4.Packed:
        return nf4.Packed(
            codes[WHOLE].view(np.uint8).reshape(forms.codes[0]),  # FSDP stores bytes as floats
            offset=np.array([state["nested_offset"]], np.float32) if kind.double else None,
            **{part: tensor[WHOLE] for part, tensor in parts.items()},
        )

    return coded(shape, kind, packed)


def gathered(tensors: Tensors, owner: str) -> dict[str, Tensor]:
    """Each quantised matrix becomes one tensor, under the name and the shape that it once had."""
    result = dict(tensors)
    for name in [key.removesuffix(_STATE) for key in tensors if key.endswith(_STATE)]:
        try:
            result[name] = _matrix(name, result)
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(f"{owner}: the quantised {name} does not load: {error!r}") from None
    return result
