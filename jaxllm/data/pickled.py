"""LogicLLM's training file: a pickle of (examples, raw texts), which are two sources."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxllm import torch_files
from jaxllm.data.readers import Record
from jaxllm.data.sources import SPREADSHEETS, SUFFIXES, Source, kind_of
from jaxllm.errors import UserError

PARTS = ("pairs", "text")


def is_pickle(path: Path) -> bool:
    """Goes by the first bytes, since that recipe's files have no suffix to speak of."""
    if not path.is_file() or kind_of(path.name) in SUFFIXES + SPREADSHEETS or path.suffix == ".zip":
        return False
    with path.open("rb") as file:
        return file.read(4).startswith((b"\x80", b"PK\x03\x04"))


def _text(field: Any) -> str:
    """A field is a sentence or a list of them, and a sentence is text or a list of spans."""
    sentences = field if isinstance(field, list | tuple) else [field]
    return " ".join(x if isinstance(x, str) else " ".join(x["spans"]) for x in sentences)


def _pair(example: Any) -> dict[str, str]:
    keys = ("condition", "context") if "negative_context" in example else ("context", "positive")
    return {"prompt": _text(example[keys[0]]), "completion": f" {_text(example[keys[1]])}"}


def read_records(source: Source, part: str) -> Iterator[Record]:
    contents = torch_files.load(source.path)
    lists = isinstance(contents, list | tuple) and all(isinstance(x, list) for x in contents)
    if not lists or len(contents) != len(PARTS):
        raise UserError(f"{source.name} is a pickle, but not of two lists: examples and raw texts.")
    for number, item in enumerate(contents[PARTS.index(part)], 1):
        place = f"{source.name}, {part} {number}"
        try:
            fields = _pair(item) if part == "pairs" else {"text": _text(item)}
        except (LookupError, TypeError) as error:
            raise UserError(f"{place}: a field is missing, or is no sentence: {error!r}") from None
        yield Record(fields, place, closes=False).measured()
