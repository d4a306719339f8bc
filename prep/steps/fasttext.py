"""Keeps the documents to which a fastText classifier gives a score in some range."""

import functools
import mmap
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from prep.core.documents import Documents
from prep.core.errors import UsageError
from prep.core.printable import some_of
from prep.steps.builtin import BuiltinStep, ExcerptBytes, Name, Names, Share, excerpts
from prep.steps.step_file import StepFile

_PREFIX = "__label__"


@dataclass(frozen=True)
class FastText(BuiltinStep):
    model: str
    label: Name | Names
    min_score: Share = 0.5
    max_score: Share = 1.0
    excerpt_bytes: ExcerptBytes = 1_000_000

    name = "fasttext"
    library = "fasttext"

    def __post_init__(self) -> None:
        self.require_order("min_score", "max_score")

    @functools.cached_property
    def _file(self) -> StepFile:
        """Kept in the instance, so that workers get the hash that went into the key."""
        return StepFile.model(self.model)

    @property
    def _labels(self) -> set[str]:
        labels = [self.label] if isinstance(self.label, str) else self.label
        return {label.removeprefix(_PREFIX) for label in labels}

    def key(self) -> dict[str, object]:
        return super().key() | {"model": self._file.sha256}

    def prepare(self) -> None:
        shown = self._file.source.shown
        with self._file.on_disk() as path:
            known = [label.removeprefix(_PREFIX) for label in _read_labels(path, shown)]
        if unknown := sorted(self._labels.difference(known)):
            some = some_of(known, 20)
            raise UsageError(f"Step fasttext: {shown} has no label {unknown[0]!r}. It has: {some}")

    def apply(self, documents: Documents) -> Documents:
        model, wanted = _load(self._file), self._labels
        scores = np.zeros(len(documents))
        for row, excerpt in enumerate(excerpts(documents.texts, self.excerpt_bytes)):
            line = excerpt.decode().replace("\n", " ")
            pairs = zip(*model.predict(line, k=-1), strict=True)
            scores[row] = sum(
                score for name, score in pairs if name.removeprefix(_PREFIX) in wanted
            )
        scores = scores.clip(max=1)  # fastText adds 0.00001 to each.
        broken = {"low_score": scores < self.min_score, "high_score": scores > self.max_score}
        return self.drop_broken(documents, broken)


@functools.lru_cache(maxsize=8)
def _load(file: StepFile) -> Any:
    import fasttext

    with file.on_disk() as path:
        return fasttext.load_model(str(path))


# The model's file is walked through first, because the library checks no lengths: on a file that
# was cut short it reads without end, or scores with whatever was in memory.

_MAGIC = struct.pack("<i", 793712314)
_CLASSIFIER = 3
_ENTRY = rb"([^\0]*+)\0.{9}"  # A word or label, its count and its type.
_FLOAT_BYTES, _CENTROIDS = 4, 256


def _read_labels(path: Path, shown: str) -> list[str]:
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
