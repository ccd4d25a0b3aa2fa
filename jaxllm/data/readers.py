"""From a file to records, each with the place that it came from. Memory stays bounded."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any, NamedTuple

from fsspec.core import OpenFile, get_compression
from fsspec.implementations.local import LocalFileSystem

from jaxllm.data import limits, tables
from jaxllm.data.formats import NAMES, Fields
from jaxllm.data.sources import SPREADSHEETS, Source
from jaxllm.errors import UserError

_BLOCK = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have a byte order mark inside
_DELIMITERS = {".csv": ",;\t", ".tsv": "\t,;"}

type Rows = Iterator[tuple[Fields, str]]  # each with its place


class Record(NamedTuple):
    fields: Fields
    place: str  # file and line
    size: int = 0  # roughly, in characters
    # False where a long text file was cut into several records.
    opens: bool = True
    closes: bool = True
    kept: bool = True  # by data.transform

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Gives errors this record's place."""
        try:
            yield
        except UserError as error:
            raise UserError(f"{self.place}: {error}") from None
        except UnicodeEncodeError:
            raise UserError(f"{self.place}: the text holds half of a surrogate pair.") from None
        except RecursionError:
            raise UserError(f"{self.place}: nested too deeply.") from None


def _json(file: IO[str], name: str) -> Rows:
    """Streams JSON lines, or the elements of one array."""
    decode = json.JSONDecoder().raw_decode
    text, at, line = "", 0, 1

    def check(size: int) -> None:
        if size > limits.RECORD_CHARS:
            raise UserError(f"{name}:{line}: {limits.TOO_LONG}")

    def read_more() -> bool:
        nonlocal text, at
        check(len(text) - at)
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
        if not isinstance(value, dict):
            raise UserError(f"{name}:{line}: expected an object with named fields.")
        check(end - at)
        yield value, f"{name}:{line}"
        move_to(end)
        if array and not skip(","):
            break
    if (array and not skip("]")) or peek():
        problem = f"unexpected {peek()!r}" if peek() else "the array is not closed"
        raise UserError(f"{name}:{line}: not valid JSON: {problem}.")


def _text(file: IO[str], name: str) -> Iterator[Record]:
    """The file is one document, read in blocks that end with a line."""
    blocks = iter(lambda: file.read(_BLOCK) + file.readline(_BLOCK), "")
    block, line, opens = next(blocks, ""), 1, True
    while block:
        following = next(blocks, "")
        yield Record({"text": block}, f"{name}:{line}", len(block), opens, not following)
        block, line, opens = following, line + block.count("\n"), False


def _without_nulls(value: Any) -> Any:
    """Parquet gives a struct every member that any row has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _batches(source: Source) -> Iterator[Any]:
    from pyarrow import ipc, memory_map, parquet

    if source.kind == ".arrow":  # as `datasets` saves it
        with memory_map(str(source.path)) as mapped:
            yield from ipc.open_stream(mapped)
        return
    with parquet.ParquetFile(source.path, buffer_size=_BLOCK, pre_buffer=False) as file:
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            each = group.total_byte_size // max(group.num_rows, 1)
            if each > 4 * limits.RECORD_CHARS:
                raise UserError(f"{source.name}: {limits.TOO_LONG}")
            yield from file.iter_batches(min(256, 1 + limits.RECORD_CHARS // (each + 1)), [number])


def _columnar(source: Source) -> Rows:
    rows = (row for batch in _batches(source) for row in batch.to_pylist())
    for number, fields in enumerate(rows, 1):
        yield _without_nulls(fields), f"{source.name}, row {number}"


def _records(rows: Rows, names: dict[str, str]) -> Iterator[Record]:
    """`names` has the spelling that we look for, by its lower case."""

    @functools.lru_cache(64)
    def respelled(keys: tuple[str, ...]) -> list[str]:
        wanted = (names.get(key.strip().lower(), key) for key in keys)
        spelled = [old if new in keys else new for old, new in zip(keys, wanted, strict=True)]
        if len(set(spelled)) < len(keys):
            raise UserError(f"two of the fields {', '.join(keys)} differ only in letter case.")
        return spelled

    for fields, place in rows:
        with Record(fields, place).blamed():
            size, keys = limits.measured(fields), respelled(tuple(fields))
        yield Record(dict(zip(keys, fields.values(), strict=True)), place, size)


def read_records(source: Source, names: Collection[str] = ()) -> Iterator[Record]:
    """Goes by the suffix, and takes any that it does not know for JSON.

    The usual fields, and those in `names`, are found in any letter case.
    """
    path, kind = str(source.path), source.kind
    known = {name.lower(): name for name in (*NAMES, *names)}
    opened: Callable[..., Any] = functools.partial(
        OpenFile, LocalFileSystem(), path, "rt", get_compression(path, "infer")
    )
    if kind in SPREADSHEETS:
        raise UserError(f"{source.name} is a spreadsheet. Save it as CSV, in UTF-8.")
    try:
        if kind in (".parquet", ".arrow"):
            yield from _records(_columnar(source), known)
            return
        with opened(encoding="utf-8-sig") as file:
            if kind == ".txt":
                yield from _text(file, source.name)
            elif kind in _DELIMITERS:
                yield from _records(tables.read(file, source.name, known, _DELIMITERS[kind]), known)
            else:
                yield from _records(_json(file, source.name), known)
    except UnicodeDecodeError:
        with opened(encoding="utf-8", errors="surrogateescape") as file:
            blocks, line = iter(lambda: file.read(_BLOCK), ""), 1
            while not (wrong := re.search("[\udc80-\udcff]", block := next(blocks))):
                line += block.count("\n")
        line += block.count("\n", 0, wrong.start())
        raise UserError(f"{source.name}:{line}: not UTF-8 text; save the file as UTF-8.") from None
    except UserError:
        raise
    except Exception as error:  # each codec has errors of its own
        raise UserError(
            f"{source.name} is damaged, or is not what its name says: {error}"
        ) from None
