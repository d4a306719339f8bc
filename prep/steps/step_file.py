"""A file that a step reads, on a disk, behind a URL or on the Hub, known by its content's hash."""

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from prep import sources
from prep.core.errors import DataError, TryLater, UsageError
from prep.core.files import lock_file
from prep.core.user_cache import memoized, writable_folder
from prep.sources import SourceFile, local

log = logging.getLogger(__name__)

_FOLDER = "models"
_COPY_BYTES = 1 << 20


@dataclass(frozen=True)
class StepFile:
    noun: str  # What it is, for messages.
    source: SourceFile
    sha256: str

    @classmethod
    def of(cls, noun: str, source: SourceFile) -> Self:
        """Reads the file only if it changed since the last time."""
        return cls(noun, source, _sha256(source))

    @classmethod
    def model(cls, location: str) -> Self:
        return cls.of("model", sources.find_model(location))

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """A path on this machine, which held what was hashed from before the block until after."""
        if self.source.remote:
            path = _downloads() / self.sha256
            with lock_file(path.with_suffix(".lock"), wait=True, best_effort=True):
                if not self._is_at(path):
                    _download(self.source)
        else:
            path = Path(self.source.url)
            if not path.exists():
                raise DataError(
                    f"A worker cannot see the {self.noun} {path}. Put it at that path on every "
                    "node, or name it by a URL."
                )
        self._require_at(path)
        yield path
        self._require_at(path)

    def _is_at(self, path: Path) -> bool:
        return path.exists() and _sha256(local.describe(str(path))) == self.sha256

    def _require_at(self, path: Path) -> None:
        if not self._is_at(path):
            raise TryLater(
                f"The {self.noun} {self.source.shown} changed during the build, or differs "
                "between nodes. Build again once it is the same everywhere."
            )


def _sha256(source: SourceFile) -> str:
    def compute() -> str:
        if source.remote:
            return _download(source)
        with open(source.url, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    if not source.settled:
        return compute()
    return memoized(_FOLDER, [os.fsencode(source.path), source.signature.encode()], str, compute)


def _download(source: SourceFile) -> str:
    """Save the file under its hash, and return that."""
    log.info("Downloading %s (%.0f MB).", source.shown, source.size / 1e6)
    with tempfile.TemporaryDirectory(dir=_downloads()) as scratch:
        draft = Path(scratch, "draft")
        with sources.open_file(source) as stream, draft.open("w+b") as copy:
            shutil.copyfileobj(stream, copy, _COPY_BYTES)
            copy.seek(0)
            sha256 = hashlib.file_digest(copy, "sha256").hexdigest()
        draft.replace(_downloads() / sha256)
    return sha256


def _downloads() -> Path:
    folder = writable_folder(_FOLDER)
    if folder is None:
        raise UsageError(
            "There is nowhere to save a download. Set XDG_CACHE_HOME to a writable folder."
        )
    return folder
