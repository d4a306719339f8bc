"""Runs a recipe's selectors, and copies each shard that loses documents without them.

A task for each partition merges the selectors' decisions into a table for each shard. A cached
task for each such shard then makes the copy, with its columns. Its key holds which documents go and
not why, so a change elsewhere in the corpus seldom has it made again.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from prep.core import keys
from prep.core.columns import MINHASH, SKETCH
from prep.core.documents import Amount
from prep.core.ragged import Ragged
from prep.dataset.files import read_checked
from prep.dataset.index import DOCS, DTYPES, ShardFormat, decode_index
from prep.dataset.manifest import Shard
from prep.recipe.settings import CleanSettings
from prep.select.decisions import Table, read_shard_table
from prep.select.duplicates import Clusters, ExactDuplicates
from prep.select.near_copies import NearCopies
from prep.select.selector import Corpus, Partition, Selector
from prep.select.shuffle import Part
from prep.select.validation_copies import ValidationCopies
from prep.store import Mismatch, Store
from prep.tasks.cache import CachedTasks, Entries, Job
from prep.tasks.executor import Executor
from prep.tasks.results import Selection, SourceShards, TaskResult, published_shards
from prep.tasks.shard_writer import Rows, ShardWriter, read_columns

_COPY_TOKENS = 4_000_000


def select(
    clean: CleanSettings,
    units: Sequence[TaskResult],
    tasks: CachedTasks,
    own: SourceShards,
    earlier: Sequence[SourceShards],
    later: Sequence[SourceShards],
) -> tuple[dict[str, list[Shard]], Selection | None]:
    """The shards that remain in each split, and what was left out of them.

    `later` are the later sources of a mix whose validation documents it must not train on.
    """
    cache, selectors = tasks.cache, _selectors(clean)
    if later or not clean.dedup:  # Deduplication finds the copies of all other validation texts.
        selectors.append(ValidationCopies(later, bool(clean.dedup)))
    kept: dict[str, list[Shard]] = {"train": [], "val": []}
    if not own.shards:
        return kept, None
    splits = published_shards(units)
    shards = splits["val"] + splits["train"]
    signed = SKETCH if clean.dedup == "near" and clean.minhash.threshold else MINHASH
    key = keys.selection(
        shards,
        own.val_shards,
        tasks.shard_format,
        [part for selector in selectors for part in selector.key()],
        bool(units[0].funnel),
        [(source.shards, source.val_shards, source.has_column(signed)) for source in earlier],
    )
    selection = cache.known.selection
    if not (selection and selection.key == key and _is_whole(selection, tasks)):
        tables = _decide(Corpus(own, earlier), selectors, tasks.executor)
        selection = _make_copies(key, shards, tables, tasks)
    cache.add(Entries(selection=selection))
    for position, shard in enumerate(shards):
        copy = selection.copies.get(position)
        left = cache.known.products[copy].shards["copy"] if copy else [shard]
        split = "val" if position < own.val_shards else "train"
        kept[split] += (replace(each, unit=shard.unit) for each in left)
    return kept, selection


def _selectors(clean: CleanSettings) -> list[Selector]:
    """A document counts for the first that drops it."""
    selectors: list[Selector] = [ExactDuplicates()] if clean.dedup else []
    if clean.dedup == "near":
        minhash = clean.minhash
        selectors.append(NearCopies(minhash) if minhash.threshold else Clusters(minhash))
    return selectors


def _is_whole(selection: Selection, tasks: CachedTasks) -> bool:
    copies = (tasks.cache.find(key, tasks.shard_format) for key in selection.copies.values())
    return all(copies) and all(tasks.cache.is_whole(name, None) for name in selection.paths())


# Deciding


@dataclass(frozen=True)
class _SavedTable:
    name: str
    digest: str  # Of which documents go.
    amounts: dict[str, Amount]  # By reason.


def _decide(
    corpus: Corpus, selectors: Sequence[Selector], executor: Executor
) -> dict[int, _SavedTable]:
    """By the shard's position among the source's own."""
    found = [selector.search(corpus, executor) for selector in selectors]
    jobs = [
        (partition, [each.get(number) for each in found])
        for number, partition in corpus.own_partitions()
        if any(number in each for each in found)
    ]
    try:
        tables = executor.results(_write_tables, (corpus.store, selectors), jobs)
    finally:
        corpus.links.delete(parts for each in found for parts in each.values())
    return {position: table for each in tables for position, table in each.items()}


def _write_tables(
    context: tuple[Store, Sequence[Selector]], job: tuple[Partition, list[list[Part] | None]]
) -> dict[int, _SavedTable]:
    (store, selectors), (partition, found) = context, job
    decisions = (
        each
        for selector, parts in zip(selectors, found, strict=True)
        if parts is not None
        for each in selector.decide(partition, parts)
    )
    first_of_source = partition.val_borders[-2]  # A source starts with its validation split.
    merged = Table.merged(decisions, partition.documents, first_of_source)
    tables, start = {}, 0
    for position, shard in partition.shards.items():
        table, start = merged.of_shard(start, shard.documents), start + shard.documents
        if len(table.rows):
            tables[position] = _SavedTable(
                table.save(store),
                xxhash.xxh3_128_hexdigest(table.rows["document"].astype(np.int64).tobytes()),
                table.amounts(_read_docs(store, shard)["text_bytes"]),
            )
    return tables


# Copying


def _make_copies(
    key: str, shards: list[Shard], tables: dict[int, _SavedTable], tasks: CachedTasks
) -> Selection:
    selection, jobs = Selection(key, {}, {}), []
    for position, table in tables.items():
        shard, dropped = shards[position], sum(each["documents"] for each in table.amounts.values())
        selection.copies[position] = keys.filtered_copy(shard, tasks.shard_format, table.digest)
        selection.lists[position] = table.name, dropped
        for reason, amount in table.amounts.items():
            selection.dropped[reason] = selection.dropped.get(reason, 0) + amount["documents"]
            selection.bytes[reason] = selection.bytes.get(reason, 0) + amount["bytes"]
        size = shard.tokens * DTYPES[tasks.shard_format.dtype].itemsize
        jobs.append(Job((shard, table.name), selection.copies[position], size))
    tasks.cache.mark_written(selection.paths())
    tasks.run(_copy_without, (tasks.cache.store, tasks.shard_format), jobs)
    return selection


def _copy_without(context: tuple[Store, ShardFormat], job: Job[tuple[Shard, str]]) -> TaskResult:
    (store, shard_format), (shard, table) = context, job.input
    docs, dtype = _read_docs(store, shard), DTYPES[shard_format.dtype]
    index = read_checked(store, shard, shard.idx)
    lengths = decode_index(index, shard.idx)[0].reshape(len(docs), -1)
    sizes = lengths.sum(axis=1, dtype=np.int64)
    columns = read_columns(store, shard, sizes)
    keep = np.ones(len(docs), bool)
    keep[read_shard_table(store, table).rows["document"]] = False
    sha256 = hashlib.sha256()
    with store.open(shard.bin) as file, ShardWriter(store, shard_format) as writer:
        for block in _blocks(sizes):
            data, kept = file.read(int(sizes[block].sum()) * dtype.itemsize), keep[block]
            sha256.update(data)
            ids = Ragged.from_lengths(np.frombuffer(data, dtype), lengths[block].ravel())
            sequences = ids.select(kept.repeat(shard_format.per_document))
            left = {name: column.view(block).select(kept) for name, column in columns.items()}
            writer.add(Rows(sequences, docs[block][kept], left))
        if sha256.hexdigest() != shard.sha256:
            raise Mismatch(shard.bin, "its checksum is wrong")
        return TaskResult({"copy": writer.finish()})


def _blocks(sizes: NDArray[np.int64]) -> Iterator[slice]:
    starts = np.unique((np.cumsum(sizes) - sizes) // _COPY_TOKENS, return_index=True)[1].tolist()
    return (slice(*span) for span in pairwise([*starts, len(sizes)]))


def _read_docs(store: Store, shard: Shard) -> NDArray[Any]:
    return np.frombuffer(read_checked(store, shard, shard.docs), DOCS)
