"""Applies model.overrides to a config.json."""

from collections.abc import Mapping
from typing import Any

from jaxllm.errors import UserError
from jaxllm.model.architecture import resolve


def _rope_override(rope: dict[str, Any], change: Any) -> dict[str, Any]:
    """A new type of scaling starts without the old one's parameters."""
    if not isinstance(change, dict | None):
        raise UserError("model.overrides: RoPE scaling must be an object, or null.")
    change = dict(change or {"rope_type": "default"})
    kind = change.pop("type", None) or change.get("rope_type", rope["rope_type"])
    if kind == "default" and change.keys() - {"rope_type", "rope_theta"}:
        raise UserError("model.overrides: the model has no RoPE scaling, so name a rope_type.")
    kept = rope if kind == rope["rope_type"] else {"rope_theta": rope["rope_theta"]}
    return kept | change | {"rope_type": kind}


def overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """RoPE settings, in any spelling, are merged into the one that transformers prefers."""
    if not overrides:
        return config
    resolved, merged = resolve(config), dict(config)
    rope = resolved.rope_parameters
    for key, value in overrides.items():
        if key in ("rope_theta", "rope_parameters", "rope_scaling"):
            rope = _rope_override(rope, {key: value} if key == "rope_theta" else value)
            merged |= {"rope_parameters": rope, "rope_scaling": None}
        elif hasattr(resolved, key):
            merged[key] = value
        else:
            raise UserError(f"model.overrides: a {config['model_type']} config has no {key}.")
    return merged
