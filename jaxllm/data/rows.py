"""Lays sequences out as one row of prefix trees."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jaxllm.batch import Forest, Row, Shape, Targets, TokenSequence


def common_prefix(a: Int[np.ndarray, " a"], b: Int[np.ndarray, " b"]) -> int:
    size = min(len(a), len(b))
    differs = a[:size] != b[:size]
    return int(differs.argmax()) if differs.any() else size


def trie_order(sequences: Sequence[Int[np.ndarray, " length"]]) -> list[int]:
    """An order in which sequences with a common prefix are neighbours."""
    return sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes())


def lay_out(
    sequences: Sequence[TokenSequence], shape: Shape, tags: Sequence[tuple[int, int]] = ()
) -> Row:
    """Builds a row of NumPy arrays. A sequence's last token predicts nothing, so is left out.

    `tags` gives each sequence its example's number and its loss term.
    """

    def zeros(size: int, dtype: type = np.int32) -> Any:
        return np.zeros(size, dtype)

    tokens, positions, owners = zeros(shape.tokens), zeros(shape.tokens), zeros(shape.tokens) - 1
    ends: Any = np.arange(1, shape.tokens + 1, dtype=np.int32)  # padding sees itself alone
    path_lengths = zeros(shape.paths)
    path_tokens = zeros(shape.gathered) if shape.gathered else None
    sources, labels, groups, terms = (zeros(shape.targets) for _ in range(4))
    weights = zeros(shape.targets, dtype=np.float32)

    inputs = [sequence.ids[:-1] for sequence in sequences]
    previous, path = np.empty(0, int), np.empty(0, int)
    used = gathered = predicted = 0
    for rank, group in enumerate(trie_order(inputs)):
        ids, (all_ids, is_target) = inputs[group], sequences[group]
        shared = common_prefix(previous, ids) if shape.gathered else 0
        depths = np.arange(shared, len(ids))
        new = depths + used - shared
        path = np.concatenate([path[:shared], new])
        previous, used = ids, used + len(new)
        tokens[new], positions[new], ends[path] = ids[shared:], depths, used

        path_lengths[rank] = len(ids)
        if path_tokens is not None:
            path_tokens[gathered : gathered + len(ids)] = path
            gathered += len(ids)

        predicting = np.flatnonzero(is_target[1:])
        slots = slice(predicted, predicted + len(predicting))
        sources[slots], labels[slots] = path[predicting], all_ids[predicting + 1]
        weights[slots], groups[slots] = 1, group
        owners[new], terms[slots] = tags[group] if tags else (0, 0)
        predicted = slots.stop

    forest = Forest(positions, ends, path_lengths, path_tokens)
    return Row(tokens, forest, Targets(sources, labels, weights, groups, terms), owners)


def stacked[T](items: Sequence[T]) -> T:
    return jax.tree.map(lambda *parts: np.stack(parts), *items)


def for_pipeline(rows: Sequence[Row]) -> Row:
    """Several rows as one replica's part of a micro-batch."""
    if len(rows) == 1:
        return rows[0]
    row = stacked(rows)
    numbers = np.arange(len(rows), dtype=np.int32)[:, None]
    targets = row.targets._replace(
        sources=row.targets.sources + numbers * row.tokens.shape[1],
        groups=row.targets.groups + numbers * row.forest.path_lengths.shape[1],
    )
    used_first = np.argsort(targets.weights.ravel() == 0, kind="stable")
    return row._replace(targets=Targets(*(field.ravel()[used_first] for field in targets)))
