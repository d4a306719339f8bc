"""The user's cache folder, ~/.cache/shardmill. Anything in it can be made again."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from prep.core.files import write_atomically

T = TypeVar("T")


def cache_path(name: str) -> Path | None:
    """None for a user with no home folder."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return root / "shardmill" / name if root.is_absolute() else None


def writable_folder(name: str, preferred: Path | None = None) -> Path | None:
    """The first that can be written: the preferred folder, one in the cache, a temporary one."""
    for find in (lambda _: preferred), cache_path, _temporary_path:
        with suppress(OSError):
            if folder := find(name):
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
                return folder
    return None


def _temporary_path(name: str) -> Path | None:
    """It may hold code that we run, so a folder that others can write to will not do."""
    root = Path(tempfile.gettempdir(), f"shardmill-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    return root / name if status.st_uid == os.getuid() and not status.st_mode & 0o022 else None


def memoized(folder: str, key: Iterable[bytes], kind: Any, compute: Callable[[], T]) -> T:
    """`compute()`, or what it gave before for the same key. `kind` is the type of its result."""
    name = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in key)).hexdigest()
    path = cache_path(f"{folder}/{name[:32]}.json")
    if path is None:
        return compute()
    with suppress(OSError, msgspec.DecodeError):
        saved: T = msgspec.json.decode(path.read_bytes(), type=kind)
        return saved
    result = compute()
    with suppress(OSError):
        write_atomically(path, msgspec.json.encode(result))
    return result
