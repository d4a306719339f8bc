"""What readers yield, and the bookkeeping that accounts for every record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.settings import MB

BATCH_BYTES = 2 << 20
NOT_UTF8 = "not valid UTF-8 (if the file has another encoding, name it, as in --encoding cp1252)"


@dataclass(frozen=True)
class BadRecord:
    line: int  # From 0 at the start of the piece.
    reason: str


@dataclass(frozen=True)
class Records:
    """One batch. Records read = len(texts) + nulls + len(bad)."""

    texts: list[bytes]  # Valid UTF-8.
    targets: list[bytes] | None
    lines: NDArray[np.int64]  # Each text's line or row, from 0 at the start of the piece.
    fields: list[dict[str, Any]] | None = None  # Each text's whole record, on request.
    nulls: int = 0
    bad: list[BadRecord] = field(default_factory=list)
    repaired: int = 0
    lines_read: int = 0  # So far in this piece.
    bytes_read: int = 0  # Likewise, as stored.


class Batch:
    """Candidate records on their way to `Records`. Only the exceptions cost Python code."""

    def __init__(self, lines: NDArray[np.int64]) -> None:
        self.lines = lines
        self.columns: list[list[bytes]] = []  # The texts, then the targets if there are any.
        self.bad: dict[int, str] = {}
        self.null: set[int] = set()
        self.repaired: set[int] = set()
        self.no_record: set[int] = set()

    @classmethod
    def starting_at(cls, line: int, count: int) -> "Batch":
        return cls(np.arange(line, line + count, dtype=np.int64))

    def reject(self, index: int, reason: str) -> None:
        self.bad.setdefault(index, reason)

    def reject_long(self, values: Sequence[bytes], limit: int) -> None:
        for index in np.flatnonzero(lengths(values) > limit).tolist():
            self.reject(index, too_long(limit))

    def add_unchecked(self, values: list[bytes]) -> None:
        """Add a column that may hold invalid UTF-8."""
        for index, value in enumerate(values):
            if index in self.bad or is_utf8(value):
                continue
            try:
                values[index] = self.encode(index, value.decode(errors="surrogatepass"))
            except UnicodeDecodeError:
                self.reject(index, NOT_UTF8)
        self.columns.append(values)

    def encode(self, index: int, text: str) -> bytes:
        try:
            return text.encode()
        except UnicodeEncodeError:
            self.repaired.add(index)
            return mend(text).encode()

    def finish(
        self, lines_read: int, whole_record: Callable[[int], dict[str, Any]] | None = None
    ) -> Records:
        columns, lines = self.columns, self.lines
        kept: Sequence[int] = range(len(lines))
        gone = self.bad.keys() | self.null | self.no_record
        if gone:
            keep = np.ones(len(lines), dtype=bool)
            keep[list(gone)] = False
            flags = keep.tolist()
            columns = [list(compress(column, flags)) for column in columns]
            lines, kept = lines[keep], list(compress(kept, flags))
        return Records(
            texts=columns[0],
            targets=columns[1] if len(columns) > 1 else None,
            lines=lines,
            fields=list(map(whole_record, kept)) if whole_record else None,
            nulls=len(self.null - self.bad.keys()),
            bad=[BadRecord(int(self.lines[i]), reason) for i, reason in sorted(self.bad.items())],
            repaired=len(self.repaired - gone),
            lines_read=lines_read,
        )


def lengths(values: Sequence[bytes]) -> NDArray[np.int64]:
    return np.fromiter(map(len, values), np.int64, len(values))


def too_long(limit: int) -> str:
    return f"longer than the limit of {limit / MB:g} MB a record (--max-record-mb raises it)"


def is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def mend(text: str) -> str:
    """Join surrogates that form a pair, and turn lone ones into U+FFFD."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
