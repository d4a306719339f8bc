"""Merges the selectors' links into one list of duplicates for each shard that has any."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from prep.dataset.manifest import Shard
from prep.select import Corpus, Selector, read_docs, shuffle
from prep.select.drop_log import DUPLICATE, write_duplicates
from prep.select.shuffle import Part, Shuffle
from prep.tasks.executor import Executor

# A partition's shards, each with its position and its first document, and each selector's links.
_Partition = tuple[list[tuple[int, Shard, int]], list[list[Part]]]


@dataclass(frozen=True)
class DuplicateList:
    name: str
    digest: str  # Of which documents go, and not why, so that a filtered copy can be reused.
    documents: dict[str, int]  # By reason.
    bytes: dict[str, int]


def list_duplicates(
    corpus: Corpus, selectors: Sequence[Selector], executor: Executor
) -> dict[int, DuplicateList]:
    """By the shard's position among the source's own."""
    firsts, earlier = corpus.first_documents.tolist(), corpus.earlier_shards
    found = [selector.select(corpus, executor) for selector in selectors]
    jobs = [
        (
            [(n - earlier, corpus.shards[n], firsts[n]) for n in run if n >= earlier],
            [each.get(number, []) for each in found],
        )
        for number, run in enumerate(corpus.partitions)
        if run[-1] >= earlier and any(number in each for each in found)
    ]
    try:
        lists = executor.results(_list, (corpus.links, selectors, corpus.val_borders), jobs)
    finally:
        corpus.links.delete(parts for each in found for parts in each.values())
    return {position: listed for each in lists for position, listed in each.items()}


def _list(
    context: tuple[Shuffle, Sequence[Selector], NDArray[np.int64]], job: _Partition
) -> dict[int, DuplicateList]:
    (router, selectors, val_borders), (shards, parts_by_selector) = context, job
    start, reasons = shards[0][2], dict[str, int]()
    first_own = val_borders[-2]  # A source starts with its validation split.
    entries = np.zeros(sum(shard.documents for _, shard, _ in shards), DUPLICATE)
    entries["reason"] = -1
    for selector, parts in zip(selectors, parts_by_selector, strict=True):
        for links in router.read(parts, shuffle.CHUNK_ENTRIES):
            links = links[links[:, 0] >= start].astype(np.int64)  # Earlier sources lose nothing.
            links = links[entries["reason"][links[:, 0] - start] < 0]
            entries["displaced_by"][links[:, 0] - start] = links[:, 1] - first_own
            in_validation = val_borders.searchsorted(links, "right") % 2 == 1
            for reason, which in selector.reasons(in_validation).items():
                entries["reason"][links[which, 0] - start] = reasons.setdefault(
                    reason, len(reasons)
                )
    lists = {}
    for position, shard, first in shards:
        own = entries[first - start :][: shard.documents]
        own["document"] = np.arange(shard.documents)
        if len(own := own[own["reason"] >= 0]):
            sizes = read_docs(router.store, shard)["text_bytes"][own["document"]]
            by_reason = {reason: sizes[own["reason"] == n] for reason, n in reasons.items()}
            lists[position] = DuplicateList(
                write_duplicates(router.store, list(reasons), own),
                xxhash.xxh3_128_hexdigest(own["document"].astype(np.int64).tobytes()),
                {reason: len(each) for reason, each in by_reason.items() if len(each)},
                {reason: int(each.sum(dtype=np.int64)) for reason, each in by_reason.items()},
            )
    return lists
