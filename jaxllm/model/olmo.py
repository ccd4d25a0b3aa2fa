"""Checkpoints of OLMo's own trainer (config.yaml, model.pt, optim.pt), in Hugging Face's terms."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from jaxllm import torch_files
from jaxllm.errors import UserError
from jaxllm.model.architecture import Architecture

# What we support, and what OLMo assumes if config.yaml is silent.
_REQUIRED = {
    "rope": (True, False),
    "alibi": (False, False),
    "include_bias": (False, True),
    "layer_norm_type": ("default", "default"),
    "layer_norm_with_affine": (False, True),
    "attention_layer_norm": (False, False),
    "activation_type": ("swiglu", "swiglu"),
    "block_type": ("sequential", "sequential"),
    "block_group_size": (1, 1),
    "norm_after": (False, False),
    "layer_norm_eps": (1e-5, 1e-5),
    "scale_logits": (False, False),
}


def read_config(path: Path) -> dict[str, Any]:
    try:
        model = yaml.safe_load(path.read_bytes())["model"]
        for key, (supported, default) in _REQUIRED.items():
            value = model.get(key, default)  # YAML reads 1e-05 as text
            if (float(value) if isinstance(supported, float) else value) != supported:
                raise UserError(f"{path}: only model.{key}={supported} is supported.")
        fused = model.get("mlp_hidden_size") or model["mlp_ratio"] * model["d_model"]
        shared_keys = 1 if model.get("multi_query_attention") else model["n_heads"]
        return {
            "model_type": "olmo",
            "architectures": ["OlmoForCausalLM"],
            "hidden_size": model["d_model"],
            "intermediate_size": fused // 2,
            "num_hidden_layers": model["n_layers"],
            "num_attention_heads": model["n_heads"],
            "num_key_value_heads": model.get("n_kv_heads") or shared_keys,
            "vocab_size": model.get("embedding_size") or model["vocab_size"],
            "max_position_embeddings": model.get("max_sequence_length", 1024),
            "rope_theta": float(model.get("rope_theta", 10000)),
            "clip_qkv": model.get("clip_qkv"),
            "tie_word_embeddings": model.get("weight_tying", True),
            "eos_token_id": model.get("eos_token_id"),
            "pad_token_id": model.get("pad_token_id"),
        }
    except (yaml.YAMLError, LookupError, TypeError) as error:
        raise UserError(f"{path} is not an OLMo training config: {error!r}") from None


def renamed(tensors: Mapping[str, Any], arch: Architecture) -> dict[str, np.ndarray]:
    """Splits the fused matrices. In `ff_proj` the gate comes second."""
    queries, keys = arch.heads * arch.head_size, arch.kv_heads * arch.head_size
    in_layer = {
        "att_proj": (("self_attn.q", "self_attn.k", "self_attn.v"), [queries, queries + keys]),
        "attn_out": (("self_attn.o",), []),
        "ff_proj": (("mlp.up", "mlp.gate"), [arch.mlp_width]),
        "ff_out": (("mlp.down",), []),
    }
    outside = {
        "transformer.wte.weight": "model.embed_tokens.weight",
        "transformer.ff_out.weight": "lm_head.weight",
    }
    result = {}
    for stored, tensor in tensors.items():
        name = stored.replace("_fsdp_wrapped_module.", "")
        found = re.fullmatch(r"transformer\.blocks\.(\d+)\.(\w+)\.weight", name)
        if found and found[2] in in_layer:
            parts, borders = in_layer[found[2]]
            for part, matrix in zip(parts, np.split(tensor, borders), strict=True):
                result[f"model.layers.{found[1]}.{part}_proj.weight"] = matrix
        else:
            result[outside.get(name, name)] = tensor
    return result


def read_adam(
    path: Path, arch: Architecture
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray], int]:
    """Both moments, and the number of updates that they have seen."""
    saved = torch_files.load(path)
    try:
        # FSDP keys the state by name. A plain optimizer numbers it, and OLMo lists the names.
        names = {
            number: name
            for group in saved["param_groups"]
            for number, name in zip(group["params"], group.get("param_names", ()), strict=False)
            if isinstance(number, int)
        }
        state = {str(names.get(key, key)): value for key, value in saved["state"].items()}
        first, second = (
            renamed({name: entry[moment] for name, entry in state.items()}, arch)
            for moment in ("exp_avg", "exp_avg_sq")
        )
        return first, second, max(int(entry["step"]) for entry in state.values())
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} holds no unsharded Adam state: {error!r}") from None
