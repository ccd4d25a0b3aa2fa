"""From a record of any known shape to a context and its good and bad answers."""

import json
import re
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxllm.data.messages import Message, read_messages, read_tools, text_of
from jaxllm.errors import UserError

type Fields = dict[str, Any]
type Turns = list[Message]

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "input")
_RESPONSES = ("completion", "response", "output", "answer")
_PREFERENCES = (("chosen", "rejected"), ("pos", "neg"))
_TEXTS = ("text", "content")
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


class Patterns(NamedTuple):
    """Format strings over a record; an empty one means detect."""

    prompt: str = ""
    response: str = ""
    rejected: str = ""


class Dialogue(NamedTuple):
    """Each answer continues the context. The assistant's turns in an answer are its targets."""

    shape: str
    context: Turns
    good: list[Turns]
    bad: list[Turns] | None  # None if the record states no preference
    tools: list[dict[str, Any]]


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
    """Tables give every row every column, so a field with a value wins over a null one."""
    present = [name for name in names if name in fields]
    return min(present, key=lambda name: fields[name] is None, default=None)


def _is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool(first.keys() & {"role", "from"})


def _turns(value: Any, name: str, role: str) -> Turns:
    if _is_messages(value):
        return read_messages(value, f"the field {name!r}")
    return [{"role": role, "content": text_of(value, f"the field {name!r}")}]


def _context(fields: Fields, pattern: str) -> tuple[str, Turns]:
    """The name of what was found, and its turns."""
    if pattern:
        return "data.prompt", _turns(_fill(pattern, fields), "", "user")
    name = _first((*_CONVERSATIONS, *_PROMPTS), fields)
    if name is None:
        return "", []
    if name in _CONVERSATIONS:
        return name, read_messages(fields[name], f"the field {name!r}")
    turns = _turns(fields[name], name, "user")
    if name == "instruction" and (extra := fields.get("input") or fields.get("context")):
        turns[-1]["content"] += "\n\n" + text_of(extra, "the field 'input'")
    history = fields.get("history") or []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError("the field 'history' must be a list of [prompt, response] pairs.")
    earlier = [_turns(q, "history", "user") + _turns(a, "history", "assistant") for q, a in history]
    return name, [turn for pair in earlier for turn in pair] + turns


def _answers(fields: Fields, name: str) -> list[Turns]:
    value = fields[name]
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
    prompt = before + speaker if speaker else re.sub(r"\s?\S*\Z", "", shared, count=1)
    if not prompt:
        raise UserError("there is no prompt, and the answers do not start alike. Set data.prompt.")
    return [_turns(prompt, "", "user") + _turns(t[len(prompt) :], "", "assistant") for t in texts]


def _preference(context: Turns, answers: list[Turns], raw: bool) -> tuple[Turns, list[Turns]]:
    """Moves what all answers share into the context, which they may repeat or leave implicit."""
    if not context and all(len(answer) == 1 for answer in answers):
        answers = _transcripts([answer[0]["content"] for answer in answers], raw)
    if all(answer[0]["role"] != "assistant" for answer in answers):  # whole conversations
        if answers[0][0]["role"] == "tool":
            return context, answers
        shared = _common(answers)
        if not shared or any(answer[shared]["role"] != "assistant" for answer in answers):
            raise UserError("the chosen and rejected conversations differ before any answer.")
        system = [m for m in context[:1] if m["role"] == "system" != answers[0][0]["role"]]
        return system + answers[0][:shared], [answer[shared:] for answer in answers]
    return context, answers


def read_record(fields: Fields, patterns: Patterns, raw: bool) -> Dialogue | str:
    """Returns a dialogue, or raw text. `raw` says that no chat template will be applied."""
    source, context = _context(fields, patterns.prompt)
    names = next((pair for pair in _PREFERENCES if pair[0] in fields), None)
    response, text = _first(_RESPONSES, fields), _first(_TEXTS, fields)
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
    elif isinstance(fields.get("label"), bool) and context:
        raise UserError(
            "this is unpaired preference data (KTO): one answer with a true or false `label`. DPO "
            "needs `chosen` and `rejected`; for SFT, set data.filter='label == true'."
        )
    elif response and context:
        shape, good = response, [_turns(fields[response], response, "assistant")]
    elif source in _CONVERSATIONS:
        shape, good, context = "", [context], []
    elif text and not patterns.prompt:
        return text_of(fields[text], f"the field {text!r}")
    else:
        raise UserError(
            f"cannot tell the prompt and the response among the fields {', '.join(fields)}. "
            "Set data.prompt and data.response, such as '{question}' and '{answer}'."
        )

    if patterns.rejected:
        bad = [_turns(_fill(patterns.rejected, fields), "", "assistant")]
    elif names:
        bad = _answers({names[1]: None} | fields, names[1])
    if good and bad:
        context, answers = _preference(context, good + bad, raw)
        good, bad = answers[: len(good)], answers[len(good) :]

    system = fields.get("system") or fields.get("system_prompt")
    opening = (context or (good[0] if good else []))[:1]
    if system and opening and opening[0]["role"] != "system":
        context = _turns(system, "system", "system") + context
    tools = read_tools(fields.get("tools") or fields.get("functions"))
    return Dialogue(" + ".join(filter(None, [source, shape])), context, good, bad, tools)


def row_filter(rule: str) -> Callable[[Fields], Fields | None]:
    """`field == value` or `field != value`. Records without the field pass.

    Returns the record, or None if it fails. A `label` that has served as the filter is taken out.
    """
    if not rule:
        return lambda fields: fields
    name, operator, value = (
        part.strip() for part in [*re.split("(==|!=)", rule, maxsplit=1), "", ""][:3]
    )
    if not (name and operator):
        raise UserError(f"data.filter is {rule!r}; write 'field == value' or 'field != value'.")
    value = value.strip("'\"")

    def apply(fields: Fields) -> Fields | None:
        if name not in fields:
            return fields
        found = fields[name]
        equal = value == str(found) or (
            not isinstance(found, str) and value == json.dumps(found, default=str)
        )
        if equal != (operator == "=="):
            return None
        return fields | {"label": str(found)} if name == "label" else fields

    return apply
