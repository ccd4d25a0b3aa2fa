"""The errors that commands print without a traceback."""

from collections.abc import Mapping


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


class LostHost(UserError):
    """The hosts are out of step, so this one must not wait for the others on its way out."""


def choose[T](setting: str, name: str, options: Mapping[str, T]) -> T:
    """Looks `name` up, or lists the names that `setting` accepts."""
    if name not in options:
        raise UserError(f"{setting} is {name!r}; choose one of {', '.join(options)}.")
    return options[name]
