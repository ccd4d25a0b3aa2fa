"""Reads data that is tokenised already: a file of ids, and perhaps a mask of the targets."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from jaxllm.batch import TokenSequence
from jaxllm.data.corpus import Chunk, Item, make_chunk
from jaxllm.data.sources import Source
from jaxllm.errors import UserError

SUFFIXES = (".npy", ".bin")
_CHUNK_TOKENS = 2**21


def _open(source: Source, raw_type: str, length: int) -> np.ndarray:
    """Whatever its suffix, the file is NumPy's only if it has NumPy's header."""
    with source.path.open("rb") as file:
        has_header = file.read(6) == np.lib.format.MAGIC_PREFIX
    try:
        array = np.load(source.path, "r") if has_header else np.memmap(source.path, raw_type, "r")
    except ValueError as error:
        raise UserError(f"{source.name} is not an array of numbers: {error}.") from None
    if array.dtype.kind not in "iub":
        raise UserError(f"{source.name} holds {array.dtype}, not integers.")
    if array.ndim > 1 and array.shape[-1] != length:
        raise UserError(
            f"{source.name} has rows of {array.shape[-1]}; set data.max_length to that."
        )
    return array.reshape(-1)


def read_chunks(
    tokens: Source, mask: Source | None, length: int, vocabulary: int
) -> Iterator[Chunk]:
    """Rows are consecutive slices of `length`. Raw ids take 16 bits if the vocabulary fits them."""
    raw_type = "<u2" if vocabulary <= 2**16 else "<u4"
    ids = _open(tokens, raw_type, length)
    if "mask" in tokens.path.name.lower():
        raise UserError(f"{tokens.name} is named like a mask. Give it as data.label_mask.")
    if ids.dtype == np.uint16 and len(ids) > 16 and not ids[1:4096:2].any():
        raise UserError(
            f"{tokens.name} seems to hold wider ids than uint16. Write it with np.save."
        )
    flags = _open(mask, "u1", length) if mask else np.broadcast_to(True, ids.shape)
    if mask and len(flags) != len(ids):
        raise UserError(
            f"{mask.name} has {len(flags):,} entries, but {tokens.name} has {len(ids):,} tokens "
            f"of type {ids.dtype}."
        )
    whole, step = len(ids) // length * length, max(1, _CHUNK_TOKENS // length) * length
    for start in range(0, whole, step):
        rows, masks = (np.array(x[start : min(start + step, whole)]) for x in (ids, flags))
        for name, values, limit in (
            (tokens.name, rows, vocabulary),
            (mask and mask.name, masks, 2),
        ):
            if (wrong := np.flatnonzero((values < 0) | (values >= limit))).size:
                raise UserError(
                    f"{name}: entry {start + wrong[0]:,} is {values[wrong[0]]}, outside 0 to "
                    f"{limit - 1:,}."
                )
        masks = masks.reshape(-1, length).astype(bool)
        masks[:, 0] = False
        stops = length - masks[:, ::-1].argmax(axis=1)  # nothing after the last target matters
        items = [
            Item([TokenSequence(row[:stop], is_target[:stop])])
            for row, is_target, stop in zip(rows.reshape(-1, length), masks, stops, strict=True)
            if is_target.any()
        ]
        notes = Counter({"dropped: no target": len(masks) - len(items)})
        yield make_chunk(items, +notes, Counter({"token file": len(masks)}))
    if whole < len(ids):
        yield make_chunk([], Counter({"tokens dropped after the last whole row": len(ids) - whole}))
