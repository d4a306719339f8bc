"""`prep verify`: holds every file of a version, and of its children, against its checksum.

The files that fail are noted in the folder, and the next build or sync writes them anew.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from prep.core.cpus import usable_cpus
from prep.core.errors import DataError, ShardmillError
from prep.core.interrupts import thread_pool
from prep.dataset.files import checksum_of
from prep.dataset.index import DTYPES, decode_index, encode_index
from prep.dataset.manifest import (
    Manifest,
    Shard,
    SplitInfo,
    stated_version,
    version_of,
    version_path,
)
from prep.dataset.versions import read_optional, try_listing
from prep.store import Checksum, Mismatch, Store, checked_blocks
from prep.tasks.cache import FOLDER as CACHE
from prep.tasks.cache import Cache, report_damage, reported_damage
from prep.versions.folder import current_id
from prep.versions.version import Version, open_version


@dataclass(frozen=True)
class VerifyResult:
    version: str
    files: int
    faults: dict[str, str]  # A file -> what is wrong with it.


def verify(location: str) -> VerifyResult:
    with open_version(location) as version:
        return _verify(version)


def _verify(version: Version) -> VerifyResult:
    files, faults = 1, dict(_check_copies_of_manifest(version))
    if isinstance(version.manifest, Manifest):
        checked = _check_dataset(version, version.manifest)
        files, faults = files + checked.files, checked.faults | faults
    for member in version.manifest.sources:
        name = version_path(member.version)
        if read_optional(version.store.child(member.name), name) is None:
            checked = VerifyResult(member.version, 1, {name: "it is missing"})
        else:
            checked = _verify(version.child(member))
        faults |= {f"{member.name}/{name}": fault for name, fault in checked.faults.items()}
        files += checked.files
    return VerifyResult(version.id, files, faults)


def _check_copies_of_manifest(version: Version) -> Iterator[tuple[str, str]]:
    """There is one in `versions/`, and another while the version is the current one."""
    for name in version_path(version.id), version.manifest.FILE:
        data = read_optional(version.store, name)
        if name == version.manifest.FILE and stated_version(data or b"") != version.id:
            continue
        if data is None:
            yield name, "it is missing"
        elif (version_of(data), stated_version(data)) != (version.id, version.id):
            yield name, "its content does not hash to its version"


def _check_dataset(version: Version, manifest: Manifest) -> VerifyResult:
    store, own = version.store, version.files()
    is_built_here = store.can_write and try_listing(store, CACHE)
    working = _working_files(store) if is_built_here and current_id(store) == version.id else {}
    expected = working | own
    check = partial(_check_file, store, manifest, {shard.idx: shard for shard in manifest.shards()})
    with thread_pool(usable_cpus()) as pool:
        found = zip(expected, pool.map(check, expected.values()), strict=True)
        faults = {name: fault for name, fault in found if fault}
    if gone := faults.keys() - own.keys():
        # Our lock does not keep a build and a gc from replacing the working files meanwhile.
        gone -= _working_files(store).keys()
        faults = {name: fault for name, fault in faults.items() if name not in gone}
    with contextlib.suppress(OSError, ShardmillError):  # The folder may be read-only.
        before = reported_damage(store)
        if (damaged := before - expected.keys() | faults.keys()) != before:
            report_damage(store, damaged)
    if fault := _check_totals(manifest):
        faults[manifest.FILE] = fault
    return VerifyResult(version.id, len(expected), faults)


def _working_files(store: Store) -> dict[str, Checksum]:
    """What the next deduplication or selection will start from: the units' own shards."""
    known, found = Cache(store).known, list[Checksum]()
    used = [known.products[key] for key in sorted(known.used & known.products.keys())]
    for product in used if known.selection or any(each.amounts for each in used) else ():
        for shard in product.all_shards() if product.settings_key else ():
            found += (checksum_of(shard, name) for name in shard.paths())
    return {checksum.name: checksum for checksum in found}


def _check_totals(manifest: Manifest) -> str | None:
    splits, records = manifest.splits.values(), manifest.records
    if any(split != SplitInfo.of(list(split.shards)) for split in splits):
        return "a split's totals are not the sums of its shards"
    kept = sum(split.documents for split in splits)
    if (records.kept, records.read) != (kept, kept + sum(records.dropped.values())):
        return "its records do not add up"
    return None


def _check_file(
    store: Store, manifest: Manifest, indexes: dict[str, Shard], checksum: Checksum
) -> str | None:
    try:
        if checksum.name in indexes:
            data = b"".join(checked_blocks(store, checksum))
            return _check_index(data, indexes[checksum.name], manifest)
        lowest = highest = 0
        dtype = DTYPES[manifest.dtype]
        for block in checked_blocks(store, checksum):
            if checksum.name.endswith(".bin"):
                ids = np.frombuffer(block, dtype, len(block) // dtype.itemsize)
                lowest, highest = ids.min(initial=lowest), ids.max(initial=highest)
        if lowest < 0 or highest >= manifest.tokenizer.vocab_size:
            return f"it holds id {lowest or highest}, which the tokenizer lacks"
    except Mismatch as mismatch:
        return mismatch.fault
    except DataError:
        return "it is not a whole index"
    return None


def _check_index(data: bytes, shard: Shard, manifest: Manifest) -> str | None:
    lengths, _ = decode_index(data, shard.idx)
    sound = lengths.min() > 0 and lengths.sum(dtype=np.int64) == shard.tokens
    if not sound or data != encode_index(lengths, manifest.dtype, 1 + manifest.pairs):
        return "its lengths and offsets do not fit the shard"
    return None
