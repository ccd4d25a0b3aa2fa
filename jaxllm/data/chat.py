"""Renders conversations with an unedited chat template, and finds the assistant's turns.

A conversation is rendered twice: as it is, and with a landmark at the end of each message. An
assistant's turn starts where the generation prompt after the previous landmark stops, and ends
with the first end-of-turn token after its own. Nothing depends on how the template treats
earlier turns, which some rewrite.
"""

import functools
import os
import re
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from jaxllm.data import limits
from jaxllm.data.messages import Message, read_messages, read_tools, tools_as_text
from jaxllm.data.tokens import Text, any_of
from jaxllm.errors import UserError

RAW = "none"
_LANDMARK = re.compile("\ufdd0([0-9]+)\ufdd1")
_HELLO = {"role": "user", "content": "Hello"}

type Tools = list[dict[str, Any]]


def _marked(message: Message, number: int) -> Message:
    landmark = f"\ufdd0{number}\ufdd1"
    if "tool_calls" in message:
        *earlier, last = message["tool_calls"]
        function = last["function"] | {"name": last["function"]["name"] + landmark}
        return message | {"tool_calls": [*earlier, last | {"function": function}]}
    # It goes before trailing white space, which templates trim, and a tag that Qwen3 looks for.
    content = message["content"].rstrip().removesuffix("</tool_response>")
    return message | {"content": content + landmark + message["content"][len(content) :]}


def _split(marked: str) -> tuple[str, dict[int, int]]:
    """The text without landmarks, and the offset of each."""
    parts = _LANDMARK.split(marked)
    offsets, offset = {}, 0
    for before, number in zip(parts[::2], parts[1::2], strict=False):
        offset += len(before)
        offsets[int(number)] = offset
    return "".join(parts[::2]), offsets


def _is_target(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) == 1


class Chat:
    """Joins messages with the tokenizer's `chat_template`."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                "the model has no chat template. Set data.template to a Jinja file or a model that "
                f"has one, or to {RAW} to join prompts and answers as they are."
            )
        self._tokenizer, self._variables = tokenizer, tokenizer.special_tokens_map
        self._headers: dict[str, str] = {}  # the last generation prompt seen after each role
        answer = _marked({"role": "assistant", "content": "Hi"}, 1)
        with limits.rendering():
            text, offsets = _split(self._render([_HELLO, answer], []))
        added = any_of(list(tokenizer.get_added_vocab()))
        found = re.match(rf"\s*({added}|<[^<>\s]+>)", text[offsets.get(1, len(text)) :])
        if not found:
            raise UserError(
                "the chat template ends the assistant's turn with no token, so the model could "
                "not learn to stop. Give data.template one that writes {{ eos_token }} there."
            )
        self.end_of_turn: str = found[1]

    def _render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        """What `apply_chat_template` gives, without looking up the special tokens each time."""
        try:
            rendered, _ = render_jinja_template(
                [messages],
                tools=tools or None,
                chat_template=self._tokenizer.get_chat_template(tools=tools or None),
                add_generation_prompt=prompt,
                **self._variables,
            )
        except MemoryError:
            raise
        except Exception as error:  # a template can raise whatever Python's operators do
            raise UserError(f"the chat template fails: {str(error)[:300]}") from None
        extra = len(rendered[0]) - limits.TEMPLATE_CHARS
        if extra > 0 and extra > limits.TEMPLATE_GROWTH * len(repr((messages, tools))):
            raise UserError(
                f"the chat template makes {len(rendered[0]):,} characters of a far shorter text."
            )
        return rendered[0]

    @functools.cached_property
    def _knows(self) -> tuple[bool, bool]:
        """Whether the template shows a list of tools, and whether it shows calls and results."""
        call = {"role": "assistant", "tool_calls": [{"name": "called_tool"}]}
        turns = read_messages([_HELLO, call, {"role": "tool", "content": "its_result"}], "")
        tools = read_tools([{"name": "listed_tool", "description": "", "parameters": {}}])

        def shows(messages: list[Message], *words: str) -> bool:
            try:
                return all(word in self._render(messages, tools) for word in words)
            except UserError:
                return False

        return shows(turns[:1], "listed_tool"), shows(turns, "called_tool", "its_result")

    def _spelled(
        self, messages: list[Message], tools: Tools, notes: set[str]
    ) -> tuple[list[Message], Tools]:
        if len(messages) > limits.MESSAGES:
            raise UserError(f"a conversation has over {limits.MESSAGES:,} messages.")
        calls = any(message["role"] == "tool" or "tool_calls" in message for message in messages)
        spell_tools, spell_calls = tools and not self._knows[0], calls and not self._knows[1]
        if spell_tools or spell_calls:
            notes.add("with tools written as text, which the template lacks")
            messages = tools_as_text(messages, tools if spell_tools else [], spell_calls)
        return messages, [] if spell_tools else tools

    @limits.rendering()
    def prompt(self, messages: list[Message], tools: Tools) -> str:
        """Up to where the assistant starts to speak."""
        return self._render(*self._spelled(messages, tools, set()), prompt=True)

    def _start(
        self, text: str, offset: int, history: list[Message], tools: Tools, asked: set[str]
    ) -> int:
        """Where the turn after `history` starts, given the offset of its last landmark.

        `asked` has the roles for which this conversation has rendered a generation prompt.
        """
        role = history[-1]["role"]
        known = self._headers.get(role)
        if known and role in asked:  # or each turn without the prompt's last tag would render all
            known = re.sub(r"<think>\s*\Z", "", known)
        if known is None or not text.startswith(known, offset):
            self._headers[role] = _LANDMARK.split(self._render(history, tools, prompt=True))[-1]
            asked.add(role)
        header, found = self._headers[role], text[offset : offset + len(self._headers[role])]
        if found != header:  # the prompt may open a tag, such as <think>, that this turn lacks
            header = re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([header, found]))  # noqa: RUF071
        return offset + len(header)

    @limits.rendering()
    def render(
        self, context: list[Message], answer: list[Message], tools: Tools, notes: set[str]
    ) -> Text:
        """Adds to `notes` whatever the user should hear about this conversation."""
        messages: list[Message] = [message | {"weight": 0} for message in context] + answer
        messages, tools = self._spelled(messages, tools, notes)

        # An empty system message is left alone: templates may treat it as absent.
        marked = [
            _marked(message, number)
            if message["content"] or message["role"] != "system"
            else message
            for number, message in enumerate(messages)
        ]
        text, offsets = _split(self._render(marked, tools))
        if text != self._render(messages, tools):
            raise UserError("cannot find the assistant's turns in the chat template's output.")
        spans, asked = [], set[str]()
        for number, message in enumerate(messages):
            said = (
                message["content"],
                message.get("reasoning_content", ""),
                message.get("thinking", ""),
            )
            near = text[offsets.get(number - 1, 0) : offsets.get(number + 1)]
            lost = (_lost(part, near) and _lost(part, text) for part in said)
            if message["role"] != "tool" and any(lost):
                notes.add(f"with {message['role']} text that the template leaves out")
            if not _is_target(message):
                continue
            if not {number - 1, number} <= offsets.keys():
                notes.add("with an assistant turn that follows no prompt, and is no target")
                continue
            start = self._start(text, offsets[number - 1], marked[:number], tools, asked)
            end = text.find(self.end_of_turn, offsets[number], offsets.get(number + 1))
            spans.append((start, offsets[number] if end < 0 else end + len(self.end_of_turn)))
        return Text(text, spans)


def _lost(said: str, text: str) -> bool:
    """Templates may trim text, and rewrite the white space around thinking."""
    said = said.strip()
    return said not in text and any(
        part.strip() not in text for part in re.split("</?think>", said)
    )


class Raw:
    """Joins texts with nothing between them, after BOS if the tokenizer adds one."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.eos_token:
            raise UserError("text without a chat template needs a tokenizer with an EOS token.")
        self.end_of_turn: str = tokenizer.eos_token
        adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        self._bos = tokenizer.bos_token if adds_bos else ""

    def _opened(self, text: str) -> str:
        return self._bos + text.removeprefix(self._bos)

    def _closed(self, text: str) -> str:
        return text.removesuffix(self.end_of_turn) + self.end_of_turn

    def document(self, text: str, opens: bool, closes: bool) -> Text:
        text = self._opened(text) if opens else text
        text = self._closed(text) if closes else text
        return Text(text, [(0, len(text))])

    def prompt(self, messages: list[Message], tools: Tools) -> str:
        return self.render(messages, [], tools, set()).text

    def render(
        self, context: list[Message], answer: list[Message], tools: Tools, notes: set[str]
    ) -> Text:
        """Each of the assistant's turns ends with EOS."""
        messages = [message | {"weight": 0} for message in context] + answer
        text, spans = "", []
        for message in tools_as_text(messages, tools, calls=True):
            start = len(text) or len(self._bos)
            part = message["content"]
            part = self._closed(part) if message["role"] == "assistant" else part
            text += part if text else self._opened(part)
            if _is_target(message):
                spans.append((start, len(text)))
        return Text(text, spans)


class Joiners:
    """Each is made when first needed: raw text needs no template, and a chat no EOS token."""

    def __init__(self, tokenizer: Any, raw: bool) -> None:
        self._tokenizer, self._is_raw = tokenizer, raw

    @functools.cached_property
    def raw(self) -> Raw:
        return Raw(self._tokenizer)

    @functools.cached_property
    def chat(self) -> Chat | Raw:
        return self.raw if self._is_raw else Chat(self._tokenizer)
