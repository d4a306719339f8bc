"""A file that a step reads, on a disk, behind a URL or on the Hub, known by its content's hash."""

import hashlib
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from prep import sources
from prep.core.errors import DataError, TryLater
from prep.core.user_cache import memoized, writable_folder
from prep.sources import SourceFile, local
from prep.store.cache import Cache

log = logging.getLogger(__name__)

_HASHES = "models"  # The folder of the user's cache in which they are remembered.
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class StepFile:
    noun: str  # What it is, for messages.
    source: SourceFile
    sha256: str

    @classmethod
    def of(cls, noun: str, source: SourceFile) -> Self:
        """Reads the file only if it changed since the last time."""
        return cls(noun, source, sha256_of(source))

    @classmethod
    def model(cls, location: str) -> Self:
        return cls.of("model", sources.find_model(location))

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """A path on this machine, which held what was hashed from before the block until after."""
        if self.source.remote:
            with _downloaded(self.source, self.sha256) as (path, sha256):
                self._require(sha256)
                yield path
            return
        path = Path(self.source.url)
        if not path.exists():
            raise DataError(
                f"A worker cannot see the {self.noun} {path}. Put it at that path on every "
                "node, or name it by a URL."
            )
        self.require_unchanged()
        yield path
        self.require_unchanged()

    def require_unchanged(self) -> None:
        """Inside `on_disk`, where a download cannot change."""
        if not self.source.remote:
            path = self.source.url
            self._require(sha256_of(local.describe(path)) if os.path.exists(path) else None)

    def _require(self, sha256: str | None) -> None:
        if sha256 != self.sha256:
            raise TryLater(
                f"The {self.noun} {self.source.shown} changed during the build, or differs "
                "between nodes. Build again once it is the same everywhere."
            )


def sha256_of(source: SourceFile) -> str:
    def compute() -> str:
        if source.remote:
            with _downloaded(source) as (_, sha256):
                return sha256
        return _hash(source.url)

    if not source.settled:
        return compute()
    return memoized(_HASHES, _identity(source), str, compute)


@contextmanager
def _downloaded(source: SourceFile, expected: str | None = None) -> Iterator[tuple[Path, str]]:
    """Its place in the download cache, which it keeps during the block, and its hash.

    A copy that is there already is used only if it has the expected hash.
    """

    def fill(copy: BinaryIO) -> None:
        log.info("Downloading %s (%.0f MB).", source.shown, source.size / 1e6)
        with sources.open_file(source) as stream:
            shutil.copyfileobj(stream, copy)

    cache = open_cache()
    key = hashlib.sha256(b"\0".join(_identity(source))).hexdigest()[:32]
    if kept := cache.get(key, source.size):
        with kept:
            if _hash(cache.path(key)) == expected:
                yield cache.path(key), expected
                return
            cache.path(key).unlink(missing_ok=True)
    with added(cache, key, source.size, fill):
        yield cache.path(key), _hash(cache.path(key))


def open_cache() -> Cache:
    try:
        return Cache.open(None, None)
    except DataError:  # Such as for a user with no home folder.
        return Cache.open(writable_folder("downloads"), None)


def added(cache: Cache, key: str, size: int, fill: Callable[[BinaryIO], None]) -> BinaryIO:
    """The file, once this process or another has written it."""
    while not (file := cache.add(key, size, fill)):
        time.sleep(_POLL_SECONDS)
    return file


def _identity(source: SourceFile) -> list[bytes]:
    return [os.fsencode(source.path), source.signature.encode()]


def _hash(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
