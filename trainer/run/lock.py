"""Keeps a second job out of a run's folder: with `flock`, or with a lease where that is missing.

Some cluster file systems have no locks. There a job creates a file that names it, and touches it
every few seconds. A file that has stopped changing is a dead job's, and the next job replaces it.
"""

import contextlib
import logging
import os
import platform
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from prep.core.errors import TryLater
from prep.core.files import lock_file
from trainer.run.folder import MODEL, translate_write_errors

log = logging.getLogger(__name__)

_LOCK, _LEASE = ".lock", ".lease"
RENEW_SECONDS = 2.0
EXPIRY_SECONDS = 60.0


@contextlib.contextmanager
def write_lock(out: Path, extending: bool = False) -> Iterator[None]:
    """Create `out` if need be, and keep other jobs out of it."""
    # A finished run is only read, so its folder may be read-only.
    if (out / MODEL).is_dir() and not extending:
        yield
        return
    with contextlib.ExitStack() as held:
        held.callback(_remove, out)
        with translate_write_errors(out):
            out.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(lock_file(out / _LOCK))
            except (BlockingIOError, FileNotFoundError):  # The second: that job is just leaving.
                raise _busy(out) from None
            except OSError:
                held.enter_context(_lease(out / _LEASE))
        held.callback(_remove, out / _LOCK)
        yield


@contextlib.contextmanager
def _lease(path: Path) -> Iterator[None]:
    holder = f"{platform.node()} {os.getpid()} {uuid.uuid4().hex}\n".encode()
    if path.exists():
        _wait_for_expiry(path)
        path.unlink(missing_ok=True)
    try:
        with path.open("xb") as file:
            file.write(holder)
    except FileExistsError:
        raise _busy(path.parent) from None
    time.sleep(RENEW_SECONDS)  # Two jobs may have seen one lease expire. The later one wins.
    if _read(path)[0] != holder:
        raise _busy(path.parent)
    released = threading.Event()
    renewing = threading.Thread(target=_renew, args=(path, holder, released), daemon=True)
    renewing.start()
    try:
        yield
    finally:
        released.set()
        renewing.join()
        _remove(path)


def _wait_for_expiry(path: Path) -> None:
    """Only a change shows that the holder lives, since machines' clocks may differ."""
    log.info(f"Waiting up to {EXPIRY_SECONDS:g} s to see whether the job in {path.parent} lives.")
    first, deadline = _read(path), time.monotonic() + EXPIRY_SECONDS
    while time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 4)
        if _read(path) != first:
            raise _busy(path.parent)


def _renew(path: Path, holder: bytes, released: threading.Event) -> None:
    while not released.wait(RENEW_SECONDS):
        with contextlib.suppress(OSError):  # The next renewal may get through.
            if _read(path)[0] != holder:
                # This job was suspended for too long. It must write nothing more, not even a
                # checkpoint on its way out.
                print(f"error: Another job has taken over {path.parent}.", file=sys.stderr)
                os._exit(TryLater.exit_code)
            path.touch()


def _read(path: Path) -> tuple[bytes, int]:
    """The holder and the time of the last renewal. Opening the file bypasses NFS's cache."""
    try:
        with path.open("rb") as file:
            return file.read(), os.fstat(file.fileno()).st_mtime_ns
    except FileNotFoundError:
        return b"", 0


def _remove(path: Path) -> None:
    """A folder goes only if it is empty, which means that the run never began."""
    with contextlib.suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()


def _busy(out: Path) -> TryLater:
    return TryLater(f"Another job is training in {out}. Wait for it, or choose another --out.")
