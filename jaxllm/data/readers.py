"""From a file to records, each with the place that it came from. Memory stays bounded."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import IO, Any, NamedTuple

from fsspec.core import OpenFile, get_compression
from fsspec.implementations.local import LocalFileSystem

from jaxllm.data import limits, tables
from jaxllm.data.formats import NAMES, Fields
from jaxllm.data.messages import without_nulls
from jaxllm.data.sources import SPREADSHEETS, Source
from jaxllm.errors import UserError

_BLOCK = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have a byte order mark inside
_NOT_TEXT = "not UTF-8 text. Save it as UTF-8 or, if it is Parquet or compressed, name it so."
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
            raise UserError(f"{self.place}: {str(error)[:1000]}") from None
        except UnicodeEncodeError:
            raise UserError(f"{self.place}: the text holds half of a surrogate pair.") from None
        except RecursionError:
            raise UserError(f"{self.place}: nested too deeply.") from None

    def measured(self) -> "Record":
        """With its size, which must be within the limits."""
        with self.blamed():
            return self._replace(size=limits.measured(self.fields))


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
        if opens and block.count("\0") > len(block) // 10:  # such as UTF-16
            raise UserError(f"{name}:1: {_NOT_TEXT}")
        following = next(blocks, "")
        yield Record({"text": block}, f"{name}:{line}", len(block), opens, not following)
        block, line, opens = following, line + block.count("\n"), False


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
        yield without_nulls(fields), f"{source.name}, row {number}"


def _measured(rows: Rows) -> Iterator[Record]:
    return (Record(fields, place).measured() for fields, place in rows)


def _known(names: Collection[str]) -> dict[str, str]:
    """The spellings that we look for, by their lower case."""
    return {name.lower(): name for name in (*NAMES, *names)}


def respelled(records: Iterable[Record], names: Collection[str]) -> Iterator[Record]:
    """So that the usual fields, and those in `names`, are found in any letter case."""
    known = _known(names)

    @functools.lru_cache(64)
    def spell(keys: tuple[str, ...]) -> list[str]:
        present, wanted = set(keys), (known.get(str(key).strip().lower(), key) for key in keys)
        spelled = [old if new in present else new for old, new in zip(keys, wanted, strict=True)]
        if len(set(spelled)) < len(keys):
            raise UserError(f"two of the fields {', '.join(keys)} differ only in letter case.")
        return spelled

    for record in records:
        with record.blamed():
            keys = spell(tuple(record.fields))
        yield record._replace(fields=dict(zip(keys, record.fields.values(), strict=True)))


def read_records(source: Source, names: Collection[str] = ()) -> Iterator[Record]:
    return respelled(as_written(source, names), names)


def as_written(source: Source, names: Collection[str]) -> Iterator[Record]:
    """Goes by the suffix, and takes any that it does not know for JSON. `names` mark a header."""
    path, kind = str(source.path), source.kind
    opened: Callable[..., Any] = functools.partial(
        OpenFile, LocalFileSystem(), path, "rt", get_compression(path, "infer")
    )
    if kind in SPREADSHEETS:
        raise UserError(f"{source.name} is a spreadsheet. Save it as CSV, in UTF-8.")
    try:
        if kind in (".parquet", ".arrow"):
            yield from _measured(_columnar(source))
            return
        with opened(encoding="utf-8-sig") as file:
            if kind == ".txt":
                yield from _text(file, source.name)
            elif kind in _DELIMITERS:
                yield from _measured(
                    tables.read(file, source.name, _known(names), _DELIMITERS[kind])
                )
            else:
                yield from _measured(_json(file, source.name))
    except UnicodeDecodeError:
        with opened(encoding="utf-8", errors="surrogateescape") as file:
            blocks, line = iter(lambda: file.read(_BLOCK), ""), 1
            while not (wrong := re.search("[\udc80-\udcff]", block := next(blocks))):
                line += block.count("\n")
        line += block.count("\n", 0, wrong.start())
        raise UserError(f"{source.name}:{line}: {_NOT_TEXT}") from None
    except UserError:
        raise
    except Exception as error:  # each codec has errors of its own
        raise UserError(
            f"{source.name} is damaged, or is not what its name says: {error}"
        ) from None
