"""Writes that a crash cannot leave half done, and the lock on a run's folder."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from prep.errors import DataError, TryLater


def shown(path: str | Path) -> Path:
    """A path as the user would type it."""
    with contextlib.suppress(ValueError):
        return Path(path).relative_to(Path.cwd())
    return Path(path)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise DataError(
            f"Cannot write {path}: {getattr(error, 'strerror', None) or error}. "
            "Put that right, then run the same command again."
        ) from error


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.draft")
    with writing(path):
        draft.write_text(text)
        _flush(draft)
        draft.replace(path)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which takes the name `path` only when it is whole and on the disk."""
    draft = _cleared(path.parent / ".draft")
    try:
        with writing(path):
            draft.mkdir(parents=True)
            yield draft
            for written in (*draft.rglob("*"), draft):
                _flush(written)
            draft.rename(path)
            _flush(path.parent)
    finally:
        _cleared(draft)


def remove_folder(path: Path) -> None:
    with writing(path):
        _cleared(path.rename(_cleared(path.parent / ".draft")))


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise TryLater(
            f"Another job is training in {folder}. Wait for it, or choose another --out."
        ) from None
    except OSError:
        pass  # Some network file systems have no locks.
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()  # Succeeds only if the run never began.
        os.close(descriptor)


def _cleared(path: Path) -> Path:
    shutil.rmtree(path, ignore_errors=True)
    return path


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
