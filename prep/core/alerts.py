"""Warnings that a nightly build gives even under --quiet, since someone must act on them."""

import contextlib
import logging
from collections.abc import Iterator

alerts = logging.getLogger(__name__)
alerts.setLevel(logging.WARNING)  # So that the level of the `prep` logger does not apply.


@contextlib.contextmanager
def prefixed(prefix: str) -> Iterator[None]:
    """Start each alert with this, since under --quiet nothing else says what it is about."""

    def add_prefix(record: logging.LogRecord) -> bool:
        record.msg, record.args = prefix + record.getMessage(), ()
        return True

    alerts.addFilter(add_prefix)
    try:
        yield
    finally:
        alerts.removeFilter(add_prefix)
