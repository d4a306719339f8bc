"""Lets a search for near copies start from the pairs that the last search compared.

A document is compared with the first in each of its buckets. So after a change its pairs are the
same, unless it is new, shares a bucket with a new document, or was compared with one that is gone.
Those documents are **stale**. One scan of the signatures against a Bloom filter of the new ones
finds them, and a few too many do no harm.

The search then runs on the stale documents and on their old partners. The first of each bucket of a
stale document is among those, so the pairs are exactly those of a search of everything.
"""

import contextlib
import zlib
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

import msgspec
import numpy as np
from numpy.typing import NDArray

from prep.core import sketches
from prep.core.ragged import Mask, gather
from prep.select import shuffle
from prep.select.selector import Corpus, ShardFile
from prep.select.shuffle import Entries, Part
from prep.select.signatures import Numbers, all_rows, buckets
from prep.store import Mismatch, Store, read_by_content
from prep.tasks.cache import FOLDER
from prep.tasks.executor import Executor

# A pair is two words: the earlier document, and the later one above these bits. They hold the
# similarity, or 0 if the two are not copies.
BITS = sketches.SCALE.bit_length()
SIMILARITY_MASK = (1 << BITS) - 1

_INDEX = f"{FOLDER}/pairs"
_MOST_NEW = 0.25  # With a larger share of new documents, searching everything is as quick.
_GONE = -1


class KnownPairs(msgspec.Struct):
    """What a search leaves in the cache. Losing any of it only costs time."""

    key: str = ""  # Of the settings.
    signatures: list[tuple[str, int]] = []  # Each file that it searched, and its first document.
    files: list[str] = []  # Of pairs, in no order.

    @classmethod
    def load(cls, store: Store) -> "KnownPairs":
        with contextlib.suppress(zlib.error, msgspec.MsgspecError):
            return msgspec.msgpack.decode(zlib.decompress(store.read(_INDEX) or b""), type=cls)
        return cls()

    def is_of_any(self, files: Container[str]) -> bool:
        return any(name in files for name, _ in self.signatures)

    def save(self, store: Store) -> None:
        """Also deletes the pairs of earlier searches, finished or not."""
        store.put(_INDEX, zlib.compress(msgspec.msgpack.encode(self), 1))
        there = {name for name in store.sizes(FOLDER) if name.endswith(".pairs")}
        store.delete(there - set(self.files))


@dataclass(frozen=True)
class Remaining:
    """The work that the known pairs leave. The masks have a flag for each document."""

    stale: Mask
    searched: Mask  # The stale documents, and their old partners.
    pairs: list[Part]  # Those that still stand, renumbered, on their way to the earlier document.


def remaining(
    known: KnownPairs, corpus: Corpus, files: Sequence[ShardFile], bands: int, executor: Executor
) -> Remaining | None:
    """None if everything has to be searched. Otherwise, it has checked all the files."""
    moved = _match(known, files)
    old = set(moved.values())
    new = [file for file in files if file.first_document not in old]
    if _documents(new) > _MOST_NEW * _documents(files):
        return None
    stale = np.zeros(corpus.first_documents[-1], bool)
    try:
        for earlier, later, _ in _renumbered(known, corpus.store, moved):
            stale[later[earlier == _GONE]] = True
    except Mismatch:
        return None

    bloom = _BloomFilter(_documents(new) * (bands + 1))
    for file in new:
        stale[file.first_document : file.first_document + file.documents] = True
        for _, rows in all_rows(file, bands):
            bloom.add(buckets(rows).ravel())
    unchanged = (file for file in files if file.first_document in old)
    jobs = list(gather(unchanged, shuffle.CHUNK_ENTRIES // 4, lambda file: file.documents))
    executor.expect([8 * (bands + sketches.WORDS) * _documents(job) for job in jobs], corpus.store)
    for _, numbers in executor.map(_scan, (bloom, bands), jobs):
        stale[numbers] = True

    searched, pairs = stale.copy(), []
    for earlier, later, similarity in _renumbered(known, corpus.store, moved):
        again = stale[later]
        searched[earlier[again & (earlier != _GONE)]] = True
        standing = np.column_stack([earlier, later << BITS | similarity])[~again]
        pairs += corpus.links.write(standing.astype(np.uint64))
    return Remaining(stale, searched, pairs)


def _documents(files: Iterable[ShardFile]) -> int:
    return sum(file.documents for file in files)


def _match(known: KnownPairs, files: Sequence[ShardFile]) -> dict[int, int]:
    """For each old file that is still in its place in the order, its first document now."""
    names = [name for name, _ in known.signatures], [file.checksum.name for file in files]
    return {
        old + step: files[new + step].first_document
        for old, new, length in SequenceMatcher(None, *names, autojunk=False).get_matching_blocks()
        for step in range(length)
    }


def _renumbered(
    known: KnownPairs, store: Store, moved: dict[int, int]
) -> Iterator[tuple[Numbers, Numbers, NDArray[np.int64]]]:
    """The pairs whose later document is still there. The earlier one may be `_GONE`."""
    then = np.array([first for _, first in known.signatures], np.int64)
    now = np.array([moved.get(position, _GONE) for position in range(len(then))], np.int64)

    def renumber(numbers: Numbers) -> Numbers:
        file = then.searchsorted(numbers, "right") - 1
        return np.where(now[file] == _GONE, _GONE, numbers + (now - then)[file])

    for name in known.files:
        earlier, packed = np.frombuffer(read_by_content(store, name), "<i8").reshape(-1, 2).T
        later = renumber(packed >> BITS)
        there = later != _GONE
        yield renumber(earlier[there]), later[there], packed[there] & SIMILARITY_MASK


class _BloomFilter:
    """For hashes that are well mixed. Up to its largest size, it errs on under one in 2,500."""

    _BITS_A_HASH, _LARGEST_POWER = 40, 30  # That is 128 MB.
    _MULTIPLIERS = np.array([1, 0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)

    def __init__(self, hashes: int) -> None:
        self._power = min(max(hashes * self._BITS_A_HASH, 8).bit_length(), self._LARGEST_POWER)
        self._bytes = np.zeros(2**self._power // 8, np.uint8)

    def add(self, hashes: Entries) -> None:
        for multiplier in self._MULTIPLIERS:
            np.bitwise_or.at(self._bytes, *self._places(hashes * multiplier))

    def find(self, hashes: Entries) -> NDArray[np.intp]:
        """The positions of those that it may hold."""
        found = self._are_set(hashes)
        for multiplier in self._MULTIPLIERS[1:]:
            found = found[self._are_set(hashes[found] * multiplier)]
        return found

    def _are_set(self, hashes: Entries) -> NDArray[np.intp]:
        byte, bit = self._places(hashes)
        return np.flatnonzero(self._bytes.take(byte) & bit != 0)

    def _places(self, hashes: Entries) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        byte = (hashes >> np.uint64(67 - self._power)).view(np.int64)
        return byte, np.uint8(1) << (hashes.astype(np.uint8) & np.uint8(7))


def _scan(context: tuple[_BloomFilter, int], files: list[ShardFile]) -> Numbers:
    """The documents that may share a bucket with a new one."""
    bloom, bands = context
    found = []
    for file in files:
        for numbers, rows in all_rows(file, bands):
            shares = np.zeros(len(rows), bool)
            shares[bloom.find(buckets(rows).ravel()) // (bands + 1)] = True
            found.append(numbers[shares])
    return np.concatenate(found)
