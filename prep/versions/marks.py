"""How a document that was taken down is recognized.

A document's marks are the hash of its cleaned text, the hash of its text as it was read, and with
near deduplication its bands and its sketch. It is taken down if it shares a hash with one that is,
or shares a band and is similar. So it stays out when the cleaning changes, and its near copies go
with it. With a threshold of 0 there is no sketch, and each band counts as a hash.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from prep.core import sketches
from prep.core.columns import MINHASH, READ_HASH, SKETCH
from prep.core.cpus import usable_cpus
from prep.core.documents import Documents
from prep.core.interrupts import thread_pool
from prep.core.ragged import Mask
from prep.dataset.index import DOCS
from prep.dataset.manifest import Shard
from prep.store import Mismatch, Store, read_by_content

HASH_BYTES = 16
_HASH = np.dtype(f"S{HASH_BYTES}")
_COLUMNS = READ_HASH, MINHASH, SKETCH

Marks = bytes  # One document's, end to end. The hash of its cleaned text comes first.
# Where a document has a row of the `SKETCH` column, this follows its two hashes, and then that row.
_SKETCH_FOLLOWS = b"sketch follows:\n"
_NO_SKETCH = bytes(8 * sketches.WORDS)
_MOST_SIMILARITY = 800  # A recipe that keeps closer copies than this loses them in a takedown.


@dataclass(frozen=True)
class Hashes:
    """A set of hashes, or of marks."""

    packed: bytes = b""  # In order, 16 bytes each.
    sketched: frozenset[bytes] = frozenset()  # `SKETCH` rows, or bands and `_NO_SKETCH`.

    @classmethod
    def of(cls, hexes: Iterable[str]) -> "Hashes":
        return cls(_in_order(bytes.fromhex("".join(hexes))))

    @classmethod
    def of_marks(cls, documents: Iterable[Marks]) -> "Hashes":
        hashes, rows = bytearray(), set()
        for its, _, row in (each.partition(_SKETCH_FOLLOWS) for each in documents):
            hashes += its
            if bands := its[2 * HASH_BYTES :]:
                row = np.frombuffer(bands, "<u8")[::2].tobytes() + _NO_SKETCH
            rows.add(row)
        return cls(_in_order(bytes(hashes)), frozenset(rows - {b""}))

    def __bool__(self) -> bool:
        return bool(self.packed or self.sketched)

    def __len__(self) -> int:
        return len(self.packed) // HASH_BYTES

    def __iter__(self) -> Iterator[str]:
        starts = range(0, len(self.packed), HASH_BYTES)
        return (self.packed[n : n + HASH_BYTES].hex() for n in starts)

    def __or__(self, other: "Hashes") -> "Hashes":
        if not (new := other - self):
            return self
        places = self._array.searchsorted(new._array)
        return Hashes(
            np.insert(self._array, places, new._array).tobytes(), self.sketched | new.sketched
        )

    def __sub__(self, other: "Hashes") -> "Hashes":
        if not self or self == other:
            return Hashes()
        return Hashes(
            self._array[~other._has(self._array)].tobytes(), self.sketched - other.sketched
        )

    @cached_property
    def digest(self) -> str:
        return (
            xxhash.xxh3_128_hexdigest(b"".join([self.packed, *sorted(self.sketched)]))
            if self
            else ""
        )

    def among(self, marks: NDArray[Any]) -> Mask:
        """Which rows of a table of marks have one that is in the set."""
        return np.asarray(self._has(marks.ravel()).reshape(marks.shape).any(axis=1))

    def matching(self, documents: Sequence[Marks]) -> Mask:
        """Which of these documents share a hash with one in the set, or resemble it.

        Bands without a sketch do not count. Units that use them find such documents again.
        """
        parts = [each.partition(_SKETCH_FOLLOWS) for each in documents]
        hashes = [part[0][: 2 * HASH_BYTES] for part in parts]
        starts = np.cumsum([0, *map(len, hashes)])[:-1] // HASH_BYTES
        found = np.logical_or.reduceat(self._has(np.frombuffer(b"".join(hashes), _HASH)), starts)
        for number in np.flatnonzero(~found):
            if row := parts[number][2]:
                (found[number],) = self.resembled_by(np.frombuffer(row, "<u8")[None])
        return found

    def resembled_by(self, rows: NDArray[np.uint64]) -> Mask:
        """Which rows of the `SKETCH` column are near copies of a document in the set.

        Another system prompt or operator does not save one: it holds the same words.
        """
        found, bands = np.zeros(len(rows), bool), rows[:, : -sketches.WORDS]
        sharing = self._bands._has(bands.repeat(2).view(_HASH)).reshape(bands.shape)
        for number in np.flatnonzero(sharing.any(axis=1)):
            its = bands[number, sharing[number]].tolist()
            shared = Counter(row for band in its for row in self._by_band[band])
            ends = b"".join(row[-len(_NO_SKETCH) :] for row in shared)
            theirs = np.frombuffer(ends, "<u8").reshape(len(shared), -1)
            least = np.minimum(theirs[:, sketches.THRESHOLD], _MOST_SIMILARITY)
            similar = sketches.similarity(rows[number, -sketches.WORDS :], theirs) >= least
            # One that left the source before it had a sketch is known only by its bands. A
            # template seldom accounts for a third of them.
            many_bands = np.fromiter(shared.values(), int) > bands.shape[1] / 3
            found[number] = np.where(least, similar, many_bands).any()
        return found

    @cached_property
    def _by_band(self) -> dict[int, list[bytes]]:
        by_band = defaultdict(list)
        for row in self.sketched:
            for band in np.frombuffer(row, "<u8")[: -sketches.WORDS].tolist():
                by_band[band].append(row)
        return by_band

    @cached_property
    def _bands(self) -> "Hashes":
        return Hashes(_in_order(np.array([*self._by_band], "<u8").repeat(2).tobytes()))

    def _has(self, hashes: NDArray[Any]) -> Mask:
        found = np.zeros(len(hashes), bool)
        if self.packed:
            likely = np.flatnonzero(self._sieve[self._slots(hashes)])
            places = self._array.searchsorted(hashes[likely])
            found[likely] = self._array.take(places, mode="clip") == hashes[likely]
        return found

    @property
    def _array(self) -> NDArray[Any]:
        return np.frombuffer(self.packed, _HASH)

    @cached_property
    def _sieve(self) -> Mask:
        """Rules out most hashes in one look-up, which is far quicker than a binary search."""
        sieve = np.zeros(self._sieve_size, bool)
        sieve[self._slots(self._array)] = True
        return sieve

    @property
    def _sieve_size(self) -> int:
        return 1 << (len(self).bit_length() + 4)

    def _slots(self, hashes: NDArray[Any]) -> Any:
        return hashes.view("<i8")[1::2] & (self._sieve_size - 1)


def _in_order(hashes: bytes) -> bytes:
    return np.unique(np.frombuffer(hashes, _HASH)).tobytes()


def _find(
    taken_down: Hashes, by_bands: bool, cleaned: NDArray[Any], as_read: Any, bands: Any, rows: Any
) -> tuple[Mask, list[Marks]]:
    """Which documents are taken down, and their marks. Any column but the first may be None."""
    parts = [cleaned, cleaned if as_read is None else as_read]
    if bands is not None:
        parts.append(bands.repeat(2))  # Written twice, a band is as wide as a hash.
    marks = np.hstack([part.reshape(len(cleaned), -1) for part in parts]).view(_HASH)
    found = taken_down.among(marks if by_bands else marks[:, :2])
    if rows is None:
        return found, [each.tobytes() for each in marks[found]]
    rows = rows.reshape(len(cleaned), -1)
    found |= taken_down.resembled_by(rows)
    both = zip(marks[found], rows[found], strict=True)
    return found, [hashes.tobytes() + _SKETCH_FOLLOWS + row.tobytes() for hashes, row in both]


def find_in_batch(
    taken_down: Hashes, documents: Documents, hashes: NDArray[Any]
) -> tuple[Mask, list[Marks]]:
    """Which of these annotated documents are taken down, and their marks."""
    if not (taken_down and len(documents)):
        return np.zeros(len(documents), bool), []
    columns = (documents.columns.get(name) for name in _COLUMNS)
    return _find(taken_down, True, hashes, *(column and column.values for column in columns))


def find_by_hash(taken_down: Hashes, hashes: NDArray[Any]) -> tuple[Mask, list[Marks]]:
    """As `find_in_batch`, for documents that no step has seen."""
    return _find(taken_down, True, hashes, None, None, None)


class MarkFiles(NamedTuple):
    """The files in which one shard has its documents' marks."""

    docs: str
    as_read: str | None = None
    bands: str | None = None
    sketched: str | None = None

    @classmethod
    def of(cls, shard: Shard) -> "MarkFiles":
        return cls(shard.docs, *map((shard.columns or {}).get, _COLUMNS))


def find_stored(
    taken_down: Hashes, store: Store, shards: Collection[MarkFiles], by_bands: bool = True
) -> dict[MarkFiles, list[Marks]]:
    """The shards that hold a taken-down document, each with the marks of those that it holds.

    A shard that has lost one of these files may hold one too, and comes with no marks.
    Without `by_bands`, a band alone finds nothing.
    """
    shards = list(dict.fromkeys(shards)) if taken_down else []
    with thread_pool(usable_cpus()) as pool:
        found = pool.map(partial(_find_in_shard, taken_down, by_bands, store), shards)
        return {shard: held for shard, held in zip(shards, found, strict=True) if held is not None}


def _find_in_shard(
    taken_down: Hashes, by_bands: bool, store: Store, shard: MarkFiles
) -> list[Marks] | None:
    try:
        docs = np.frombuffer(read_by_content(store, shard.docs), DOCS)
        columns = [_words(store, name) for name in shard[1:]]
    except Mismatch:
        return []
    return _find(taken_down, by_bands, docs["hash"], *columns)[1] or None


def _words(store: Store, name: str | None) -> NDArray[np.uint64] | None:
    return np.frombuffer(read_by_content(store, name), "<u8") if name else None
