"""Writes a model as a folder that transformers 4 and 5 load."""

import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxllm.errors import UserError
from jaxllm.files import new_folder
from jaxllm.model import hub
from jaxllm.model.architecture import resolve
from jaxllm.model.decoder import Decoder
from jaxllm.model.pretrained import Pretrained
from jaxllm.model.weights import named_values

log = logging.getLogger(__name__)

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
        try:
            save_file(shard, folder / str(number), metadata={"format": "pt"})
        except SafetensorError as error:
            raise UserError(
                f"Cannot write the export: {error}. Make room, and run again."
            ) from None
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


def _config(source: Pretrained) -> dict[str, Any]:
    """The source's config, with each setting that was renamed in both its spellings."""
    rope = {k: v for k, v in resolve(source.config).rope_parameters.items() if k != "type"}
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    return source.config | {
        "tie_word_embeddings": source.arch.tied,
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
    }


def _write_tokenizer(folder: Path, source: Path, template: str | dict[str, str] | None) -> None:
    """Copies the files, and respells what version 5 writes and transformers 4 cannot read."""
    for pattern in hub.TOKENIZER_FILES:
        for file in source.glob(pattern):
            if file.suffix != ".jinja":
                shutil.copyfile(file, folder / file.name)
    path = folder / "tokenizer_config.json"
    settings = hub.read_json(path) if path.exists() else {}
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if isinstance(template, dict):
        settings["chat_template"] = [{"name": n, "template": t} for n, t in template.items()]
    elif template:
        settings["chat_template"] = template
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    _write_json(path, settings)


def describe(folder: Path, source: Pretrained, tokenizer: Any, stops: Sequence[str]) -> None:
    """Writes all but the weights. `stops` are the tokens with which the trained answers end."""
    config = _config(source)
    path = source.folder / "generation_config.json"
    ids: dict[str, Any] = {
        key: config.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")
    }
    generation = hub.read_json(path) if path.exists() else ids
    trained = [tokenizer.get_vocab().get(stop) for stop in stops]
    if None in trained:
        log.warning(
            f"The answers end with {stops[trained.index(None)]}, which is no single token of this "
            "tokenizer. Whatever serves the model must be given it as a stop string."
        )
    every = [*trained, *np.ravel(generation.get("eos_token_id", [])).tolist()]
    generation["eos_token_id"] = [id_ for id_ in dict.fromkeys(every) if id_ is not None] or None
    generation.pop("_from_model_config", None)  # it lets transformers prefer config.json's ids
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", generation)
    if tokenizer:
        _write_tokenizer(folder, source.folder, tokenizer.chat_template)


def export(folder: Path, description: Path, model: Decoder, dtype: np.dtype) -> None:
    """`description` is what `describe` wrote. Files added to an earlier export are kept."""
    with new_folder(folder) as draft:
        weights = shutil.ignore_patterns(*hub.WEIGHT_FILES)
        for source in filter(Path.exists, (folder, description)):
            shutil.copytree(source, draft, ignore=weights, dirs_exist_ok=True)
        types = {"dtype": dtype.name, "torch_dtype": dtype.name}
        _write_json(draft / "config.json", hub.read_json(draft / "config.json") | types)
        write_weights(draft, model, dtype)
