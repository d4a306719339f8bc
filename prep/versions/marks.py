"""How a document that was taken down is recognized.

A document's marks are the hash of its cleaned text, the hash of its text as it was read, and with
near deduplication its MinHash bands. It is taken down if it shares a mark with one that is. So it
stays out when the cleaning changes, and its cluster of near duplicates goes with it.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from prep.core.columns import MINHASH, READ_HASH
from prep.core.cpus import usable_cpus
from prep.core.documents import Documents
from prep.core.interrupts import thread_pool
from prep.core.ragged import Mask
from prep.dataset.index import DOCS
from prep.dataset.manifest import Shard
from prep.store import Mismatch, Store, read_by_content

HASH_BYTES = 16
_HASH = np.dtype(f"S{HASH_BYTES}")

Marks = bytes  # One document's, end to end. The hash of its cleaned text comes first.


@dataclass(frozen=True)
class Hashes:
    """A set of hashes, or of marks."""

    packed: bytes = b""  # In order, 16 bytes each.

    @classmethod
    def of(cls, hexes: Iterable[str]) -> "Hashes":
        return cls.of_marks([bytes.fromhex("".join(hexes))])

    @classmethod
    def of_marks(cls, documents: Iterable[Marks]) -> "Hashes":
        return cls(np.unique(np.frombuffer(b"".join(documents), _HASH)).tobytes())

    def __len__(self) -> int:
        return len(self.packed) // HASH_BYTES

    def __iter__(self) -> Iterator[str]:
        starts = range(0, len(self.packed), HASH_BYTES)
        return (self.packed[n : n + HASH_BYTES].hex() for n in starts)

    def __or__(self, other: "Hashes") -> "Hashes":
        if not (new := other - self):
            return self
        places = self._array.searchsorted(new._array)
        return Hashes(np.insert(self._array, places, new._array).tobytes())

    def __sub__(self, other: "Hashes") -> "Hashes":
        if not self or self == other:
            return Hashes()
        return Hashes(self._array[~other._has(self._array)].tobytes())

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.packed) if self else ""

    def among(self, marks: NDArray[Any]) -> Mask:
        """Which rows of a table of marks have one that is in the set."""
        return np.asarray(self._has(marks.ravel()).reshape(marks.shape).any(axis=1))

    def matching(self, documents: Sequence[Marks]) -> Mask:
        """`among`, for documents that may differ in their number of marks."""
        starts = np.cumsum([0, *map(len, documents)])[:-1] // HASH_BYTES
        return np.logical_or.reduceat(self._has(np.frombuffer(b"".join(documents), _HASH)), starts)

    def _has(self, hashes: NDArray[Any]) -> Mask:
        found = np.zeros(len(hashes), bool)
        if self:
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


def _table(cleaned: NDArray[Any], as_read: Any, bands: Any) -> NDArray[Any]:
    """A row of marks for each document. Here alone is it decided what a near copy is."""
    parts = [cleaned, cleaned if as_read is None else as_read]
    if bands is not None:
        parts.append(bands.repeat(2))  # Written twice, a band is as wide as a hash.
    return np.hstack([part.reshape(len(cleaned), -1) for part in parts]).view(_HASH)


def find_in_batch(
    taken_down: Hashes, documents: Documents, hashes: NDArray[Any]
) -> tuple[Mask, list[Marks]]:
    """Which of these annotated documents are taken down, and their marks."""
    if not (taken_down and len(documents)):
        return np.zeros(len(documents), bool), []
    columns = (documents.columns.get(name) for name in (READ_HASH, MINHASH))
    marks = _table(hashes, *(column and column.values for column in columns))
    found = taken_down.among(marks)
    return found, [row.tobytes() for row in marks[found]]


class MarkFiles(NamedTuple):
    """The files in which one shard has its documents' marks."""

    docs: str
    as_read: str | None = None
    bands: str | None = None

    @classmethod
    def of(cls, shard: Shard) -> "MarkFiles":
        return cls(shard.docs, *map((shard.columns or {}).get, (READ_HASH, MINHASH)))


def find_stored(
    taken_down: Hashes, store: Store, shards: Collection[MarkFiles]
) -> dict[MarkFiles, list[Marks]]:
    """The shards that hold a taken-down document, each with the marks of those that it holds.

    A shard that has lost one of these files may hold one too, and comes with no marks.
    """
    shards = list(dict.fromkeys(shards)) if taken_down else []
    with thread_pool(usable_cpus()) as pool:
        found = pool.map(partial(_find_in_shard, taken_down, store), shards)
        return {shard: held for shard, held in zip(shards, found, strict=True) if held is not None}


def _find_in_shard(taken_down: Hashes, store: Store, shard: MarkFiles) -> list[Marks] | None:
    try:
        docs = np.frombuffer(read_by_content(store, shard.docs), DOCS)
        columns = [_words(store, name) for name in (shard.as_read, shard.bands)]
    except Mismatch:
        return []
    marks = _table(docs["hash"], *columns)
    return [row.tobytes() for row in marks[taken_down.among(marks)]] or None


def _words(store: Store, name: str | None) -> NDArray[np.uint64] | None:
    return np.frombuffer(read_by_content(store, name), "<u8") if name else None
