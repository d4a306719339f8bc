"""A folder, local or shared. A file is written under `tmp/`, synced, and renamed into place."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from stat import S_ISDIR
from typing import BinaryIO

from prep.core.errors import UsageError
from prep.core.files import fsync_path, lock_file
from prep.store.base import LOCK_FILE, FileInfo, Store
from prep.store.location import Location

_SCRATCH = "tmp"
_SCRATCH_NAME = re.compile(r"[0-9a-f]{32}\.part")


class Disk(Store):
    can_write = True

    def __init__(self, location: Location | str) -> None:
        location = Location(location) if isinstance(location, str) else location
        address = os.path.abspath(os.path.expanduser(location.address))
        super().__init__(Location(address, location.version))

    @property
    def root(self) -> Path:
        return Path(self.url)

    def stat(self, name: str) -> FileInfo | None:
        try:
            status = os.stat(self.shown(name))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return None if S_ISDIR(status.st_mode) else _info(status)

    def open(self, name: str) -> BinaryIO:
        return (self.root / name).open("rb")

    def read(self, name: str) -> bytes | None:
        try:
            with self.open(name) as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def top_level(self) -> list[str]:
        if self.root.is_file():
            raise UsageError(f"{self.url} is a file, and a dataset needs a folder.")
        return [entry.name for entry in self._entries("")]

    def list(self, folder: str = "") -> dict[str, FileInfo]:
        files: dict[str, FileInfo] = {}
        # The top may hold closed folders, such as lost+found. A pin must never go unseen.
        ignored = [FileNotFoundError] if folder else [FileNotFoundError, PermissionError]
        for entry in self._entries(folder):
            name = f"{folder}/{entry.name}" if folder else entry.name
            with contextlib.suppress(*ignored):
                if entry.is_dir(follow_symlinks=not folder):
                    files |= self.list(name)
                else:
                    files[name] = _info(entry.stat())
        return files

    def scratch(self) -> Path:
        (self.root / _SCRATCH).mkdir(exist_ok=True)
        # Tasks outlive a killed driver, so two attempts at one unit must not share a name.
        return self.root / _SCRATCH / f"{uuid.uuid4().hex}.part"

    def put_file(self, name: str, scratch: Path) -> None:
        fsync_path(scratch)
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(scratch, self.root / name)

    def put_expendable(self, name: str, data: bytes) -> None:
        (path := self.root / name).parent.mkdir(exist_ok=True)
        path.write_bytes(data)

    def swap(self, name: str, data: bytes, expected: bytes | None) -> None:
        if self.read(name) != expected:  # Possible where a file system ignores locks.
            raise self.changed_meanwhile()
        self.flush()
        self.put(name, data)
        fsync_path(self.root)

    def add_line(self, name: str, line: str) -> None:
        with (self.root / name).open("a+b") as file:
            cut_short = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write(b"\n" * cut_short + line.encode() + b"\n")

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self.root / name).unlink(missing_ok=True)
            if name.count("/") > 1:
                with contextlib.suppress(OSError):
                    (self.root / name).parent.rmdir()

    def flush(self) -> None:
        folders = [*self._entries(""), *self._entries("tokenizers")]
        for folder in [entry.path for entry in folders if entry.is_dir()] + [self.url]:
            with contextlib.suppress(PermissionError):  # Such as lost+found.
                fsync_path(folder)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            lock = lock_file(self.root / LOCK_FILE)
        except BlockingIOError:
            raise self.locked() from None
        with lock:
            self._remove_scratch_files()
            try:
                yield
            finally:
                with contextlib.suppress(OSError):  # The next writer tries again.
                    self._remove_scratch_files()

    def _remove_scratch_files(self) -> None:
        names = (entry.name for entry in self._entries(_SCRATCH))
        self.delete(f"{_SCRATCH}/{name}" for name in names if _SCRATCH_NAME.fullmatch(name))

    def _entries(self, folder: str) -> Sequence[os.DirEntry[str]]:
        try:
            return list(os.scandir(self.root / folder))
        except (FileNotFoundError, NotADirectoryError):
            return []


def _info(status: os.stat_result) -> FileInfo:
    return FileInfo(status.st_size, None, status.st_mtime)
