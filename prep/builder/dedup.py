"""Removes exact duplicates, working from the stored hashes.

Three rounds of tasks, so that no process holds all the hashes: deal them into partitions, find the
repeats in each partition, and copy each shard that loses documents without them.
"""

import hashlib
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from prep.builder.executor import Executor
from prep.builder.shard_writer import ShardWriter
from prep.cache import Cache, Duplicates, Entries, Product, key_of
from prep.dataset.index import DOCS, DTYPES, ShardFormat, decode_index
from prep.dataset.manifest import Shard
from prep.maintenance.checksums import Mismatch, read_checked
from prep.storage import Storage

_DOCUMENTS_PER_TASK = 4_000_000
_COPY_TOKENS = 4_000_000

# `number` counts documents through all the shards, validation first.
_DEALT = np.dtype([("high", "<u8"), ("low", "<u8"), ("number", "<i8")])


@dataclass(frozen=True)
class _Hand:
    """A scratch file of hashes, in order of partition."""

    name: str
    borders: NDArray[np.int64]


def deduplicate(
    splits: dict[str, list[Shard]], form: ShardFormat, cache: Cache, executor: Executor
) -> tuple[dict[str, list[Shard]], dict[str, int]]:
    """The shards with only the first copy of each text, and the documents dropped, by reason."""
    shards, in_val = splits["val"] + splits["train"], len(splits["val"])
    key = key_of([(shard.bin, shard.docs) for shard in shards], in_val, form)
    found = cache.known.duplicates
    if not (found and found.key == key and all(cache.find(k, form) for k in found.copies.values())):
        losers, dropped = _find_losers(shards, in_val, cache.storage, executor)
        found = Duplicates(key, dropped, _copy_all(shards, losers, form, cache, executor))
    cache.note(Entries(duplicates=found))
    kept: dict[str, list[Shard]] = {"train": [], "val": []}
    for position, shard in enumerate(shards):
        copy = found.copies.get(position)
        left = cache.known.products[copy].shards["copy"] if copy else [shard]
        kept["val" if position < in_val else "train"] += (replace(s, unit=shard.unit) for s in left)
    return kept, found.dropped


def _find_losers(
    shards: list[Shard], in_val: int, storage: Storage, executor: Executor
) -> tuple[dict[int, NDArray[np.int64]], dict[str, int]]:
    """For each shard that loses documents, their numbers within it."""
    firsts = np.cumsum([0, *(shard.documents for shard in shards)])
    partitions = int(firsts[-1]) // _DOCUMENTS_PER_TASK + 1
    runs = np.unique(firsts[:-1] // _DOCUMENTS_PER_TASK, return_index=True)[1].tolist()
    jobs = [(shards[a:b], int(firsts[a])) for a, b in pairwise([*runs, len(shards)])]
    executor.expect([25 * _DOCUMENTS_PER_TASK] * len(jobs), storage)
    hands: list[_Hand] = []
    try:
        hands += (hand for _, hand in executor.map(_deal, (storage, partitions), jobs))
        context = storage, hands, int(firsts[in_val])
        repeats = [found for _, found in executor.map(_repeats, context, range(partitions))]
    finally:
        storage.delete(hand.name for hand in hands)
    numbers = np.sort(np.concatenate([numbers for numbers, _ in repeats]))
    leaked = sum(count for _, count in repeats)
    by_shard = np.split(numbers, numbers.searchsorted(firsts[1:-1]))
    losers = {n: lost - firsts[n] for n, lost in enumerate(by_shard) if len(lost)}
    return losers, dict(+Counter(duplicate=len(numbers) - leaked, in_validation=leaked))


def _deal(context: tuple[Storage, int], job: tuple[list[Shard], int]) -> _Hand:
    (storage, partitions), (shards, first) = context, job
    hashes = np.concatenate([_read_docs(storage, shard)["hash"].copy() for shard in shards])
    # The first word decides the split, so only the second is spread evenly.
    partition = (hashes[:, 1] % partitions).astype(np.min_scalar_type(partitions))
    order = np.argsort(partition, kind="stable")
    dealt = np.empty(len(order), _DEALT)
    dealt["high"], dealt["low"], dealt["number"] = hashes[order, 0], hashes[order, 1], first + order
    name = f"tmp/{uuid.uuid4().hex}.part"
    storage.put(name, dealt.tobytes())
    return _Hand(name, np.cumsum([0, *np.bincount(partition, minlength=partitions)]))


def _repeats(
    context: tuple[Storage, list[_Hand], int], partition: int
) -> tuple[NDArray[np.int64], int]:
    """The documents that repeat an earlier one, and how many of those are leaks from validation."""
    storage, hands, val_documents = context
    data = bytearray()
    for hand in hands:
        start, end = (hand.borders[partition : partition + 2] * _DEALT.itemsize).tolist()
        with storage.open(hand.name) as file:
            file.seek(start)
            data += file.read(end - start)
    dealt = np.frombuffer(data, _DEALT)
    # Sorting on three keys is slow, so first set aside all that differ in the first.
    order = np.argsort(dealt["high"])
    tied = np.flatnonzero(np.diff(dealt["high"][order]) == 0)
    suspects = dealt[order[np.union1d(tied, tied + 1)]]
    suspects = suspects[np.lexsort([suspects[key] for key in ("number", "low", "high")])]
    repeat = np.zeros(len(suspects), bool)
    repeat[1:] = (np.diff(suspects["high"]) == 0) & (np.diff(suspects["low"]) == 0)
    numbers = suspects["number"]
    winners = numbers[~repeat][np.cumsum(~repeat) - 1]
    leaked = repeat & (numbers >= val_documents) & (winners < val_documents)
    return numbers[repeat], int(leaked.sum())


def _copy_all(
    shards: list[Shard],
    losers: dict[int, NDArray[np.int64]],
    form: ShardFormat,
    cache: Cache,
    executor: Executor,
) -> dict[int, str]:
    keys = {
        n: key_of(shards[n].bin, shards[n].docs, form, xxhash.xxh3_128_hexdigest(lost.tobytes()))
        for n, lost in losers.items()
    }
    missing = [n for n, key in keys.items() if not cache.find(key, form)]
    executor.expect([shards[n].tokens // 2 for n in missing], cache.storage)
    jobs = [(shards[n], losers[n]) for n in missing]
    for job, product in executor.map(_copy_without, (cache.storage, form), jobs):
        cache.commit(keys[missing[job]], product)
    return keys


def _copy_without(
    context: tuple[Storage, ShardFormat], job: tuple[Shard, NDArray[np.int64]]
) -> Product:
    (storage, form), (shard, losers) = context, job
    docs, dtype = _read_docs(storage, shard), DTYPES[form.dtype]
    index = read_checked(storage, shard, shard.idx)
    lengths = decode_index(index, shard.idx)[0].reshape(len(docs), -1)
    sizes = lengths.sum(axis=1, dtype=np.int64)
    keep = np.ones(len(docs), bool)
    keep[losers] = False
    sha256 = hashlib.sha256()
    with storage.open(shard.bin) as file, ShardWriter(storage, form) as writer:
        for run in _runs(sizes):
            data = file.read(int(sizes[run].sum()) * dtype.itemsize)
            sha256.update(data)
            ids, kept = np.frombuffer(data, dtype), keep[run]
            writer.add(ids[kept.repeat(sizes[run])], lengths[run][kept].ravel(), docs[run][kept])
        if sha256.hexdigest() != shard.sha256:
            raise Mismatch(shard.bin, "its checksum is wrong")
        return Product({"copy": writer.finish()})


def _runs(sizes: NDArray[np.int64]) -> Iterator[slice]:
    starts = np.unique((np.cumsum(sizes) - sizes) // _COPY_TOKENS, return_index=True)[1].tolist()
    return (slice(*span) for span in pairwise([*starts, len(sizes)]))


def _read_docs(storage: Storage, shard: Shard) -> NDArray[Any]:
    return np.frombuffer(read_checked(storage, shard, shard.docs), DOCS)
