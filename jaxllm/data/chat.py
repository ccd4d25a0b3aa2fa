"""Renders conversations with an unedited chat template, and finds the assistant's turns.

A conversation is rendered twice: as it is, and with a landmark at the end of each message. An
assistant's turn starts where the generation prompt after the previous landmark stops, and ends
with the first end-of-turn token after its own. Nothing depends on how the template treats
earlier turns, which some rewrite.
"""

import os
import re
from typing import Any

import jinja2

from jaxllm.data.formats import Message
from jaxllm.data.tokens import Text, any_of
from jaxllm.errors import UserError

RAW = "none"
_LANDMARK = re.compile("\ufdd0([0-9]+)\ufdd1")


def _marked(message: Message, number: int) -> Message:
    # The landmark goes before any trailing white space, which a template may trim.
    content = message["content"].rstrip()
    rest = message["content"][len(content) :]
    return message | {"content": f"{content}\ufdd0{number}\ufdd1{rest}"}


def _split(marked: str) -> tuple[str, dict[int, int]]:
    """The text without landmarks, and the offset of each."""
    parts = _LANDMARK.split(marked)
    offsets, offset = {}, 0
    for before, number in zip(parts[::2], parts[1::2], strict=False):
        offset += len(before)
        offsets[int(number)] = offset
    return "".join(parts[::2]), offsets


class Chat:
    """Joins messages with the tokenizer's `chat_template`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._headers: dict[str, str] = {}  # the last generation prompt seen after each role
        probe = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        text, offsets = _split(self._render([probe[0], _marked(probe[1], 1)]))
        added = any_of(list(tokenizer.get_added_vocab()))
        found = re.match(rf"\s*({added}|<[^<>\s]+>)", text[offsets.get(1, len(text)) :])
        if not found:
            raise UserError(
                "The chat template ends the assistant's turn with no token, so the model could "
                "not learn to stop. Give data.template one that writes {{ eos_token }} there."
            )
        self.end_of_turn: str = found[1]

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompt
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise UserError(f"the chat template fails: {error}") from None

    def _start(self, text: str, offset: int, history: list[Message]) -> int:
        """Where the turn after `history` starts, given the offset of its last landmark."""
        role = history[-1]["role"]
        if role not in self._headers or not text.startswith(self._headers[role], offset):
            self._headers[role] = _LANDMARK.split(self._render(history, prompt=True))[-1]
        header = self._headers[role]
        return offset + len(os.path.commonprefix([header, text[offset : offset + len(header)]]))  # noqa: RUF071

    def render(self, messages: list[Message]) -> Text:
        marked = [_marked(message, number) for number, message in enumerate(messages)]
        text, offsets = _split(self._render(marked))
        if text != self._render(messages):
            raise UserError("cannot find the assistant's turns in the chat template's output.")
        spans = []
        for number, message in enumerate(messages):
            if message["role"] == "assistant" and {number - 1, number} <= offsets.keys():
                start = self._start(text, offsets[number - 1], marked[:number])
                end = text.find(self.end_of_turn, offsets[number])
                spans.append((start, offsets[number] if end < 0 else end + len(self.end_of_turn)))
        return Text(text, spans)


class Raw:
    """Joins messages with nothing between them, and ends each answer with the EOS token."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.eos_token:
            raise UserError(f"data.template={RAW} needs a tokenizer that has an EOS token.")
        self.end_of_turn: str = tokenizer.eos_token
        adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        self._bos = tokenizer.bos_token if adds_bos else ""

    def render(self, messages: list[Message]) -> Text:
        text = "" if messages[0]["content"].startswith(self._bos) else self._bos
        spans = []
        for message in messages:
            start, text = len(text), text + message["content"]
            if message["role"] == "assistant":
                text = text.removesuffix(self.end_of_turn) + self.end_of_turn
                spans.append((min(start, len(text) - len(self.end_of_turn)), len(text)))
        return Text(text, spans)
