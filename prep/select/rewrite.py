"""Runs the selectors, and copies each shard that loses documents without them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from prep.builder.assembly import shards_by_split
from prep.builder.units import Unit
from prep.core.ragged import Ragged
from prep.dataset.index import DTYPES, ShardFormat, decode_index
from prep.dataset.manifest import Shard
from prep.dataset.packing.layout import unpack_mask
from prep.recipe.loading import Recipe
from prep.recipe.settings import CleanSettings
from prep.select import Corpus, Selector, SourceShards, read_docs
from prep.select.drop_log import read_duplicates
from prep.select.exact_duplicates import ExactDuplicates
from prep.select.listing import list_duplicates
from prep.select.near_duplicates import NearDuplicates
from prep.store import Mismatch, Store
from prep.store.checked import read_checked
from prep.tasks.cache import Entries, key_of
from prep.tasks.cached_task import CachedTasks, Job
from prep.tasks.results import Selection, TaskResult
from prep.tasks.shard_writer import ShardWriter

_COPY_TOKENS = 4_000_000


def apply_selectors(
    recipe: Recipe, units: Sequence[Job[Unit]], tasks: CachedTasks, earlier: Sequence[SourceShards]
) -> tuple[dict[str, list[Shard]], Selection | None]:
    """The shards that remain in each split, and what was left out of them."""
    splits, selectors = shards_by_split(units), _selectors(recipe.clean)
    if not any(splits.values()):
        return splits, None
    cache, shard_format = tasks.cache, tasks.shard_format
    own = SourceShards.of(cache.store, units)
    files = list(map(_content, own.shards))
    settings = [part for selector in selectors for part in selector.key()]
    # The first release's selections lack the sizes that a funnel needs.
    settings += ["funnel"] if units[0].result().funnel else []
    settings += [([s.docs for s in e.shards], e.val_shards, bool(e.signatures)) for e in earlier]
    key, selection = key_of(files, own.val_shards, shard_format, *settings), cache.known.selection
    if not (selection and selection.key == key and _is_whole(selection, tasks)):
        selection = _select(key, selectors, Corpus(own, earlier), tasks)
    cache.add(Entries(selection=selection))
    kept: dict[str, list[Shard]] = {"train": [], "val": []}
    for position, shard in enumerate(own.shards):
        copy = selection.copies.get(position)
        left = cache.known.products[copy].shards["copy"] if copy else [shard]
        split = "val" if position < own.val_shards else "train"
        kept[split] += (replace(each, unit=shard.unit) for each in left)
    return kept, selection


def _content(shard: Shard) -> tuple[str, ...]:
    """The names that stand for what it holds, in a cache key."""
    return shard.bin, shard.docs, *filter(None, [shard.mask])


def _selectors(clean: CleanSettings) -> list[Selector]:
    """A document counts for the first that drops it."""
    exact = ExactDuplicates()
    return [exact, NearDuplicates(clean.minhash)] if clean.dedup == "near" else [exact]


def _is_whole(selection: Selection, tasks: CachedTasks) -> bool:
    return all(
        tasks.cache.find(key, tasks.shard_format) for key in selection.copies.values()
    ) and all(tasks.cache.is_whole(name, None) for name, _ in selection.lists.values())


def _select(
    key: str, selectors: Sequence[Selector], corpus: Corpus, tasks: CachedTasks
) -> Selection:
    selection, jobs = Selection(key, {}, {}), []
    for position, listed in list_duplicates(corpus, selectors, tasks.executor).items():
        shard = corpus.own.shards[position]
        selection.copies[position] = key_of(*_content(shard), tasks.shard_format, listed.digest)
        selection.lists[position] = listed.name, sum(listed.documents.values())
        for reason, count in listed.documents.items():
            selection.dropped[reason] = selection.dropped.get(reason, 0) + count
            selection.bytes[reason] = selection.bytes.get(reason, 0) + listed.bytes[reason]
        tasks.cache.mark_written([listed.name])
        jobs.append(Job((shard, listed.name), selection.copies[position], work=shard.tokens // 2))
    tasks.run(_copy_without, (corpus.store, tasks.shard_format), jobs)
    return selection


def _copy_without(context: tuple[Store, ShardFormat], job: Job[tuple[Shard, str]]) -> TaskResult:
    (store, shard_format), (shard, listed) = context, job.input
    dropped = read_duplicates(store, listed)[1]["document"]
    docs, dtype = read_docs(store, shard), DTYPES[shard_format.dtype]
    index = read_checked(store, shard, shard.idx)
    lengths = decode_index(index, shard.idx)[0].reshape(len(docs), -1)
    sizes = lengths.sum(axis=1, dtype=np.int64)
    keep = np.ones(len(docs), bool)
    keep[dropped] = False
    sha256, done = hashlib.sha256(), 0
    mask = np.frombuffer(read_checked(store, shard, shard.mask), np.uint8) if shard.mask else None
    with store.open(shard.bin) as file, ShardWriter(store, shard_format) as writer:
        for block in _blocks(sizes):
            data = file.read(int(sizes[block].sum()) * dtype.itemsize)
            sha256.update(data)
            ids = Ragged.from_lengths(np.frombuffer(data, dtype), lengths[block].ravel())
            kept, learned = keep[block], None
            if mask is not None:
                learned = unpack_mask(mask, done, len(ids.values))[kept.repeat(sizes[block])]
            done += len(ids.values)
            sequences = ids.select(kept.repeat(shard_format.per_document))
            writer.add(sequences, docs[block][kept], learned=learned)
        if sha256.hexdigest() != shard.sha256:
            raise Mismatch(shard.bin, "its checksum is wrong")
        return TaskResult({"copy": writer.finish()})


def _blocks(sizes: NDArray[np.int64]) -> Iterator[slice]:
    starts = np.unique((np.cumsum(sizes) - sizes) // _COPY_TOKENS, return_index=True)[1].tolist()
    return (slice(*span) for span in pairwise([*starts, len(sizes)]))
