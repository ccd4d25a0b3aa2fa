"""What a Hugging Face config says about the decoder. A family is one function."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import AutoConfig

from jaxllm.errors import UserError
from jaxllm.model.nf4 import Nf4
from jaxllm.model.rope import Rope, make_rope
from jaxllm.model.weights import Weight
from jaxllm.parallel import pipeline

type Axis = tuple[str, int]  # a logical axis and its size


class Lora(NamedTuple):
    rank: int
    alpha: float
    targets: tuple[str, ...]  # such as q_proj; sorted
    dropout: float = 0.0

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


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
    nf4: Nf4 | None = None  # of all projections
    lora: Lora | None = None
    stages: int = 1  # of the pipeline, which decides the order in which layers are stacked

    @property
    def plain(self) -> "Architecture":
        return dataclasses.replace(self, nf4=None, lora=None)

    def learns(self, weight: Weight) -> bool:
        return weight.in_adapter or not self.lora

    @property
    def config_fields(self) -> dict[str, Any]:
        """Those that config.json decides. Run folders hold a digest of them."""
        fields = dataclasses.asdict(self)
        return {key: x for key, x in fields.items() if key not in ("nf4", "lora", "stages")}

    @property
    def layer_axis(self) -> tuple[str, tuple[int, ...]]:
        return "layers", pipeline.stacking(self.layers, self.stages)

    @property
    def projections(self) -> dict[str, tuple[Axis, Axis]]:
        """The outputs and the inputs of a layer's matrices, by Hugging Face's module names."""
        width, mlp = ("width", self.width), ("mlp", self.mlp_width)
        queries, keys = (("heads", n * self.head_size) for n in (self.heads, self.kv_heads))
        return {
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (mlp, width),
            "mlp.up_proj": (mlp, width),
            "mlp.down_proj": (width, mlp),
        }

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The projections' shapes, by the last part of their names."""
        return {name.split(".")[-1]: (o[1], i[1]) for name, (o, i) in self.projections.items()}

    @property
    def layer_parameters(self) -> int:
        """Elements in one layer's matrices."""
        return sum(rows * columns for rows, columns in self.matrices.values())

    def flops(self, tokens: int, attended: int, targets: int, training: bool) -> int:
        """A product's backward pass takes one more product, or two if its matrix learns."""
        lora = self.lora
        adapters = lora.rank * sum(sum(self.matrices[name]) for name in lora.targets) if lora else 0
        base = self.layers * tokens * self.layer_parameters + targets * self.vocabulary * self.width
        rest = self.layers * (tokens * adapters + 2 * attended * self.heads * self.head_size)
        return 2 * ((2 if lora else 3) * base + 3 * rest if training else base + rest)

    def split_dimensions(self, owner: str) -> dict[str, Axis]:
        """The sizes that a mesh has to divide, with their logical axes."""
        halves = {
            f"the {owner}'s {name} inputs, at two NF4 codes a byte": (axis, size // 2)
            for name, (_, (axis, size)) in self.projections.items()
            if self.nf4
        }
        return halves | {
            f"the {owner}'s width": ("width", self.width),
            f"the {owner}'s key/value width": ("heads", self.kv_heads * self.head_size),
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
