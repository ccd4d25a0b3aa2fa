"""From a path or address to records, each with the place that it came from."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import fsspec
from fsspec.core import OpenFile

from jaxllm.errors import UserError
from jaxllm.files import digest_of, file_digest

MAX_RECORD_CHARS = 2**26
_BLOCK = 2**20
_SPACE = re.compile(r"\s*")


class Record(NamedTuple):
    fields: dict[str, Any]
    place: str  # file and line


def _json_values(file: IO[str], name: str) -> Iterator[tuple[Any, int]]:
    """Streams JSON lines, or the elements of one array, with the line on which each starts."""
    decode = json.JSONDecoder().raw_decode
    text, at, line = "", 0, 1

    def read_more() -> bool:
        nonlocal text, at
        if len(text) - at > MAX_RECORD_CHARS:
            raise UserError(f"{name}:{line}: a record is over {MAX_RECORD_CHARS:,} characters.")
        more = file.read(max(_BLOCK, len(text) - at))
        text, at = text[at:] + more, 0
        return bool(more)

    def move_to(position: int) -> None:
        nonlocal at, line
        at, line = position, line + text.count("\n", at, position)

    def peek() -> str:
        while True:
            move_to(_SPACE.match(text, at).end())  # type: ignore[union-attr]
            if at < len(text) or not read_more():
                return text[at : at + 1]

    def skip(symbol: str) -> bool:
        found = peek() == symbol
        move_to(at + found)
        return found

    array = skip("[")
    while peek() not in ("", "]"):
        try:
            value, end = decode(text, at)
        except json.JSONDecodeError as error:
            # No JSON token spans lines, so only an error on the last line may be our own cut.
            if "\n" not in text[error.pos :] and read_more():
                continue
            raise UserError(f"{name}:{line}: not valid JSON: {error.msg}.") from None
        except (RecursionError, ValueError):
            raise UserError(f"{name}:{line}: nested too deeply, or a huge number.") from None
        yield value, line
        move_to(end)
        if array and not skip(","):
            break
    if (array and not skip("]")) or peek():
        problem = f"unexpected {peek()!r}" if peek() else "the array is not closed"
        raise UserError(f"{name}:{line}: not valid JSON: {problem}.")


def find_files(address: str, setting: str) -> list[OpenFile]:
    system, path = fsspec.url_to_fs(address)
    if not system.isfile(path):
        raise UserError(f"{setting}: there is no file {address}.")
    return [OpenFile(system, path, "rt", encoding="utf-8-sig")]


def fingerprint(file: OpenFile, cache_dir: Path) -> str:
    """Changes whenever the file's contents do."""
    if "file" in file.fs.protocol:
        return file_digest(Path(file.path), cache_dir)
    return digest_of(file.fs.info(file.path))


def read_records(file: OpenFile) -> Iterator[Record]:
    try:
        with file as stream:
            for value, line in _json_values(stream, file.path):
                if not isinstance(value, dict):
                    raise UserError(f"{file.path}:{line}: expected an object with named fields.")
                yield Record(value, f"{file.path}:{line}")
    except UnicodeDecodeError:
        raise UserError(f"{file.path} is not UTF-8 text; save it as UTF-8.") from None
