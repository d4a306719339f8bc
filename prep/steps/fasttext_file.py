"""The file of a fastText classifier: settings, a dictionary, an input and an output matrix.

We walk through a file even where the library will run it, because the library checks no lengths:
on a file that was cut short it reads without end, or scores with whatever was in memory.
"""

import mmap
import os
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.core.errors import UsageError
from prep.core.ragged import Texts

LABEL_PREFIX = "__label__"

_MAGIC, _VERSION = 793712314, 12
_HEADER = struct.Struct("<14id3i2q")
_CLASSIFIER = 3  # A `model`.
_SOFTMAX = 3  # A `loss`.
_ENTRY = rb"[^\0]*+\0.{9}"  # A word or label, its count and its type.
_WORD = re.compile(rb"([^\0]*+)\0.{9}", re.DOTALL)
_FLOAT, _CENTROIDS = np.dtype("<f4"), 256
_ENTRIES_AT_ONCE, _VALUES_AT_ONCE = 100_000, 1_000_000


class Header(NamedTuple):
    """Under the library's names. The defaults are those that it trains a classifier with."""

    magic: int = _MAGIC
    version: int = _VERSION
    dim: int = 100
    ws: int = 5
    epoch: int = 5
    min_count: int = 1
    neg: int = 5
    word_ngrams: int = 1
    loss: int = _SOFTMAX
    model: int = _CLASSIFIER
    bucket: int = 0
    minn: int = 0
    maxn: int = 0  # The longest subword.
    lr_update_rate: int = 100
    t: float = 1e-4
    size: int = 0  # Words and labels.
    nwords: int = 0
    nlabels: int = 0
    ntokens: int = 0
    pruned: int = -1  # The buckets that quantizing kept.


class Matrix(NamedTuple):
    rows: int
    columns: int
    start: int | None  # Where its values are in the file. None if it is quantized.


@dataclass(frozen=True)
class ModelFile:
    path: Path
    shown: str
    header: Header
    labels: tuple[str, ...]  # Without the prefix.
    input: Matrix  # A row for each word, and then for each bucket.
    output: Matrix  # A row for each label.

    @classmethod
    def read(cls, path: Path, shown: str, where: str) -> "ModelFile":
        """Raises UsageError, which starts with `where`, unless the file is a whole classifier."""
        if not starts_like_a_model(path):
            raise UsageError(f"{where}: {shown} is not a fastText model (.bin or .ftz).")
        with _mapped(path) as data:
            try:
                model = cls(path, shown, *_walk(data))
            except (ValueError, OverflowError, struct.error):
                model = None
        if model and model.header.model != _CLASSIFIER:
            raise UsageError(f"{where}: {shown} holds word vectors. Give a supervised model.")
        if not (model and model._is_consistent()):
            raise UsageError(f"{where}: {shown} is cut short or damaged. Fetch it again.")
        return model

    def _is_consistent(self) -> bool:
        header = self.header
        buckets = header.bucket if header.pruned < 0 else header.pruned
        return (
            header.size == header.nwords + header.nlabels
            and min(header.nlabels, header.dim) > 0
            and header.bucket >= (header.word_ngrams > 1)
            and self.input.rows >= header.nwords + buckets
            and self.input.columns == header.dim
            and self.output[:2] == (header.nlabels, header.dim)
        )

    @property
    def is_plain(self) -> bool:
        """Whether it is a softmax over words and word n-grams, and not quantized."""
        header, is_dense = self.header, self.input.start is not None
        return is_dense and header.pruned < 0 and header.maxn == 0 and header.loss == _SOFTMAX

    def entries(self) -> Iterator[Texts]:
        """The words and then the labels, some at a time."""
        with _mapped(self.path) as data:
            data.seek(_HEADER.size)
            for block in _entry_blocks(data, self.header.size):
                yield Texts.of(_WORD.findall(block))

    def rows(self, matrix: Matrix) -> Iterator[NDArray[np.float32]]:
        """Of a matrix that is not quantized, some at a time."""
        assert matrix.start is not None
        at_once = _VALUES_AT_ONCE // matrix.columns + 1
        with self.path.open("rb") as file:
            file.seek(matrix.start)
            for first in range(0, matrix.rows, at_once):
                count = min(at_once, matrix.rows - first) * matrix.columns
                yield np.fromfile(file, _FLOAT, count).reshape(-1, matrix.columns)


def starts_like_a_model(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == struct.pack("<i", _MAGIC)


def encode_classifier(
    words: Mapping[bytes, int],
    labels: Mapping[str, int],
    ngrams: int,
    input_matrix: NDArray[Any],
    output_matrix: NDArray[Any],
) -> bytes:
    """The file of a plain classifier. `words` and `labels` give the count of each."""
    header = Header(
        dim=input_matrix.shape[1],
        word_ngrams=ngrams,
        bucket=len(input_matrix) - len(words),
        size=len(words) + len(labels),
        nwords=len(words),
        nlabels=len(labels),
        ntokens=sum(words.values()) + sum(labels.values()),
    )
    parts = [_HEADER.pack(*header)]
    parts += [word + struct.pack("<xqb", count, 0) for word, count in words.items()]
    for label, count in labels.items():
        parts.append((LABEL_PREFIX + label).encode() + struct.pack("<xqb", count, 1))
    for matrix in input_matrix, output_matrix:
        parts += [struct.pack("<?2q", False, *matrix.shape), matrix.astype(_FLOAT).tobytes()]
    return b"".join(parts)


@contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def _walk(data: mmap.mmap) -> tuple[Header, tuple[str, ...], Matrix, Matrix]:
    header = Header(*_read(data, _HEADER.format))
    for _ in _entry_blocks(data, header.nwords):
        pass
    names = _WORD.findall(b"".join(_entry_blocks(data, header.nlabels)))
    labels = tuple(name.decode(errors="replace").removeprefix(LABEL_PREFIX) for name in names)
    data.seek(8 * max(header.pruned, 0), os.SEEK_CUR)
    (is_quantized,) = _read(data, "?")
    input_matrix = _skip_matrix(data, is_quantized)
    (output_too,) = _read(data, "?")
    return header, labels, input_matrix, _skip_matrix(data, is_quantized and output_too)


def _read(data: mmap.mmap, layout: str) -> tuple[Any, ...]:
    return struct.unpack(layout, data.read(struct.calcsize(layout)))


def _entry_blocks(data: mmap.mmap, count: int) -> Iterator[bytes]:
    """The bytes of the next `count` entries of the dictionary."""
    for first in range(0, count, _ENTRIES_AT_ONCE):
        pattern = b"(?:%b){%d}+" % (_ENTRY, min(_ENTRIES_AT_ONCE, count - first))
        if not (found := re.compile(pattern, re.DOTALL).match(data, data.tell())):
            raise ValueError
        yield data.read(found.end() - found.start())
        data.madvise(mmap.MADV_DONTNEED)  # Or a large dictionary would stay in our memory.


def _skip_matrix(data: mmap.mmap, is_quantized: bool) -> Matrix:
    if not is_quantized:
        rows, columns = _read(data, "<qq")
        start = data.tell()
        data.seek(rows * columns * _FLOAT.itemsize, os.SEEK_CUR)
        return Matrix(rows, columns, start)
    has_norms, rows, columns, code_bytes = _read(data, "<?qqi")
    for size in [code_bytes, rows] if has_norms else [code_bytes]:  # Codes, then their quantizer.
        data.seek(size, os.SEEK_CUR)
        (dimension,) = _read(data, "<i12x")
        data.seek(dimension * _CENTROIDS * _FLOAT.itemsize, os.SEEK_CUR)
    return Matrix(rows, columns, None)
