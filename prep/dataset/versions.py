"""How a reader finds a version, and keeps `prep gc` away from it.

On a disk it locks the version's manifest for as long as it reads. A training run also writes a pin,
which outlasts its process. At a URL the manifest is fetched, and checked against its version.
"""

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
from prep.dataset.manifest import MANIFEST, MIX, VERSION, stated_version, version_of, version_path
from prep.store import FileInfo, Store

PINS = "pins"
HISTORY = "history.json"  # A reader looks in it only where it cannot list `versions/`.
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
    kept: Iterable[str] | None = [prefix]
    if not VERSION.fullmatch(prefix) and (kept := stored_versions(store)) is None:
        history = (read_optional(store, HISTORY) or b"").decode(errors="replace")
        kept = set(re.findall(rf'"version":\s*"({VERSION.pattern})"', history)) or None
    if kept:
        name = version_path(match_version(prefix, kept, store.url))
        if (data := read_optional(store, name)) is not None:  # Any refusal comes again below.
            return name, data
    # The dataset may have been copied without `versions/`.
    current = _fetch_current(store)
    if current and (stated_version(current[1]) or "").startswith(prefix):
        return current
    if current and kept is None:
        raise UsageError(
            f"{prefix} is not the current version of {store.url}, which has no {HISTORY} and "
            "cannot list the others. Give all 16 digits."
        )
    return None


def stored_versions(store: Store) -> dict[str, float] | None:
    """Each version in `versions/`, with its file's time. None if the store cannot be listed."""
    if (files := try_listing(store, "versions")) is None:
        return None
    found = (re.fullmatch(rf"versions/({VERSION.pattern})\.json", name) for name in files)
    return {match[1]: files[match[0]].modified for match in found if match}


def read_optional(store: Store, name: str) -> bytes | None:
    """A file that need not exist. A server that may not be listed denies what it does not have."""
    try:
        return store.read(name)
    except DataError:
        return None


def try_listing(store: Store, folder: str) -> dict[str, FileInfo] | None:
    """None on a web server, or in a bucket that this user may read but not list."""
    try:
        return store.list(folder) if store.can_list else None
    except DataError:
        return None
