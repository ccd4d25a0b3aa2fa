"""Adds an objective, a data transform or a model family, from a user's own config file."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxllm import files
from jaxllm.data.transforms import TRANSFORMS, Transform
from jaxllm.errors import UserError
from jaxllm.model.architecture import FAMILIES
from jaxllm.objectives.base import Objective
from jaxllm.objectives.known import OBJECTIVES

__all__ = ["Objective", "add_family", "add_objective", "add_transform"]


def add_objective(config: ConfigDict, kind: type[Objective], **settings: Any) -> None:
    """Has this config train with `kind`, whose fields become the section of its lower-case name."""
    name = kind.__name__.lower()
    if taken := [key for key in (name, *OBJECTIVES) if key in config]:
        raise UserError(
            f"The config has a section {taken[0]} already. Start from the sft or qlora recipe, and "
            "give the objective a name of its own."
        )
    OBJECTIVES[name] = kind
    files.EXTENSIONS.add(Path(inspect.getfile(kind.loss)))
    with config.unlocked():
        config[name] = ConfigDict(settings)


def add_transform(name: str, transform: Transform) -> None:
    """For `data.transform`. It takes a record, and gives another, or None to drop it."""
    TRANSFORMS[name] = transform


def add_family(model_type: str, differences: Callable[[Any], dict[str, Any]]) -> None:
    """From transformers' config to the fields of `Architecture` that differ from a plain Llama."""
    FAMILIES[model_type] = differences
