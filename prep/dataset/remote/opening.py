"""Finding a version in a store, and opening it as a dataset or a mix."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from prep.core.errors import DataError, UsageError
from prep.dataset.manifest import MANIFEST, MIX, Manifest, stated_version, version_of, version_path
from prep.dataset.mix import Mix
from prep.dataset.mix_manifest import MixManifest
from prep.dataset.remote.cache import Cache
from prep.dataset.remote.reader import RemoteDataset
from prep.dataset.remote.urls import Url
from prep.dataset.versions import match_version

if TYPE_CHECKING:
    from prep.sources.stores import RemoteFolder

_VERSION_DIGITS = 16
_ATTEMPTS = 3


class RemoteMix(Mix):
    def __init__(self, store: "RemoteFolder", manifest: MixManifest, cache: Cache) -> None:
        self.path, self.version = store.url.address, manifest.version
        self.weights = {member.name: member.weight for member in manifest.sources}
        self._name, self.sources = store.url.name, {}
        for member in manifest.sources:
            source = open_url(store.url.inside(member.name, member.version), cache)
            if not isinstance(source, RemoteDataset):
                raise DataError(f"{source.path} is a mix within a mix. Build {self.path} again.")
            self.sources[member.name] = source

    @property
    def name(self) -> str:
        return self._name

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (RemoteMix,), vars(self)


def open_url(url: Url, cache: Cache) -> RemoteDataset | RemoteMix:
    store = open_store(url)
    where, data = _read_manifest(store)
    store = open_store(replace(url, version=stated_version(data)))
    if "sources" in json.loads(data):
        return RemoteMix(store, MixManifest.parse(data, where), cache)
    return RemoteDataset(store, Manifest.parse(data, where), cache)


def open_store(url: Url) -> "RemoteFolder":
    try:
        from prep.sources.stores import store_for

        return store_for(url)
    except ModuleNotFoundError as error:  # As where shardmill was installed with --no-deps.
        raise UsageError(
            f"Reading {url.scheme}:// needs the library {error.name}. Install it with pip."
        ) from None


def current_version(url: Url) -> str | None:
    found = _read_current(open_store(url))
    return found and stated_version(found[1])


def has_version(url: Url) -> bool:
    return _read_version(open_store(url), url.version or "") is not None


def _read_manifest(store: "RemoteFolder") -> tuple[str, bytes]:
    """Its URL and its bytes, which are checked against the version that they state."""
    url = store.url
    for _ in range(_ATTEMPTS):
        found = _read_version(store, url.version) if url.version else _read_current(store)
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
            return f"{url}/{name}", data
    raise DataError(
        f"{url}/{name} is damaged or is not a shardmill manifest: its content does not hash to its "
        "version. If this is a shardmill dataset, build or upload it again."
    )


def _read_current(store: "RemoteFolder") -> tuple[str, bytes] | None:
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


def _read_version(store: "RemoteFolder", prefix: str) -> tuple[str, bytes] | None:
    name = version_path(prefix)
    if len(prefix) == _VERSION_DIGITS:
        with suppress(DataError):  # If access is denied, it is denied below too.
            if (data := store.read(name)) is not None:
                return name, data
    elif (names := store.list("versions")) is not None:
        kept = re.findall(r"(?m)([0-9a-f]{16})\.json$", "\n".join(names))
        return _read_version(store, match_version(prefix, kept, store.url))
    # The dataset may have been copied without `versions/`.
    current = _read_current(store)
    if current and (stated_version(current[1]) or "").startswith(prefix):
        return current
    if current and len(prefix) < _VERSION_DIGITS:
        raise UsageError(
            f"{prefix} is not the current version of {store.url}, and a web server cannot list the "
            f"others. Give all {_VERSION_DIGITS} digits"
            + (", or all 40 of a commit." if store.url.scheme == "hf" else ".")
        )
    return None
