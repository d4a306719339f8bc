"""Checking one file, or a whole version, against its checksums."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from prep.core.cpus import usable_cpus
from prep.core.errors import DataError, ShardmillError
from prep.core.interrupts import thread_pool
from prep.dataset.checksums import Checksum, checksum_of, checksums
from prep.dataset.index import DTYPES, decode_index, encode_index
from prep.dataset.manifest import (
    MANIFEST,
    MIX,
    Manifest,
    Shard,
    SplitInfo,
    stated_version,
    version_of,
    version_path,
)
from prep.dataset.versions import lock_version, split_version
from prep.store import Disk, Mismatch, Store, open_store, translate_os_errors
from prep.store.checked import checked_blocks
from prep.tasks.cache import Cache, report_damage, reported_damage
from prep.versions.mix_folder import names_a_mix, open_mix_version
from prep.versions.publishing import load_version


@contextlib.contextmanager
def open_version(location: str) -> Iterator[tuple[Store, Manifest, bytes]]:
    """`DIR` or `DIR@VERSION`: its manifest, parsed and raw. On a disk, it is locked against gc."""
    folder, version = split_version(location)
    store = open_store(folder)
    with translate_os_errors(store.url), contextlib.ExitStack() as stack:
        if isinstance(store, Disk):
            _, lock = lock_version(store.root, version, MANIFEST, Manifest.parse)
            stack.enter_context(lock or contextlib.nullcontext())
        yield store, *load_version(store, version)


@dataclass(frozen=True)
class VerifyResult:
    version: str
    files: int
    faults: dict[str, str]  # A file -> what is wrong with it.


def verify(location: str) -> VerifyResult:
    return _verify_mix(location) if names_a_mix(location) else _verify_dataset(location)


def _verify_mix(location: str) -> VerifyResult:
    with open_mix_version(location) as (store, mix, data):
        files, faults = 1, {}
        copy = version_path(mix.version)
        if version_of(data) != mix.version:
            faults[copy] = "its content does not hash to its version"
        elif store.read(copy) != data:
            faults[copy] = f"it is missing, or differs from {MIX}"
        current = store.read(MIX) or b""
        if stated_version(current) == mix.version and current != data:
            faults[MIX] = f"it differs from {copy}"
        for member in mix.sources:
            if store.read(name := f"{member.name}/{version_path(member.version)}") is None:
                faults[name] = "it is missing"
                continue
            own = _verify_dataset(f"{store.url}/{member.name}@{member.version}")
            faults |= {f"{member.name}/{name}": fault for name, fault in own.faults.items()}
            files += own.files
        return VerifyResult(mix.version, files, faults)


def _verify_dataset(location: str) -> VerifyResult:
    with open_version(location) as (store, manifest, data):
        is_current = store.read(MANIFEST) == data
        working = _working_files(store) if is_current else {}
        expected = working | checksums(manifest)
        indexes = {shard.idx: shard for shard in manifest.shards()}
        check = partial(_check_file, store, manifest, indexes)
        with thread_pool(usable_cpus()) as pool:
            found = zip(expected, pool.map(check, expected.values()), strict=True)
            faults = {name: fault for name, fault in found if fault}
        if gone := faults.keys() & working.keys() - set(manifest.paths()):
            # Our lock does not keep a build and a gc from replacing these meanwhile.
            gone -= _working_files(store).keys()
            faults = {name: fault for name, fault in faults.items() if name not in gone}
        # The next build reads this, and writes those files again.
        with contextlib.suppress(OSError, ShardmillError):
            report_damage(store, reported_damage(store) - expected.keys() | faults.keys())
        if fault := _check_manifest(manifest, data):
            faults[MANIFEST] = fault
        elif store.read(version_path(manifest.version)) != data:
            faults[version_path(manifest.version)] = f"it is missing, or differs from {MANIFEST}"
        return VerifyResult(manifest.version, len(expected), faults)


def _working_files(store: Store) -> dict[str, Checksum]:
    """What the next deduplication will start from: the units' own shards, and their signatures."""
    known, found = Cache(store).known, list[Checksum]()
    for key in sorted(known.used & known.products.keys()) if known.selection else ():
        product = known.products[key]
        found += map(Checksum.by_name, product.signatures.values())
        for shard in product.all_shards() if product.settings_key else ():
            found += (checksum_of(shard, name) for name in shard.paths())
    return {checksum.name: checksum for checksum in found}


def _check_manifest(manifest: Manifest, data: bytes) -> str | None:
    splits, records = manifest.splits.values(), manifest.records
    if version_of(data) != manifest.version:
        return "its content does not hash to its version"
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
