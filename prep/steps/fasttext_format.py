"""Walks through a fastText model's file.

The library checks no lengths: on a file that was cut short it reads without end, or scores with
whatever was in memory.
"""

import mmap
import os
import re
import struct
from pathlib import Path
from typing import Any

from prep.core.errors import UsageError

_MAGIC = struct.pack("<i", 793712314)
_CLASSIFIER = 3
_ENTRY = rb"([^\0]*+)\0.{9}"  # A word or label, its count and its type.
_FLOAT_BYTES, _CENTROIDS = 4, 256


def read_labels(path: Path, shown: str) -> list[str]:
    """Raises UsageError unless the file is a whole classifier."""
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise UsageError(f"Step fasttext: {shown} is not a fastText model (.bin or .ftz).")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                kind, labels = _walk(data)
            except (ValueError, OverflowError, struct.error):
                raise UsageError(
                    f"Step fasttext: {shown} is cut short or damaged. Fetch it again."
                ) from None
    if kind != _CLASSIFIER:
        raise UsageError(f"Step fasttext: {shown} holds word vectors. Give a supervised model.")
    return labels


def _walk(data: mmap.mmap) -> tuple[int, list[str]]:
    (kind,) = _read(data, "<36xi24x")  # Among the settings that it was trained with.
    words, labels, pruned = _read(data, "<4xii8xq")
    _read_entries(data, words)
    names = [_read_entries(data, 1).decode(errors="replace") for _ in range(labels)]
    data.seek(8 * max(pruned, 0), os.SEEK_CUR)
    (is_quantized,) = _read(data, "?")
    _skip_matrix(data, is_quantized)
    (output_too,) = _read(data, "?")
    _skip_matrix(data, is_quantized and output_too)
    return kind, names


def _read(data: mmap.mmap, layout: str) -> tuple[Any, ...]:
    return struct.unpack(layout, data.read(struct.calcsize(layout)))


def _read_entries(data: mmap.mmap, count: int) -> bytes:
    """Returns the last."""
    found = re.compile(b"(?:%b){%d}+" % (_ENTRY, count), re.DOTALL).match(data, data.tell())
    if not found:
        raise ValueError
    data.seek(found.end())
    return found[1]


def _skip_matrix(data: mmap.mmap, is_quantized: bool) -> None:
    if not is_quantized:
        rows, columns = _read(data, "<qq")
        data.seek(rows * columns * _FLOAT_BYTES, os.SEEK_CUR)
        return
    has_norms, rows, code_bytes = _read(data, "<?q8xi")
    for size in [code_bytes, rows] if has_norms else [code_bytes]:  # Codes, then their quantizer.
        data.seek(size, os.SEEK_CUR)
        (dimension,) = _read(data, "<i12x")
        data.seek(dimension * _CENTROIDS * _FLOAT_BYTES, os.SEEK_CUR)
