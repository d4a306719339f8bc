"""From a reader's raw records to `Documents`, with every record accounted for."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.core.documents import MISSING, ORIGIN, WHOLE_RECORD, Documents, Drops, Pairs
from prep.core.printable import fold
from prep.core.ragged import Texts
from prep.recipe.settings import MB

BATCH_BYTES = 2 << 20
BATCH_RECORDS = 1 << 16  # Tiny records cost memory, and bad ones time, far beyond their bytes.
NOT_UTF8 = "not valid UTF-8"
_WORTH_ARROW_BYTES = BATCH_BYTES // 8

_TYPES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    bool: "true or false",
    type(None): "null",
    **dict.fromkeys([int, float], "a number"),
}

Record = dict[str, Any]


class BadValue(Exception):
    """The reason why a record is bad."""


@dataclass(frozen=True)
class BadRecord:
    file: int
    line: int
    reason: str


def bad_records(documents: Documents) -> Iterator[BadRecord]:
    for drops in documents.drops:
        for origin, problem in zip(drops.origins, drops.problems, strict=False):
            yield BadRecord(int(origin["file"]), int(origin["line"]), problem)


class RawRecords:
    """A batch as a format's module finds it. Only the exceptional records cost Python code."""

    def __init__(self, lines: NDArray[np.int64]) -> None:
        self.lines = lines
        self.columns: list[Texts | list[bytes]] = []  # The texts, then any targets.
        # These hold positions in the batch.
        self.bad: dict[int, str] = {}
        self.null: set[int] = set()
        self.repaired: set[int] = set()
        self.no_record: set[int] = set()  # Such as an empty line between two JSON records.

    def reject(self, index: int, reason: str) -> None:
        self.bad.setdefault(index, reason)

    def reject_long(self, sizes: NDArray[np.int64], limit: int) -> None:
        for index in np.flatnonzero(sizes > limit).tolist():
            self.reject(index, too_long(limit))

    def add_unchecked(self, texts: Texts) -> None:
        """Add a column that may hold invalid UTF-8."""
        if all_utf8(texts):
            self.columns.append(texts)
            return
        values = list(texts)
        for index, value in enumerate(values):
            if index in self.bad or is_utf8(value):
                continue
            try:
                values[index] = self.encode(index, value.decode(errors="surrogatepass"))
            except UnicodeDecodeError:
                self.reject(index, NOT_UTF8)
        self.columns.append(values)

    def encode(self, index: int, text: str) -> bytes:
        """Joins surrogates that form a pair, and turns lone ones into U+FFFD."""
        try:
            return text.encode()
        except UnicodeEncodeError:
            self.repaired.add(index)
            return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace").encode()

    def finish(
        self, fields: Sequence[str] = (), record_at: Callable[[int], Record] = lambda _: {}
    ) -> Documents:
        """`record_at` gives the record at a position, and is called only if `fields` needs it."""
        self.columns = self.columns or [[b""] * len(self.lines)]
        first, *others = self.columns
        segments = Texts.of(
            chain.from_iterable(zip(first, *others, strict=True)) if others else first
        )
        origins = np.zeros(len(self.lines), ORIGIN)
        origins["line"] = self.lines
        bad, null = sorted(self.bad), sorted(self.null - self.bad.keys())
        drops = [Drops("bad", origins[bad], [self.bad[index] for index in bad])] if bad else []
        drops += [Drops("empty", origins[null])] if null else []
        gone = self.bad.keys() | self.null | self.no_record
        records = [record_at(n) for n in range(len(origins)) if n not in gone] if fields else []
        if gone:
            keep = np.ones(len(origins), bool)
            keep[list(gone)] = False
            segments, origins = segments.select(keep.repeat(len(self.columns))), origins[keep]
        return (Pairs if others else Documents)(
            segments,
            np.full(len(origins), len(self.columns)),
            origins,
            {name: np.fromiter((field_value(r, name) for r in records), object) for name in fields},
            drops=tuple(drops),
            repaired=len(self.repaired - gone),
        )


def field_value(record: Any, name: str) -> Any:
    """A dotted name leads into nested objects. Failing that, it may be spelled in another case."""
    if name == WHOLE_RECORD:
        return record
    if name in record:
        return record[name]
    for key in [name] if _spelling(name, record) else name.split("."):
        if record is not None:  # Whatever lies inside a null is null.
            found = _spelling(key, record) if isinstance(record, dict) else None
            record = MISSING if found is None else record[found]
    return record


def _spelling(name: str, record: Record) -> str | None:
    return name if name in record else _only_match(name, tuple(record))


@functools.lru_cache(maxsize=1024)  # Most records share their keys.
def _only_match(name: str, keys: tuple[str, ...]) -> str | None:
    close = [key for key in keys if fold(str(key)) == fold(name)]
    return close[0] if len(close) == 1 else None


def describe(value: Any) -> str:
    return _TYPES.get(type(value), type(value).__name__)


def too_long(limit: int) -> str:
    return f"longer than the limit of {limit / MB:g} MB a record (--max-record-mb raises it)"


def all_utf8(texts: Texts) -> bool:
    """Arrow is faster than `is_utf8` for each, and other threads run meanwhile."""
    if len(texts.values) < _WORTH_ARROW_BYTES:
        return all(map(is_utf8, texts))
    import pyarrow as pa  # Late, because it is slow to load.

    buffers = [None, pa.py_buffer(texts.offsets), pa.py_buffer(texts.values)]
    try:
        pa.Array.from_buffers(pa.large_string(), len(texts), buffers).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def is_utf8(data: bytes | memoryview) -> bool:
    try:
        str(data, "utf-8")
    except UnicodeDecodeError:
        return False
    return True
