"""Writing to stdout and stderr, which under cron may be closed, full or limited to ASCII."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from prep.core.printable import one_line, printable


def prepare_streams() -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed before Python started.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As Python does for stderr.


def say(line: str) -> None:
    """Print one line, which may hold names that a user or a corpus chose."""
    print(one_line(line))


def print_message(message: str) -> None:
    """Print to stderr. Later lines are indented, so a name in them cannot pass for a message."""
    first, *others = printable(message).split("\n")
    clear = "\r\x1b[K" if sys.stderr.isatty() else ""  # A progress bar may hold the line.
    lines = [clear + first, *(f"  {line.removeprefix('  ')}" for line in others)]
    try:
        print("\n".join(lines), file=sys.stderr, flush=True)
    except OSError:
        discard(sys.stderr)


@contextlib.contextmanager
def after_publishing() -> Iterator[None]:
    """For printing a result. A failing exit code would say that the old version stands."""
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):  # As in `| head`.
            print_message(
                f"error: Could not print the result, which does not affect the dataset: {error}"
            )


def discard(stream: TextIO) -> None:
    """After a failed write, or Python would fail again to flush it at exit."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
