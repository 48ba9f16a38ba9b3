"""Takes nestc's own warnings and notes from Python, so that a command can show them its way."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nestc_runtime.errors import NestWarning


@contextmanager
def diverting_warnings(hear: Callable[[str], None]) -> Iterator[None]:
    """Inside, `hear` gets each distinct NestWarning of any thread once. Others show as usual."""
    heard: set[str] = set()
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if not issubclass(category, NestWarning):
            usual(message, category, *place, **more)
        elif (text := str(message)) not in heard:
            heard.add(text)
            hear(text)

    # Not `catch_warnings`, which would also undo the filters of libraries imported inside.
    warnings.simplefilter("always", NestWarning)
    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = usual


@contextmanager
def diverting_notes(hear: Callable[[str], None]) -> Iterator[None]:
    """Inside, `hear` gets what the runtime tells the logger `nestc`."""

    def divert(record: logging.LogRecord) -> bool:
        hear(record.getMessage())
        return False

    logger = logging.getLogger("nestc")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addFilter(divert)
    try:
        yield
    finally:
        logger.removeFilter(divert)
        logger.setLevel(level)
