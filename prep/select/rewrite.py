"""Runs a recipe's selectors, and copies each shard that loses documents without them.

A task for each partition merges the selectors' decisions into a table for each shard. A cached
task for each such shard then makes the copy, with its columns. Its key holds which documents go and
not why, so a change elsewhere in the corpus seldom has it made again.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from prep.core import keys
from prep.core.columns import COPIES, INTERNAL, MINHASH, SKETCH
from prep.core.documents import Amount
from prep.core.ragged import Ragged
from prep.dataset.files import read_checked
from prep.dataset.index import DOCS, DTYPES, ShardFormat, decode_index
from prep.dataset.manifest import Shard
from prep.recipe.settings import CleanSettings
from prep.select.copies import count_copies
from prep.select.decisions import Table, read_shard_table
from prep.select.duplicates import Clusters, ExactDuplicates, signature_files
from prep.select.near_copies import NearCopies
from prep.select.selector import Corpus, Partition, Selector
from prep.select.sharing import Following, Found, SharedSearches
from prep.select.shuffle import Part, Shuffle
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
    *,
    counts_copies: bool,
    following: Following,
    searches: SharedSearches,
) -> tuple[dict[str, list[Shard]], Selection | None]:
    """The shards that remain in each split, and what was left out of them.

    `later` are the later sources of a mix whose validation documents it must not train on.
    `following` are those that may share its `searches`. Deduplication adds the column `copies`
    only with `counts_copies` or beside other columns, so that older recipes keep their versions.
    """
    cache, selectors = tasks.cache, _selectors(clean)
    if later or not clean.dedup:  # Deduplication finds the copies of all other validation texts.
        selectors.append(ValidationCopies(later, bool(clean.dedup)))
    if not own.shards:
        return {"train": [], "val": []}, None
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
    has_columns = any(name not in INTERNAL for name in own.shards[0].columns or {})
    counts_copies = bool(clean.dedup) and (counts_copies or has_columns)
    if selection and counts_copies and selection.lists.keys() != selection.copies.keys():
        selection = None  # The first release kept no tables.
    try:
        if not (selection and selection.key == key and _is_whole(selection, tasks)):
            if clean.dedup == "near":
                signature_files(Corpus(own), signed)  # A shared search checks only the last source.
            corpus = Corpus(own, earlier)
            found = [
                searches.find(each, corpus, _along(each, following), tasks.executor)
                for each in _selectors(clean)
            ]
            tables = _decide(corpus, selectors, tasks.executor, found)
            selection = _make_copies(key, shards, tables, tasks)
    finally:
        searches.release(own)
    if counts_copies and not selection.counts:
        selection = _with_counts(selection, shards, tasks)
    cache.add(Entries(selection=selection))
    return _left(shards, own.val_shards, selection, counts_copies, tasks), selection


def select_again(
    corpus: Corpus, selectors: Sequence[Selector], tasks: CachedTasks, *, counts_copies: bool
) -> tuple[dict[str, list[Shard]], Selection]:
    """As `select`, for shards that a later stage has rewritten. It adds to their `copies`."""
    own, parts = corpus.own, [part for selector in selectors for part in selector.key()]
    earlier = [(source.shards, source.val_shards, False) for source in corpus.earlier]
    key = keys.selection(own.shards, own.val_shards, tasks.shard_format, parts, True, earlier)
    known = tasks.cache.find(key, tasks.shard_format)
    selection = known.selection if known else None
    if not (selection and _is_whole(selection, tasks)):
        selection = _make_copies(key, own.shards, _decide(corpus, selectors, tasks.executor), tasks)
        selection = _with_counts(selection, own.shards, tasks) if counts_copies else selection
        tasks.cache.commit(key, TaskResult({}, selection=selection), {})
    return _left(own.shards, own.val_shards, selection, counts_copies, tasks), selection


def _with_counts(selection: Selection, shards: Sequence[Shard], tasks: CachedTasks) -> Selection:
    names = {position: name for position, (name, _) in selection.lists.items()}
    return msgspec.structs.replace(selection, counts=count_copies(shards, names, tasks.cache))


def _left(
    shards: Sequence[Shard],
    val_shards: int,
    selection: Selection,
    counts_copies: bool,
    tasks: CachedTasks,
) -> dict[str, list[Shard]]:
    kept: dict[str, list[Shard]] = {"train": [], "val": []}
    for position, shard in enumerate(shards):
        copy = selection.copies.get(position)
        left = tasks.cache.known.products[copy].shards["copy"] if copy else [shard]
        split = "val" if position < val_shards else "train"
        for each in left:
            counts = {COPIES: selection.counts[position]} if counts_copies else {}
            columns = dict(sorted({**(each.columns or {}), **counts}.items()))
            kept[split].append(replace(each, unit=shard.unit, columns=columns or None))
    return kept


def _selectors(clean: CleanSettings) -> list[Selector]:
    """A document counts for the first that drops it."""
    selectors: list[Selector] = [ExactDuplicates()] if clean.dedup else []
    if clean.dedup == "near":
        minhash = clean.minhash
        selectors.append(NearCopies(minhash) if minhash.threshold else Clusters(minhash))
    return selectors


def _along(selector: Selector, following: Following) -> list[SourceShards]:
    """The following sources, up to the last one that needs this search too."""
    if isinstance(selector, Clusters):  # A later source could join the clusters of an earlier one.
        return []
    sources = list(following)
    while sources and not (sources[-1][0].shards and selector in _selectors(sources[-1][1])):
        sources.pop()
    return [shards for shards, _ in sources]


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
    corpus: Corpus,
    selectors: Sequence[Selector],
    executor: Executor,
    searched: Sequence[Found] = (),
) -> dict[int, _SavedTable]:
    """By the shard's position among the source's own. `searched` is for the first selectors."""
    with ExitStack() as scratch:
        found = list(searched)
        for selector in selectors[len(found) :]:
            found.append(Found(corpus, selector.search(corpus, executor)))
            scratch.callback(found[-1].delete)
        jobs = [
            (partition, [each.parts.get(number) for each in found])
            for number, partition in corpus.own_partitions()
            if any(number in each.parts for each in found)
        ]
        links = [each.corpus.links for each in found]
        tables = executor.results(_write_tables, (corpus.store, selectors, links), jobs)
    return {position: table for each in tables for position, table in each.items()}


def _write_tables(
    context: tuple[Store, Sequence[Selector], list[Shuffle]],
    job: tuple[Partition, list[list[Part] | None]],
) -> dict[int, _SavedTable]:
    (store, selectors, links), (partition, found) = context, job
    decisions = (
        each
        for selector, its_links, parts in zip(selectors, links, found, strict=True)
        if parts is not None
        for each in selector.decide(replace(partition, links=its_links), parts)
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
    tasks.run(copy_without, (tasks.cache.store, tasks.shard_format), jobs)
    return selection


def copy_without(context: tuple[Store, ShardFormat], job: Job[tuple[Shard, str]]) -> TaskResult:
    (store, shard_format), (shard, table) = context, job.input
    keep = np.ones(shard.documents, bool)
    keep[read_shard_table(store, table).rows["document"]] = False
    with ShardWriter(store, shard_format) as writer:
        for block, rows in read_rows(store, shard, shard_format):
            kept = keep[block]
            sequences = rows.sequences.select(kept.repeat(shard_format.per_document))
            left = {name: column.select(kept) for name, column in rows.columns.items()}
            writer.add(Rows(sequences, rows.docs[kept], left))
        return TaskResult({"copy": writer.finish()})


def read_rows(
    store: Store, shard: Shard, shard_format: ShardFormat
) -> Iterator[tuple[slice, Rows]]:
    """A shard in blocks, each after the range of its documents. Read on to the end: that checks."""
    docs, dtype = _read_docs(store, shard), DTYPES[shard_format.dtype]
    index = read_checked(store, shard, shard.idx)
    lengths = decode_index(index, shard.idx)[0].reshape(len(docs), -1)
    sizes = lengths.sum(axis=1, dtype=np.int64)
    columns, sha256 = read_columns(store, shard, sizes), hashlib.sha256()
    with store.open(shard.bin) as file:
        for block in _blocks(sizes):
            sha256.update(data := file.read(int(sizes[block].sum()) * dtype.itemsize))
            ids = Ragged.from_lengths(np.frombuffer(data, dtype), lengths[block].ravel())
            its = {name: column.view(block) for name, column in columns.items()}
            yield block, Rows(ids, docs[block], its)
    if sha256.hexdigest() != shard.sha256:
        raise Mismatch(shard.bin, "its checksum is wrong")


def _blocks(sizes: NDArray[np.int64]) -> Iterator[slice]:
    starts = np.unique((np.cumsum(sizes) - sizes) // _COPY_TOKENS, return_index=True)[1].tolist()
    return (slice(*span) for span in pairwise([*starts, len(sizes)]))


def _read_docs(store: Store, shard: Shard) -> NDArray[Any]:
    return np.frombuffer(read_checked(store, shard, shard.docs), DOCS)
