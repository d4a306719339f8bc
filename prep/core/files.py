"""Atomic writes, fsync and file locks, for `prep` and the trainer alike."""

import contextlib
import errno
import fcntl
import os
import uuid
from pathlib import Path
from typing import BinaryIO


def write_atomically(path: Path, data: bytes) -> None:
    """Create or replace a file, so that a reader or a crash sees all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    try:
        scratch.write_bytes(data)
        fsync_path(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def fsync_path(path: str | Path) -> None:
    """Flush a file's bytes, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lock_file(
    path: Path, *, shared: bool = False, wait: bool = False, best_effort: bool = False
) -> BinaryIO:
    """Open and lock a file. The lock lasts until the returned file is closed.

    An exclusive lock creates the file if need be. Raises BlockingIOError if another holder is in
    the way and `wait` is off, and FileNotFoundError if that holder deleted the file meanwhile.
    Some network file systems have no locks: `best_effort` then returns the file unlocked.
    """
    # NFS grants an exclusive lock only on a file that is open for writing.
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(open(path, "rb" if shared else "ab"))
        try:
            fcntl.flock(file, operation if wait else operation | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError) or not best_effort:
                raise
        if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        on_failure.pop_all()
    return file
