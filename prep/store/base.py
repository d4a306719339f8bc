"""`Store`: files by name under one location. Every kind reads; some can also list, or write.

A name is relative to the location, and the empty name is the location itself. A file that is
written appears whole or not at all. No message holds a credential.
"""

import copy
import errno
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from prep.core.errors import Locked, ShardmillError, TryLater, UsageError
from prep.store.location import Location

LOCK_FILE = ".shardmill"  # A writer locks it on a disk. Anywhere, it shows that a folder is ours.

_ADVICE = {
    errno.ENOSPC: "Free some space (`prep gc` may help) and run again; finished work is kept.",
    errno.EDQUOT: "Free some of your quota and run again; finished work is kept.",
    errno.EXDEV: "A dataset must lie on one file system: link its whole folder, not a part.",
    errno.EROFS: "Choose a folder that you can write to.",
    errno.EACCES: "Check the permissions, or choose another folder.",
}


class FileInfo(NamedTuple):
    size: int
    signature: str | None = None  # From a server's ETag, hash or date: it changes with the file.
    modified: float = 0.0  # Seconds since 1970, or 0 if the store does not say.
    seekable: bool = True  # False on a server that ignores ranges, where a seek costs a download.


class Store(ABC):
    can_list = True
    can_write = False  # Whether a dataset can be built here: it has `swap` and `lock` too.

    def __init__(self, location: Location) -> None:
        self.location = location

    @property
    def url(self) -> str:
        """For messages. It has no credentials, so use `child` to reach another folder."""
        return self.location.address

    def shown(self, name: str) -> str:
        return f"{self.url}/{name}" if name else self.url

    def child(self, name: str) -> Self:
        return self.moved_to(self.location.inside(name))

    def sibling(self, name: str) -> Self:
        return self.moved_to(self.location.beside(name))

    def moved_to(self, location: Location) -> Self:
        """Another folder of the same store, reached with the same settings."""
        moved = copy.copy(self)
        moved.location = location
        return moved

    # Reading.

    @abstractmethod
    def stat(self, name: str) -> FileInfo | None:
        """None if there is no such file."""

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """A seekable stream. Raises FileNotFoundError."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """A whole file, or None if there is none."""

    def modified(self, name: str) -> float:
        if (info := self.stat(name)) is None:
            raise self.missing(name)
        return info.modified

    # Listing. A folder that does not exist is empty.

    def top_level(self) -> list[str]:
        """The names of the files and folders at the root."""
        return sorted({name.partition("/")[0] for name in self.list()})

    def list(self, folder: str = "") -> dict[str, FileInfo]:
        """Every file under `folder`, at any depth, by its name in the store."""
        raise UsageError(f"Cannot list {self.url}, since a web server has no listing of its files.")

    def sizes(self, folder: str = "") -> dict[str, int]:
        return {name: info.size for name, info in self.list(folder).items()}

    # Writing.

    def put(self, name: str, data: bytes) -> None:
        with self.writing(name) as file:
            file.write(data)

    def put_expendable(self, name: str, data: bytes) -> None:
        """Write a new file without fsync: a crash may lose it, or leave a part of it."""
        self.put(name, data)

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        scratch = self.scratch()
        try:
            with scratch.open("wb") as file:
                yield file
            self.put_file(name, scratch)
        finally:
            scratch.unlink(missing_ok=True)

    def scratch(self) -> Path:
        """A fresh local path, to write to and then hand to `put_file`."""
        descriptor, path = tempfile.mkstemp(prefix="shardmill-", suffix=".part")
        os.close(descriptor)
        return Path(path)

    def put_file(self, name: str, scratch: Path) -> None:
        """Move a scratch file into place."""
        raise self.read_only()

    def swap(self, name: str, data: bytes, expected: bytes | None) -> None:
        """Durably replace a file that still holds `expected`, after all earlier puts."""
        raise self.read_only()

    def add_line(self, name: str, line: str) -> None:
        raise self.read_only()

    def delete(self, names: Iterable[str]) -> None:
        raise self.read_only()

    def flush(self) -> None:  # noqa: B027 (an object in a bucket is durable once it is put)
        """Make every put so far, by any process, survive a power cut."""

    def lock(self) -> AbstractContextManager[None]:
        """Be the only writer, or raise Locked."""
        raise self.read_only()

    # Failures that all the kinds share.

    def missing(self, name: str) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.shown(name))

    def read_only(self) -> UsageError:
        return UsageError(
            f"Cannot write to {self.url}: a dataset is built or changed only on a disk or at "
            "s3://. Do it there, then upload the folder with the store's own tool."
        )

    def locked(self, advice: str = "") -> Locked:
        return Locked(
            f"Another prep command holds the lock on {self.url}. Try again when it is done{advice}."
        )

    def changed_meanwhile(self) -> TryLater:
        return TryLater(f"Another command changed {self.url} meanwhile. Run this one again.")


@contextmanager
def translate_os_errors(location: str) -> Iterator[None]:
    """Turn a full disk, a refused write and the like into an expected failure."""
    try:
        yield
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "Fix that and run again; finished work is kept.")
        where = error.filename or location
        raise ShardmillError(f"{where}: {error.strerror or error}. {advice}") from error
