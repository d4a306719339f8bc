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

from prep.core.columns import READ_HASH
from prep.core.documents import ORIGIN, Origin
from prep.dataset.files import Kind
from prep.dataset.index import DOCS
from prep.dataset.manifest import Manifest, Shard
from prep.readers import ReadOptions
from prep.select.decisions import NOT_DISPLACED, Table, read_shard_table, read_unit_table
from prep.sources import SourceFile
from prep.steps.replay import LoggedStep
from prep.store import Location, Store, read_by_content
from prep.tasks.results import RepeatedLine

NEAR_DUPLICATE = "near_duplicate"
SIMILARITY = "similarity"  # To the document that is kept instead, in thousandths. 0 if unknown.
_SHARDS_AT_HAND = 64
_DECISION = [("stage", int), ("displaced_by", np.int64), (SIMILARITY, int)]
_DROP = np.dtype([("reason", object), *ORIGIN.descr, *_DECISION])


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
    """A shard as one stage got it, and what that stage dropped from it."""

    split: str
    unit: int
    docs: str
    documents: int
    decisions: str | None  # Its table.
    dropped: int
    read_hashes: str | None = None  # Its `READ_HASH` column.

    @classmethod
    def of(cls, shard: Shard, is_val: bool, decisions: str | None, dropped: int) -> "LoggedShard":
        split, as_read = "val" if is_val else "train", (shard.columns or {}).get(READ_HASH)
        return cls(split, shard.unit, shard.docs, shard.documents, decisions, dropped, as_read)


class LoggedSource(msgspec.Struct, array_like=True):
    """A source that comes before this one in a mix."""

    name: str
    version: str
    documents: int
    # Its documents are numbered as this many of its stages left them, deduplication included.
    after_stages: int = 0


class Cutoff(msgspec.Struct, frozen=True):
    """A condition that [select] put on a column."""

    key: str  # "where", or "top" for the lowest value that is kept.
    column: str
    comparison: str
    value: Any


class LoggedStage(msgspec.Struct):
    """One of the stages after deduplication. See stages.py."""

    step: str
    shards: list[LoggedShard]  # Validation first.
    inputs: list[Shard] = []  # The same shards in full. gc keeps them only for the last build.
    earlier: list[LoggedSource] = []
    cutoffs: list[Cutoff] = []
    repeated: list[RepeatedLine] = []  # The most often cut first.


class DropLog(msgspec.Struct):
    units: dict[int, LoggedUnit] = {}  # By number, as in the origins file.
    # As the units wrote them, validation first. Empty if the manifest says the same.
    shards: list[LoggedShard] = []
    earlier: list[LoggedSource] = []
    stages: list[LoggedStage] = []
    scores: list[str] = []  # The columns that [score] made.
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
        if self.units or self.shards or self.scores:
            data = isal_zlib.compress(msgspec.msgpack.encode(self))
            if data != store.read(_log_path(version)):
                store.put(_log_path(version), data)

    def all_shards(self, manifest: Manifest) -> list[LoggedShard]:
        """`shards`, or else the version's own."""
        return self.shards or _published(manifest)

    def stage(self, step: str) -> LoggedStage | None:
        return next((stage for stage in self.stages if stage.step == step), None)

    @property
    def cutoffs(self) -> list[Cutoff]:
        return [cutoff for stage in self.stages for cutoff in stage.cutoffs]

    def shards_of_all_stages(self) -> list[LoggedShard]:
        return [*self.shards, *(shard for stage in self.stages for shard in stage.shards)]

    def paths(self) -> Iterator[str]:
        """The files that it names."""
        yield from (unit.drops for unit in self.units.values() if unit.drops)
        for shard in self.shards_of_all_stages():
            yield from filter(None, [shard.docs, shard.decisions, shard.read_hashes])


def _published(manifest: Manifest) -> list[LoggedShard]:
    return [
        LoggedShard(split, shard.unit, shard.docs, shard.documents, None, 0)
        for split in ("val", "train")
        for shard in manifest.splits[split].shards
    ]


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
    document: int | None  # Its number in the version's split. None if a later stage dropped it,
    origin: Origin
    dropped_as: str | None = None  # for this reason.


class _Stage:
    """Numbers the documents that one stage got."""

    def __init__(self, shards: list[LoggedShard], earlier: list[LoggedSource]) -> None:
        self.shards, self.earlier = shards, earlier
        # One entry a shard, and a last one for the end.
        self.firsts = np.cumsum([0, *(shard.documents for shard in shards)])
        self.kept_before = np.cumsum([0, *(shard.documents - shard.dropped for shard in shards)])
        self.losing = defaultdict[int, list[LoggedShard]](list)  # By unit, those that have a table.
        for shard in shards:
            self.losing[shard.unit] += [shard] * bool(shard.decisions)


class VersionDrops:
    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest
        self.log = log = DropLog.load(store, manifest.version)
        self.shards = log.all_shards(manifest)
        # Deduplication comes first, and the version itself stands for a last one that drops none.
        self._stages = [
            _Stage(self.shards, log.earlier),
            *(_Stage(stage.shards, stage.earlier) for stage in log.stages),
            _Stage(_published(manifest), []),
        ]
        self._docs = functools.lru_cache(_SHARDS_AT_HAND)(self._read_docs)
        self._table = functools.lru_cache(_SHARDS_AT_HAND)(
            functools.partial(read_shard_table, store)
        )

    def docs(self, position: int) -> NDArray[Any]:
        """Of one of `shards`."""
        return self._docs(self.shards[position].docs)

    def has_numbers_of(self, source: LoggedSource) -> bool:
        """Whether this is the log that a later source of a mix refers to."""
        stages = self._stages[source.after_stages :]
        return bool(stages and stages[0].firsts[-1] == source.documents)

    def of_unit(self, unit: int, reasons: Collection[str]) -> NDArray[Any]:
        """Its drops, in source order, with the fields of `_DROP`."""
        table = read_unit_table(self._store, self.log.units[unit].drops)
        parts = [_drops(table, reasons, table.rows, NOT_DISPLACED)]
        for number, stage in enumerate(self._stages):
            for shard in stage.losing[unit]:
                table = self._table(shard.decisions)
                origins = self._docs(shard.docs)[table.rows["document"]]
                parts.append(_drops(table, reasons, origins, table.rows["displaced_by"]))
                parts[-1]["stage"] = number
        drops = np.concatenate(parts)
        return drops.take(np.lexsort([drops["line"], drops["file"]]))

    def origin(self, unit: int, row: Any) -> Origin:
        """Of a drop, or of an entry in a `.docs` file."""
        path, first_line, kind = self._files[unit][row["file"]]
        return Origin(path, first_line + int(row["line"]), kind)

    def kept(self, number: int, after_stages: int = 0) -> Kept | tuple[LoggedSource, int] | None:
        """That document, or if it was displaced in turn, the one at the end of the chain.

        One in an earlier source of a mix comes as that source, and its number there.
        """
        while number >= 0:
            stage = self._stages[after_stages]
            position = int(stage.firsts.searchsorted(number, "right")) - 1
            shard, document = stage.shards[position], number - stage.firsts[position]
            if stage is self._stages[-1]:
                number -= self._manifest.splits["val"].documents * (shard.split == "train")
                return Kept(shard.split, number, self._origin_in(shard, document))
            table = self._table(shard.decisions)
            before = bisect.bisect_left(table.rows["document"], document)
            if before == len(table.rows) or table.rows[before]["document"] != document:
                number = int(stage.kept_before[position] + document - before)
                after_stages += 1
                continue
            number = int(table.rows[before]["displaced_by"])
            if number == NOT_DISPLACED and after_stages:
                reason = table.reasons[table.rows[before]["reason"]]
                return Kept(shard.split, None, self._origin_in(shard, document), reason)
        for source in reversed(self._stages[after_stages].earlier):
            if (number := number + source.documents) >= 0:
                return source, number
        return None  # It is `NOT_DISPLACED`.

    def _origin_in(self, shard: LoggedShard, document: int) -> Origin:
        return self.origin(shard.unit, self._docs(shard.docs)[document])

    @functools.cached_property
    def _files(self) -> Any:
        return json.loads(read_by_content(self._store, self._manifest.origins))

    def _read_docs(self, name: str) -> NDArray[Any]:
        return np.frombuffer(read_by_content(self._store, name), DOCS)


def _drops(
    table: Table, reasons: Collection[str], origins: NDArray[Any], displaced_by: Any
) -> NDArray[Any]:
    drops = np.zeros(len(table.rows), _DROP)
    drops["reason"] = np.array(table.reasons, object)[table.rows["reason"]]
    drops["file"], drops["line"] = origins["file"], origins["line"]
    drops["displaced_by"] = displaced_by
    drops[SIMILARITY] = (
        table.rows[SIMILARITY] if SIMILARITY in (table.rows.dtype.names or ()) else 0
    )
    return drops.compress(table.has_reason(reasons))
