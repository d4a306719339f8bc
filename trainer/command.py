"""What the trainer's commands share: notices on stderr, and failures without a traceback."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator

import torch

from prep.errors import ShardmillError
from trainer.world import World


def run_command(work: Callable[[], int], world: World | None = None) -> int:
    world = world or World()
    with _notices(logging.INFO if world.leads else logging.ERROR):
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
            failure = error if isinstance(error, ShardmillError) else _explain(error)
            if failure is None:
                raise
            return world.fail(f"{_wipe()}error: {failure}", failure.exit_code)


def _explain(error: Exception) -> ShardmillError | None:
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


def _wipe() -> str:
    """Clears the progress line."""
    return "\x1b[K" if sys.stderr.isatty() else ""


@contextlib.contextmanager
def _notices(level: int) -> Iterator[None]:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter(f"{_wipe()}%(message)s"))
    loggers = [logging.getLogger(name) for name in ("trainer", "prep")]
    for logger in loggers:
        logger.setLevel(level)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
