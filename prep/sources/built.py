"""A built dataset as a source. Each of its shards stands for one file, and so for one unit.

A shard is known by the names of its files, which are hashes. So a dataset that gains shards costs
only those, wherever it lies.
"""

import json
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import BinaryIO

from prep.core import keys
from prep.core.columns import INTERNAL, TEXT, TOKENS
from prep.core.errors import DataError, TryLater, UsageError
from prep.core.printable import one_line, some_of
from prep.dataset.columns import column_types
from prep.dataset.index import DTYPES
from prep.dataset.manifest import MANIFEST, MIX, Manifest, Shard, TokenizerInfo, parse_manifest
from prep.dataset.text import TextNotKept
from prep.dataset.versions import find_manifest, has_version, lock_version
from prep.recipe.settings import SourceSettings
from prep.sources.file import BuiltDataset, Listing, SourceFile, StoredShard
from prep.store import Checksum, Disk, Location, Mismatch, Store, checked_blocks, open_store

_FOR_FILES = """exclude target_field messages_field prompt_field format text_mode separator
    delimiter encoding quoting columns records text_field"""


def list_dataset(location: Location, settings: SourceSettings, output: str) -> Listing:
    """`output` is the folder that is being built."""
    _check_settings(location, settings, output)
    dataset = _open(open_store(location))
    store, manifest = dataset.store, dataset.manifest
    if manifest.pairs or manifest.masked:
        raise UsageError(
            f"{store.url} holds {'pairs' if manifest.pairs else 'conversations'}, and only a "
            "dataset of plain text can be a source. Build from the files that it was built from."
        )
    has_val = bool(manifest.splits["val"].shards)
    if has_val and settings.val_fraction:
        raise UsageError(
            f"source.val_fraction is set, but {store.url} is a dataset with a validation split, "
            "which stays as it is. Remove the setting, or give 0 to leave that split out."
        )
    with explaining_failures(store, manifest.version):
        origins = json.loads(b"".join(checked_blocks(store, Checksum.by_name(manifest.origins))))
    origins = [tuple(map(tuple, unit)) for unit in origins]

    def describe(shard: Shard) -> SourceFile:
        carried = {n: f for n, f in (shard.columns or {}).items() if n not in INTERNAL - {TEXT}}
        bare = replace(shard, unit=0, plan=None, rows=None, columns=carried or None)
        return SourceFile(
            url=location.with_credentials(),
            path=shard.bin,
            shown=one_line(store.url),
            size=shard.tokens * DTYPES[manifest.dtype].itemsize,
            signature=keys.stored_shard(bare, manifest.tokenizer.path),
            remote=bool(location.scheme),
            settled=True,
            pinned=True,
            origins=origins[shard.unit],
            stored=StoredShard(manifest.version, manifest.dtype, bare, manifest.tokenizer),
        )

    names = ["train", "val"] if has_val and settings.val_fraction is None else ["train"]
    columns = column_types(manifest.shards())
    return Listing(
        {name: list(map(describe, manifest.splits[name].shards)) for name in names},
        commit=manifest.version,
        # One that was built with no validation split gets none by default.
        card_settings={} if has_val else {"val_fraction": settings.val_fraction or 0},
        dataset=dataset,
        columns={name: type for name, type in columns.items() if name != TOKENS},
    )


def _check_settings(location: Location, settings: SourceSettings, output: str) -> None:
    folder, output = (
        each.address if each.scheme else os.path.realpath(each.address)
        for each in (location, Location.parse(output, versioned=False))
    )
    if f"{folder}/".startswith(f"{output}/"):
        raise UsageError(
            f"{location} is the output of this build, so it cannot be its source. Build into "
            "another folder, with --out."
        )
    if len(settings.train) > 1 or settings.val or not settings.train:
        raise UsageError(
            f"{location} is a built dataset, which has its own splits. Give it alone, as "
            "source.train. To combine it with other data, make each a [sources.NAME] of a mix."
        )
    for name in _FOR_FILES.split():
        if getattr(settings, name) != getattr(SourceSettings(), name):
            raise UsageError(
                f"source.{name} is set, but {location} is a built dataset, whose documents are "
                "read as they are. Remove it. To choose among them, use select.where."
            )


def _open(store: Store) -> BuiltDataset:
    lock = None
    if isinstance(store, Disk):
        name = MIX if store.stat(MIX) else MANIFEST
        manifest, lock = lock_version(store.root, store.location.version, name, parse_manifest)
    else:
        name, data = find_manifest(store)
        manifest = parse_manifest(data, store.shown(name))
    if not isinstance(manifest, Manifest):
        if lock:
            lock.close()
        sources = [f"{store.url}/{each.name}@{each.version}" for each in manifest.sources]
        raise UsageError(
            f"{store.url} is a mix, and a source must be one dataset. Name one of its sources: "
            f"{some_of(sources)}."
        )
    dataset = BuiltDataset(store, manifest, lock)
    if lock:
        weakref.finalize(dataset, lock.close)
    return dataset


def store_of(file: SourceFile) -> Store:
    """The dataset that a shard is in."""
    return open_store(file.url)


def open_ids(file: SourceFile) -> BinaryIO:
    assert file.stored
    with explaining_failures(store := store_of(file), file.stored.version):
        return store.open(file.stored.shard.bin)


def tokenizer_file(store: Store, info: TokenizerInfo, name: str) -> bytes:
    return b"".join(checked_blocks(store, Checksum(f"{info.path}/{name}", info.files[name])))


@contextmanager
def explaining_failures(store: Store, version: str) -> Iterator[None]:
    """Around reading a source's files, whose damage must not be taken for the output's own."""
    try:
        yield
    except TextNotKept as error:
        raise UsageError(f"The source {store.url}: {error}") from None
    except (Mismatch, FileNotFoundError) as error:
        # Only on a disk can a reader keep gc away.
        if not has_version(store, version):
            raise TryLater(
                f"Version {version} of {store.url} was removed while it was being read. Run this "
                "again; finished work is kept."
            ) from None
        fault = f"{error.name}: {error.fault}" if isinstance(error, Mismatch) else "it lacks a file"
        raise DataError(
            f"The source {store.url} is damaged ({fault}). Run `prep verify` on it, then build it "
            "again, and then this dataset."
        ) from None
