"""Users' own functions over records. Only a config file can add one; data can merely name it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxllm.data.readers import Record
from jaxllm.errors import UserError

type Transform = Callable[[dict[str, Any]], dict[str, Any] | None]

TRANSFORMS: dict[str, Transform] = {}


def transformed(records: Iterable[Record], name: str) -> Iterator[Record]:
    if name not in TRANSFORMS:
        raise UserError(f"data.transform is {name!r}, but no api.add_transform has added that.")
    for record in records:
        try:
            fields = TRANSFORMS[name](record.fields)
        except Exception as error:
            raise UserError(f"{record.place}: the transform {name} fails: {error!r}") from None
        if not isinstance(fields, dict | None):
            raise UserError(f"{record.place}: the transform {name} must give a dict, or None.")
        yield record._replace(fields=fields or {}, kept=fields is not None).measured()
