"""Raw text for pre-training: documents joined into a stream, and windows cut from that.

A stream is two files, of its tokens and of where its documents start. Neither has an entry for each
window, so opening one takes the same time at any size, and any window length can use it.
"""

import bisect
import itertools
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxllm.batch import Shape, TokenSequence
from jaxllm.data.packing import Example
from jaxllm.files import digest_of, hash_file, write_text

_FILES: dict[str, np.dtype] = {"ids": np.dtype("<u4"), "starts": np.dtype("<i8")}
SUMMARY, _PROGRESS = "summary.json", "progress.json"
SAVE_SECONDS = 10  # the most work that an interruption loses

type Span = tuple[int, int]  # of a stream's tokens, as inputs


class Documents(NamedTuple):
    """Consecutive records, ready to be appended to a stream."""

    ids: Int[np.ndarray, " tokens"]
    starts: Int[np.ndarray, " documents"]  # from this batch's first token
    records: int
    notes: Counter[str]


def write_stream(folder: Path, after: Callable[[int], Iterable[Documents]]) -> None:
    """Goes on from where an earlier call stopped. `after(n)` leaves the first n records out."""
    folder.mkdir(exist_ok=True)
    saved = folder / _PROGRESS
    done: dict[str, Any] = dict.fromkeys((*_FILES, "records", "highest_id"), 0) | {"notes": {}}
    done |= json.loads(saved.read_text()) if saved.exists() else {}
    with (folder / "ids").open("ab") as ids, (folder / "starts").open("ab") as starts:
        files = {"ids": ids, "starts": starts}
        for name, file in files.items():
            file.truncate(done[name] * _FILES[name].itemsize)

        def save() -> float:
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
            write_text(saved, json.dumps(done))
            return time.monotonic() + SAVE_SECONDS

        due = save()
        for batch in after(done["records"]):
            for name, values in (("starts", batch.starts + done["ids"]), ("ids", batch.ids)):
                files[name].write(values.astype(_FILES[name]).tobytes())
                done[name] += len(values)
            done["records"] += batch.records
            done["highest_id"] = int(batch.ids.max(initial=done["highest_id"]))
            done["notes"] = Counter(done["notes"]) + batch.notes
            due = save() if time.monotonic() >= due else due
        save()
    done["digest"] = digest_of([hash_file(folder / name) for name in _FILES])
    write_text(folder / SUMMARY, json.dumps(done))


class _Stream:
    """Opens its files for each read: a corpus may have more streams than a process may hold."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.summary = folder, json.loads((folder / SUMMARY).read_text())

    def sequence(self, span: Span) -> TokenSequence:
        """With the token after the span, which its last one predicts."""
        kind, (start, stop) = _FILES["ids"], span
        ids = np.fromfile(self.folder / "ids", kind, stop + 1 - start, offset=start * kind.itemsize)
        return TokenSequence(ids, np.arange(len(ids)) > 0)

    def joined(self, spans: tuple[Span, ...]) -> Example:
        pieces: dict[Any, int] = {(self, span): span[1] - span[0] for span in spans}
        size = sum(pieces.values())
        return Example(self, spans, size, size, size, size, pieces)

    def window(self, number: int, length: int) -> Example:
        start, stop = number * length, min((number + 1) * length, self.summary["ids"] - 1)
        starts = np.memmap(self.folder / "starts", _FILES["starts"], "r")
        inside = starts[slice(*starts.searchsorted([start + 1, stop]))].tolist()
        return self.joined(tuple(itertools.pairwise([start, *inside, stop])))


class Windows:
    """An example is `length` tokens of a stream. Each document in it is a sequence of its own."""

    def __init__(self, folders: Sequence[Path], length: int, stop: str) -> None:
        self._streams, self._length = list(map(_Stream, folders)), length
        parts = [stream.summary for stream in self._streams]
        counts = (-(-max(part["ids"] - 1, 0) // length) for part in parts)
        self._firsts = list(itertools.accumulate(counts, initial=0))
        self.summary: dict[str, Any] = {
            "tokens": sum(part["ids"] for part in parts),
            "digest": digest_of([length, [part["digest"] for part in parts]]),
            "notes": sum((Counter(part["notes"]) for part in parts), Counter()),
            "shapes": {"raw text, joined": sum(part["starts"] for part in parts)},
            "stops": [stop],
            "highest_id": max(part["highest_id"] for part in parts),
            "longest": min(length, max(part["ids"] for part in parts)),
        }

    def __len__(self) -> int:
        return self._firsts[-1]

    @property
    def largest(self) -> Shape:
        """One path is enough, since a window with more documents than a row's paths is split."""
        size = self.summary["longest"]
        return Shape(size, size, 1, size)

    def example(self, number: int, seed: int = 0, epoch: int = 0) -> Example:
        part = bisect.bisect_right(self._firsts, number) - 1
        return self._streams[part].window(number - self._firsts[part], self._length)
