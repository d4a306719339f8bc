"""`open_dataset`, for a folder or a URL, and the `Mix` that it gives for several datasets.

A mix is datasets in the subfolders of one folder, each with a weight. See docs/format.md.
"""

import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from prep.core.errors import DataError
from prep.dataset.fetcher import Cached, Fetcher
from prep.dataset.manifest import MIX, Manifest, MixManifest, TokenizerInfo, parse_manifest
from prep.dataset.mapping import Folder
from prep.dataset.reader import Dataset, Rows, Split
from prep.dataset.versions import find_manifest, lock_version
from prep.store import Disk, Location, Store, open_remote
from prep.store.cache import Cache


def open_dataset(
    location: str | os.PathLike[str],
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_gb: float | None = None,
) -> "Dataset | Mix":
    """Open one version of a dataset or a mix: a folder or a URL, with or without `@VERSION`.

    Builds do not disturb it, and on a disk nor does gc. A URL's files are fetched as they are
    needed, into a cache of at most `cache_gb` gigabytes under `cache_dir`.
    """
    parsed = Location.parse(location)
    if parsed.scheme:
        return open_url(parsed, Fetcher(Cache.open(cache_dir, cache_gb)))
    return open_folder(Disk(parsed))


def open_folder(store: Disk) -> "Dataset | Mix":
    if not os.path.isfile(store.root / MIX):
        return Dataset(Folder(store))
    location = store.location
    manifest, lock = lock_version(store.root, location.version, MIX, MixManifest.parse)
    sources = {
        member.name: Dataset(Folder(Disk(location.inside(member.name, member.version))))
        for member in manifest.sources
    }
    return Mix(store, manifest, sources, lock)


def open_url(location: Location, fetcher: Fetcher) -> "Dataset | Mix":
    name, data = find_manifest(open_remote(location))
    manifest = parse_manifest(data, f"{location}/{name}")
    store = open_remote(location.at(manifest.version))
    if isinstance(manifest, Manifest):
        return Dataset(Cached(store, manifest, fetcher))
    sources = {}
    for member in manifest.sources:
        source = open_url(location.inside(member.name, member.version), fetcher)
        if isinstance(source, Mix):
            raise DataError(f"{source.path} is a mix within a mix. Build {location} again.")
        sources[member.name] = source
    return Mix(store, manifest, sources)


class Mix:
    """One version of a mix: `sources` and `weights` by name, in the order of the recipe."""

    def __init__(
        self,
        store: Store,
        manifest: MixManifest,
        sources: dict[str, Dataset],
        lock: BinaryIO | None = None,
    ) -> None:
        if lock is not None:
            weakref.finalize(self, lock.close)
        self.store, self.manifest, self.sources = store, manifest, sources
        self.path: Path | str = store.url if store.location.scheme else Path(store.url)
        self.version = manifest.version
        self.weights = {member.name: member.weight for member in manifest.sources}

    @property
    def name(self) -> str:
        """The name of its folder."""
        return self.store.location.name

    @property
    def tokenizer(self) -> TokenizerInfo:
        """All the sources have the same one."""
        return self._first.tokenizer

    @property
    def tokenizer_path(self) -> Path:
        return self._first.tokenizer_path

    @property
    def _first(self) -> Dataset:
        return next(iter(self.sources.values()))

    def __getitem__(self, split: str) -> "MixedSplit":
        return MixedSplit({name: each[split] for name, each in self.sources.items()}, self.weights)

    def __iter__(self) -> Iterator[str]:
        return iter(self._first)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mix, (self.store, self.manifest, self.sources)  # Each source locks its own version.

    def __repr__(self) -> str:
        weights = ", ".join(f"{name}={weight:g}" for name, weight in self.weights.items())
        return f"<Mix {self.path}@{self.version}: {weights}>"


@dataclass(frozen=True)
class MixedSplit:
    sources: dict[str, Split]
    weights: dict[str, float]

    def rows(self, **pack: Any) -> "MixedRows":
        # Each source of conversations has rows that are sized to its own.
        lengths = {split.dataset.manifest.pack["seq_len"] for split in self.sources.values()}
        pack = {"seq_len": max(lengths), **pack}
        rows = {name: split.rows(**pack) for name, split in self.sources.items()}
        return MixedRows(rows, self.weights)


@dataclass(frozen=True)
class MixedRows:
    """What `Batches` takes in place of one dataset's `Rows`. A weight is a share of the rows."""

    sources: dict[str, Rows]
    weights: dict[str, float]
