"""Warnings are for what someone must act on. They show even under --quiet, and go in the run log.

Only a warning's first line is logged, so anything that may quote the corpus goes on a later one.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_MOST_RECORDED = 100
_recorded: ContextVar[list[str]] = ContextVar("recorded")


def prefixed(prefix: str) -> contextlib.AbstractContextManager[None]:
    """Start each warning with this, since under --quiet nothing else says what it is about."""

    def add_prefix(record: logging.LogRecord) -> None:
        record.msg, record.args = prefix + record.getMessage(), ()

    return _on_warning(add_prefix)


@contextlib.contextmanager
def recording(so_far: list[str] | None = None) -> Iterator[None]:
    """Keep the warnings of one run, for `recorded`. A run in several parts gives each one list."""
    lines = [] if so_far is None else so_far

    def keep(record: logging.LogRecord) -> None:
        line = record.getMessage().partition("\n")[0]
        if line not in lines and len(lines) < _MOST_RECORDED:
            lines.append(line)

    token = _recorded.set(lines)
    try:
        with _on_warning(keep):
            yield
    finally:
        _recorded.reset(token)


def recorded() -> list[str]:
    """The warnings so far in the innermost `recording`."""
    return list(_recorded.get([]))


@contextlib.contextmanager
def _on_warning(handle: Callable[[logging.LogRecord], None]) -> Iterator[None]:
    """`handle` sees each warning before the handlers that are already there."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno == logging.WARNING:
                handle(record)

    logger = logging.getLogger("prep")
    added: list[logging.Handler] = [Handler()]
    # Python prints the warnings of a program that has no handler, but would now count ours.
    if logging.lastResort and not logger.hasHandlers():
        added.append(logging.lastResort)
    logger.handlers = added + logger.handlers
    try:
        yield
    finally:
        for handler in added:
            logger.removeHandler(handler)
