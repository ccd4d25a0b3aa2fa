"""CSV and TSV, as spreadsheets save them."""

import contextlib
import csv
import itertools
import json
import logging
import re
from collections.abc import Container, Iterator, Sequence
from typing import IO, Any

from jaxllm.data.limits import RECORD_CHARS, TOO_LONG
from jaxllm.data.messages import is_messages
from jaxllm.errors import UserError

log = logging.getLogger(__name__)

_HEADER_LINES = 20  # the header is among the first this many
_LISTS = ("pos", "neg", "history")
_PRINTED_MESSAGES = re.compile(r"\[?\{'(role|content|from|value)': ")
_PRINTED_LIST = re.compile(r"""\[['"].*['"]\]""", re.S)


def _cell(column: str, text: str, place: str) -> Any:
    """A cell is text, unless it spells a list of messages, or a list where one is expected."""
    if text.startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(text)
            if column.lower() in _LISTS or is_messages(value):
                return value
    answers = column.lower() in (*_LISTS, "chosen", "rejected", "choices")
    if _PRINTED_MESSAGES.match(text) or (answers and "'" in text[:3] and _PRINTED_LIST.match(text)):
        raise UserError(
            f"{place}: {column!r} holds a list as Python prints it, which is no JSON. Save the "
            "data as JSONL or Parquet."
        )
    return text


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip("\ufeff").strip() for cell in cells]


def _folded(cells: Sequence[str]) -> list[str]:
    return [name.lower() for name in _names(cells) if name]


def _header(lines: Sequence[str], delimiters: str, known: Container[str]) -> tuple[int, str]:
    """The header's line, from 0, and the delimiter.

    Rows of one cell are a title if a wider one with a known name follows.
    """
    firsts, wide = [], []
    for rank, delimiter in enumerate(delimiters):
        rows, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
        titles: list[str] = []
        for names in map(_folded, rows):
            if names and not titles:
                firsts.append((line, -len(names), rank))
            if len(names) > 1:
                # Under a known name, this may as well be a row of a table with one column.
                enough = all if titles and titles[0] in known else any
                wide += [(line, -len(names), rank)] * enough(name in known for name in names)
                break
            titles, line = titles + names, rows.line_num
    line, _, rank = min(wide or firsts, default=(0, 0, 0))
    return line, delimiters[rank]


def read(
    file: IO[str], name: str, known: Container[str], delimiters: str
) -> Iterator[tuple[dict[str, Any], str]]:
    """Each row's fields and its place. Of equally good `delimiters`, the first counts."""
    line, size = 1, 0  # of the row that is being read

    def bounded() -> Iterator[str]:
        nonlocal size
        while text := file.readline(RECORD_CHARS + 1):
            if (size := size + len(text)) > RECORD_CHARS:
                raise UserError(f"{name}:{line}: {TOO_LONG}")
            yield text

    csv.field_size_limit(2**31 - 1)
    opening, lines = [], bounded()
    for text in itertools.islice(lines, _HEADER_LINES):
        opening.append(text)
        line, size = line + 1, 0
    first, delimiter = _header(opening, delimiters, known)
    if "".join(opening[:first]).strip():
        log.info(f"{name}: the header is on line {first + 1}; what stands above it is left out.")
    spaced = f"{delimiter} " in "".join(opening[first : first + 1]).rstrip()
    rows = csv.reader(
        itertools.chain(opening[first:], lines),
        delimiter=delimiter,
        skipinitialspace=spaced,
        strict=True,
    )
    header, folded, spelled, count = list[str](), list[str](), set[str](), 0
    line = first + 1
    try:
        for row in rows:
            place, line, size = f"{name}:{line}", first + rows.line_num + 1, 0
            if not (names := _folded(row)) or names == folded:  # joined files repeat their header
                continue
            if not header:
                header, folded, spelled = _names(row), names, {*names}
                if len({*header} - {""}) < len(names):
                    raise UserError(f"{place}: two columns have the same name.")
            elif {*names} == spelled or (not count and all(x in known for x in names)):
                raise UserError(
                    f"{place}: this looks like a second header. Remove it, or the title."
                )
            elif len(row) != len(header):
                raise UserError(
                    f"{place}: {len(row)} cells, but the header, on line {first + 1}, has "
                    f"{len(header)}. Remove any title, and quote cells that hold {delimiter!r}."
                )
            else:
                cells, count = zip(header, row, strict=True), count + 1
                yield {key: _cell(key, text, place) for key, text in cells}, place
    except csv.Error as error:
        raise UserError(
            f"{name}:{line}: {error}. A cell that starts with a quote must be quoted whole."
        ) from None
