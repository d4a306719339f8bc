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
from prep.dataset.manifest import MANIFEST, MIX, stated_version, version_of, version_path
from prep.store import Store

PINS = "pins"
_VERSION_DIGITS = 16
_ATTEMPTS = 3


class _Versioned(Protocol):
    @property
    def version(self) -> str: ...


M = TypeVar("M", bound=_Versioned)  # The manifest of a dataset, or of a mix.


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


def current_version(store: Store) -> str | None:
    found = _fetch_current(store)
    return found and stated_version(found[1])


def has_version(store: Store, version: str) -> bool:
    return _fetch_version(store, version) is not None


def find_manifest(store: Store) -> tuple[str, bytes]:
    """The name and the bytes of the manifest that the store's location asks for.

    They are checked against the version that they state, since all other checksums come from them.
    """
    url = store.location
    for _ in range(_ATTEMPTS):
        found = _fetch_version(store, url.version) if url.version else _fetch_current(store)
        if found is None and url.version:
            raise DataError(
                f"{url} has no version {url.version}. Check the URL; `prep gc` may have removed it."
            )
        if found is None:
            raise DataError(
                f"No dataset at {url}: it has no {MANIFEST} or {MIX}. Name the dataset's folder."
            )
        name, data = found
        version = version_of(data)
        if version == stated_version(data) and version.startswith(url.version or ""):
            return name, data
    raise DataError(
        f"{url}/{name} is damaged or is not a shardmill manifest: its content does not hash to its "
        "version. If this is a shardmill dataset, build or upload it again."
    )


def _fetch_current(store: Store) -> tuple[str, bytes] | None:
    refusal = None
    for name in MANIFEST, MIX:
        try:
            if (data := store.read(name)) is not None:
                return name, data
        except DataError as error:  # A bucket that may not be listed denies what it does not have.
            refusal = refusal or error
    if refusal:
        raise refusal
    return None


def _fetch_version(store: Store, prefix: str) -> tuple[str, bytes] | None:
    name = version_path(prefix)
    if len(prefix) == _VERSION_DIGITS:
        with contextlib.suppress(DataError):  # If access is denied, it is denied below too.
            if (data := store.read(name)) is not None:
                return name, data
    elif store.can_list:
        kept = re.findall(r"(?m)([0-9a-f]{16})\.json$", "\n".join(store.list("versions")))
        if kept:
            return _fetch_version(store, match_version(prefix, kept, store.url))
    # The dataset may have been copied without `versions/`.
    current = _fetch_current(store)
    if current and (stated_version(current[1]) or "").startswith(prefix):
        return current
    if current and len(prefix) < _VERSION_DIGITS and not store.can_list:
        raise UsageError(
            f"{prefix} is not the current version of {store.url}, and a web server cannot list the "
            f"others. Give all {_VERSION_DIGITS} digits."
        )
    return None
