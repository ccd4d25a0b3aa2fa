"""A tokenised data set on disk: memory-mapped tokens, and an index that packing works from."""

import contextlib
import itertools
import json
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from jaxtyping import Int
from numpy.lib.stride_tricks import sliding_window_view

from jaxllm.batch import Shape, TokenSequence
from jaxllm.data.packing import Example
from jaxllm.data.rows import common_prefix, trie_order

# A stem is a prefix that other sequences have too, such as a system prompt. The index holds the
# longest that a sequence shares with a half, with a sixteenth and with any one of its chunk.
_STEM_SHARES = (1 / 2, 1 / 16, 0)
_INDEX = np.dtype(
    [
        ("start", "<i8"),
        ("length", "<i4"),
        ("targets", "<i4"),
        ("stem_lengths", "<i4", len(_STEM_SHARES)),
        ("stem_hashes", "<u8", len(_STEM_SHARES)),
    ]
)


class Chunk(NamedTuple):
    """Consecutive sequences, ready to be appended to a corpus."""

    ids: Int[np.ndarray, " tokens"]
    is_target: np.ndarray
    entries: np.ndarray
    notes: Counter[str]  # how many rows were dropped or cut, by reason


def _stem_lengths(inputs: list[Int[np.ndarray, " length"]]) -> Int[np.ndarray, "sequences stems"]:
    order = trie_order(inputs)
    between = [common_prefix(inputs[a], inputs[b]) for a, b in itertools.pairwise(order)]
    lengths = np.zeros((len(inputs), len(_STEM_SHARES)), np.int32)
    for level, share in enumerate(_STEM_SHARES if between else ()):
        width = max(1, int(share * len(between)))
        common = sliding_window_view(between, width).min(axis=1)  # of each run of neighbours
        lengths[order, level] = sliding_window_view(np.pad(common, width), width + 1).max(axis=1)
    return lengths


def make_chunk(sequences: Sequence[TokenSequence], notes: Counter[str]) -> Chunk:
    ids = [sequence.ids.astype("<u4") for sequence in sequences]
    entries = np.zeros(len(sequences), _INDEX)
    entries["length"] = [len(row) for row in ids]
    entries["targets"] = [np.count_nonzero(sequence.is_target) for sequence in sequences]
    entries["stem_lengths"] = _stem_lengths([row[:-1] for row in ids])
    for row, lengths, hashes in zip(
        ids, entries["stem_lengths"], entries["stem_hashes"], strict=True
    ):
        hashes[:] = [xxhash.xxh3_64_intdigest(row[:length].tobytes()) for length in lengths]
    return Chunk(
        np.concatenate([np.empty(0, "<u4"), *ids]),
        np.concatenate([np.empty(0, bool), *(sequence.is_target for sequence in sequences)]),
        entries,
        notes,
    )


def write_corpus(folder: Path, chunks: Iterable[Chunk]) -> None:
    notes: Counter[str] = Counter()
    tokens = sequences = targets = longest = most_targets = highest_id = 0
    digest = xxhash.xxh3_128()
    with contextlib.ExitStack() as stack:
        ids, is_target, index = (
            stack.enter_context((folder / name).open("wb")) for name in ("ids", "targets", "index")
        )
        for chunk in chunks:
            lengths = chunk.entries["length"]
            chunk.entries["start"] = tokens + np.cumsum(lengths) - lengths
            ids.write(chunk.ids.tobytes())
            is_target.write(chunk.is_target.tobytes())
            index.write(chunk.entries.tobytes())
            tokens, sequences = tokens + len(chunk.ids), sequences + len(lengths)
            targets += int(chunk.entries["targets"].sum(dtype=np.int64))
            for part in (chunk.ids, chunk.is_target, lengths):
                digest.update(part.tobytes())
            longest = int(lengths.max(initial=longest))
            most_targets = int(chunk.entries["targets"].max(initial=most_targets))
            highest_id = int(chunk.ids.max(initial=highest_id))
            notes.update(chunk.notes)
    summary = {
        "sequences": sequences,
        "tokens": tokens,
        "targets": targets,
        "digest": digest.hexdigest(),
        "longest": longest,
        "most_targets": most_targets,
        "highest_id": highest_id,
        "notes": notes,
    }
    (folder / "summary.json").write_text(json.dumps(summary))


class Corpus:
    """Reads what `write_corpus` wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary = json.loads((folder / "summary.json").read_text())
        if len(self):  # an empty file cannot be mapped
            self._ids = np.asarray(np.memmap(folder / "ids", "<u4", "r"))
            self._is_target = np.asarray(np.memmap(folder / "targets", bool, "r"))
            self._index = np.asarray(np.memmap(folder / "index", _INDEX, "r"))

    def __len__(self) -> int:
        return self.summary["sequences"]

    @property
    def largest(self) -> Shape:
        """A row that holds any one example."""
        inputs = self.summary["longest"] - 1
        return Shape(inputs, inputs, 1, self.summary["most_targets"])

    def sequence(self, number: int) -> TokenSequence:
        start, length, *_ = self._index[number].item()
        span = slice(start, start + length)
        return TokenSequence(self._ids[span], self._is_target[span])

    def example(self, number: int) -> Example:
        """Reads the index alone."""
        _, length, targets, stem_lengths, stem_hashes = self._index[number].item()
        pieces: dict[Hashable, int] = {}
        depth = 0
        for end, digest in zip(stem_lengths.tolist(), stem_hashes.tolist(), strict=True):
            if end > depth:
                pieces[depth, digest] = end - depth
                depth = end
        pieces[number] = length - 1 - depth
        return Example((number,), length - 1, targets, pieces)
