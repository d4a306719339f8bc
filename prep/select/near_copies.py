"""Drops a document only if it is similar to an earlier one that is kept.

1. As in duplicates.py, each document is linked to the first that shares a MinHash band with it.
   That only makes the two candidates: pages with one template share bands too.
2. Each partition sends its documents' sketches along their links.
3. The partition at the other end compares them with its own, and keeps the links that hold.
4. The partitions take turns, in order. One knows by then which of its documents an earlier
   partition displaces. It settles its own, and those that stay displace the ones linked to them.

So the result is that of one walk through the corpus, wherever the partitions' borders fall.
The pairs that were compared stay in the cache, and after a small change the first three steps run
only on the documents that it affects. See known_pairs.py.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.core import keys, sketches
from prep.core.columns import SKETCH
from prep.core.ragged import gather
from prep.dataset.files import Kind
from prep.recipe.settings import MinHashSettings
from prep.select import shuffle
from prep.select.decisions import Decisions
from prep.select.drop_log import NEAR_DUPLICATE, SIMILARITY
from prep.select.duplicates import link_entries, signature_files
from prep.select.known_pairs import BITS, SIMILARITY_MASK, KnownPairs, Remaining, remaining
from prep.select.selector import Corpus, Partition, ShardFile
from prep.select.shuffle import Entries, Part, Shuffle
from prep.select.signatures import CACHED_ROWS, Numbers, all_rows, buckets, some_rows
from prep.tasks.executor import Executor

_NONE = np.iinfo(np.uint64).max


@dataclass(frozen=True)
class NearCopies:
    settings: MinHashSettings

    def key(self) -> tuple[object, ...]:
        return (keys.minhash(self.settings),)

    def search(self, corpus: Corpus, executor: Executor) -> dict[int, list[Part]]:
        files, bands, links = signature_files(corpus, SKETCH), self.settings.bands, corpus.links
        key, known = keys.known_pairs(self.settings), KnownPairs.load(corpus.store)
        left = remaining(known, corpus, files, bands, executor) if known.key == key else None
        context = _Context(links, replace(links, words=2 + sketches.WORDS), bands)
        spans = _spans(corpus, files)

        found = _link(corpus, files, bands, left, executor)
        jobs = [(spans[n], _packed(left, spans[n]), found[n]) for n in found]
        sent = executor.results(_send_sketches, context, jobs)
        links.delete(found.values())

        asked = context.sketched.by_partition([p for parts in sent for p in parts], executor)
        standing = links.by_partition(left.pairs if left else [], executor)
        numbers = sorted({*asked, *standing})
        compared = executor.results(
            _compare, context, [(spans[n], asked.get(n, []), standing.get(n, [])) for n in numbers]
        )
        links.delete([*asked.values(), *standing.values()])
        signatures = [(file.checksum.name, file.first_document) for file in files]
        saved = [name for names, _ in compared for name in names]
        KnownPairs(key, signatures, saved).save(corpus.store)

        displaced = defaultdict[int, list[Part]](list)
        for number, (_, held) in zip(numbers, compared, strict=True):
            if held:
                job = spans[number].documents, held, displaced.get(number, [])
                (written,) = executor.results(_settle, links, [job])
                for later, its in links.by_partition(written, executor).items():
                    displaced[later] += its
        links.delete(held for _, held in compared)
        return dict(displaced)

    def decide(self, partition: Partition, found: list[Part]) -> Iterator[Decisions]:
        """Of several kept documents, the earliest stands for a copy."""
        start, stop = partition.documents.start, partition.documents.stop
        earliest = np.full(stop - start, _NONE)
        for links in partition.links.read(found, shuffle.CHUNK_ENTRIES):
            links = links[(links[:, 0] >= start) & (links[:, 0] < stop)]
            np.minimum.at(earliest, links[:, 0] - start, links[:, 1])
        copies = np.flatnonzero(earliest != _NONE)
        kept, similarity = earliest[copies] >> BITS, earliest[copies] & SIMILARITY_MASK
        details = {SIMILARITY: similarity.astype(np.uint16)}
        yield Decisions(NEAR_DUPLICATE, copies + start, kept.astype(np.int64), details)


class _Context(NamedTuple):
    links: Shuffle
    sketched: Shuffle  # An entry is a document, a later one, and the later one's sketch.
    bands: int


class _Span(NamedTuple):
    """A partition, with its part of any earlier source."""

    documents: range
    files: list[ShardFile]


def _spans(corpus: Corpus, files: Sequence[ShardFile]) -> list[_Span]:
    firsts = corpus.first_documents.tolist()
    spans = [_Span(range(firsts[run[0]], firsts[run[-1] + 1]), []) for run in corpus.partitions]
    for file in files:
        number = corpus.links.first_keys.searchsorted(np.uint64(file.first_document), "right") - 1
        spans[number].files.append(file)
    return spans


# Linking

_Chosen = tuple[ShardFile, Numbers | None]  # Some of a file's documents, or all.


def _link(
    corpus: Corpus,
    files: Sequence[ShardFile],
    bands: int,
    left: Remaining | None,
    executor: Executor,
) -> dict[int, list[Part]]:
    def choose(file: ShardFile) -> _Chosen:
        first, stop = file.first_document, file.first_document + file.documents
        return file, np.flatnonzero(left.searched[first:stop]) + first if left else None

    def hashes(chosen: _Chosen) -> int:
        return (bands + 1) * (chosen[0].documents if chosen[1] is None else len(chosen[1]))

    chosen = list(filter(hashes, map(choose, files)))
    return link_entries(corpus, chosen, hashes, partial(_entries, bands), 1, executor)


def _entries(bands: int, chosen: _Chosen) -> Iterator[Entries]:
    file, wanted = chosen
    blocks = all_rows(file, bands) if wanted is None else some_rows([file], bands, wanted)
    for numbers, rows in blocks:
        yield np.column_stack([buckets(rows).ravel(), numbers.view(np.uint64).repeat(bands + 1)])


# Comparing


def _packed(left: Remaining | None, span: _Span) -> NDArray[np.uint8] | None:
    """A bit for each of its documents, set if it is stale."""
    return np.packbits(left.stale[span.documents.start : span.documents.stop]) if left else None


def _read_sketches(span: _Span, bands: int, wanted: NDArray[np.uint64]) -> Entries:
    """Those of some documents, whose numbers are in order."""
    found, done = np.empty((len(wanted), sketches.WORDS), np.uint64), 0
    for _, rows in some_rows(span.files, bands, wanted.astype(np.int64)):
        found[done : done + len(rows)] = rows[:, bands:]
        done += len(rows)
    return found


def _distinct(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """In order. `np.unique` is several times slower."""
    numbers = np.sort(numbers)
    return np.delete(numbers, np.flatnonzero(numbers[1:] == numbers[:-1]))


def _send_sketches(
    context: _Context, job: tuple[_Span, NDArray[np.uint8] | None, list[Part]]
) -> list[Part]:
    """Once for each pair, however many bands it shares."""
    span, stale, parts = job
    start, size = span.documents.start, span.documents.stop
    pairs = np.empty(0, np.uint64)  # Each as one number, which is quick to sort.
    for links in context.links.read(parts, shuffle.CHUNK_ENTRIES):
        pairs = _distinct(np.append(pairs, (links[:, 0] - start) * size + links[:, 1]))
    if stale is not None:  # The others were searched only as partners, and their old pairs stand.
        pairs = pairs[np.unpackbits(stale).view(bool)[pairs // size]]
    senders = _distinct(pairs // size) + start
    own, written = _read_sketches(span, context.bands, senders), []
    for first in range(0, len(pairs), step := context.sketched.chunk_entries):
        later, earlier = np.divmod(pairs[first : first + step], size)
        sketch = own[senders.searchsorted(later + start)]
        written += context.sketched.write(np.column_stack([earlier, later + start, sketch]))
    return written


def _compare(
    context: _Context, job: tuple[_Span, list[Part], list[Part]]
) -> tuple[list[str], list[Part]]:
    """The files of all pairs whose earlier document is in this partition, and those that hold."""
    (span, asked, standing), links = job, context.links
    partition, names, held = (asked or standing)[0].partitions, [], []
    blocks = chain(_compared(context, span, asked), links.read(standing, shuffle.CHUNK_ENTRIES))
    for pairs in map(np.concatenate, gather(blocks, shuffle.CHUNK_ENTRIES // 2, len)):
        names.append(Kind.PAIRS.put(links.store, pairs.astype("<u8", copy=False).tobytes()))
        held += links.write(pairs[pairs[:, 1] & SIMILARITY_MASK != 0], partition)
    return names, held


def _compared(context: _Context, span: _Span, parts: list[Part]) -> Iterator[Entries]:
    chunks = partial(context.sketched.read, parts, context.sketched.chunk_entries)
    asked = np.empty(0, np.uint64)
    for chunk in chunks():
        asked = _distinct(np.append(asked, chunk[:, 0]))
    own = _read_sketches(span, context.bands, asked)
    for chunk in chunks():
        for entries in np.split(chunk, range(CACHED_ROWS, len(chunk), CACHED_ROWS)):
            ones, others = own[asked.searchsorted(entries[:, 0])], entries[:, 2:]
            similarity = sketches.similarity(ones, others)
            holds = similarity >= others[:, sketches.THRESHOLD]
            holds &= ~sketches.are_told_apart(ones, others)
            yield np.column_stack([entries[:, 0], entries[:, 1] << BITS | similarity * holds])


# Settling


def _settle(router: Shuffle, job: tuple[range, list[Part], list[Part]]) -> list[Part]:
    """A link from each document that one of this partition displaces, back to that one."""
    documents, held, displaced = job
    start, size = documents.start, len(documents)
    gone = bytearray(size)  # Quicker than an array in the loop below.
    is_gone = np.frombuffer(gone, bool)
    for links in router.read(displaced, shuffle.CHUNK_ENTRIES):
        is_gone[links[:, 0] - start] = True

    inside = []
    for links in router.read(held, shuffle.CHUNK_ENTRIES):
        earlier, later = links[:, 0] - start, (links[:, 1] >> BITS) - start
        inside.append((earlier * size + later)[later < size])
    # In this order, all the links to a document come before those from it.
    for pair in np.sort(np.concatenate(inside)).data:
        if not gone[pair // size]:
            gone[pair % size] = True

    written = []
    for links in router.read(held, shuffle.CHUNK_ENTRIES):
        kept, later = links[~is_gone[links[:, 0] - start]].T
        written += router.write(
            np.column_stack([later >> BITS, kept << BITS | later & SIMILARITY_MASK])
        )
    return written
