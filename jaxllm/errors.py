"""The errors that commands print without a traceback, and what no message may show."""

import re
from collections.abc import Mapping

_LOGIN = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s:]+:[^\s@,:]*)@")
_QUERY = re.compile(r"""(://[^\s?'"]*)\?[^\s'"]*""")


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


class LostHost(UserError):
    """The hosts are out of step, so this one must not wait for the others on its way out."""


class Unavailable(UserError):
    """An evaluation lacks something that training does not need, so a run goes on without it."""


def choose[T](setting: str, name: str, options: Mapping[str, T]) -> T:
    """Looks `name` up, or lists the names that `setting` accepts."""
    if name not in options:
        raise UserError(f"{setting} is {name!r}; choose one of {', '.join(options)}.")
    return options[name]


def without_secrets(text: str) -> str:
    """Leaves out each address's login, and its query, which may hold a signature."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))
