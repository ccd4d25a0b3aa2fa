"""Writes a model as a folder that transformers 4 and 5 load."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from jaxllm.files import new_folder
from jaxllm.model import hub
from jaxllm.model.architecture import resolve
from jaxllm.model.decoder import Decoder
from jaxllm.model.pretrained import Pretrained
from jaxllm.model.weights import named_values

DTYPES = {name: jnp.dtype(name) for name in ("float32", "bfloat16", "float16")}
SHARD_BYTES = 4 * 2**30


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _shards(model: Decoder, dtype: np.dtype) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    size = 0
    for weight, value in named_values(model).items():
        for layer, name in enumerate(weight.tensor_names):
            # safetensors writes an array's memory as it lies, whatever its strides.
            tensor = np.ascontiguousarray((value[layer] if weight.stacked else value).astype(dtype))
            if shard and size + tensor.nbytes > SHARD_BYTES:
                yield shard
                shard, size = {}, 0
            shard[name], size = tensor, size + tensor.nbytes
    yield shard


def write_weights(folder: Path, model: Decoder, dtype: np.dtype) -> None:
    contents, total = [], 0
    for number, shard in enumerate(_shards(model, dtype)):
        save_file(shard, folder / str(number), metadata={"format": "pt"})
        shutil.copymode(folder / "config.json", folder / str(number))  # it is created private
        contents.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(contents) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    files: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    _write_json(folder / "model.safetensors.index.json", index)


def _config(source: Pretrained, dtype: np.dtype) -> dict[str, Any]:
    """The source's config, with each setting that was renamed in both its spellings."""
    rope = resolve(source.config).rope_parameters
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    return source.config | {
        "dtype": dtype.name,
        "torch_dtype": dtype.name,
        "tie_word_embeddings": source.arch.tied,
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
    }


def _write_tokenizer(folder: Path, source: Path, template: str | dict[str, str] | None) -> None:
    # Copies, because transformers 4 cannot read what version 5 saves.
    for pattern in hub.TOKENIZER_FILES:
        for file in source.glob(pattern):
            if file.suffix != ".jinja":
                shutil.copyfile(file, folder / file.name)
    settings = folder / "tokenizer_config.json"
    if template:
        named = (
            [{"name": n, "template": t} for n, t in template.items()]
            if isinstance(template, dict)
            else template
        )
        old = hub.read_json(settings) if settings.exists() else {}
        _write_json(settings, old | {"chat_template": named})
        if isinstance(template, str):
            (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def export(
    folder: Path, model: Decoder, source: Pretrained, tokenizer: Any, stop: str, dtype: np.dtype
) -> None:
    """`stop` is the token with which the model was trained to end its answers."""
    config = _config(source, dtype)
    path = source.folder / "generation_config.json"
    ids: dict[str, Any] = {
        key: config.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")
    }
    generation = hub.read_json(path) if path.exists() else ids
    stops = [
        tokenizer.get_vocab().get(stop),
        *np.ravel(generation.get("eos_token_id", [])).tolist(),
    ]
    generation["eos_token_id"] = [id_ for id_ in dict.fromkeys(stops) if id_ is not None]
    generation.pop("_from_model_config", None)  # it lets transformers prefer config.json's ids
    with new_folder(folder) as draft:
        _write_json(draft / "config.json", config)
        _write_json(draft / "generation_config.json", generation)
        _write_tokenizer(draft, source.folder, tokenizer.chat_template)
        write_weights(draft, model, dtype)
