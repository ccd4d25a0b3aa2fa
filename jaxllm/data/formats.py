"""From a record to a conversation."""

from collections.abc import Callable
from typing import Any

from jaxllm.errors import UserError

type Message = dict[str, Any]

_FIELD_PAIRS = (("prompt", "response"), ("prompt", "completion"), ("question", "answer"))


class _Fields(dict):
    def __getitem__(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise UserError(f"the field {name!r} is missing or null; it has {', '.join(self)}.")
        return value


def _fill(pattern: str, fields: dict[str, Any]) -> str:
    try:
        return pattern.format_map(_Fields(fields))
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        raise UserError(
            f"the format {pattern!r} does not apply ({error}). Write literal braces as {{{{ }}}}."
        ) from None


def to_messages(fields: dict[str, Any], prompt: str, response: str) -> list[Message]:
    """`prompt` and `response` are format strings; an empty one is detected."""
    for question, answer in _FIELD_PAIRS:
        if question in fields and answer in fields:
            prompt, response = prompt or f"{{{question}}}", response or f"{{{answer}}}"
    if not (prompt and response):
        raise UserError(
            f"cannot tell the prompt and the response among the fields {', '.join(fields)}. "
            "Set data.prompt and data.response, such as '{question}' and '{answer}'."
        )
    return [
        {"role": "user", "content": _fill(prompt, fields)},
        {"role": "assistant", "content": _fill(response, fields)},
    ]


def row_filter(rule: str) -> Callable[[dict[str, Any]], bool]:
    """`field == value` or `field != value`. Records without the field pass."""
    if not rule:
        return lambda fields: True
    for operator in ("==", "!="):
        name, found, value = (part.strip() for part in rule.partition(operator))
        if name and found:
            wanted, equal = value.strip("'\""), operator == "=="
            return lambda fields: name not in fields or (str(fields[name]) == wanted) == equal
    raise UserError(f"data.filter is {rule!r}; write 'field == value' or 'field != value'.")
