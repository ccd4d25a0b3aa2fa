"""From a record of any known shape to a context and its good and bad answers."""

import itertools
import json
import re
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxllm.data.messages import Message, is_messages, read_messages, read_tools, text_of
from jaxllm.errors import UserError

type Fields = dict[str, Any]
type Turns = list[Message]

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "context", "question", "input")  # in the order of joining
_RESPONSES = ("completion", "response", "output", "answer")
_PREFERENCES = (("chosen", "rejected"), ("pos", "neg"))
_TEXTS = ("text", "content")
NAMES = (
    *(*_CONVERSATIONS, *_PROMPTS, *_RESPONSES, *itertools.chain(*_PREFERENCES), *_TEXTS),
    *("system", "system_prompt", "history", "tools", "functions", "label"),
)
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


class Patterns(NamedTuple):
    """Format strings over a record; an empty one means detect."""

    prompt: str = ""
    response: str = ""
    rejected: str = ""

    @property
    def names(self) -> list[str]:
        return re.findall(r"(?<!\{)(?:\{\{)*\{([^{}.\[:!]+)", " ".join(self))


class Dialogue(NamedTuple):
    """Each answer continues the context. The assistant's turns in an answer are its targets."""

    shape: str
    context: Turns
    good: list[Turns]
    bad: list[Turns] | None  # None if the record states no preference
    tools: list[dict[str, Any]]


class _Filtered(str):
    """A `label` that has served as the filter, and so no longer marks unpaired data."""


class _Filler(string.Formatter):
    def get_field(self, name: str, args: Sequence[Any], fields: Any) -> Any:
        try:
            value, key = super().get_field(name, args, fields)
        except KeyError:
            value, key = None, name
        if value is None:
            raise UserError(f"the field {name!r} is missing or null; it has {', '.join(fields)}.")
        return (
            json.dumps(value, ensure_ascii=False) if type(value) in (list, dict) else value
        ), key


def _fill(pattern: str, fields: Fields) -> str:
    try:
        return _Filler().vformat(pattern, (), fields)
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        raise UserError(
            f"the format {pattern!r} does not apply ({error}). Write literal braces as {{{{ }}}}."
        ) from None


def _first(names: Sequence[str], fields: Fields) -> str | None:
    """One that is empty comes last: it may be a table's gap."""
    return min(
        (name for name in names if name in fields), key=lambda x: fields[x] == "", default=None
    )


def _turns(value: Any, name: str, role: str) -> Turns:
    if is_messages(value):
        return read_messages(value, f"the field {name!r}")
    return [{"role": role, "content": text_of(value, f"the field {name!r}")}]


def _context(fields: Fields, pattern: str) -> tuple[str, Turns]:
    """The names of what was found, and its turns."""
    if pattern:
        return "data.prompt", _turns(_fill(pattern, fields), "", "user")
    if (name := _first(_CONVERSATIONS, fields)) and fields[name] != "":
        return name, read_messages(fields[name], f"the field {name!r}")
    if not (names := [name for name in _PROMPTS if name in fields]):
        return "", []
    if is_messages(fields[names[0]]):
        return names[0], _turns(fields[names[0]], names[0], "user")
    # No part of a prompt is left out, but `prompt` is often the others put together.
    parts = {name: text_of(fields[name], f"the field {name!r}") for name in names}
    whole = parts.get("prompt", "")
    used = {name: x for name, x in parts.items() if x and (name == "prompt" or x not in whole)}
    history = fields.get("history") or []
    if not isinstance(history, list) or any(
        type(pair) is not list or len(pair) != 2 for pair in history
    ):
        raise UserError("the field 'history' must be a list of [prompt, response] pairs.")
    earlier = [_turns(q, "history", "user") + _turns(a, "history", "assistant") for q, a in history]
    last = _turns("\n\n".join(used.values()), "", "user")
    return " + ".join(used), [turn for turns in (*earlier, last) for turn in turns]


def _answers(fields: Fields, name: str) -> list[Turns]:
    value: Any = fields.get(name)
    several = isinstance(value, list) and not any(isinstance(item, dict) for item in value)
    return [_turns(answer, name, "assistant") for answer in (value if several else [value])]


def _common(answers: Sequence[Sequence[Any]]) -> int:
    """How many leading items all share, leaving each at least one."""
    differs = (
        i
        for i, items in enumerate(zip(*answers, strict=False))
        if any(x != items[0] for x in items)
    )
    return next(differs, max(0, min(map(len, answers)) - 1))


def _transcripts(texts: list[str], raw: bool) -> list[Turns]:
    """Splits whole transcripts, in which the prompt is implicit, into turns."""
    if not raw and all(_SPEAKER.match(text) for text in texts):
        parts = [_SPEAKER.split(text) for text in texts]
        turns = [
            [{"from": a, "value": b} for a, b in zip(p[1::2], p[2::2], strict=True)] for p in parts
        ]
        return [read_messages(transcript, "a transcript") for transcript in turns]
    shared = texts[0][: _common(texts)]
    before, speaker, _ = shared.rpartition("\n\nAssistant:")
    # Up to the last white space. Searching from the left would take quadratic time.
    prompt = before + speaker if speaker else re.sub(r"\A\S*\s?", "", shared[::-1])[::-1]
    if not prompt:
        raise UserError("there is no prompt, and the answers do not start alike. Set data.prompt.")
    return [_turns(prompt, "", "user") + _turns(t[len(prompt) :], "", "assistant") for t in texts]


def _preference(
    context: Turns, answers: list[Turns], raw: bool, formatted: bool
) -> tuple[Turns, list[Turns]]:
    """Answers may repeat the prompt, or be its only source. A `formatted` context always stays."""
    if context and context[-1]["role"] == "assistant":  # a copy of the chosen conversation
        context = context[:-1]
    if all(len(answer) == 1 for answer in answers):
        texts = [answer[0]["content"] for answer in answers]
        prompt = context[-1]["content"] if context else ""
        if not context or (_SPEAKER.match(prompt) and all(t.startswith(prompt) for t in texts)):
            answers = _transcripts(texts, raw)
    whole = [answer for answer in answers if answer[0]["role"] in ("system", "user")]
    if not whole:
        return context, answers
    shared = _common(whole)
    if not shared or any(answer[shared]["role"] != "assistant" for answer in whole):
        raise UserError("the chosen and rejected conversations differ before any answer.")
    repeated = whole[0][:shared]
    if not formatted and context[-shared:] != repeated:
        system = [m for m in context[:1] if m["role"] == "system" != repeated[0]["role"]]
        context = system + repeated
    return context, [answer[shared:] if answer in whole else answer for answer in answers]


def _system(fields: Fields, turns: Turns, default: str = "") -> Turns:
    """The turn that a field puts before these."""
    system = fields.get("system") or fields.get("system_prompt") or default
    lacking = system and turns and turns[0]["role"] != "system"
    return _turns(system, "system", "system") if lacking else []


def _tools(fields: Fields) -> list[dict[str, Any]]:
    return read_tools(fields.get("tools") or fields.get("functions"))


def _is_unpaired(fields: Fields) -> bool:
    label = fields.get("label")
    spellings = ("true", "false", "0", "1") if "completion" in fields else ("true", "false")
    return not isinstance(label, _Filtered) and str(label).lower() in spellings


def read_record(record: Fields, patterns: Patterns, raw: bool) -> Dialogue | str:
    """Returns a dialogue, or raw text. `raw` says that no chat template will be applied."""
    # Tables give every row every column, and fill the gaps with null, NaN or nothing.
    gaps = (None, "") if any(record.get(name) for name in _TEXTS) else (None,)
    fields = {name: x for name, x in record.items() if x == x and x not in gaps}
    source, context = _context(fields, patterns.prompt)
    response, text = _first(_RESPONSES, fields), _first(_TEXTS, fields)
    filled = {name for name, x in fields.items() if x != "" or not response}
    names = next((pair for pair in _PREFERENCES if filled & {*pair}), None)
    finished = source in _CONVERSATIONS and (not context or context[-1]["role"] == "assistant")
    good: list[Turns] = []
    bad: list[Turns] | None = None

    if patterns.response:
        shape, good = "data.response", [_turns(_fill(patterns.response, fields), "", "assistant")]
        if not context and not patterns.rejected and not names:
            if raw:
                return good[0][0]["content"]
            raise UserError("no prompt found. Set data.prompt, or data.template=none for raw text.")
    elif names:
        shape, good = "/".join(names), _answers(fields, names[0])
    elif context and _is_unpaired(fields):
        raise UserError(
            "this is unpaired preference data (KTO): one answer with a true or false `label`. DPO "
            "needs `chosen` and `rejected`; for SFT, set data.filter='label == true'."
        )
    elif response and context and not finished:
        shape, good = response, [_turns(fields[response], response, "assistant")]
    elif source in _CONVERSATIONS:
        shape, good, context = "", [context], []
    elif text == "content" and fields.get("role") in ("system", "user", "assistant"):
        raise UserError("this is one message. A record holds a list of them, in `messages`.")
    elif text and not patterns.prompt:
        return text_of(fields[text], f"the field {text!r}")
    elif null := _first(
        (*_RESPONSES, *_PROMPTS, *_CONVERSATIONS, *_TEXTS), dict.fromkeys(record.keys() - fields)
    ):
        raise UserError(f"the field {null!r} is missing or null.")
    else:
        raise UserError(
            f"cannot tell the prompt and the response among the fields {', '.join(fields)}. "
            "Set data.prompt and data.response, such as '{question}' and '{answer}'."
        )

    if patterns.rejected:
        bad = [_turns(_fill(patterns.rejected, fields), "", "assistant")]
    elif names:
        bad = _answers(fields, names[1])
    if good and bad:
        context, answers = _preference(context, good + bad, raw, bool(patterns.prompt))
        good, bad = answers[: len(good)], answers[len(good) :]

    context = _system(fields, context or (good[0] if good else [])) + context
    return Dialogue(" + ".join(filter(None, [source, shape])), context, good, bad, _tools(fields))


def read_prompt(record: Fields, system: str = "") -> tuple[Turns, list[dict[str, Any]]] | str:
    """The turns before a record's last answer, which it need not have, and its tools; or raw text.

    `system` is for a record that has no such turn.
    """
    fields = {name: x for name, x in record.items() if x == x and x is not None}
    _, turns = _context(fields, "")
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not turns and (text := _first(_TEXTS, fields)):
        return text_of(fields[text], f"the field {text!r}")
    if not turns:
        raise UserError(f"no `prompt` or `messages` among the fields {', '.join(fields)}.")
    return _system(fields, turns, system) + turns, _tools(fields)


def _plain(value: Any) -> str:
    """For comparing: tables spell true as True or TRUE, and 1 as 1.0. Version 3.10 is not 3.1."""
    text = value if isinstance(value, str) else json.dumps(value, default=str).strip('"')
    if whole := re.fullmatch(r"(-?(?:0|[1-9]\d*))\.0+", text):
        return whole[1]
    return text.lower() if text.lower() in ("true", "false") else "null" if text == "None" else text


def filter_parts(rule: str) -> list[str]:
    """The field, the operator and the value."""
    return [part.strip() for part in [*re.split("(==|!=)", rule, maxsplit=1), "", ""][:3]]


def row_filter(rule: str) -> Callable[[Fields, set[str]], Fields | None]:
    """`field == value` or `field != value`. Records without the field pass, with a note.

    Returns the record, or None if it fails.
    """
    if not rule:
        return lambda fields, notes: fields
    name, operator, value = filter_parts(rule)
    if not (name and operator):
        raise UserError(f"data.filter is {rule!r}; write 'field == value' or 'field != value'.")
    wanted = _plain(value.strip("'\""))

    def apply(fields: Fields, notes: set[str]) -> Fields | None:
        if name not in fields:
            notes.add(f"kept, since they lack data.filter's field {name!r}")
            return fields
        found = fields[name]
        if (_plain(found) == wanted) != (operator == "=="):
            return None
        return fields | {"label": _Filtered(found)} if name == "label" else fields

    return apply
