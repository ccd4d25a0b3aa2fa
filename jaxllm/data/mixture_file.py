"""What data.train or data.eval names: one source, a YAML file of several, or a pickle of two."""

import glob
import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from jaxllm.data import pickled
from jaxllm.data.chat import RAW
from jaxllm.errors import UserError

_SUFFIXES = (".yaml", ".yml")


class Entry(NamedTuple):
    """A source. A mixture may set each field but `part`, which otherwise follow `data.*`."""

    path: str
    label_mask: str
    prompt: str
    response: str
    rejected: str
    filter: str
    transform: str
    template: str
    join: bool
    weight: float = 1.0
    part: str = ""  # of a pickle


def _number(value: Any, what: str) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)  # YAML reads 1e-3 as text
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < math.inf:
        raise UserError(f"{what} is {value!r}; it must be a number above 0.")
    return number


def _pairs(node: Any, what: str) -> dict[str, Any]:
    """Read from YAML's nodes: its own mappings let a repeated key replace the earlier one."""
    if not isinstance(node, yaml.MappingNode) or not node.value:
        raise UserError(f"{what} must be a mapping, such as `web: {{path: web.jsonl, weight: 3}}`.")
    keys = [str(key.value) for key, _ in node.value]
    if twice := next((key for key, count in Counter(keys).items() if count > 1), None):
        raise UserError(f"{what} has {twice} twice.")
    own = {key: value for key, (_, value) in zip(keys, node.value, strict=True)}
    if (
        "<<" in own
        and own["<<"].start_mark.index <= node.start_mark.index < own["<<"].end_mark.index
    ):
        raise UserError(f"{what} merges a mapping that it lies in.")
    return (_pairs(own.pop("<<"), what) if "<<" in own else {}) | own


def _entry(node: Any, default: Entry, folder: Path, what: str) -> Entry:
    fields: dict[str, Any] = {}
    for key, value in _pairs(node, what).items():
        if key not in Entry._fields[:-1]:
            raise UserError(f"{what} has {key!r}; choose among {', '.join(Entry._fields[:-1])}.")
        if not isinstance(value, yaml.ScalarNode):
            raise UserError(f"{what}: put the value of {key} in quotes.")
        fields[key] = "" if value.tag.endswith(":null") else value.value
    if not fields.get("path"):
        raise UserError(f"{what} has no path.")
    if fields.get("template", "") not in ("", RAW):
        raise UserError(f"{what}: a run has one chat template, so a source's can only be {RAW}.")
    if "join" in fields:
        fields["join"] = {"true": True, "false": False}.get(fields["join"].lower())
        if fields["join"] is None:
            raise UserError(f"{what}: join must be true or false.")
    fields["weight"] = _number(fields.get("weight", 1), f"{what}: the weight")
    for key in fields.keys() & {"path", "label_mask"}:
        # Relative to the file, unless nothing by that name lies there: it may be a hub data set.
        beside = folder / fields[key]
        if fields[key] and beside.exists():
            fields[key] = str(beside)
        elif fields[key] and glob.glob(fields[key], root_dir=folder, recursive=True):
            fields[key] = str(Path(glob.escape(str(folder)), fields[key]))
    if (path := Path(fields["path"])).suffix.lower() in _SUFFIXES or pickled.is_pickle(path):
        raise UserError(f"{what}: {path} holds several sources, so it cannot be one of a mixture.")
    return default._replace(**fields)


def entries(default: Entry, setting: str) -> dict[str, Entry]:
    """By name, which is empty for a single source. `default` holds the settings."""
    file = Path(default.path).expanduser()
    if pickled.is_pickle(file):
        return {part: default._replace(part=part) for part in pickled.PARTS}
    if file.suffix.lower() not in _SUFFIXES:
        return {"": default}
    try:
        root = yaml.compose(file.read_bytes(), yaml.SafeLoader)
    except (yaml.YAMLError, OSError, RecursionError) as error:
        raise UserError(f"{setting}: cannot read the mixture {file}: {error}") from None
    sources = _pairs(root, f"{setting}: {file}")
    if odd := next((name for name in sources if not re.fullmatch(r"[\w.-]+", name)), None):
        raise UserError(f"{file}: the name {odd!r} may have only letters, digits and _.-")
    return {
        name: _entry(node, default, file.parent, f"{file}: the source {name}")
        for name, node in sources.items()
    }


def loss_terms(text: str) -> dict[str, float]:
    """Reads data.terms."""
    pairs = [item.partition("=") for item in text.split(",") if item.strip()]
    terms = {name.strip(): _number(x, f"data.terms: {name}'s weight") for name, _, x in pairs}
    if len(terms) < len(pairs):
        raise UserError(f"data.terms is {text!r}, and names a source twice.")
    return terms


def check_terms(terms: Mapping[str, float], sources: Mapping[str, Entry]) -> None:
    if terms and terms.keys() != sources.keys():
        found = f"the sources {', '.join(sources)}" if any(sources) else "no named sources"
        raise UserError(
            f"data.terms names {', '.join(terms)}, but data.train has {found}. Name each, or set "
            "data.terms='' for a single mean."
        )
    if terms and len({entry.weight for entry in sources.values()}) > 1:
        raise UserError(
            "With data.terms every source gives a whole batch, so remove their weights."
        )
