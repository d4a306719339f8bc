"""What the trainer's commands share: logging, signals, and errors without a traceback."""

import contextlib
import io
import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from prep.core.errors import ShardmillError
from prep.core.printable import printable
from prep.store import is_url
from trainer.distributed import World
from trainer.run import stores


def run_command(work: Callable[[], int], world: World | None = None) -> int:
    """Call `work` and return the exit code. An expected failure becomes a short message."""
    world = world or World()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As Python does for stderr.
    with _log_to_stderr(logging.INFO if world.is_main else logging.ERROR):
        try:
            code = work()
            sys.stdout.flush()
            return code
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:  # As in `| head`. Python flushes stdout once more at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except (ShardmillError, RuntimeError, MemoryError) as error:
            failure = error if isinstance(error, ShardmillError) else _translate_torch_error(error)
            if failure is None:
                raise
            message = f"{_clear_line()}error: {printable(str(failure))}"
            return world.report_failure(message, failure.exit_code)


def display_path(path: str | Path) -> Path | str:
    """`path` relative to the working directory, if it lies inside it."""
    if is_url(path):
        return path
    with contextlib.suppress(ValueError):
        return Path(path).relative_to(Path.cwd())
    return Path(path)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect SIGTERM and SIGINT in a list, so that the step in progress can end."""
    caught: list[int] = []

    def catch(number: int, _: object) -> None:
        caught.append(number)
        stores.stop_waiting()  # A stalled download must not delay the checkpoint.

    before = {kind: signal.signal(kind, catch) for kind in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield caught
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)


def _translate_torch_error(error: Exception) -> ShardmillError | None:
    """A message for a failure of torch's that the user can act on. None for any other."""
    text = str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in text:
        return ShardmillError(
            "Out of memory. Pass a smaller --micro-batch, which does not change what is learned. "
            "If it is 1 already, add --gradient-checkpointing or choose a smaller model."
        )
    if isinstance(error, torch.distributed.DistError) or "gloo/transport" in text:
        reason = re.sub(r"^\[.*?\] ", "", text).partition("\n")[0].partition(". ")[0]
        return ShardmillError(
            f"Lost touch with another rank ({reason}). "
            "The same command resumes from the last checkpoint."
        )
    return None


def _clear_line() -> str:
    """The escape code that erases the progress line, if stderr is a terminal."""
    return "\x1b[K" if sys.stderr.isatty() else ""


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = "warning: " if record.levelno == logging.WARNING else ""
        one_line = printable(record.getMessage()).replace("\n", "\\n")  # A path may hold anything.
        return _clear_line() + label + one_line


@contextlib.contextmanager
def _log_to_stderr(level: int) -> Iterator[None]:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    loggers = [logging.getLogger(name) for name in ("trainer", "prep")]
    for logger in loggers:
        logger.setLevel(level)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
