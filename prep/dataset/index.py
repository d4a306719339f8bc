"""The two tables beside each shard's ids: Megatron's `.idx`, and our `.docs`."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.core.errors import DataError

DTYPES: dict[str, np.dtype[Any]] = {"uint16": np.dtype("<u2"), "int32": np.dtype("<i4")}

# One entry a document. `file` and `line` count from the start of its unit.
DOCS = np.dtype([("hash", "<u8", 2), ("line", "<u8"), ("file", "<u4"), ("text_bytes", "<u4")])
# One entry a long line. `start` and `end` count bytes in its document, and take in the line end.
LINE = np.dtype([("hash", "<u8", 2), ("document", "<u8"), ("start", "<u4"), ("end", "<u4")])

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPE_CODES = {"uint16": 8, "int32": 4}
_PART_ENTRIES = 1 << 16


@dataclass(frozen=True)
class ShardFormat:
    """What all the shards of a dataset have in common."""

    dtype: str
    per_document: int  # Sequences.
    unk_id: int | None
    masked: bool = False  # Whether each has a loss mask.


def encode_index(lengths: NDArray[Any], dtype: str, per_document: int = 1) -> bytes:
    """The `.idx` of sequences with these lengths, `per_document` of them to a document."""
    return b"".join(index_parts(lengths, dtype, per_document))


def index_parts(lengths: NDArray[Any], dtype: str, per_document: int) -> Iterator[memoryview]:
    """`encode_index` a part at a time: the index of very short documents outweighs their ids."""
    yield memoryview(index_header(len(lengths), dtype, per_document))
    yield np.ascontiguousarray(lengths, "<i4").data
    starts = range(0, len(lengths), _PART_ENTRIES)
    yield from derived_tables((lengths[n : n + _PART_ENTRIES] for n in starts), dtype, per_document)


def index_header(sequences: int, dtype: str, per_document: int) -> bytes:
    return _HEADER.pack(_MAGIC, 1, _DTYPE_CODES[dtype], sequences, sequences // per_document + 1)


def derived_tables(
    lengths_in_parts: Iterable[NDArray[Any]], dtype: str, per_document: int
) -> Iterator[memoryview]:
    """What follows the lengths: each sequence's offset, then each document's first sequence."""
    sequences = tokens = 0
    for lengths in lengths_in_parts:
        ends = tokens + np.cumsum(lengths, dtype=np.int64)
        yield ((ends - lengths) * DTYPES[dtype].itemsize).astype("<i8", copy=False).data
        sequences, tokens = sequences + len(lengths), int(ends[-1])
    step = _PART_ENTRIES * per_document
    for start in range(0, sequences + 1, step):
        yield np.arange(start, min(start + step, sequences + 1), per_document, dtype="<i8").data


def decode_index(
    data: bytes | NDArray[np.uint8], where: object
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Each sequence's length in tokens and offset in bytes, as views of `data`."""
    if len(data) >= _HEADER.size:
        magic, version, _, count, firsts = _HEADER.unpack(bytes(data[: _HEADER.size]))
        if (magic, version, len(data)) == (_MAGIC, 1, _HEADER.size + 12 * count + 8 * firsts):
            lengths = np.frombuffer(data, "<i4", count, _HEADER.size)
            return lengths, np.frombuffer(data, "<i8", count, _HEADER.size + 4 * count)
    raise DataError(f"{where} is not a whole index. Run `prep verify`, then build again.")


def index_size(documents: int, per_document: int) -> int:
    return _HEADER.size + 12 * documents * per_document + 8 * (documents + 1)
