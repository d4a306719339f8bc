"""The `prep` command. These modules parse and print; the work is done elsewhere."""

import argparse
import atexit
import contextlib
import gc
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import NoReturn

from prep.cli.extras import install_and_restart
from prep.cli.output import discard, prepare_streams, print_message
from prep.core.alerts import recording
from prep.core.errors import MissingExtra, ShardmillError
from prep.core.interrupts import Interrupted, interruptible
from prep.core.printable import one_line


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(one_line(message))  # It quotes the arguments.


def main(argv: Sequence[str] | None = None) -> int:
    _start_quickly()
    argv = sys.argv[1:] if argv is None else argv
    prepare_streams()
    parser: argparse.ArgumentParser = _Parser(
        prog="prep", description="Turn raw text into memory-mapped token shards."
    )
    parser.add_argument(
        "--version", action=_PrintVersion, nargs=0, help="print the version and exit"
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # These import what they need only when they run, and a build loads no other command at all.
    others = [] if list(argv[:1]) == ["build"] else ["classifier", "reading", "maintenance"]
    for name in ["build", *others]:
        import_module(f"prep.cli.{name}").add_parsers(commands)
    args = parser.parse_args(argv)
    try:
        with _logging_to_stderr(quiet=getattr(args, "quiet", False)), interruptible():
            code: int = args.run(args)
            sys.stdout.flush()
            return code
    except (ShardmillError, Interrupted) as error:
        if isinstance(error, MissingExtra):
            install_and_restart(error.extra)
        print_message(f"error: {error}")
        return error.exit_code
    except OSError as error:  # Such as stdout on a full disk, or `prep show ... | head`.
        discard(sys.stdout)
        if isinstance(error, BrokenPipeError):
            return 141
        print_message(f"error: {error}")
        return 1


def _start_quickly() -> None:
    gc.set_threshold(2000, 50, 7)  # Searching older objects would add a third to imports.
    atexit.register(gc.freeze)  # Or Python spends 0.3 s on collecting Ray's modules.
    # Or, as NumPy loads, a thread on every core spins for 0.1 s in wait for matrices.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")


class _PrintVersion(argparse.Action):
    """argparse's own action would have every command look the version up."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from prep.versions.runlog import library_versions

        print("shardmill", library_versions()["shardmill"])
        parser.exit()


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print_message(label + self.format(record))


@contextlib.contextmanager
def _logging_to_stderr(quiet: bool) -> Iterator[None]:
    logger, handler = logging.getLogger("prep"), _Stderr()
    level = logger.level
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.addHandler(handler)
    try:
        with recording():
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
