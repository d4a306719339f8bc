"""Links each document to the first one that shares a hash with it. Both selectors start so.

One round of tasks sends the stored hashes to partitions, and a second sorts each partition.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from prep.core.ragged import gather
from prep.dataset.checksums import Checksum
from prep.select import Corpus, shuffle
from prep.select.shuffle import Entries, Part, Shuffle
from prep.store import Store
from prep.store.checked import checked_blocks
from prep.tasks.executor import Executor

_WORK_PER_HASH = 25  # In bytes of text that could be tokenized meanwhile.


@dataclass(frozen=True)
class StoredHashes:
    files: Mapping[int, tuple[Store, Checksum]]  # As from `Corpus.files`.
    per_document: int
    words: int  # In a hash. The first must be spread evenly.
    decode: Callable[[bytes], Entries]  # A block of a file, as a row for each hash.


def link_same_hashes(
    corpus: Corpus, stored: StoredHashes, executor: Executor
) -> dict[int, list[Part]]:
    total = sum(corpus.shards[n].documents for n in stored.files) * stored.per_document
    count = total // shuffle.CHUNK_ENTRIES + 1
    first_keys = np.array([n * 2**64 // count for n in range(count)], np.uint64)
    hashes = Shuffle(corpus.store, first_keys, stored.words + 1)
    jobs = [
        [(*stored.files[n], int(corpus.first_documents[n])) for n in run if n in stored.files]
        for run in corpus.runs(shuffle.CHUNK_ENTRIES // stored.per_document)
    ]
    executor.expect([_WORK_PER_HASH * total // len(jobs)] * len(jobs), corpus.store)
    sent = executor.results(_send, (hashes, stored.per_document, stored.decode), jobs)
    partitions = list(hashes.by_partition([p for parts in sent for p in parts], executor).values())
    try:
        found = executor.results(_link, (hashes, corpus.links), partitions)
    finally:
        hashes.delete(partitions)
    return corpus.links.by_partition([part for parts in found for part in parts], executor)


def _send(
    context: tuple[Shuffle, int, Callable[[bytes], Entries]],
    files: list[tuple[Store, Checksum, int]],
) -> list[Part]:
    """An entry is a hash, and then its document's number."""
    hashes, per_document, decode = context

    def blocks() -> Iterator[Entries]:
        for store, file, first_document in files:
            done = first_document * per_document
            for block in map(decode, checked_blocks(store, file)):
                numbers = np.arange(done, done + len(block), dtype=np.uint64) // per_document
                done += len(block)
                yield np.column_stack([block, numbers])

    chunks = map(np.concatenate, gather(blocks(), shuffle.CHUNK_ENTRIES, len))
    return [part for chunk in chunks for part in hashes.write(chunk)]


def _link(context: tuple[Shuffle, Shuffle], parts: list[Part]) -> list[Part]:
    """Parts come in the order of their documents, so a hash is first seen in its first document.

    A partition is usually one chunk. With a million copies of one page it is several, and each
    passes on only the first entry for each hash.
    """
    hashes, links = context
    firsts, written = np.empty((0, hashes.words), np.uint64), []
    for chunk in hashes.read(parts, shuffle.CHUNK_ENTRIES * 5 // 4):
        entries = np.concatenate([firsts, chunk]) if len(firsts) else chunk
        repeats, first_copies = _find_repeats(entries[:, :-1])
        written += links.write(np.column_stack([entries[repeats, -1], entries[first_copies, -1]]))
        firsts = np.delete(entries, repeats, axis=0)
    return written


def _find_repeats(hashes: Entries) -> tuple[np.ndarray, np.ndarray]:
    """The rows that equal an earlier one, and for each the earliest."""
    # A stable sort of whole rows is slow, so first set aside all that differ in their first word.
    order = hashes[:, 0].argsort()
    ties = np.diff(hashes[order, 0]) == 0
    rows = np.sort(order[np.append(ties, False) | np.append(False, ties)])
    rows = rows[np.lexsort(hashes[rows].T)]
    is_repeat = np.zeros(len(rows), bool)
    is_repeat[1:] = (np.diff(hashes[rows], axis=0) == 0).all(axis=1)
    first_copies = rows[~is_repeat][np.cumsum(~is_repeat) - 1]
    return rows[is_repeat], first_copies[is_repeat]
