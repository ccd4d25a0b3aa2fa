"""PEFT's adapter folders, and our note in them of the base that an adapter learned against."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from jaxllm.errors import UserError
from jaxllm.files import file_digest
from jaxllm.model import bnb, hub
from jaxllm.model.architecture import Lora
from jaxllm.model.nf4 import Nf4
from jaxllm.model.tensors import Coded, Tensors, in_file

PREFIX = "base_model.model."
CONFIG, WEIGHTS, NOTE = hub.ADAPTER_FILES

# Settings that change the result, and may leave no trace in the tensors.
_UNSUPPORTED = (
    *("alpha_pattern", "rank_pattern", "layers_to_transform", "layer_replication", "use_dora"),
    *("fan_in_fan_out", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config"),
    *("kasa_config", "modules_to_save", "trainable_token_indices"),
)
# Other starts rewrite the base.
_BASE_INTACT = (True, False, "gaussian", "eva", "orthogonal", "nora")
_MARKED = ("model.embed_tokens.weight", "model.layers.0.mlp.down_proj.weight")

type Moments = tuple[Tensors, Tensors, int]  # both of Adam's, and how many updates they have seen


class Base(NamedTuple):
    """What an adapter was trained on. Other trainers record less of it."""

    path: str
    overrides: dict[str, Any]
    nf4: Nf4 | None
    fingerprint: dict[str, str]


class Adapter(NamedTuple):
    name: str  # as the user gave it
    folder: Path
    base: Base
    lora: Lora
    tensors: Tensors
    digest: Callable[[Path], str]  # takes the cache folder
    moments: Callable[[], Moments] | None = None


def fingerprint(tensors: Tensors) -> dict[str, str]:
    """Signs of some weights: any training changes a few, and no cast or new sharding does."""
    names = (*_MARKED, *(f"model.layers.0.self_attn.{name}_proj.weight" for name in "qv"))
    return {
        name: xxhash.xxh3_64_hexdigest(np.signbit(np.asarray(x[(slice(min(1024, x.shape[0])),)])))
        for name in names
        if (x := tensors.get(name)) is not None and not isinstance(x, Coded)
    }


def read_config(folder: Path, tensors: Tensors) -> tuple[Base, Lora]:
    config = hub.read_json(folder / CONFIG)
    problems = [key for key in _UNSUPPORTED if config.get(key) not in (None, False, [], {})]
    problems += ["peft_type"] * (config.get("peft_type") != "LORA")
    problems += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _BASE_INTACT)
    if problems:
        raise UserError(
            f"The adapter {folder} has {problems[0]}={config.get(problems[0])!r}, and only plain "
            "LoRA is supported. Merge it with PEFT, and use the merged model."
        )
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    alpha *= math.sqrt(rank) if config.get("use_rslora") else 1
    # target_modules may be a pattern, so the tensors say which it matched.
    targets = {name.split(".")[-3] for name in tensors if name.endswith(".lora_A.weight")}
    note = hub.read_json(folder / NOTE) if (folder / NOTE).exists() else {}
    beside = hub.read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    path, revision = config.get("base_model_name_or_path") or "", config.get("revision")
    base = Base(
        path + (f"@{revision}" if revision and not Path(path).is_dir() else ""),
        note.get("overrides", {}),
        Nf4(**note["nf4"]) if note.get("nf4") else bnb.declared(beside),
        note.get("fingerprint", {}),
    )
    return base, Lora(rank, float(alpha), tuple(sorted(targets)), config.get("lora_dropout") or 0.0)


def read(name: str, folder: Path) -> Adapter:
    pickled = not (folder / WEIGHTS).exists() and (folder / hub.OLD_ADAPTER).exists()
    file = folder / (hub.OLD_ADAPTER if pickled else WEIGHTS)
    tensors = {key.removeprefix(PREFIX): tensor for key, tensor in in_file(file).items()}
    digest = functools.partial(file_digest, file)
    return Adapter(name, folder, *read_config(folder, tensors), tensors, digest)


def config_files(base: Base, lora: Lora) -> dict[str, dict[str, Any]]:
    """The contents of the JSON files, by name."""
    path, revision = hub.split_revision(base.path)
    return {
        CONFIG: {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": path,
            "revision": revision,
            "r": lora.rank,
            "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
            "lora_dropout": lora.dropout,
            "target_modules": lora.targets,
            "bias": "none",
            "inference_mode": True,
        },
        NOTE: {
            "overrides": base.overrides,
            "nf4": base.nf4 and base.nf4._asdict(),
            "fingerprint": base.fingerprint,
        },
    }
