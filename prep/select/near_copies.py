"""Drops a document only if it is similar to an earlier one that is kept.

1. As in duplicates.py, each document is linked to the first that shares a MinHash band with it.
   That only makes the two candidates: pages with one template share bands too.
2. Each partition sends its documents' sketches along their links.
3. The partition at the other end compares them with its own, and keeps the links that hold.
4. The partitions take turns, in order. One knows by then which of its documents an earlier
   partition displaces. It settles its own, and those that stay displace the ones linked to them.

So the result is that of one walk through the corpus, wherever the partitions' borders fall.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.core import keys, sketches
from prep.core.columns import SKETCH
from prep.recipe.settings import MinHashSettings
from prep.select import shuffle
from prep.select.decisions import Decisions
from prep.select.drop_log import NEAR_DUPLICATE, SIMILARITY
from prep.select.duplicates import StoredHashes, link_same_hashes, signature_files
from prep.select.selector import Corpus, Partition, ShardFile
from prep.select.shuffle import Entries, Part, Shuffle
from prep.store import checked_blocks
from prep.tasks.executor import Executor

# A link that holds has its similarity in the low bits of its second word.
_BITS = sketches.SCALE.bit_length()
_SIMILARITY = (1 << _BITS) - 1
_NONE = np.iinfo(np.uint64).max
_CACHED_ROWS = 2048  # Sketches are compared so many at a time, to stay in the processor's cache.


@dataclass(frozen=True)
class NearCopies:
    settings: MinHashSettings

    def key(self) -> tuple[object, ...]:
        return (keys.minhash(self.settings),)

    def search(self, corpus: Corpus, executor: Executor) -> dict[int, list[Part]]:
        files, bands = signature_files(corpus, SKETCH), self.settings.bands
        stored = StoredHashes(files, bands + 1, 1, partial(_buckets, bands))
        links, spans = corpus.links, _spans(corpus, files)
        context = _Context(links, replace(links, words=2 + sketches.WORDS), bands)

        found = link_same_hashes(corpus, stored, executor)
        sent = executor.results(_send_sketches, context, [(spans[n], found[n]) for n in found])
        links.delete(found.values())
        found = context.sketched.by_partition([p for parts in sent for p in parts], executor)
        held = executor.results(_compare, context, [(spans[n], found[n]) for n in found])
        links.delete(found.values())

        displaced = defaultdict[int, list[Part]](list)
        for number, parts in sorted(zip(found, held, strict=True)):
            if parts:
                job = spans[number].documents, parts, displaced.get(number, [])
                (written,) = executor.results(_settle, links, [job])
                for later, its in links.by_partition(written, executor).items():
                    displaced[later] += its
        links.delete(held)
        return dict(displaced)

    def decide(self, partition: Partition, found: list[Part]) -> Iterator[Decisions]:
        """Of several kept documents, the earliest stands for a copy."""
        start, earliest = partition.documents.start, np.full(len(partition.documents), _NONE)
        for links in partition.links.read(found, shuffle.CHUNK_ENTRIES):
            links = links[links[:, 0] >= start]
            np.minimum.at(earliest, links[:, 0] - start, links[:, 1])
        copies = np.flatnonzero(earliest != _NONE)
        kept, similarity = earliest[copies] >> _BITS, earliest[copies] & _SIMILARITY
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


def _rows(bands: int, blocks: Iterator[bytes]) -> Iterator[Entries]:
    """The blocks of a file, cut between documents."""
    width, rest = bands + sketches.WORDS, b""
    for block in blocks:
        data = rest + block
        count = len(data) // (8 * width)
        rest = data[8 * width * count :]
        yield np.frombuffer(data, "<u8", width * count).reshape(count, width)


def _buckets(bands: int, blocks: Iterator[bytes]) -> Iterator[Entries]:
    """Each band, within one system prompt, and a hash of the whole.

    A document meets only the first in a bucket. Where similar ones came first in all its bands, the
    last bucket still brings it together with a copy that has the very same words.
    """
    for rows in _rows(bands, blocks):
        sketch = rows[:, bands:]
        whole = sketch[:, sketches.NGRAMS] ^ sketch[:, sketches.OPERATORS]
        hashes = np.column_stack([rows[:, :bands], whole])
        yield (hashes ^ sketch[:, [sketches.INSTRUCTIONS]]).reshape(-1, 1)


def _read_sketches(span: _Span, bands: int, wanted: NDArray[np.uint64]) -> Entries:
    """Those of some documents, whose numbers are in order."""
    found, numbers = np.empty((len(wanted), sketches.WORDS), np.uint64), wanted.astype(np.int64)
    for store, file, first, count in span.files:
        if numbers.searchsorted(first) == numbers.searchsorted(first + count):
            continue
        for rows in _rows(bands, checked_blocks(store, file)):
            here = slice(*numbers.searchsorted([first, first + len(rows)]))
            found[here] = rows[numbers[here] - first, bands:]
            first += len(rows)
    return found


def _distinct(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """In order. `np.unique` is several times slower."""
    numbers = np.sort(numbers)
    return np.delete(numbers, np.flatnonzero(numbers[1:] == numbers[:-1]))


def _send_sketches(context: _Context, job: tuple[_Span, list[Part]]) -> list[Part]:
    """Once for each pair, however many bands it shares."""
    span, parts = job
    start, size = span.documents.start, span.documents.stop
    pairs = np.empty(0, np.uint64)  # Each as one number, which is quick to sort.
    for links in context.links.read(parts, shuffle.CHUNK_ENTRIES):
        pairs = _distinct(np.append(pairs, (links[:, 0] - start) * size + links[:, 1]))
    senders = _distinct(pairs // size) + start
    own, written = _read_sketches(span, context.bands, senders), []
    for first in range(0, len(pairs), step := context.sketched.chunk_entries):
        later, earlier = np.divmod(pairs[first : first + step], size)
        sketch = own[senders.searchsorted(later + start)]
        written += context.sketched.write(np.column_stack([earlier, later + start, sketch]))
    return written


def _compare(context: _Context, job: tuple[_Span, list[Part]]) -> list[Part]:
    """The links that hold, each from a document of this partition to a later one."""
    span, parts = job
    chunks = partial(context.sketched.read, parts, context.sketched.chunk_entries)
    asked = np.empty(0, np.uint64)
    for chunk in chunks():
        asked = _distinct(np.append(asked, chunk[:, 0]))
    own, written = _read_sketches(span, context.bands, asked), []
    for chunk in chunks():
        held = []
        for entries in np.split(chunk, range(_CACHED_ROWS, len(chunk), _CACHED_ROWS)):
            ones, others = own[asked.searchsorted(entries[:, 0])], entries[:, 2:]
            similarity = sketches.similarity(ones, others)
            holds = similarity >= others[:, sketches.THRESHOLD]
            holds &= ~sketches.are_told_apart(ones, others)
            held.append(
                np.column_stack([entries[:, 0], entries[:, 1] << _BITS | similarity])[holds]
            )
        written += context.links.write(np.concatenate(held), parts[0].partitions)
    return written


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
        earlier, later = links[:, 0] - start, (links[:, 1] >> _BITS) - start
        inside.append((earlier * size + later)[later < size])
    # In this order, all the links to a document come before those from it.
    for pair in np.sort(np.concatenate(inside)).data:
        if not gone[pair // size]:
            gone[pair % size] = True

    written = []
    for links in router.read(held, shuffle.CHUNK_ENTRIES):
        kept, later = links[~is_gone[links[:, 0] - start]].T
        written += router.write(
            np.column_stack([later >> _BITS, kept << _BITS | later & _SIMILARITY])
        )
    return written
