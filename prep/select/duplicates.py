"""Keeps only the first of each set of equal documents, or of each cluster of similar ones.

Both selectors start by linking each document to the first that shares a hash with it: the hash of
its text, or any of its MinHash bands. One round of tasks sends the stored hashes to partitions, and
a second sorts each partition.

Clusters are FineWeb's method, for a threshold of 0: near_copies.py has the default one.
A cluster is all that links connect. Each partition replaces its documents' links with one link
each, to the earliest document it can reach. Where that joins documents of earlier partitions, it
sends those a link, and they run again. Links only travel backwards, so this ends: on real text,
after a few rounds.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from prep.core import keys
from prep.core.columns import MINHASH
from prep.core.errors import DataError
from prep.core.ragged import gather
from prep.dataset.index import DOCS
from prep.recipe.settings import MinHashSettings
from prep.select import shuffle
from prep.select.decisions import Decisions
from prep.select.drop_log import NEAR_DUPLICATE
from prep.select.selector import Corpus, Partition, ShardFile
from prep.select.shuffle import Entries, Part, Shuffle
from prep.store import checked_blocks
from prep.tasks.executor import Executor

IN_VALIDATION = "in_validation"

Input = TypeVar("Input")


@dataclass(frozen=True)
class ExactDuplicates:
    def key(self) -> tuple[object, ...]:
        return ()

    def search(self, corpus: Corpus, executor: Executor) -> dict[int, list[Part]]:
        return link_same_texts(corpus, corpus.files(lambda shard: shard.docs), executor)

    def decide(self, partition: Partition, found: list[Part]) -> Iterator[Decisions]:
        for copies, firsts in read_links(partition, found):
            leaked = ~partition.in_validation(copies) & partition.in_validation(firsts)
            yield Decisions("duplicate", copies[~leaked], firsts[~leaked])
            yield Decisions(IN_VALIDATION, copies[leaked], firsts[leaked])


@dataclass(frozen=True)
class Clusters:
    settings: MinHashSettings

    def key(self) -> tuple[object, ...]:
        return (keys.minhash(self.settings),)

    def search(self, corpus: Corpus, executor: Executor) -> dict[int, list[Part]]:
        files = signature_files(corpus, MINHASH)
        stored = StoredHashes(files, self.settings.bands, 1, _band_hashes)
        arrived, settled = link_same_hashes(corpus, stored, executor), dict[int, list[Part]]()
        while arrived:
            jobs = {n: settled.get(n, []) + parts for n, parts in arrived.items()}
            results = executor.results(_contract, corpus.links, list(jobs.values()))
            corpus.links.delete(jobs.values())
            settled |= {n: own for n, (own, _) in zip(jobs, results, strict=True)}
            arrived = corpus.links.by_partition([p for _, sent in results for p in sent], executor)
        return settled

    def decide(self, partition: Partition, found: list[Part]) -> Iterator[Decisions]:
        return (Decisions(NEAR_DUPLICATE, *ends) for ends in read_links(partition, found))


def signature_files(corpus: Corpus, column: str) -> list[ShardFile]:
    if not all(column in (shard.columns or {}) for shard in corpus.own.shards):
        raise DataError(
            "The cache has lost track of a shard's signatures. "
            f"Delete {corpus.store.url}/cache and build again."
        )
    # An earlier source of a mix lacks the column unless it looks for near duplicates too.
    return corpus.files(lambda shard: (shard.columns or {}).get(column))


def link_same_texts(
    corpus: Corpus, docs_files: Sequence[ShardFile], executor: Executor
) -> dict[int, list[Part]]:
    """Links each document to the first in these files that has its text."""
    return link_same_hashes(corpus, StoredHashes(docs_files, 1, 2, _text_hashes), executor)


def read_links(
    partition: Partition, parts: list[Part]
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """In chunks: documents, and the earlier one that each is linked to."""
    for links in partition.links.read(parts, shuffle.CHUNK_ENTRIES):
        yield links[:, 0].astype(np.int64), links[:, 1].astype(np.int64)


def _text_hashes(blocks: Iterator[bytes]) -> Iterator[Entries]:
    # The first word decides the split, so only the second is spread evenly.
    return (np.frombuffer(b, DOCS, len(b) // DOCS.itemsize)["hash"][:, ::-1] for b in blocks)


def _band_hashes(blocks: Iterator[bytes]) -> Iterator[Entries]:
    return (np.frombuffer(block, "<u8", len(block) // 8)[:, None] for block in blocks)


# Linking documents that share a hash

_Decode = Callable[[Iterator[bytes]], Iterator[Entries]]  # A file's blocks, as a row for each hash.


@dataclass(frozen=True)
class StoredHashes:
    files: Sequence[ShardFile]
    per_document: int
    words: int  # In a hash. The first must be spread evenly.
    decode: _Decode


def link_same_hashes(
    corpus: Corpus, stored: StoredHashes, executor: Executor
) -> dict[int, list[Part]]:
    def hashes(file: ShardFile) -> int:
        return file.documents * stored.per_document

    entries = partial(_entries, stored.per_document, stored.decode)
    return link_entries(corpus, stored.files, hashes, entries, stored.words, executor)


def link_entries(
    corpus: Corpus,
    inputs: Sequence[Input],
    count_of: Callable[[Input], int],
    entries_of: Callable[[Input], Iterator[Entries]],
    words: int,
    executor: Executor,
) -> dict[int, list[Part]]:
    """An entry is a hash of so many words, and then its document's number."""
    total = sum(map(count_of, inputs))
    count = total // shuffle.CHUNK_ENTRIES + 1
    first_keys = np.array([n * 2**64 // count for n in range(count)], np.uint64)
    hashes = Shuffle(corpus.store, first_keys, words + 1)
    jobs = list(gather(inputs, shuffle.CHUNK_ENTRIES, count_of))
    moved = 2 * 8 * hashes.words * total  # Each entry is written, and then read back.
    executor.expect([moved // len(jobs) for _ in jobs], corpus.store)
    sent = executor.results(_send, (hashes, entries_of), jobs)
    partitions = list(hashes.by_partition([p for parts in sent for p in parts], executor).values())
    try:
        found = executor.results(_link, (hashes, corpus.links), partitions)
    finally:
        hashes.delete(partitions)
    return corpus.links.by_partition([part for parts in found for part in parts], executor)


def _entries(per_document: int, decode: _Decode, file: ShardFile) -> Iterator[Entries]:
    done = file.first_document * per_document
    for block in decode(checked_blocks(file.store, file.checksum)):
        numbers = np.arange(done, done + len(block), dtype=np.uint64) // per_document
        done += len(block)
        yield np.column_stack([block, numbers])


def _send(
    context: tuple[Shuffle, Callable[[Any], Iterator[Entries]]], inputs: list[Any]
) -> list[Part]:
    hashes, entries_of = context
    blocks = (block for each in inputs for block in entries_of(each))
    chunks = map(np.concatenate, gather(blocks, shuffle.CHUNK_ENTRIES, len))
    return [part for chunk in chunks for part in hashes.write(chunk)]


def _link(context: tuple[Shuffle, Shuffle], parts: list[Part]) -> list[Part]:
    """Parts come in the order of the files, so a hash is first seen in its first document.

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


# Joining links into clusters


def _contract(router: Shuffle, parts: list[Part]) -> tuple[list[Part], list[Part]]:
    """One partition's own links, and those for earlier partitions."""
    partition = parts[0].partitions
    own, sent = np.empty((0, 2), np.uint64), []
    for chunk in router.read(parts, shuffle.CHUNK_ENTRIES // 2):
        links = _links_to_earliest(np.concatenate([own, chunk]))
        border = links[:, 0].searchsorted(router.first_keys[partition.start])
        sent += router.write(links[:border])
        own = links[border:]
    return router.write(own, partition), sent


def _links_to_earliest(links: Entries) -> Entries:
    """For each document in order, a link to the earliest that it is connected with, if any."""
    documents, ends = np.unique(links, return_inverse=True)
    later, earlier = ends.reshape(-1, 2).T
    roots = np.arange(len(documents))
    while len(later):  # Union-find, on all the links at once.
        np.minimum.at(roots, later, earlier)
        while (roots != (jumped := roots[roots])).any():
            roots = jumped
        one, other = roots[later], roots[earlier]
        apart = one != other
        later, earlier = np.maximum(one, other)[apart], np.minimum(one, other)[apart]
    moved = roots != np.arange(len(documents))
    return np.column_stack([documents[moved], documents[roots[moved]]])
