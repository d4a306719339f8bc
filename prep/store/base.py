"""What a dataset needs from the place that holds it."""

import errno
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO

from prep.core.errors import DataError, Locked, ShardmillError, TryLater

LOCK_FILE = ".shardmill"  # A writer locks it on a disk. Anywhere, it shows that a folder is ours.

_ADVICE = {
    errno.ENOSPC: "Free some space (`prep gc` may help) and run again; finished work is kept.",
    errno.EDQUOT: "Free some of your quota and run again; finished work is kept.",
    errno.EXDEV: "A dataset must lie on one file system: link its whole folder, not a part.",
    errno.EROFS: "Choose a folder that you can write to.",
    errno.EACCES: "Check the permissions, or choose another folder.",
}


class Mismatch(DataError):
    """A file is not what its name or the manifest says."""

    def __init__(self, name: str, fault: str) -> None:
        super().__init__(name, fault)
        self.name, self.fault = name, fault

    def __str__(self) -> str:
        return f"{self.name}: {self.fault}. The next build writes it again."


class Store(ABC):
    """Files by relative name. A file appears whole or not at all."""

    url: str

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """Raises FileNotFoundError."""

    @abstractmethod
    def sizes(self, folder: str = "") -> dict[str, int]:
        """The name and size of every file under `folder`."""

    @abstractmethod
    def modified(self, name: str) -> float: ...

    @abstractmethod
    def top_level(self) -> list[str]:
        """The names of the files and folders at the root."""

    @abstractmethod
    def scratch(self) -> Path:
        """A fresh local path, to write to and then hand to `put_file`."""

    @abstractmethod
    def put_file(self, name: str, scratch: Path) -> None:
        """Move a scratch file into place."""

    @abstractmethod
    def swap(self, name: str, data: bytes, expected: bytes | None) -> None:
        """Durably replace a file that still holds `expected`, after all earlier puts."""

    @abstractmethod
    def add_line(self, name: str, line: str) -> None: ...

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None: ...

    @abstractmethod
    def flush(self) -> None:
        """Make every put so far, by any process, survive a power cut."""

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]:
        """Be the only writer, or raise TryLater."""

    def locked(self, advice: str = "") -> Locked:
        return Locked(
            f"Another prep command holds the lock on {self.url}. Try again when it is done{advice}."
        )

    def changed_meanwhile(self) -> TryLater:
        return TryLater(f"Another command changed {self.url} meanwhile. Run this one again.")

    def read(self, name: str) -> bytes | None:
        try:
            with self.open(name) as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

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


def content_name(folder: str, sha256: str, suffix: str) -> str:
    return f"{folder}/{sha256[:32]}{suffix}"


def put_by_content(store: Store, folder: str, suffix: str, data: bytes) -> str:
    name = content_name(folder, hashlib.sha256(data).hexdigest(), suffix)
    store.put(name, data)
    return name


def read_by_content(store: Store, name: str) -> bytes:
    """The bytes that `put_by_content` gave this name."""
    if (data := store.read(name)) is None:
        raise Mismatch(name, "it is missing")
    if hashlib.sha256(data).hexdigest()[:32] != Path(name).stem:
        raise Mismatch(name, "its checksum is wrong")
    return data


@contextmanager
def translate_os_errors(location: str) -> Iterator[None]:
    """Turn a full disk, a refused write and the like into an expected failure."""
    try:
        yield
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "Fix that and run again; finished work is kept.")
        where = error.filename or location
        raise ShardmillError(f"{where}: {error.strerror or error}. {advice}") from error
