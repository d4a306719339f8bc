"""Tables of what was dropped and why. They hold places and reasons, and never text.

A unit's task writes a `.drops` table, and selection a `.duplicates` table for each shard that
loses documents. A file is a list of reasons and the compressed rows, each with a reason's number.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from prep.core.documents import Amount, Drops
from prep.dataset.files import Kind
from prep.store import Store, read_by_content

NOT_DISPLACED = np.iinfo(np.int64).min
# On disk, `line` is the difference from the row before, which compresses far better.
_UNIT_ROW = [("reason", "<i4"), ("file", "<i4"), ("line", "<i8")]
# `document` counts within a shard, and `displaced_by` through all of its source's shards. Below 0,
# it counts back from the end of the earlier sources of a mix.
_SHARD_ROW = [("reason", "<i4"), ("document", "<i4"), ("displaced_by", "<i8")]
_KEPT = -1


@dataclass(frozen=True)
class Decisions:
    """Documents that a selector drops for one reason. Numbers count through the whole corpus."""

    reason: str
    documents: NDArray[np.int64]
    displaced_by: NDArray[np.int64] | None = None  # For each, the document that is kept instead.
    # More numbers for each, such as a similarity. They become fields of the table, 0 in other rows.
    details: Mapping[str, NDArray[Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    reasons: list[str]
    rows: NDArray[Any]

    @classmethod
    def merged(
        cls, decisions: Iterable[Decisions], documents: range, first_of_source: int
    ) -> "Table":
        """A row for each of these documents. It counts for the first decision that drops it."""
        reasons: dict[str, int] = {}
        columns = {name: np.zeros(len(documents), dtype) for name, dtype in _SHARD_ROW}
        columns["reason"][:] = _KEPT
        for each in decisions:
            places = each.documents - documents.start
            new = (places >= 0) & (places < len(documents))  # Not another source's, in a mix.
            new[new] = columns["reason"][places[new]] == _KEPT
            places, instead = places[new], each.displaced_by
            columns["reason"][places] = reasons.setdefault(each.reason, len(reasons))
            columns["displaced_by"][places] = NOT_DISPLACED
            if instead is not None:
                known = instead[new] != NOT_DISPLACED
                columns["displaced_by"][places[known]] = instead[new][known] - first_of_source
            for name, values in each.details.items():
                if name not in columns:
                    columns[name] = np.zeros(len(documents), values.dtype.newbyteorder("<"))
                columns[name][places] = values[new]
        rows = np.empty(len(documents), [(name, each.dtype) for name, each in columns.items()])
        for name, values in columns.items():
            rows[name] = values
        return cls(list(reasons), rows)

    def of_shard(self, start: int, documents: int) -> "Table":
        """From a `merged` table, the rows of one shard's dropped documents."""
        rows = self.rows[start : start + documents]
        dropped = np.flatnonzero(rows["reason"] != _KEPT)
        rows = rows.take(dropped)
        rows["document"] = dropped
        return Table(self.reasons, rows)

    def amounts(self, text_bytes: NDArray[Any]) -> dict[str, Amount]:
        """A shard's losses by reason, given the size of each of its documents."""
        sizes = text_bytes[self.rows["document"]].astype(np.int64)
        by_reason = {name: sizes[self.rows["reason"] == n] for n, name in enumerate(self.reasons)}
        return {
            reason: Amount(documents=len(each), bytes=int(each.sum()))
            for reason, each in by_reason.items()
            if len(each)
        }

    def has_reason(self, wanted: Iterable[str]) -> NDArray[np.bool_]:
        """For each row."""
        numbers = [self.reasons.index(reason) for reason in wanted if reason in self.reasons]
        return np.isin(self.rows["reason"], numbers)

    def save(self, store: Store) -> str:
        """A shard's table. Only one with details lists its fields."""
        details = self.rows.dtype.descr[len(_SHARD_ROW) :]
        content = [self.reasons, isal_zlib.compress(self.rows.tobytes()), *details]
        return Kind.DUPLICATES.put(store, msgspec.msgpack.encode(content))


def read_shard_table(store: Store, name: str | None) -> Table:
    """In order of document. A shard that lost nothing has no file."""
    return _read(store, name, _SHARD_ROW)


def read_unit_table(store: Store, name: str | None) -> Table:
    """In no order."""
    table = _read(store, name, _UNIT_ROW)
    table.rows["line"] = table.rows["line"].cumsum()
    return table


def _read(store: Store, name: str | None, fields: list[tuple[str, str]]) -> Table:
    if name is None:
        return Table([], np.empty(0, fields))
    reasons, compressed, *details = msgspec.msgpack.decode(read_by_content(store, name))
    dtype = np.dtype([*fields, *map(tuple, details)])
    return Table(reasons, np.frombuffer(isal_zlib.decompress(compressed), dtype).copy())


class DropWriter:
    """Makes a unit's table. It compresses as it goes, since a unit may drop millions of records."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}  # By reason. A row holds its reason's place in here.
        self.text_bytes = Counter[str]()
        self._compressor, self._line = isal_zlib.compressobj(), 0
        self._compressed = bytearray()

    def add(self, drops: Drops) -> None:
        if not len(drops.origins):
            return
        self.counts[drops.reason] = self.counts.get(drops.reason, 0) + len(drops.origins)
        self.text_bytes[drops.reason] += drops.text_bytes
        rows = np.empty(len(drops.origins), _UNIT_ROW)
        rows["reason"] = list(self.counts).index(drops.reason)
        rows["file"] = drops.origins["file"]
        rows["line"] = np.diff(drops.origins["line"], prepend=self._line)
        self._line = int(drops.origins["line"][-1])
        self._compressed += self._compressor.compress(rows.tobytes())

    def save(self, store: Store) -> str | None:
        if not self.counts:
            return None
        content = [list(self.counts), bytes(self._compressed + self._compressor.flush())]
        return Kind.DROPS.put(store, msgspec.msgpack.encode(content))
