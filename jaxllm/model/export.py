"""Writes a model as a folder that transformers 4 and 5 load, or an adapter as one for PEFT."""

import json
import logging
import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxllm.errors import UserError
from jaxllm.files import new_folder
from jaxllm.model import hub, peft
from jaxllm.model.architecture import resolve
from jaxllm.model.pretrained import Pretrained
from jaxllm.model.tensors import FLOATS, WHOLE, Tensors

log = logging.getLogger(__name__)

DTYPES = {name: jnp.dtype(name) for name in FLOATS.values()}
SHARD_BYTES = 4 * 2**30


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _write_safetensors(path: Path, tensors: Tensors, dtype: np.dtype) -> None:
    """One tensor at a time; the library's own writer wants them all in memory."""
    code = next(code for code, name in FLOATS.items() if name == dtype.name)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + math.prod(tensor.shape) * dtype.itemsize
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            file.write(np.ascontiguousarray(tensor[WHOLE], dtype).view(np.uint8).data)


def write_weights(folder: Path, tensors: Tensors, dtype: np.dtype) -> None:
    shards: list[dict[str, Any]] = [{}]
    total = room = 0
    for name, tensor in tensors.items():
        size = math.prod(tensor.shape) * dtype.itemsize
        if shards[-1] and room + size > SHARD_BYTES:
            shards, room = [*shards, {}], 0
        shards[-1][name], room, total = tensor, room + size, total + size
    if len(shards) == 1:
        return _write_safetensors(folder / "model.safetensors", tensors, dtype)
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_safetensors(folder / file, shard, dtype)
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    _write_json(folder / "model.safetensors.index.json", index)


def _config(source: Pretrained) -> dict[str, Any]:
    """The source's config, with each setting that was renamed in both its spellings."""
    rope = {k: v for k, v in resolve(source.config).rope_parameters.items() if k != "type"}
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    stale = "quantization_config", "transformers_weights", "auto_map"  # of files that stay behind
    return {key: x for key, x in source.config.items() if key not in stale} | {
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
    config, generation = _config(source), source.generation
    trained = [tokenizer.get_vocab().get(stop) for stop in stops]
    if spelled := [stop for stop, id_ in zip(stops, trained, strict=True) if id_ is None]:
        log.info(f"{spelled[0]} is no single token of this tokenizer, so it is a stop string.")
        generation["stop_strings"] = spelled
    every = [*trained, *source.stops]
    generation["eos_token_id"] = [id_ for id_ in dict.fromkeys(every) if id_ is not None] or None
    generation.pop("_from_model_config", None)  # it lets transformers prefer config.json's ids
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", generation)
    if source.arch.lora:
        for name, contents in peft.config_files(source.base, source.arch.lora).items():
            _write_json(folder / name, contents)
    if tokenizer:
        _write_tokenizer(folder, source.folder, tokenizer.chat_template)


def export(
    folder: Path,
    description: Path,
    tensors: Tensors,
    dtype: np.dtype,
    check: Callable[[Path], None] = lambda draft: None,
) -> None:
    """`description` is what `describe` wrote. Files added to an earlier export are kept."""
    try:
        with new_folder(folder) as draft:
            weights = shutil.ignore_patterns(*hub.WEIGHT_FILES, peft.WEIGHTS)
            for source in filter(Path.exists, (folder, description)):
                shutil.copytree(source, draft, ignore=weights, dirs_exist_ok=True)
            if (description / peft.CONFIG).exists():
                (draft / "config.json").unlink()  # transformers would look for a whole model
                named = {peft.PREFIX + name: tensor for name, tensor in tensors.items()}
                _write_safetensors(draft / peft.WEIGHTS, named, dtype)
            else:
                types = {"dtype": dtype.name, "torch_dtype": dtype.name}
                _write_json(draft / "config.json", hub.read_json(draft / "config.json") | types)
                write_weights(draft, tensors, dtype)
            check(draft)
    except OSError as error:
        raise UserError(f"Cannot write the export: {error}. Make room, and run again.") from None
