"""The record of what a version dropped. It holds origins and reasons, and never text.

A unit's task writes a `.drops` file, and deduplication a `.duplicates` file for each shard. The
driver lists those in `drops/VERSION.log`, along with where the source lies. That must not affect
the version, so the manifest names none of these files.
"""

import bisect
import functools
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

import msgspec
import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from prep.core.documents import Drops
from prep.dataset.index import DOCS
from prep.dataset.manifest import Manifest
from prep.readers import ReadOptions
from prep.sources import SourceFile
from prep.store import Store, put_by_content, read_by_content

FOLDER = "drops"
_SHARDS_AT_HAND = 64
# On disk, `line` is the difference from the entry before, which compresses far better.
DROP = np.dtype([("reason", "<i4"), ("file", "<i4"), ("line", "<i8")])
# `document` counts within a shard, and `displaced_by` through all of `DropLog.shards`. Below 0, it
# counts back from the end of `DropLog.earlier`.
DUPLICATE = np.dtype([("reason", "<i4"), ("document", "<i4"), ("displaced_by", "<i8")])


class DropWriter:
    def __init__(self) -> None:
        self.counts: dict[str, int] = {}  # By reason. An entry holds its reason's place in here.
        self._compressor, self._line = isal_zlib.compressobj(), 0
        self._compressed = bytearray()

    def add(self, drops: Drops) -> None:
        if not len(drops.origins):
            return
        self.counts[drops.reason] = self.counts.get(drops.reason, 0) + len(drops.origins)
        entries = np.empty(len(drops.origins), DROP)
        entries["reason"] = list(self.counts).index(drops.reason)
        entries["file"] = drops.origins["file"]
        entries["line"] = np.diff(drops.origins["line"], prepend=self._line)
        self._line = int(drops.origins["line"][-1])
        self._compressed += self._compressor.compress(entries.tobytes())

    def save(self, store: Store) -> str | None:
        if not self.counts:
            return None
        entries = bytes(self._compressed + self._compressor.flush())
        return _write(store, ".drops", list(self.counts), entries)


def read_drops(store: Store, name: str) -> tuple[list[str], NDArray[Any]]:
    """A unit's reasons and its entries, which are in no order."""
    reasons, entries = _read(store, name, DROP)
    entries["line"] = entries["line"].cumsum()
    return reasons, entries


def write_duplicates(store: Store, reasons: list[str], entries: NDArray[Any]) -> str:
    return _write(store, ".duplicates", reasons, isal_zlib.compress(entries.tobytes()))


def read_duplicates(store: Store, name: str) -> tuple[list[str], NDArray[Any]]:
    """A shard's reasons and its entries, in order of document."""
    return _read(store, name, DUPLICATE)


def _write(store: Store, suffix: str, reasons: list[str], compressed: bytes) -> str:
    return put_by_content(store, FOLDER, suffix, msgspec.msgpack.encode((reasons, compressed)))


def _read(store: Store, name: str, entry: np.dtype[Any]) -> tuple[list[str], NDArray[Any]]:
    data = read_by_content(store, name)
    reasons, compressed = msgspec.msgpack.decode(data, type=tuple[list[str], bytes])
    return reasons, np.frombuffer(isal_zlib.decompress(compressed), entry).copy()


class LoggedRange(msgspec.Struct, array_like=True):
    """Enough to read a range of the source again, unless that takes credentials."""

    url: bytes  # A path need not be valid Unicode.
    file: SourceFile
    options: ReadOptions
    start: int
    end: int

    @classmethod
    def of(cls, file: SourceFile, options: ReadOptions, start: int, end: int) -> "LoggedRange":
        url = file.url
        if url.startswith(("http://", "https://")):
            parts = urlsplit(url)
            url = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()
        return cls(os.fsencode(url), replace(file, url="", token=None), options, start, end)

    def source_file(self) -> SourceFile:
        return replace(self.file, url=os.fsdecode(self.url))


class LoggedUnit(msgspec.Struct):
    ranges: list[LoggedRange]
    drops: str | None


class LoggedShard(msgspec.Struct, array_like=True):
    """A shard as its unit wrote it, before deduplication."""

    split: str
    unit: int
    docs: str
    documents: int
    duplicates: str | None
    dropped: int


class LoggedSource(msgspec.Struct, array_like=True):
    """A source that comes before this one in a mix."""

    name: str
    version: str
    documents: int  # Before deduplication.


class DropLog(msgspec.Struct):
    units: dict[int, LoggedUnit] = {}  # By number, as in the origins file.
    shards: list[LoggedShard] = []  # Validation first. Empty if there are no duplicates.
    earlier: list[LoggedSource] = []

    @classmethod
    def load(cls, store: Store, version: str) -> "DropLog":
        """An empty one, if it is missing or damaged. The next build writes it again."""
        try:
            data = zlib.decompress(store.read(log_path(version)) or b"")
            return msgspec.msgpack.decode(data, type=cls)
        except (zlib.error, msgspec.MsgspecError):
            return cls()

    def save(self, store: Store, version: str) -> None:
        if self.units:
            data = isal_zlib.compress(msgspec.msgpack.encode(self))
            if data != store.read(log_path(version)):
                store.put(log_path(version), data)

    def all_shards(self, manifest: Manifest) -> list[LoggedShard]:
        """`shards`, which for a version without duplicates are the version's own."""
        return self.shards or [
            LoggedShard(split, shard.unit, shard.docs, shard.documents, None, 0)
            for split in ("val", "train")
            for shard in manifest.splits[split].shards
        ]

    def paths(self) -> Iterator[str]:
        """The files that it names."""
        yield from (unit.drops for unit in self.units.values() if unit.drops)
        for shard in self.shards:
            yield from filter(None, [shard.docs, shard.duplicates])


@dataclass(frozen=True)
class Kept:
    """The document that stands for a duplicate."""

    split: str
    document: int  # Its number in the version's split.
    unit: int
    entry: np.void  # From its `.docs` file.


class Clusters:
    """Follows a version's duplicates to the documents that were kept in their place."""

    def __init__(self, store: Store, shards: list[LoggedShard]) -> None:
        self._store, self._shards = store, shards
        self._firsts = np.cumsum([0, *(shard.documents for shard in shards)])
        self._kept_before = np.cumsum([0, *(shard.documents - shard.dropped for shard in shards)])
        self._val_shards = sum(shard.split == "val" for shard in shards)
        self.docs = functools.lru_cache(_SHARDS_AT_HAND)(self._docs)
        self.duplicates = functools.lru_cache(_SHARDS_AT_HAND)(self._duplicates)

    def kept(self, displaced_by: int) -> Kept | int:
        """That document, or if it was displaced in turn, the first of its cluster.

        One in an earlier source of a mix comes as its number, which is below 0.
        """
        while True:
            if displaced_by < 0:
                return int(displaced_by)
            position = int(self._firsts.searchsorted(displaced_by, "right")) - 1
            document, entries = displaced_by - self._firsts[position], self.duplicates(position)[1]
            before = bisect.bisect_left(entries["document"], document)
            if before == len(entries) or entries[before]["document"] != document:
                break
            displaced_by = entries[before]["displaced_by"]
        shard, number = self._shards[position], self._kept_before[position] + document - before
        number -= self._kept_before[self._val_shards] if shard.split == "train" else 0
        return Kept(shard.split, int(number), shard.unit, self.docs(position)[document])

    def _docs(self, position: int) -> NDArray[Any]:
        return np.frombuffer(read_by_content(self._store, self._shards[position].docs), DOCS)

    def _duplicates(self, position: int) -> tuple[list[str], NDArray[Any]]:
        name = self._shards[position].duplicates
        return read_duplicates(self._store, name) if name else ([], np.empty(0, DUPLICATE))


def log_path(version: str) -> str:
    return f"{FOLDER}/{version}.log"
