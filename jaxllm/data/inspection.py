"""Describes a corpus to a person."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from rich.text import Text

from jaxllm.data.corpus import Corpus
from jaxllm.data.packing import Example
from jaxllm.data.rows import common_prefix, trie_order
from jaxllm.data.windows import Windows

_BINS, _BAR = 10, 40
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # these could drive the terminal


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def example(corpus: Corpus | Windows, number: int, seed: int, tokenizer: Any) -> Text:
    """The first epoch's sequences. Targets are in colour, and between ⟦ and ⟧."""
    shown = Text()
    sequences = corpus.example(number, seed).read()
    sides = [", chosen", ", rejected"] if len(sequences) > 1 else [""]
    if isinstance(corpus, Windows):
        sides = [f", document {n + 1}" for n in range(len(sequences))]
    for side, (ids, is_target) in zip(sides, sequences, strict=True):
        title = f"Example {number}{side}"
        shown.append(f"{title}: {len(ids)} tokens, {is_target.sum()} targets\n", "bold")
        borders = [0, *(np.flatnonzero(np.diff(is_target)) + 1), len(ids)]
        for start, stop in itertools.pairwise(borders):
            run = ids[start:stop].tolist()
            text = (
                tokenizer.decode(run, clean_up_tokenization_spaces=False) if tokenizer else str(run)
            )
            text = printable(text)
            shown.append(*((f"⟦{text}⟧", "green") if is_target[start] else (text,)))
        shown.append("\n\n")
    return shown[:-1]


def _histogram(lengths: np.ndarray) -> Iterator[str]:
    median, p90, p99 = np.percentile(lengths, [50, 90, 99])
    yield f"Lengths: median {median:.0f}, 90% {p90:.0f}, 99% {p99:.0f}, longest {lengths.max()}"
    width = -(-int(lengths.max()) // _BINS)
    counts = np.bincount((lengths - 1) // width)
    for number, count in enumerate(counts):
        bar = "█" * -(-_BAR * count // counts.max())
        yield f"  {number * width + 1:6} to {(number + 1) * width:<6} {count:9,} {bar}"


def _example_keys(corpus: Corpus) -> np.ndarray:
    """Equal for examples that have the same sequences."""
    halves = corpus.sequences["digest"].copy().view("<u8")[::2]
    return np.add.reduceat(halves, corpus.items["first"])


def savings(updates: Sequence[Sequence[Example]]) -> str:
    padded = unpadded = packed = 0
    for update in updates:
        inputs = [sequence.ids[:-1] for example in update for sequence in example.read()]
        lengths = [len(ids) + 1 for ids in inputs]
        padded, unpadded = padded + len(lengths) * max(lengths), unpadded + sum(lengths)
        neighbours = itertools.pairwise(inputs[i] for i in trie_order(inputs))
        packed += sum(map(len, inputs)) - sum(common_prefix(a, b) for a, b in neighbours)
    return (
        f"Packing saves {1 - packed / padded:.0%} of the tokens of padded batches, and "
        f"{1 - packed / unpadded:.0%} of unpadded ones (with an update in one row)"
    )


def report(corpus: Corpus | Windows, held_out: Sequence[Corpus | Windows]) -> Iterator[str]:
    summary = corpus.summary
    yield "Format: " + ", ".join(f"{name} ({n:,} rows)" for name, n in summary["shapes"].items())
    if isinstance(corpus, Windows):
        yield f"{len(corpus):,} windows, {summary['tokens']:,} tokens"
    else:
        targets = int(corpus.sequences["targets"].sum(dtype=np.int64))
        yield f"{len(corpus):,} examples, {summary['tokens']:,} tokens, {targets:,} targets"
    yield from (f"  {count:,} {note}" for note, count in summary["notes"].items())
    if not summary["notes"]:
        yield "  nothing dropped or cut"
    if isinstance(corpus, Windows):
        return
    yield from _histogram(corpus.sequences["length"])
    keys = _example_keys(corpus)
    yield f"Duplicates: {len(keys) - len(np.unique(keys)):,} examples repeat an earlier one"
    for other in (other for other in held_out if isinstance(other, Corpus)):
        same = np.isin(_example_keys(other), keys).sum()
        prompts = np.isin(other.items["prompt"], corpus.items["prompt"]).sum()
        yield (
            f"Overlap: {same:,} of the {len(other):,} held-out examples are in the training "
            f"data, and {prompts:,} have a prompt that is"
        )
