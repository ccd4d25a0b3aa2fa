"""The most that a record may hold, and that a chat template may take."""

import contextlib
import functools
import os
import resource
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import psutil

from jaxllm.errors import UserError

RECORD_CHARS = 2**24
TOO_LONG = f"a record is over {RECORD_CHARS:,} characters."
NESTING = 100
MESSAGES = 10_000
TEMPLATE_SECONDS = 10  # of the processor, for one conversation
TEMPLATE_BYTES = 2**30
TEMPLATE_CHARS, TEMPLATE_GROWTH = 2**16, 16  # it may write this much, and this many times its input


def measured(value: Any) -> int:
    """Roughly the characters in a JSON value, which must be within the limits."""
    level, size = [value], 0
    for _ in range(NESTING + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, dict):
                inner += item.values()
            elif isinstance(item, list):
                inner += item
        level, size = inner, size + len(inner)
        if size > RECORD_CHARS:
            raise UserError(TOO_LONG)
        if not level:
            return size
    raise UserError(f"nested too deeply: over {NESTING} levels.")


class _Overtime(BaseException):
    """No Exception, since Jinja swallows those while it compiles."""


def _interrupt(*_: Any) -> None:
    raise _Overtime


_process = functools.cache(psutil.Process)


@contextlib.contextmanager
def rendering() -> Iterator[None]:
    """Jinja's sandbox keeps a template from Python, but not from looping or filling the memory."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux":
            soft, hard = earlier = resource.getrlimit(resource.RLIMIT_DATA)
            most = _process(os.getpid()).memory_info().data + TEMPLATE_BYTES
            if not 0 <= soft < most:
                resource.setrlimit(resource.RLIMIT_DATA, (most, hard))
                stack.callback(resource.setrlimit, resource.RLIMIT_DATA, earlier)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGVTALRM, _interrupt)
            signal.setitimer(signal.ITIMER_VIRTUAL, TEMPLATE_SECONDS)
            stack.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
        try:
            yield
        except _Overtime:
            raise UserError(f"the chat template takes over {TEMPLATE_SECONDS} s.") from None
        except MemoryError:
            raise UserError(f"the chat template takes over {TEMPLATE_BYTES >> 30} GiB.") from None
