"""What a Hugging Face config says about the decoder. A family is one function."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig

from jaxllm.errors import UserError
from jaxllm.model.rope import Rope, make_rope


@dataclass(frozen=True)
class Architecture:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    vocabulary: int
    norm_epsilon: float
    rope: Rope
    tied: bool
    windows: tuple[int | None, ...]  # each layer's sliding window
    biased: tuple[str, ...] = ()  # projections that have a bias
    plain_norm: bool = False  # LayerNorm without parameters, in place of RMSNorm
    head_norm: bool = False  # RMSNorm on each query and key head
    clip: float | None = None  # bound on queries, keys and values

    @property
    def layer_parameters(self) -> int:
        """Elements in one layer's matrices."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.width * (attention + 3 * self.mlp_width)

    @property
    def parameters(self) -> int:
        tables = (1 if self.tied else 2) * self.vocabulary * self.width
        return self.layers * self.layer_parameters + tables

    def forward_flops(self, tokens: int, attended: int, targets: int) -> int:
        layer = tokens * self.layer_parameters + 2 * attended * self.heads * self.head_size
        return 2 * (self.layers * layer + targets * self.vocabulary * self.width)

    def split_dimensions(self, owner: str) -> dict[str, tuple[str, int]]:
        """The sizes that a mesh has to divide, with their logical axes."""
        return {
            f"the {owner}'s width": ("width", self.width),
            f"the {owner}'s attention heads": ("heads", self.heads),
            f"the {owner}'s key/value heads": ("heads", self.kv_heads),
            f"the {owner}'s MLP width": ("mlp", self.mlp_width),
            f"the {owner}'s vocabulary": ("vocabulary", self.vocabulary),
        }


_QKV = ("q_proj", "k_proj", "v_proj")


def _attention_biases(config: Any) -> tuple[str, ...]:
    return (*_QKV, "o_proj") if config.attention_bias else ()


def _llama(config: Any) -> dict[str, Any]:
    mlp = ("gate_proj", "up_proj", "down_proj") if config.mlp_bias else ()
    return {"biased": _attention_biases(config) + mlp}


def _mistral(config: Any) -> dict[str, Any]:
    return {"windows": (config.sliding_window,) * config.num_hidden_layers}


def _qwen2(config: Any) -> dict[str, Any]:
    sliding = [kind == "sliding_attention" for kind in config.layer_types]
    return {"biased": _QKV, "windows": tuple(config.sliding_window if s else None for s in sliding)}


def _qwen3(config: Any) -> dict[str, Any]:
    return _qwen2(config) | {"biased": _attention_biases(config), "head_norm": True}


def _olmo(config: Any) -> dict[str, Any]:
    norm = {"plain_norm": True, "norm_epsilon": 1e-5}
    return norm | {"biased": _attention_biases(config), "clip": config.clip_qkv}


# By `model_type`: the fields in which each family differs from the plain decoder.
FAMILIES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "llama": _llama,
    "mistral": _mistral,
    "olmo": _olmo,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}


def resolve(raw: Mapping[str, Any]) -> Any:
    """Fills in a config.json's defaults and older spellings, as transformers does."""
    family = raw.get("model_type")
    if family not in FAMILIES:
        raise UserError(
            f"The architecture {family!r} is not supported; these are: {', '.join(FAMILIES)}."
        )
    try:
        return AutoConfig.for_model(**copy.deepcopy(dict(raw)))
    except Exception as error:  # its validators raise several unrelated types
        raise UserError(f"transformers rejects the model's config.json: {error}") from error


def read_architecture(raw: Mapping[str, Any]) -> Architecture:
    config = resolve(raw)
    if raw.get("quantization_config"):
        raise UserError("Quantised checkpoints are not supported; use the 16-bit original.")
    if config.hidden_act != "silu":
        raise UserError(f"The activation {config.hidden_act!r} is not supported; only silu is.")
    if config.attention_dropout:
        raise UserError(
            "Attention dropout is not supported. To train without it, set "
            """model.overrides='{"attention_dropout": 0.0}'."""
        )
    head_size = getattr(config, "head_dim", None)
    head_size = head_size or config.hidden_size // config.num_attention_heads
    fields = {
        "layers": config.num_hidden_layers,
        "width": config.hidden_size,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_size": head_size,
        "mlp_width": config.intermediate_size,
        "vocabulary": config.vocab_size,
        "norm_epsilon": getattr(config, "rms_norm_eps", None),
        "rope": make_rope(config.rope_parameters, head_size),
        "tied": config.tie_word_embeddings,
        "windows": (None,) * config.num_hidden_layers,
    }
    return Architecture(**fields | FAMILIES[config.model_type](config))
