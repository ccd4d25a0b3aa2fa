"""From records to examples: rendering, tokenising, and the length limit."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxllm.batch import TokenSequence
from jaxllm.data import limits
from jaxllm.data.chat import Joiners
from jaxllm.data.corpus import Chunk, Item, make_chunk
from jaxllm.data.formats import Patterns, filter_parts, read_record, row_filter
from jaxllm.data.readers import Record
from jaxllm.data.rows import common_prefix
from jaxllm.data.tokens import Text, Tokens
from jaxllm.data.windows import Documents
from jaxllm.errors import UserError

_TEXT = "raw text"


class Rules(NamedTuple):
    """The settings that decide a record's tokens and targets."""

    max_length: int
    patterns: Patterns = Patterns()
    filter: str = ""
    raw: bool = False  # join the turns without the chat template
    on_prompt: bool = False  # make every token a target
    pairs: bool = False  # keep the bad answers, and insist on them
    join: bool = False  # a source of raw text is one stream, which is cut into windows
    part: str = ""  # of a pickle, each of whose records must stay one example
    transform: str = ""

    @property
    def names(self) -> list[str]:
        """The fields that these settings name."""
        return [*self.patterns.names, *filter(None, filter_parts(self.filter)[:1])]


class _Rendered(NamedTuple):
    shape: str
    good: list[Text]
    bad: list[Text]
    notes: set[str]


def starts_with_text(records: Iterable[Record], rules: Rules) -> bool:
    """Whether the first record that passes the filter is raw text."""
    passing = (row_filter(rules.filter)(record.fields, set()) for record in records if record.kept)
    with contextlib.suppress(UserError, StopIteration):  # the encoder reports these, with a place
        return isinstance(read_record(next(filter(None, passing)), rules.patterns, rules.raw), str)
    return False


class Encoder:
    def __init__(self, tokenizer: Any, rules: Rules) -> None:
        self.tokenizer, self.rules = tokenizer, rules
        self._tokens, self._join = Tokens(tokenizer), Joiners(tokenizer, rules.raw)
        self._filter = row_filter(rules.filter)
        self._patterns = Patterns(*map(self._tokens.protect, rules.patterns))

    def _render(self, record: Record) -> _Rendered | str:
        """Returns the texts, or the reason for dropping the record."""
        notes: set[str] = set()
        if not record.kept:
            return "data.transform"
        if (fields := self._filter(record.fields, notes)) is None:
            return "data.filter"
        found = read_record(fields, self._patterns, self.rules.raw)
        if self.rules.pairs and (isinstance(found, str) or found.bad is None):
            raise UserError(
                "DPO needs a better and a worse answer, in `chosen` and `rejected` or in lists "
                "`pos` and `neg`. For other fields, set data.response and data.rejected."
            )
        if isinstance(found, str):
            text = self._tokens.escape(found) if self._patterns.response else found
            document = self._join.raw.document(text, record.opens, record.closes)
            return _Rendered(_TEXT, [document], [], notes) if found.strip() else "no text"

        bad = (found.bad or []) if self.rules.pairs else []
        if not (found.good and all(found.good)) or (self.rules.pairs and not bad):
            return "an empty list of answers or messages"
        if found.bad is not None and not self.rules.pairs:
            notes.add("with bad answers left unused")
        if any(not (a[-1]["content"] or "tool_calls" in a[-1]) for a in found.good + bad):
            notes.add("with an empty answer")
        context, tools, answers = self._tokens.escape(
            [found.context, found.tools, found.good + bad]
        )
        texts, room = [], 2 * limits.RECORD_CHARS
        for answer in answers:
            texts.append(self._join.chat.render(context, answer, tools, notes))
            if (room := room - len(texts[-1].text)) < 0:
                raise UserError(
                    f"the answers, each with the prompt, have over {2 * limits.RECORD_CHARS:,} "
                    "characters."
                )
        return _Rendered(found.shape, texts[: len(found.good)], texts[len(found.good) :], notes)

    def _windows(self, document: TokenSequence, notes: set[str]) -> list[Item]:
        """Windows overlap by one token, so that every token but the first is a target once."""
        limit, ids = self.rules.max_length, document.ids
        windows = [ids[start : start + limit] for start in range(0, len(ids) - 1, limit - 1)]
        if len(windows) > 1 and self.rules.part:
            notes.add(f"cut to data.max_length={limit}")
            del windows[1:]
        if len(windows) > 1:
            notes.add(f"split into windows of data.max_length={limit}")
        return [Item([TokenSequence(window, np.arange(len(window)) > 0)]) for window in windows]

    def _cut(self, sequence: TokenSequence, first: int, notes: set[str]) -> TokenSequence | None:
        """Starts the targets at `first`, and leaves out all after the last one within the limit."""
        limit, is_target = self.rules.max_length, sequence.is_target
        targets = np.flatnonzero(is_target)
        if len(targets):
            is_target[first : targets[-1 if self.rules.on_prompt else 0]] = True
        kept = np.flatnonzero(is_target[:limit])
        if not len(kept):
            return None
        if targets[-1] >= limit:
            notes.add(f"cut to data.max_length={limit}")
        return TokenSequence(sequence.ids[: kept[-1] + 1], is_target[: kept[-1] + 1])

    def _item(self, sequences: list[TokenSequence], good: int, notes: set[str]) -> Item | str:
        """Returns the example, or the reason for dropping it."""
        starts = [int(s.is_target.argmax()) for s in sequences if s.is_target.any()]
        if not starts:
            return "no target"
        # The prompt's end may merge with one answer's start and not with another's. All answers
        # then start at the earliest such token, so that they share one prompt.
        first = min(starts + [common_prefix(sequences[0].ids, s.ids) for s in sequences[1:]])
        if self.rules.part and first >= self.rules.max_length:
            notes.add("with a prompt that fills data.max_length, and whose second half is learned")
            first = self.rules.max_length - self.rules.max_length // 2
        first = 1 if self.rules.on_prompt else max(first, 1)
        cut = [self._cut(sequence, first, notes) for sequence in sequences]
        better, worse = (list(filter(None, side)) for side in (cut[:good], cut[good:]))
        if not better or (self.rules.pairs and not worse):
            return f"no target within data.max_length={self.rules.max_length}"
        worse = [w for w in worse if not any(np.array_equal(w.ids, b.ids) for b in better)]
        if self.rules.pairs and not worse:
            return f"the answers do not differ within data.max_length={self.rules.max_length}"
        if len(better) + len(worse) < len(sequences):
            notes.add("with some answers dropped, as empty or as both good and bad")
        return Item(better, worse)

    def _render_all(
        self, records: Sequence[Record], counts: Counter[str]
    ) -> list[tuple[Record, _Rendered]]:
        rendered = []
        for record in records:
            with record.blamed():
                result = self._render(record)
                if isinstance(result, str):
                    counts[f"dropped: {result}"] += 1
                    continue
                for text, _ in result.good + result.bad:
                    text.encode()
                rendered.append((record, result))
        return rendered

    def documents(self, records: Sequence[Record]) -> Documents:
        """For a stream of raw text."""
        counts: Counter[str] = Counter()
        rendered = self._render_all(records, counts)
        for record, result in rendered:
            counts.update(result.notes)
            if result.shape != _TEXT:
                raise UserError(
                    f"{record.place}: a chat among raw text cannot be joined with it. Make the "
                    "chats a source of their own, or set data.join=false."
                )
        ids = [x.ids for x in self._tokens.encode([result.good[0] for _, result in rendered])]
        starts = np.cumsum([0, *map(len, ids)])[:-1]
        opens = np.array([record.opens for record, _ in rendered], bool)
        joined = np.concatenate([np.empty(0, np.uint32), *ids])
        return Documents(joined, starts[opens], len(records), counts)

    def encode(self, records: Sequence[Record]) -> Chunk:
        counts: Counter[str] = Counter()
        rendered = [result for _, result in self._render_all(records, counts)]
        encoded = iter(self._tokens.encode([text for r in rendered for text in r.good + r.bad]))
        items, stops = [], set()
        for shape, good, bad, notes in rendered:
            sequences = [next(encoded) for _ in good + bad]
            stops.add((self._join.raw if shape == _TEXT else self._join.chat).end_of_turn)
            if shape == _TEXT:
                items += self._windows(sequences[0], notes)
            elif isinstance(item := self._item(sequences, len(good), notes), str):
                notes = {f"dropped: {item}"}
            else:
                items.append(item)
            counts.update(notes)
        return make_chunk(items, counts, Counter(r.shape for r in rendered), stops)
