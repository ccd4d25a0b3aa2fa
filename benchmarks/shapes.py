"""Model folders with the shapes of published models, for machines that cannot download them."""

import json
import shutil
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jaxllm.model import hub
from jaxllm.model.export import write_weights
from jaxllm.model.pretrained import RandomWeights

TINY_TOKENIZER = Path(__file__).parents[1] / "tests/reference/data/tokenizer"


def _qwen(layers: int, width: int, heads: int, kv: int, mlp: int, **rest: Any) -> dict[str, Any]:
    return {
        "model_type": "qwen2",
        "architectures": ["Qwen2ForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "intermediate_size": mlp,
        "vocab_size": 152064,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    } | rest


def _llama(*sizes: int, **rest: Any) -> dict[str, Any]:
    family = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "rms_norm_eps": 1e-5}
    return _qwen(*sizes, **family | rest)


CONFIGS = {
    "tiny": _qwen(2, 64, 4, 2, 128, vocab_size=49152, tie_word_embeddings=True),
    "qwen2.5-0.5b": _qwen(24, 896, 14, 2, 4864, vocab_size=151936, tie_word_embeddings=True),
    "qwen2.5-1.5b": _qwen(28, 1536, 12, 2, 8960, vocab_size=151936, tie_word_embeddings=True),
    "qwen2.5-7b": _qwen(28, 3584, 28, 4, 18944),
    "qwen2.5-14b": _qwen(48, 5120, 40, 8, 13824),
    "llama2-70b": _llama(80, 8192, 64, 8, 28672, vocab_size=32000, rope_theta=1e4),
    "llama3.1-8b": _llama(32, 4096, 32, 8, 14336, vocab_size=128256, rope_theta=5e5),
    "llama3.2-1b": _llama(16, 2048, 32, 8, 8192, vocab_size=128256, tie_word_embeddings=True),
    "mathstral-7b": _llama(32, 4096, 32, 8, 14336, vocab_size=32768),
    "olmo-1b": _qwen(16, 2048, 16, 16, 8192, vocab_size=50304, tie_word_embeddings=True)
    | {"model_type": "olmo", "architectures": ["OlmoForCausalLM"]},
}


def write_model(
    folder: Path,
    name: str,
    tokenizer: Path,
    seed: int | None = None,
    dtype: str = "bfloat16",
    **changes: Any,
) -> Path:
    """With a seed, the folder gets random weights."""
    folder.mkdir(parents=True)
    config = CONFIGS[name] | changes
    (folder / "config.json").write_text(json.dumps(config))
    for pattern in hub.TOKENIZER_FILES:
        for file in tokenizer.glob(pattern):
            shutil.copyfile(file, folder / file.name)
    if seed is not None:
        model = RandomWeights(str(folder), name, {}, seed)
        model.open_weights()
        write_weights(folder, model.tensors, jnp.dtype(dtype))
    return folder
