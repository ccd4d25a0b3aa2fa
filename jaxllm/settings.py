"""A config from the table of settings, and the checks on its values."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxllm.errors import UserError, without_secrets
from jaxllm.setting_table import SETTINGS

SAMPLES = Path(__file__).parent / "samples"
_PATHS = ("run_dir", "cache_dir", "model.path", "teacher.path", "data.train")


def defaults(recipe: str, objective: str = "sft") -> ConfigDict:
    """The settings that a recipe starts from."""
    nested: dict[str, Any] = {}
    for key, setting in SETTINGS.items():
        if objective in setting.objectives or not setting.objectives:
            section, _, name = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[name] = setting.default
    return ConfigDict(nested | {"run_dir": f"runs/{recipe}"})


def flatten(config: ConfigDict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, ConfigDict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def describe(config: ConfigDict) -> str:
    """The resolved settings, a line for each section."""
    return "\n".join(
        f"{name}: " + " ".join(f"{key}={value!r}" for key, value in section.items())
        if isinstance(section, ConfigDict)
        else f"{name}: {section!r}"
        for name, section in config.items()
    )


def public(config: ConfigDict) -> dict[str, Any]:
    """For config.json and wandb."""

    def shown(key: str, value: Any) -> Any:
        if isinstance(value, ConfigDict):
            return public(value)
        if key == "tasks":
            return ",".join(map(without_secrets, value.split(",")))
        return without_secrets(value) if isinstance(value, str) else value

    return {key: shown(key, value) for key, value in config.items()}


def validate(config: ConfigDict) -> None:
    for key, value in flatten(config):
        if setting := SETTINGS.get(key):
            if not (isinstance(value, str) or 0 <= value < math.inf):
                raise UserError(f"{key} is {value}; it must be finite, and 0 or more.")
            if setting.range and not setting.range.holds(value):
                raise UserError(f"{key} is {value!r}; it must be {setting.range.words}.")
        if key in _PATHS and not value:
            raise UserError(f"{key} is empty; it needs a path.")
        if key in ("run_dir", "cache_dir") and "://" in value and not value.startswith("gs://"):
            raise UserError(f"{key} is {value}; it must be a local or mounted folder, or gs://...")
    if config.model.quantize and not config.lora.rank:
        raise UserError("A quantised model cannot learn. Set lora.rank, or model.quantize=''.")
    if config.model.adapter and config.model.init == "random":
        raise UserError("model.adapter needs its base, so model.init cannot be random.")
    if config.train.patience and not config.checkpoint.best:
        raise UserError(
            "train.patience needs a metric to watch, such as checkpoint.best=eval_loss."
        )
    if config.checkpoint.best and not config.train.eval_every:
        raise UserError("checkpoint.best needs evaluations to choose among. Set train.eval_every.")
    if not (config.train.steps or config.train.epochs):
        raise UserError("train.steps and train.epochs are both 0; set one.")
