"""Choosing a version, and keeping `prep gc` away from it."""

import contextlib
import hashlib
import json
import os
import platform
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

from prep.core.errors import DataError, UsageError
from prep.core.files import lock_file
from prep.dataset.manifest import version_path

PINS = "pins"


class _Versioned(Protocol):
    @property
    def version(self) -> str: ...


M = TypeVar("M", bound=_Versioned)  # The manifest of a dataset, or of a mix.


def split_version(location: str) -> tuple[str, str | None]:
    """`DIR@VERSION` as its two parts. A folder whose own name holds `@` stays whole."""
    match = re.fullmatch(r"(.+)@([0-9a-f]+)", location)
    return (match[1], match[2]) if match and not os.path.isdir(location) else (location, None)


def match_version(prefix: str, kept: Iterable[str], where: object) -> str:
    """The one kept version that starts with `prefix`."""
    matches = [version for version in kept if version.startswith(prefix)]
    if len(matches) != 1:
        problem = "several versions that start with" if matches else "no version"
        raise UsageError(f"{where} has {problem} {prefix}. `prep versions {where}` lists them.")
    return matches[0]


def lock_version(
    folder: Path, prefix: str | None, name: str, parse: Callable[[bytes, object], M]
) -> tuple[M, BinaryIO | None]:
    """Read a version's manifest, and lock it against gc until the returned file is closed.

    `name` is the file that holds the current one.
    """
    while True:
        if prefix is None:
            current = _read_current(folder / name, parse)
            path = folder / version_path(current.version)
        else:
            kept = (file.stem for file in folder.glob(version_path("*")))
            path = folder / version_path(match_version(prefix, kept, folder))
        with contextlib.suppress(FileNotFoundError):
            lock = lock_file(path, shared=True, wait=True, best_effort=True)
            return current if prefix is None else parse(lock.read(), path), lock
        # Either gc has just removed it, or someone copied the dataset without `versions/`.
        if prefix is None and _read_current(folder / name, parse).version == current.version:
            return current, None


def pin(folder: Path, version: str, holder: Path) -> bool:
    """Keep `version` until `unpin`, or a week after `holder` is gone. False on failure."""
    path = folder / pin_name(version, holder)
    try:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(pin_record(holder))
    except OSError:
        return False
    return True


def unpin(folder: Path, version: str, holder: Path) -> None:
    with contextlib.suppress(OSError):
        (folder / pin_name(version, holder)).unlink()


def pin_name(version: str, holder: Path, holder_id: bytes = b"") -> str:
    name = hashlib.sha256(os.fsencode(holder.resolve()) + holder_id).hexdigest()[:16]
    return f"{PINS}/{version}.{name}.json"


def pin_record(holder: Path) -> bytes:
    return json.dumps({"holder": str(holder.resolve()), "host": platform.node()}).encode() + b"\n"


def _read_current(path: Path, parse: Callable[[bytes, object], M]) -> M:
    try:
        return parse(path.read_bytes(), path)
    except (FileNotFoundError, NotADirectoryError):
        raise DataError(
            f"No dataset in {path.parent}: it has no {path.name}. Build one with `prep build`."
        ) from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
