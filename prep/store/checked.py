"""Checksums. Most files are named for the hash of their content, and are checked when read."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import BinaryIO

from prep.core.errors import DataError
from prep.store.base import Store

_BLOCK = 8 << 20


class Mismatch(DataError):
    """A file is not what its name or the manifest says."""

    def __init__(self, name: str, fault: str) -> None:
        super().__init__(name, fault)
        self.name, self.fault = name, fault

    def __str__(self) -> str:
        return f"{self.name}: {self.fault}. The next build writes it again."


@dataclass(frozen=True, slots=True)
class Checksum:
    name: str
    sha256: str  # All of it, or the leading digits that the file's name holds.
    size: int | None = None
    prefix: str = ""  # Hashed before the file's bytes.

    @classmethod
    def by_name(cls, name: str) -> "Checksum":
        """For a file that is named for the hash of its content."""
        return cls(name, PurePosixPath(name).stem)

    def fits(self, sizes: dict[str, int]) -> bool:
        """Whether a listing has this file, at the right size."""
        return self.name in sizes and self.size in (None, sizes[self.name])


def checked(blocks: Iterable[bytes], checksum: Checksum) -> Iterator[bytes]:
    """The blocks, followed by `Mismatch` if together they were not the right bytes."""
    digest, size = hashlib.sha256(checksum.prefix.encode()), 0
    for block in blocks:
        digest.update(block)
        size += len(block)
        yield block
    if checksum.size not in (None, size):
        raise Mismatch(checksum.name, f"it has {size:,} bytes, not {checksum.size:,}")
    if not digest.hexdigest().startswith(checksum.sha256):
        raise Mismatch(checksum.name, "its checksum is wrong")


def passes(file: BinaryIO, checksum: Checksum) -> bool:
    try:
        for _ in checked(_blocks(file), checksum):
            pass
    except Mismatch:
        return False
    return True


def checked_blocks(store: Store, checksum: Checksum) -> Iterator[bytes]:
    """A file's bytes, followed by `Mismatch` if they were not the right ones."""
    try:
        with store.open(checksum.name) as file:
            yield from checked(_blocks(file), checksum)
    except FileNotFoundError:
        raise Mismatch(checksum.name, "it is missing") from None
    except OSError as error:
        raise Mismatch(checksum.name, f"it cannot be read ({error.strerror})") from None


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    return iter(partial(file.read, _BLOCK), b"")


def read_by_content(store: Store, name: str) -> bytes:
    """A whole file that is named for the hash of its content."""
    if (data := store.read(name)) is None:
        raise Mismatch(name, "it is missing")
    return b"".join(checked([data], Checksum.by_name(name)))
