"""Typed columns, with a row for each document, and the bytes that store one beside a shard.

A column's file has no header: its suffix gives the type, and its shard the number of rows. It holds
up to three parts, all little-endian, and its bytes do not depend on how the rows were batched.

    type         values                 lengths         bits, lowest first
    Numbers      each row, 0 if null    none            one a row, set if null, if any can be
    Strings      each row's UTF-8       4 bytes a row   one a row, set if null
    TokenFlags   none                   none            one a token
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Mask, Ragged, Texts

MASK = "loss_mask"  # Which of a conversation's tokens are learned.
MINHASH = "minhash"  # Band hashes, for finding near duplicates.
SKETCH = "sketch"  # In place of that, the same followed by a sketch. See sketches.py.
# The hash of the text before any step. A shard in which no text was rewritten has no such file.
READ_HASH = "read_hash"
TEXT = "text"  # The text of each document whose ids do not decode to it. See dataset/text.py.
TOKENS = "tokens"  # Each document's length. It has no file, since the index holds it.
COPIES = "copies"  # The size of each document's cluster of duplicates.
INTERNAL = frozenset([MASK, MINHASH, SKETCH, READ_HASH, TEXT])  # Users see none of these.
# No score or kept field may have one of these names. An export has `id` and `origin`.
RESERVED = INTERNAL | {TOKENS, COPIES, "id", "origin"}

# Each is at least 4 bytes wide, so a file's size tells the width of a row from the bits after it.
NUMBER_TYPES = ("float32", "float64", "int32", "int64", "uint64")
TIMESTAMP = np.dtype("<M8[us]")  # In UTC.
# A kept field may also be one of these, with one value a row.
_FIELD_TYPES: dict[str, np.dtype[Any]] = {"bool": np.dtype(bool), "timestamp": TIMESTAMP}
_LENGTH = np.dtype("<u4")
_NOTHING = np.empty(0, np.uint8)

_Parts = tuple[NDArray[Any], NDArray[Any], Mask | None]  # Values, lengths and bits, as above.


@dataclass(frozen=True, eq=False)
class Column(ABC):
    values: Any
    nulls: Mask | None = None  # A column has this in all its batches, or in none.

    @property
    @abstractmethod
    def type(self) -> str:
        """What `decode` needs to know of its file."""

    @abstractmethod
    def parts(self) -> _Parts: ...

    def to_arrow(self) -> Any:
        """As a pyarrow array, if it is a column that users see."""
        raise TypeError(f"a column of {self.type} has no Arrow form")

    def _from_buffers(self, arrow_type: Any, *buffers: object) -> Any:
        """`pa.array` would import pandas, which takes as long as exporting 30 MB."""
        import pyarrow as pa

        valid = None if self.nulls is None else pa.py_buffer(_packed(~self.nulls))
        every = [valid, *map(pa.py_buffer, buffers)]
        return pa.Array.from_buffers(arrow_type, len(self.values), every)

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        first, values = batches[0], [batch.values for batch in batches]
        join = first.values.concatenate if isinstance(first.values, Ragged) else np.concatenate
        nulls = [batch.nulls for batch in batches if batch.nulls is not None]
        return replace(first, values=join(values), nulls=np.concatenate(nulls) if nulls else None)

    def select(self, keep: Mask) -> Self:
        values = self.values.select(keep) if isinstance(self.values, Ragged) else self.values[keep]
        return replace(self, values=values, nulls=None if self.nulls is None else self.nulls[keep])

    def take(self, rows: NDArray[Any]) -> Self:
        values = self.values.take(rows) if isinstance(self.values, Ragged) else self.values[rows]
        return replace(self, values=values, nulls=None if self.nulls is None else self.nulls[rows])

    def view(self, rows: slice) -> Self:
        values = self.values.view(rows) if isinstance(self.values, Ragged) else self.values[rows]
        return replace(self, values=values, nulls=None if self.nulls is None else self.nulls[rows])


class Numbers(Column):
    """A number for each document, or with two dimensions an array of a fixed width."""

    values: NDArray[Any]

    @property
    def type(self) -> str:
        for name, dtype in _FIELD_TYPES.items():
            if self.values.dtype == dtype:
                return name
        if self.values.dtype.name not in NUMBER_TYPES:
            raise TypeError(f"a column holds one of {NUMBER_TYPES}, not {self.values.dtype}")
        return self.values.dtype.name

    def parts(self) -> _Parts:
        values = np.ascontiguousarray(self.values, self.values.dtype.newbyteorder("<"))
        values = values.view("<i8") if values.dtype == TIMESTAMP else values
        if self.nulls is not None:
            values = values.copy()
            values[self.nulls] = 0
        return values, _NOTHING, self.nulls

    def to_arrow(self) -> Any:
        import pyarrow as pa  # Late, since training needs only NumPy.

        type = pa.timestamp("us", "UTC") if self.values.dtype == TIMESTAMP else None
        values = _packed(self.values) if self.values.dtype == bool else self.values.tobytes()
        return self._from_buffers(type or pa.from_numpy_dtype(self.values.dtype), values)


class Strings(Column):
    """A text for each document. A null is an empty one."""

    values: Texts
    type = "text"

    @classmethod
    def of(cls, texts: Sequence[str | None]) -> Self:
        nulls = np.array([text is None for text in texts], bool)
        return cls(Texts.of((text or "").encode() for text in texts), nulls)

    def parts(self) -> _Parts:
        nulls = np.zeros(len(self.values), bool) if self.nulls is None else self.nulls
        return self.values.values, self.values.lengths.astype(_LENGTH), nulls

    def to_arrow(self) -> Any:
        import pyarrow as pa

        return self._from_buffers(pa.large_string(), self.values.offsets, self.values.values)


class TokenFlags(Column):
    """A boolean for each of a document's tokens."""

    values: Ragged
    type = "flags"

    def parts(self) -> _Parts:
        return _NOTHING, _NOTHING, self.values.values


class SourceIds(Column):
    """Each document's ids in the dataset that it is read from. This column is never stored."""

    values: Ragged
    type = "ids"
    NAME = "*source ids"

    def parts(self) -> _Parts:
        raise TypeError("a unit takes this column out before it writes a batch")


class ColumnEncoder:
    """Turns batches into a file. Values pass straight through, since they can outweigh the text."""

    def __init__(self) -> None:
        self.bits_set = 0
        self._lengths, self._bits = bytearray(), bytearray()
        self._spare_bits: Mask = np.empty(0, bool)  # Too few to fill the next byte.

    def add(self, column: Column) -> memoryview:
        """The file's next bytes."""
        values, lengths, bits = column.parts()
        self._lengths += lengths.tobytes()
        if bits is not None:
            self.bits_set += int(np.count_nonzero(bits))
            bits = np.concatenate([self._spare_bits, bits])
            whole = len(bits) // 8 * 8
            self._bits += _packed(bits[:whole])
            self._spare_bits = bits[whole:].copy()
        return values.data

    def finish(self) -> memoryview:
        """The file's last bytes."""
        return memoryview(self._lengths + self._bits + _packed(self._spare_bits))


def encode(column: Column) -> bytes:
    """A whole file."""
    encoder = ColumnEncoder()
    return b"".join([encoder.add(column), encoder.finish()])


def decode(type: str, data: bytes | memoryview, tokens: NDArray[np.int64]) -> Column:
    """A whole file, given the number of tokens in each of its shard's documents."""
    rows = len(tokens)
    if type == TokenFlags.type:
        return TokenFlags(Ragged.from_lengths(_unpacked(data, 0, int(tokens.sum())), tokens))
    if type == Strings.type:
        end = len(data) - (rows + 7) // 8
        size = end - rows * _LENGTH.itemsize
        lengths = np.frombuffer(data, _LENGTH, rows, size)
        texts = Texts.from_lengths(np.frombuffer(data, np.uint8, size), lengths)
        return Strings(texts, _unpacked(data, end, rows))
    dtype = dtype_of(type)
    width = 1 if type in _FIELD_TYPES else len(data) // (rows * dtype.itemsize)
    values = np.frombuffer(data, dtype, rows * width)
    nulls = _unpacked(data, values.nbytes, rows) if values.nbytes < len(data) else None
    return Numbers(values if width == 1 else values.reshape(rows, width), nulls)


def dtype_of(type: str) -> np.dtype[Any]:
    """Of any type of `Numbers`."""
    return np.dtype(_FIELD_TYPES.get(type, type)).newbyteorder("<")


def _packed(bits: Mask) -> bytes:
    return np.packbits(bits, bitorder="little").tobytes()


def _unpacked(data: bytes | memoryview, offset: int, count: int) -> Mask:
    packed = np.frombuffer(data, np.uint8, offset=offset)
    return np.unpackbits(packed, count=count, bitorder="little").view(bool)
