"""From text to token ids, with targets found by character offsets.

Text in a message that spells a control token must stay text. `Tokens.escape` breaks such a
spelling with a Unicode noncharacter, which `Tokens.encode` takes out again.
"""

import bisect
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer

from jaxllm.batch import TokenSequence

_AS_TEXT, _AS_TOKEN = "\ufdd2", "\ufdd3"


class Text(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # ascending; a token that overlaps one is a target


def any_of(spellings: Sequence[str]) -> str:
    """A pattern that prefers the longest match."""
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


def _targets(encoding: Any, spans: list[tuple[int, int]]) -> np.ndarray:
    tokens = range(len(encoding))
    is_target = np.zeros(len(tokens), bool)
    for start, end in spans:
        first = bisect.bisect_right(tokens, start, key=lambda i: encoding.token_to_chars(i)[1])
        stop = bisect.bisect_left(tokens, end, key=lambda i: encoding.token_to_chars(i)[0])
        is_target[max(first, 1) : stop] = True
    return is_target


class Tokens:
    """Wraps a transformers tokenizer. It adds no token of its own accord."""

    def __init__(self, tokenizer: Any) -> None:
        self._plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._plain.no_padding()
        self._plain.no_truncation()
        self._plain.post_processor = None  # it may trim white space off the offsets
        # DeepSeek's turn markers, for one, are not flagged special. <think> and its like are text.
        listed = self._plain.get_added_tokens_decoder().values()
        self._plain.add_special_tokens([t for t in listed if re.match("<[|\uff5c]", t.content)])
        added = self._plain.get_added_tokens_decoder()
        self._controls = {id_: token for id_, token in added.items() if token.special}
        self._control = re.compile(any_of([token.content for token in self._controls.values()]))

    def _mark(self, text: str, mark: str) -> str:
        return self._control.sub(lambda found: found[0][0] + mark + found[0][1:], text)

    def protect(self, pattern: str) -> str:
        """Lets a format string's own control tokens pass through `escape`."""
        return self._mark(pattern, _AS_TOKEN)

    def escape(self, value: Any) -> Any:
        """Makes the control tokens in any JSON value plain text."""
        if isinstance(value, str):
            return self._mark(value, _AS_TEXT).replace(_AS_TOKEN, "")
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value

    @functools.cached_property
    def _strict(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """A tokenizer that knows control tokens by aliases alone, and the aliases' real ids."""
        strict = Tokenizer.from_str(self._plain.to_str())
        strict.encode_special_tokens = True
        aliases = {
            id_: AddedToken(
                _AS_TOKEN + t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
            )
            for id_, t in self._controls.items()
        }
        strict.add_tokens(list(aliases.values()))
        return strict, {strict.token_to_id(t.content): id_ for id_, t in aliases.items()}

    def _encode_escaped(self, text: str, spans: list[tuple[int, int]]) -> TokenSequence:
        strict, real_ids = self._strict
        cuts = [0, *itertools.chain(*spans), len(text)]
        parts = [
            self._control.sub(_AS_TOKEN + r"\g<0>", text[a:b]).replace(_AS_TEXT, "")
            for a, b in itertools.pairwise(cuts)
        ]
        ends = list(itertools.accumulate(map(len, parts)))
        encoding = strict.encode("".join(parts))
        ids = np.array([real_ids.get(id_, id_) for id_ in encoding.ids], np.uint32)
        return TokenSequence(
            ids, _targets(encoding, list(zip(ends[::2], ends[1::2], strict=False)))
        )

    def encode(self, texts: Sequence[Text]) -> list[TokenSequence]:
        encodings = self._plain.encode_batch([text for text, _ in texts])
        return [
            self._encode_escaped(text, spans)
            if _AS_TEXT in text
            else TokenSequence(np.array(encoding.ids, np.uint32), _targets(encoding, spans))
            for (text, spans), encoding in zip(texts, encodings, strict=True)
        ]
