"""The shards that a folder stores beside one version, as datasets that can be searched.

They are those of its other versions, the originals of shards that lost duplicates, and the units
of builds that never published. A rollback or a later build could publish any of them.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from prep.dataset import Dataset
from prep.dataset.fetcher import Cached
from prep.dataset.index import DTYPES
from prep.dataset.manifest import Manifest, Shard, SplitInfo
from prep.dataset.mapping import Folder
from prep.dataset.versions import try_listing
from prep.select.drop_log import DropLog
from prep.store import Disk, Store
from prep.tasks.cache import Cache
from prep.versions.version import kept_versions

_LAST_IDS = 1000  # Of a shard, to tell whether a tokenizer may have made it.


class Stored(NamedTuple):
    dataset: Dataset
    has_origins: bool  # Only a version says which files its units were read from.


class _Unlocked(Folder):
    def __init__(self, store: Disk, manifest: Manifest) -> None:
        self.store, self.manifest, self._lock = store, manifest, None


def stored_beside(searched: Dataset, store: Store) -> Iterator[Stored]:
    """Each shard in `store` once, except those of `searched`, which may be of another source."""
    kept = (version.manifest for version in kept_versions(store))
    manifests = [manifest for manifest in kept if isinstance(manifest, Manifest)][::-1]
    files = try_listing(store, "shards")
    products = Cache(store).known.products.values() if files else []
    cached = [shard for product in products for shard in product.all_shards()]
    is_own = store.url == searched.store.url
    done = {(shard.bin, shard.docs) for shard in searched.manifest.shards() if is_own}

    def is_there(shard: Shard, manifest: Manifest) -> bool:
        sizes = shard.sizes(manifest.dtype, 1 + manifest.pairs).items()
        return files is None or all(name in files and files[name].size == n for name, n in sizes)

    def unsearched(manifest: Manifest, shards: list[Shard], are_its_own: bool) -> Iterator[Dataset]:
        new = {(shard.bin, shard.docs): shard for shard in shards if is_there(shard, manifest)}
        new = {key: shard for key, shard in new.items() if key not in done}
        new = {key: s for key, s in new.items() if are_its_own or _may_be_of(manifest, s, store)}
        done.update(new)
        if new:
            only = replace(manifest, splits={"train": SplitInfo.of([*new.values()])})
            yield open_beside(store, only, searched)

    for manifest in manifests:
        yield from (Stored(d, True) for d in unsearched(manifest, [*manifest.shards()], True))
    for manifest in manifests if cached else ():
        logged = DropLog.load(store, manifest.version).shards_of_all_stages()
        units = {shard.docs: shard.unit for shard in logged}
        originals = [replace(s, unit=units[s.docs]) for s in cached if s.docs in units]
        yield from (Stored(d, True) for d in unsearched(manifest, originals, False))
    for manifest in manifests:
        yield from (Stored(d, False) for d in unsearched(manifest, cached, False))


def _may_be_of(manifest: Manifest, shard: Shard, store: Store) -> bool:
    """The cache does not say which tokenizer made a shard, but its last ids nearly always do."""
    dtype, tokenizer = DTYPES[manifest.dtype], manifest.tokenizer
    with store.open(shard.bin) as file:
        file.seek(max(shard.tokens - _LAST_IDS, 0) * dtype.itemsize)
        ids = np.frombuffer(file.read(), dtype)
    ends_alike = not tokenizer.appends_eos or ids[-1] == tokenizer.eos_id
    return bool(ends_alike and ids.max() < tokenizer.vocab_size)


def open_beside(store: Store, manifest: Manifest, searched: Dataset) -> Dataset:
    """Shards that need be of no version. From a URL, they share the cache of `searched`."""
    if isinstance(store, Disk):
        return Dataset(_Unlocked(store, manifest))
    assert searched.cached
    remote = searched.cached.store.moved_to(store.location)
    return Dataset(Cached(remote, manifest, searched.cached.fetcher))
