"""The record of what a version dropped, and the questions that it answers.

`drops/VERSION.log` lists the version's tables of drops, along with where the source lies. That must
not affect the version, so the manifest names none of these files. `VersionDrops` reads them as one
table, whether a step or a selector made the decision.
"""

import bisect
import functools
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from prep import dataset
from prep.core.columns import READ_HASH
from prep.core.documents import ORIGIN
from prep.dataset.files import Kind
from prep.dataset.index import DOCS
from prep.dataset.manifest import Manifest, Shard
from prep.readers import ReadOptions
from prep.select.decisions import NOT_DISPLACED, Table, read_shard_table, read_unit_table
from prep.sources import SourceFile
from prep.steps.replay import LoggedStep
from prep.store import Location, Store, read_by_content

NEAR_DUPLICATE = "near_duplicate"
SIMILARITY = "similarity"  # To the document that is kept instead, in thousandths. 0 if unknown.
_SHARDS_AT_HAND = 64
_DROP = np.dtype([("reason", object), *ORIGIN.descr, ("displaced_by", np.int64), (SIMILARITY, int)])


class LoggedRange(msgspec.Struct, array_like=True):
    """Enough to read a range of the source again, unless that takes credentials."""

    url: bytes  # A path need not be valid Unicode.
    file: SourceFile
    options: ReadOptions
    start: int
    end: int

    @classmethod
    def of(cls, file: SourceFile, options: ReadOptions, start: int, end: int) -> "LoggedRange":
        url = Location.of(file.url).address
        return cls(os.fsencode(url), replace(file, url="", token=None), options, start, end)

    def source_file(self) -> SourceFile:
        return replace(self.file, url=os.fsdecode(self.url))


class LoggedUnit(msgspec.Struct):
    ranges: list[LoggedRange]
    drops: str | None
    records: int = 0  # How many it read whole, from its start.


class LoggedShard(msgspec.Struct, array_like=True):
    """A shard as its unit wrote it, before selection."""

    split: str
    unit: int
    docs: str
    documents: int
    decisions: str | None  # Its table.
    dropped: int
    read_hashes: str | None = None  # Its `READ_HASH` column.


class LoggedSource(msgspec.Struct, array_like=True):
    """A source that comes before this one in a mix."""

    name: str
    version: str
    documents: int  # Before selection.


class DropLog(msgspec.Struct):
    units: dict[int, LoggedUnit] = {}  # By number, as in the origins file.
    shards: list[LoggedShard] = []  # Validation first. Empty if the manifest says the same.
    earlier: list[LoggedSource] = []
    steps: list[LoggedStep] = []

    @classmethod
    def load(cls, store: Store, version: str) -> "DropLog":
        """An empty one, if it is missing or damaged. The next build writes it again."""
        try:
            data = zlib.decompress(store.read(_log_path(version)) or b"")
            return msgspec.msgpack.decode(data, type=cls)
        except (zlib.error, msgspec.MsgspecError):
            return cls()

    def save(self, store: Store, version: str) -> None:
        if self.units or self.shards:
            data = isal_zlib.compress(msgspec.msgpack.encode(self))
            if data != store.read(_log_path(version)):
                store.put(_log_path(version), data)

    def all_shards(self, manifest: Manifest) -> list[LoggedShard]:
        """`shards`, or else the version's own."""
        return self.shards or [
            LoggedShard(split, shard.unit, shard.docs, shard.documents, None, 0)
            for split in ("val", "train")
            for shard in manifest.splits[split].shards
        ]

    def paths(self) -> Iterator[str]:
        """The files that it names."""
        yield from (unit.drops for unit in self.units.values() if unit.drops)
        for shard in self.shards:
            yield from filter(None, [shard.docs, shard.decisions, shard.read_hashes])


def read_hashes(store: Store, shard: Shard | LoggedShard, docs: NDArray[Any]) -> NDArray[np.uint64]:
    """The hash of each document before any step, given the shard's `.docs` entries."""
    name = (shard.columns or {}).get(READ_HASH) if isinstance(shard, Shard) else shard.read_hashes
    hashes = np.frombuffer(read_by_content(store, name), "<u8") if name else docs["hash"]
    return hashes.reshape(-1, 2)


def _log_path(version: str) -> str:
    return Kind.DROP_LOG.value.format(version=version)


def drop_files(store: Store, version: str) -> set[str]:
    """A version's log, and every file that it names."""
    return {_log_path(version), *DropLog.load(store, version).paths()}


@dataclass(frozen=True)
class Kept:
    """The document that stands for a duplicate."""

    split: str
    document: int  # Its number in the version's split.
    origin: "dataset.Origin"


class VersionDrops:
    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest
        self.log = DropLog.load(store, manifest.version)
        self.shards = shards = self.log.all_shards(manifest)
        # One entry a shard, and a last one for the end.
        self.firsts = np.cumsum([0, *(shard.documents for shard in shards)])
        self._kept_before = np.cumsum([0, *(shard.documents - shard.dropped for shard in shards)])
        self._val_shards = sum(shard.split == "val" for shard in shards)
        self._losing = defaultdict[int, list[int]](list)  # By unit, the shards that have a table.
        for position, shard in enumerate(shards):
            self._losing[shard.unit] += [position] * bool(shard.decisions)
        self.docs = functools.lru_cache(_SHARDS_AT_HAND)(self._docs)
        self.table = functools.lru_cache(_SHARDS_AT_HAND)(self._table)

    def of_unit(self, unit: int, reasons: Collection[str]) -> NDArray[Any]:
        """Its drops, in source order, with the fields of `_DROP`."""
        table = read_unit_table(self._store, self.log.units[unit].drops)
        parts = [_drops(table, reasons, table.rows, NOT_DISPLACED)]
        for position in self._losing[unit]:
            table = self.table(position)
            origins = self.docs(position)[table.rows["document"]]
            parts.append(_drops(table, reasons, origins, table.rows["displaced_by"]))
        drops = np.concatenate(parts)
        return drops.take(np.lexsort([drops["line"], drops["file"]]))

    def origin(self, unit: int, row: Any) -> "dataset.Origin":
        """Of a drop, or of an entry in a `.docs` file."""
        path, first_line, kind = self._files[unit][row["file"]]
        return dataset.Origin(path, first_line + int(row["line"]), kind)

    def kept(self, displaced_by: int) -> Kept | tuple[LoggedSource, int] | None:
        """That document, or if it was displaced in turn, the one at the end of the chain.

        One in an earlier source of a mix comes as that source, and its number there.
        """
        while displaced_by >= 0:
            position = int(self.firsts.searchsorted(displaced_by, "right")) - 1
            document, rows = displaced_by - self.firsts[position], self.table(position).rows
            before = bisect.bisect_left(rows["document"], document)
            if before == len(rows) or rows[before]["document"] != document:
                shard = self.shards[position]
                number = self._kept_before[position] + document - before
                number -= self._kept_before[self._val_shards] if shard.split == "train" else 0
                origin = self.origin(shard.unit, self.docs(position)[document])
                return Kept(shard.split, int(number), origin)
            displaced_by = int(rows[before]["displaced_by"])
        for source in reversed(self.log.earlier):
            if (displaced_by := displaced_by + source.documents) >= 0:
                return source, displaced_by
        return None  # It is `NOT_DISPLACED`.

    @functools.cached_property
    def _files(self) -> Any:
        return json.loads(read_by_content(self._store, self._manifest.origins))

    def _docs(self, position: int) -> NDArray[Any]:
        return np.frombuffer(read_by_content(self._store, self.shards[position].docs), DOCS)

    def _table(self, position: int) -> Table:
        return read_shard_table(self._store, self.shards[position].decisions)


def _drops(
    table: Table, reasons: Collection[str], origins: NDArray[Any], displaced_by: Any
) -> NDArray[Any]:
    drops = np.empty(len(table.rows), _DROP)
    drops["reason"] = np.array(table.reasons, object)[table.rows["reason"]]
    drops["file"], drops["line"] = origins["file"], origins["line"]
    drops["displaced_by"] = displaced_by
    drops[SIMILARITY] = (
        table.rows[SIMILARITY] if SIMILARITY in (table.rows.dtype.names or ()) else 0
    )
    return drops.compress(table.has_reason(reasons))
