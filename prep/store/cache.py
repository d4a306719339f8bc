"""A bounded folder of downloaded files, which all the processes of a machine share.

Every claim on a file is an `flock`, so a process that is killed leaves none behind.

    KEY.shard   A whole, checked file. Whoever uses it holds a shared lock, which stops eviction.
    KEY.part    A download, at its final size. Its one writer holds an exclusive lock.
    lock        Held for a moment, to make room or to rename. It holds a count of the bytes here,
                which a failed download leaves too high until the next eviction counts again.
"""

import contextlib
import errno
import fcntl
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import BinaryIO

from prep.core.errors import DataError, UsageError
from prep.core.files import lock_file

GB = 10**9
_DEFAULT_LIMIT = 100 * GB
_HEADROOM = 10 * GB  # Unused files give way to keep this much free, or a twentieth of the disk.
_FOLDER = "shardmill-shards"
_OURS = re.compile(r"[0-9a-f]{32}\.(shard|part)")


class TooSmall(UsageError):
    """The work could never fit in the cache."""


class NoRoom(DataError):
    """Files that are in use fill the cache."""


class DiskFull(NoRoom):
    """The cache is within its limit, but its disk has no space."""


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit: int  # Bytes.

    @classmethod
    def open(cls, parent: str | os.PathLike[str] | None, gb: float | None) -> "Cache":
        """The cache has a subfolder to itself, so `parent` may hold anything else."""
        if gb is not None and not (isinstance(gb, Real) and 0 < gb < math.inf):
            raise UsageError(f"--cache-gb (cache_gb in Python) is {gb!r}; give a number above 0.")
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = Path(os.path.abspath(os.path.expanduser(parent or home)), _FOLDER)
        with translate_cache_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with _exclusive(folder / "lock", wait=True) as lock:
                lock.truncate(0)  # A power cut may have left its count too low.
                limit = round(gb * GB) if gb else min(_DEFAULT_LIMIT, _available(folder) // 2)
        return cls(folder, limit)

    def require(self, size: int, purpose: str, advice: str = "") -> None:
        """Refuse work that needs `size` bytes in the cache at once, if they cannot fit."""
        needs = f"{purpose} needs a cache of {gigabytes(size)} GB"
        with translate_cache_errors(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            available = _available(self.folder)
        if size > available:
            raise TooSmall(
                f"{needs}, and the disk of {self.folder} has room for "
                f"{gigabytes(available, up=False)}. Free some space, or choose another "
                f"--cache-dir{advice}."
            )
        if size > self.limit:
            raise TooSmall(
                f"{needs}, and the cache may hold {gigabytes(self.limit, up=False)}. "
                f"Pass --cache-gb {gigabytes(size)} or more (cache_gb in Python){advice}."
            )

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.shard"

    def get(
        self, key: str, size: int | None, check: Callable[[BinaryIO], bool] = lambda _: True
    ) -> BinaryIO | None:
        """The file, if it is here. It cannot be evicted while it is open or mapped.

        Downloads are not synced to the disk, so a power cut may damage one. Each must therefore
        pass `check` the first time that it is used after the machine has started again.
        """
        with translate_cache_errors(self.folder):
            try:
                file = lock_file(self.path(key), shared=True, wait=True)
            except FileNotFoundError:
                return None
            status = os.fstat(file.fileno())
            before_boot = status.st_mtime < time.time() - time.monotonic()
            if size not in (None, status.st_size) or (before_boot and not check(file)):
                with file:
                    self.path(key).unlink(missing_ok=True)
                return None
            with contextlib.suppress(PermissionError):
                os.utime(file.fileno())  # Eviction goes by this time.
            return file

    def add(self, key: str, size: int | None, fill: Callable[[BinaryIO], None]) -> BinaryIO | None:
        """As `get`, once `fill` has written the file. None means try again: another has it.

        `size` is None only for a small file, which is counted once it has been written.
        """
        part = self.folder / f"{key}.part"
        with translate_cache_errors(self.folder), contextlib.ExitStack() as stack:
            self.folder.mkdir(parents=True, exist_ok=True)  # A cache may be deleted at any time.
            try:
                lock = stack.enter_context(_exclusive(part))
            except (BlockingIOError, FileNotFoundError):
                return None
            try:
                if found := self.get(key, size):  # Its writer finished just before we locked.
                    part.unlink()
                    return found
                with part.open("r+b") as file:
                    file.truncate(0)
                    with self._locked():
                        self._make_room(size or 0)
                        file.truncate(size or 0)
                    fill(file)
                stack.enter_context(self._locked())
                if size is None:
                    self._make_room(part.stat().st_size)
                part.rename(self.path(key))
            except FileNotFoundError:  # The cache was deleted meanwhile.
                return None
            except BaseException:
                part.unlink(missing_ok=True)
                raise
            # Nobody can evict it between the two locks, since we hold the folder's.
            fcntl.flock(lock, fcntl.LOCK_UN)
            return self.get(key, size)

    def clear(self) -> None:
        """Evict every file that is not in use."""
        with translate_cache_errors(self.folder), self._locked():
            for path, _ in _files(self.folder):
                _evict(path)

    def _locked(self) -> contextlib.AbstractContextManager[BinaryIO]:
        return _exclusive(self.folder / "lock", wait=True)

    def _make_room(self, size: int) -> None:
        """Count `size` more bytes. The folder is listed only when the count reaches a limit."""
        disk = shutil.disk_usage(self.folder)
        headroom = min(_HEADROOM, disk.total // 20)
        with open(self.folder / "lock", "r+b", buffering=0) as count:
            used = int.from_bytes(count.read(8))
            if not used or used + size > self.limit or disk.free < size + headroom:
                used = self._evict_for(size, headroom)
            os.pwrite(count.fileno(), (used + size).to_bytes(8), 0)

    def _evict_for(self, size: int, headroom: int) -> int:
        """Evict the files that were used longest ago, and return the bytes of those left."""
        # A part that nobody has locked was left by a process that died.
        files = [(p, s) for p, s in _files(self.folder) if not (p.suffix == ".part" and _evict(p))]
        room = self.limit - sum(status.st_size for _, status in files)
        free = shutil.disk_usage(self.folder).free
        # A tenth more than is needed, so that the next downloads need no listing.
        wanted = size + self.limit // 10 if room < size else size
        for path, status in sorted(files, key=lambda file: file[1].st_mtime_ns):
            if room >= wanted and free >= size + headroom:
                break
            if _evict(path):
                room, free = room + status.st_size, free + status.st_size
        if free < size:
            raise _disk_full(self.folder)
        if room < size:
            raise NoRoom(
                f"The cache in {self.folder} may hold {gigabytes(self.limit, up=False)} GB, and "
                f"files in use leave no room for another {gigabytes(size)}. Raise --cache-gb "
                "(cache_gb in Python). If another job shares this cache, it needs room for both."
            )
        return self.limit - room


def gigabytes(size: int, up: bool = True) -> str:
    """To three digits. A need is rounded up, so that passing it as `cache_gb` is enough."""
    unit = 10 ** max(0, len(str(size)) - 3)
    units = -(-size // unit) if up else size // unit
    return f"{units * unit / GB:.9f}".rstrip("0").rstrip(".")


@contextlib.contextmanager
def translate_cache_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise _disk_full(folder) from error
        raise DataError(
            f"Cannot use {folder} as a cache: {error.strerror or error}. Choose a folder on a "
            "local disk with --cache-dir (cache_dir in Python)."
        ) from error


def _disk_full(folder: Path) -> DiskFull:
    return DiskFull(
        f"The disk that holds the cache, {folder}, is full. Free some space, or choose another "
        "--cache-dir (cache_dir in Python)."
    )


@contextlib.contextmanager
def _exclusive(path: Path, wait: bool = False) -> Iterator[BinaryIO]:
    with lock_file(path, wait=wait) as file:
        try:
            yield file
        finally:
            # Closing is not enough if a loader worker was forked meanwhile: it shares the lock.
            fcntl.flock(file, fcntl.LOCK_UN)


def _evict(path: Path) -> bool:
    try:
        with _exclusive(path):
            path.unlink()
    except (BlockingIOError, FileNotFoundError, PermissionError):
        return False
    return True


def _files(folder: Path) -> list[tuple[Path, os.stat_result]]:
    """The files that the cache made. Nothing else is counted, or ever evicted."""
    found = []
    for entry in os.scandir(folder):
        if _OURS.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
            with contextlib.suppress(FileNotFoundError):
                found.append((Path(entry.path), entry.stat()))
    return found


def _available(folder: Path) -> int:
    return shutil.disk_usage(folder).free + sum(status.st_size for _, status in _files(folder))
