"""From text to a prompt's ids, and from an answer's ids back to text."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxllm.data.chat import Joiners
from jaxllm.data.formats import Fields, read_prompt
from jaxllm.data.readers import Record, read_records
from jaxllm.data.sources import Source
from jaxllm.data.tokens import Text, Tokens
from jaxllm.errors import UserError
from jaxllm.evaluation.generation import Answer, Decoding, Ids
from jaxllm.model.pretrained import Pretrained

_TAIL = 16  # tokens that decide how the next one is spelled


def _records(source: Source) -> Iterator[Record]:
    """A text file has a prompt on each line."""
    if source.kind != ".txt":
        return read_records(source)
    lines = "".join(block.fields["text"] for block in read_records(source)).split("\n")
    return (
        Record({"prompt": line.lstrip("\ufeff")}, f"{source.name}:{number}", len(line))
        for number, line in enumerate(lines, 1)
        if line.strip()
    )


class Prompter:
    """Renders as training does. A model without a chat template continues the text as it is."""

    def __init__(self, model: Pretrained, tokenizer: Any, raw: bool) -> None:
        self.tokenizer, self.raw = tokenizer, raw or not tokenizer.chat_template
        self._tokens, self._vocabulary = Tokens(tokenizer), model.arch.vocabulary
        self._join = Joiners(tokenizer, self.raw)
        self._stops, self._context = model.stops, model.context

    def _encode(self, texts: Sequence[str]) -> list[Ids]:
        "".join(texts).encode()  # the tokenizer has no clear error for half of a surrogate pair
        encoded = [sequence.ids for sequence in self._tokens.encode([Text(t, []) for t in texts])]
        return list(map(self.checked, encoded))

    def checked(self, ids: Ids) -> Ids:
        if (highest := ids.max(initial=0)) >= self._vocabulary:
            raise UserError(
                f"it has the token id {highest}, but the embedding has {self._vocabulary} rows."
            )
        return ids

    def plain(self, texts: Sequence[str]) -> list[Ids]:
        """Without any special token."""
        return self._encode(self._tokens.escape(list(texts)))

    def _prompt(self, text: str) -> Ids:
        (ids,) = self._encode([text])
        if not len(ids):
            raise UserError("the prompt is empty.")
        if len(ids) >= self._context:
            raise UserError(
                f"the prompt has {len(ids):,} tokens; the model takes {self._context:,}."
            )
        return ids

    def chat(self, fields: Fields, system: str = "") -> Ids:
        if isinstance(found := read_prompt(fields, system), str):
            return self.document(found)
        return self._prompt(self._join.chat.prompt(*self._tokens.escape(list(found))))

    def read(
        self, files: Sequence[Source], limit: int, typed: Sequence[str] = (), system: str = ""
    ) -> list[Ids]:
        """The first of the `typed` prompts and of those in the files."""
        given, prompts = (Record({"prompt": text}, "--prompt") for text in typed), []
        for record in itertools.islice(
            itertools.chain(given, *map(_records, files)), limit or None
        ):
            with record.blamed():
                prompts.append(self.chat(record.fields, system))
        if not prompts:
            raise UserError(f"{files[0].name} holds no prompt.")
        return prompts

    def document(self, text: str) -> Ids:
        """The start of a text, after BOS if the tokenizer adds one."""
        return self._prompt(self._join.raw.document(self._tokens.escape(text), True, False).text)

    def spelled(self, ids: Sequence[int] | Ids) -> str:
        return self.tokenizer.backend_tokenizer.decode(list(ids), skip_special_tokens=False)

    def decoding(self, max_new_tokens: int, endings: Sequence[str] = ()) -> Decoding:
        """An answer ends with a stop token, or with the end of a turn or one of the `endings`."""
        vocabulary = self.tokenizer.get_vocab()
        closers = {self._join.chat.end_of_turn, self._join.raw.end_of_turn}
        stops = {*self._stops, *(vocabulary[text] for text in closers if text in vocabulary)}
        endings = *endings, *(text for text in closers if text not in vocabulary)

        tail = _TAIL + max((len(text.encode()) for text in endings), default=0)

        def until(ids: list[int]) -> bool:
            return any(map(self.spelled(ids[-tail:]).__contains__, endings))

        return Decoding(max_new_tokens, stops, until if endings else None, endings)

    def text(self, answer: Answer, how: Decoding, continues: bool = False) -> str:
        """Without what ended it. Alone, SentencePiece would drop a continuation's first space."""
        ids = answer.ids[: -1 if answer.ids[-1] in how.stops else None]
        tail = answer.prompt[-_TAIL:] if continues or self.raw else np.empty(0, int)
        text = self.spelled([*tail, *ids]).removeprefix(self.spelled(tail))
        return text[: min((text.index(x) for x in how.endings if x in text), default=None)]
