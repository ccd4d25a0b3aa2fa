"""Brings OpenAI's and ShareGPT's messages into the one form that chat templates expect."""

import json
from collections.abc import Container
from typing import Any

from jaxllm.data import limits
from jaxllm.errors import UserError

type Message = dict[str, Any]

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
_KEPT = ("name", "tool_call_id", "weight")
_THOUGHTS = ("reasoning_content", "thinking")


def parsed(value: Any, what: str) -> Any:
    """Tables and some APIs store structure as JSON text."""
    if isinstance(value, str):
        try:
            limits.measured(value := json.loads(value))
        except (ValueError, RecursionError):
            raise UserError(f"{what} is not valid JSON.") from None
    return value


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    items = [value] if isinstance(value := parsed(value, what), dict) else value
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise UserError(f"{what} must be a list of objects.")
    return items


def text_of(value: Any, what: str) -> str:
    """A string, a number, or a list of OpenAI's text parts."""
    if isinstance(value, str | int | float) and value == value:  # not NaN
        return str(value)
    if not isinstance(value, list):
        raise UserError(f"{what} is {'missing or null' if value is None else 'not text'}.")
    parts = _objects(value, what)
    if other := {str(part.get("type")) for part in parts} - {"text", "refusal"}:
        raise UserError(f"{what} has a part of type {min(other)!r}; only text is supported.")
    return "".join(text_of(part.get(part["type"]), what) for part in parts)


def _call(call: dict[str, Any], number: int) -> dict[str, Any]:
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError("a tool call has no name.")
    # Templates encode the arguments themselves, so a string would be encoded twice.
    arguments = parsed(function.get("arguments") or {}, "a tool call's `arguments`")
    return {
        "id": call.get("id") or f"call{number:05}",  # Mistral insists on nine letters and digits
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(str(key).lower() in ("role", "from") for key in first)


def read_messages(value: Any, what: str) -> list[Message]:
    messages: list[Message] = []
    unanswered: list[str] = []
    calls_made = 0
    for written in _objects(value, what):
        turn = {str(key).lower(): x for key, x in written.items()}
        if not is_messages(turn):
            raise UserError(f"a message has no `role` or `from`, but {', '.join(turn)}.")
        speaker = str(turn.get("role") or turn.get("from")).lower()
        if speaker not in _ROLES:
            raise UserError(
                f"the role {speaker!r} is unknown; these are known: {', '.join(_ROLES)}."
            )
        content = turn.get("value") if turn.get("content") is None else turn["content"]
        calls = turn.get("tool_calls") or turn.get("function_call")
        if speaker == "function_call":
            calls, content = content, ""
        if content is None:
            content = "" if calls else turn.get("refusal")

        message: Message = {
            "role": _ROLES[speaker],
            "content": text_of(content, "a message's content"),
        }
        message |= {key: turn[key] for key in _KEPT if turn.get(key) is not None}
        message |= {key: text_of(turn[key], key) for key in _THOUGHTS if turn.get(key)}
        if message.get("weight", 1) not in (0, 1):
            raise UserError(f"a message's weight is {message['weight']!r}; it must be 0 or 1.")
        if calls:
            numbered = enumerate(_objects(calls, "a tool call"), calls_made)
            message["tool_calls"] = [_call(call, number) for number, call in numbered]
            unanswered = [call["id"] for call in message["tool_calls"]]
            calls_made += len(unanswered)
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        messages.append(message)
    return messages


def without_nulls(value: Any, meant: Container[str] = ()) -> Any:
    """Arrow gives a struct every member that any row has, and `datasets` writes those to JSON."""
    if isinstance(value, dict):
        return {
            key: without_nulls(x, meant)
            for key, x in value.items()
            if x is not None or key in meant
        }
    return [without_nulls(x, meant) for x in value] if isinstance(value, list) else value


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = without_nulls(_objects(value, "`tools`"), ("default", "const")) if value else []
    return [t if "function" in t else {"type": "function", "function": t} for t in tools]


def tools_as_text(
    messages: list[Message], tools: list[dict[str, Any]], calls: bool
) -> list[Message]:
    """For templates that know no tools: lists `tools` first and, if `calls`, spells those out."""

    def tagged(tag: str, text: str) -> str:
        return f"<{tag}>\n{text}\n</{tag}>"

    def dumped(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False, default=str)

    plain: list[Message] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        if calls and message["role"] == "tool":
            result = tagged("tool_response", message["content"])
            if previous.get("role") == "tool":
                result = f"{plain.pop()['content']}\n{result}"
            message = {"role": "user", "content": result}
        elif calls and "tool_calls" in message:
            message = dict(message)
            made = [tagged("tool_call", dumped(c["function"])) for c in message.pop("tool_calls")]
            message["content"] = "\n".join(filter(None, [message["content"], *made]))
        plain.append(message)
    if tools:
        listing = tagged("tools", "\n".join(map(dumped, tools)))
        plain[0] = plain[0] | {"content": f"{listing}\n\n{plain[0]['content']}"}
    return plain
