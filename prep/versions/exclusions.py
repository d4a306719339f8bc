"""The hashes that `clean.exclude` lists, and the copy of them that a dataset's folder keeps."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from prep.core.cpus import usable_cpus
from prep.core.errors import DataError, UsageError
from prep.core.interrupts import thread_pool
from prep.core.printable import one_line
from prep.core.ragged import Mask
from prep.dataset.index import DOCS
from prep.store import Mismatch, Store, read_by_content

REASON = "excluded"
RECORD = "exclusions"

_HASH = np.dtype("S16")
_ENTRY = re.compile(r"""[\s\ufeff]*(?:(["']?)([0-9a-fA-F]{32})\1)?\s*(#.*)?""")
# What `prep search >> FILE` makes of a file that ends in a comment with no line break.
_SWALLOWED = re.compile(r"[^#\s][0-9a-f]{32}  # (train|val) document")


@dataclass(frozen=True)
class Hashes:
    """A set of documents' hashes."""

    packed: bytes = b""  # In order, 16 bytes each.

    @classmethod
    def of(cls, hexes: Iterable[str]) -> "Hashes":
        return cls(np.unique(np.frombuffer(bytes.fromhex("".join(hexes)), _HASH)).tobytes())

    def __len__(self) -> int:
        return len(self.packed) // _HASH.itemsize

    def __iter__(self) -> Iterator[str]:
        size = _HASH.itemsize
        return (self.packed[n : n + size].hex() for n in range(0, len(self.packed), size))

    def __or__(self, other: "Hashes") -> "Hashes":
        return Hashes(np.union1d(self._array, other._array).tobytes())

    def __sub__(self, other: "Hashes") -> "Hashes":
        return Hashes(self._array[~other._has(self._array)].tobytes())

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.packed) if self else ""

    def among(self, docs: NDArray[Any]) -> Mask:
        """Which of these entries of a `.docs` file are in the set."""
        if not self:
            return np.zeros(len(docs), bool)
        return self._has(np.ascontiguousarray(docs["hash"]).view(_HASH).ravel())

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


def hex_of(entry: Any) -> str:
    """The hash in an entry of a `.docs` file."""
    return bytes(entry["hash"]).hex()


def read_list(path: str | None) -> Hashes:
    if path is None:
        return Hashes()
    try:
        with open(path, "rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with open(path, encoding=encoding, errors="replace") as lines:
            return Hashes.of(_parse(line, path, n) for n, line in enumerate(lines, 1))
    except OSError as error:
        raise UsageError(
            f"Cannot read {one_line(path)}, which clean.exclude names: {error.strerror}."
        ) from None


def _parse(line: str, path: str, number: int) -> str:
    if not (entry := _ENTRY.fullmatch(line.rstrip())):
        raise UsageError(
            f"{one_line(path)}, line {number}: {line.strip()[:80]!r} is not a document's hash. "
            "Write one a line, as the 32 hex digits that `prep search` prints, and # before a "
            "comment."
        )
    if entry[3] and _SWALLOWED.search(entry[3]):
        raise UsageError(
            f"{one_line(path)}, line {number}: a hash has run into the end of a comment. "
            "Put it on a line of its own."
        )
    return entry[2] or ""


class ExclusionRecord(msgspec.Struct, frozen=True):
    """The list of the last build, for the commands that have no recipe."""

    listed: Hashes = Hashes()
    path: bytes | None = None  # A path need not be valid Unicode.
    unmatched: Hashes = Hashes()  # Those that were reported as matching nothing.
    clean_version: str | None = None  # One that is known to hold none of `listed`.

    @classmethod
    def load(cls, store: Store) -> "ExclusionRecord | None":
        if (data := store.read(RECORD)) is None:
            return None
        with contextlib.suppress(msgspec.MsgspecError, UnicodeDecodeError):
            body, digest = data[:-16], data[-16:]
            if xxhash.xxh3_128_digest(body) == digest:
                return msgspec.msgpack.decode(body, type=cls)
        raise DataError(
            f"{store.url}/{RECORD} is damaged, so it is not known which documents are excluded. "
            "Run the dataset's build or its `prep sync` again, which writes it anew."
        )

    @classmethod
    def load_for_writing(cls, store: Store) -> "ExclusionRecord | None":
        """With an empty one in place of a damaged one."""
        try:
            return cls.load(store)
        except DataError:
            return cls(clean_version="")  # Equal to none that is saved.

    def save(self, store: Store) -> None:
        body = msgspec.msgpack.encode(self)
        store.put(RECORD, body + xxhash.xxh3_128_digest(body))
        store.flush()

    def up_to_date(self) -> "ExclusionRecord":
        """With any hashes that have joined the file since, if it is at hand."""
        if self.path and os.path.isfile(self.path):
            listed = self.listed | read_list(os.fsdecode(self.path))
            if listed != self.listed:
                return ExclusionRecord(listed, self.path, self.unmatched)
        return self


def in_force(store: Store) -> ExclusionRecord:
    record = ExclusionRecord.load(store) or ExclusionRecord()
    # Where nothing builds, the folder is someone's upload, and its path is not one of this machine.
    return record.up_to_date() if store.can_write else record


def find_listed(store: Store, listed: Hashes, docs_files: Iterable[str]) -> dict[str, str]:
    """The `.docs` files that hold a listed document or may do so, each with what was found."""
    names = sorted(set(docs_files)) if listed else []
    with thread_pool(usable_cpus()) as pool:
        findings = pool.map(partial(_examine, store, listed), names)
        return {name: finding for name, finding in zip(names, findings, strict=True) if finding}


def _examine(store: Store, listed: Hashes, name: str) -> str | None:
    try:
        docs = np.frombuffer(read_by_content(store, name), DOCS)
    except Mismatch:
        return f"may hold an excluded document, since {name} is missing or damaged"
    held = docs[listed.among(docs)]
    return f"holds the excluded document {hex_of(held[0])}" if len(held) else None
