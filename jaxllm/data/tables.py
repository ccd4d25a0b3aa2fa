"""CSV and TSV, as spreadsheets save them."""

import contextlib
import csv
import itertools
import json
from collections.abc import Container, Iterator, Sequence
from typing import IO, Any

from jaxllm.data.limits import RECORD_CHARS, TOO_LONG
from jaxllm.data.messages import is_messages
from jaxllm.errors import UserError

_HEADER_LINES = 20  # the header is among the first this many


def _cell(column: str, text: str) -> Any:
    """A cell is text, unless it spells a list of messages, or a list where one is expected."""
    if text.startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(text)
            if column.lower() in ("pos", "neg", "history") or is_messages(value):
                return value
    return text


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip("\ufeff").strip() for cell in cells]


def _header(lines: Sequence[str], delimiters: str, known: Container[str]) -> tuple[int, str]:
    """The header's line, from 0, and the delimiter.

    The header has the most known names. A title above it has fewer cells, or else it is no title.
    """
    options = []
    for delimiter in delimiters:
        above = 0
        for number, line in enumerate(lines):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = list(filter(None, _names(cells)))
            if len(names) > above or len(names) == above == 1:
                found = sum(name.lower() in known for name in names)
                options.append(((found, -number, len(names)), (number, delimiter)))
                above = len(names)
    return max(options, key=lambda option: option[0], default=((), (0, delimiters[0])))[1]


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

    csv.field_size_limit(RECORD_CHARS)
    opening, lines = [], bounded()
    for text in itertools.islice(lines, _HEADER_LINES):
        opening.append(text)
        line, size = line + 1, 0
    first, delimiter = _header(opening, delimiters, known)
    spaced = f"{delimiter} " in "".join(opening[first : first + 1]).rstrip()
    rows = csv.reader(
        itertools.chain(opening[first:], lines),
        delimiter=delimiter,
        skipinitialspace=spaced,
        strict=True,
    )
    header: list[str] = []
    line = first + 1
    try:
        for row in rows:
            place, line, size = f"{name}:{line}", first + rows.line_num + 1, 0
            names = _names(row)
            if not any(names) or names == header:  # files that were joined repeat their header
                continue
            if not header:
                header = names
                if len(set(filter(None, header))) < len(list(filter(None, header))):
                    raise UserError(f"{place}: two columns have the same name.")
            elif len(row) != len(header):
                raise UserError(
                    f"{place}: {len(row)} cells, but the header, on line {first + 1}, has "
                    f"{len(header)}. Remove any title, and quote cells that hold {delimiter!r}."
                )
            else:
                yield {key: _cell(key, text) for key, text in zip(header, row, strict=True)}, place
    except csv.Error as error:
        raise UserError(
            f"{name}:{line}: {error}. A cell that starts with a quote must be quoted whole."
        ) from None
