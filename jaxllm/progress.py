"""Progress on standard error: a bar on a terminal, and in a log file a whole line now and then."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)

_LOG_SECONDS = 10


class _Lines:
    def write(self, text: str) -> None:
        if text.strip():
            log.info(text.strip())

    def flush(self) -> None:
        pass


def bar(items: Iterable | None, title: str, total: int | None, unit: str, **options: Any) -> tqdm:
    """Unless `options` say otherwise, it shows only once the work proves slow, and then goes."""
    shown: dict[str, Any] = {"dynamic_ncols": True, "delay": 2}
    if not sys.stderr.isatty():
        shown = {
            "file": _Lines(),
            "mininterval": _LOG_SECONDS,
            "delay": _LOG_SECONDS,
            "miniters": 1,
        }
    shown |= {"leave": False, "disable": not log.isEnabledFor(logging.INFO)}
    return tqdm(items, title, total, unit=unit, **shown | options)
