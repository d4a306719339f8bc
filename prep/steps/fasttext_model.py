"""Runs a fastText classifier, for the step and for the scorer.

fastText is linear: a text's logits are the mean of its features' vectors, times the output matrix.
Multiplying the two matrices in advance ("folding") leaves each feature one number for each label
but the first, where it had a hundred or so. A quality classifier of gigabytes folds to tens of
megabytes. One process of a machine folds it into the download cache, and all of them map that.

Subwords, quantized files and losses other than softmax are left to the library. (Its one-vs-all
loss reads sigmoids from a coarse table, so the least difference in rounding could move a score by
0.008.)
"""

import functools
import hashlib
import mmap
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from prep.core.errors import UsageError
from prep.core.printable import some_of
from prep.core.ragged import Texts
from prep.core.user_cache import memoized
from prep.steps.fasttext_file import LABEL_PREFIX, ModelFile
from prep.steps.step_file import StepFile, added, open_cache

Floats = NDArray[np.float64]

_FOLD_FORMAT = 1  # Raise it when the folded file's layout or the vocabulary's hashes change.
_CHECKSUM_BYTES = 8
_SMOOTHING = 1e-5  # The library adds this to each probability, and published thresholds have it.
_PROBABILITIES_AT_ONCE = 1_000_000


class Classifier(ABC):
    labels: tuple[str, ...]

    @abstractmethod
    def probabilities(self, texts: Texts) -> Floats:
        """A column for each label. NaN for a text of which the model knows nothing at all."""

    def scores(self, texts: Texts, labels: Collection[str]) -> Floats:
        """The probability that each text has one of these labels."""
        wanted = [label in labels for label in self.labels]
        sums = [part.compress(wanted, axis=1).sum(axis=1) for part in self._in_parts(texts)]
        return np.concatenate(sums).clip(max=1)

    def best_labels(self, texts: Texts) -> list[str | None]:
        return [
            self.labels[best] if is_known else None
            for part in self._in_parts(texts)
            for best, is_known in zip(part.argmax(axis=1), ~np.isnan(part[:, 0]), strict=True)
        ]

    def _in_parts(self, texts: Texts) -> Iterator[Floats]:
        """A model may have thousands of labels."""
        rows = _PROBABILITIES_AT_ONCE // len(self.labels) + 1
        for first in range(0, max(len(texts), 1), rows):
            yield self.probabilities(texts.view(slice(first, first + rows)))


def require_labels(file: StepFile, labels: Collection[str], where: str) -> None:
    """Raises UsageError unless the file is a classifier with these labels. It is read only once."""

    def read() -> tuple[str, ...]:
        with file.on_disk() as path:
            return ModelFile.read(path, file.source.shown, where).labels

    known = memoized("labels", [file.sha256.encode()], tuple[str, ...], read)
    if unknown := sorted(set(labels).difference(known)):
        shown, some = file.source.shown, some_of(known, 20)
        raise UsageError(f"{where}: {shown} has no label {unknown[0]!r}. It has: {some}")


@functools.lru_cache(maxsize=8)
def load_classifier(file: StepFile, where: str) -> Classifier:
    """`where` is the place in the recipe, for messages."""
    with file.on_disk() as path:
        model = ModelFile.read(path, file.source.shown, where)
        return FoldedClassifier(model, file, where) if model.is_plain else LibraryClassifier(model)


class LibraryClassifier(Classifier):
    def __init__(self, model: ModelFile) -> None:
        import fasttext

        self.labels, self._model = model.labels, fasttext.load_model(str(model.path))
        self._columns = {label: column for column, label in enumerate(self.labels)}

    def probabilities(self, texts: Texts) -> Floats:
        probabilities = np.zeros((len(texts), len(self.labels)))
        for row, text in zip(probabilities, texts, strict=True):
            line = text.decode().replace("\n", " ")
            names, values = self._model.predict(line, k=-1, on_unicode_error="replace")
            row[[self._columns[name.removeprefix(LABEL_PREFIX)] for name in names]] = values
            if not names:
                row[:] = np.nan
        return probabilities


class FoldedClassifier(Classifier):
    """Its file holds the vocabulary's slots, each feature's weights, and a checksum of both."""

    def __init__(self, model: ModelFile, file: StepFile, where: str) -> None:
        from prep.steps.kernels import fasttext as kernels

        self.labels, header = model.labels, model.header
        self._model, self._file, self._where = model, file, where
        output = np.concatenate(list(model.rows(model.output)), dtype=np.float64)
        # Only the differences between logits count, so the first label's is taken as 0.
        self._output = (output[1:] - output[0]).T
        # With more labels than dimensions, folding would make the matrix larger.
        self._is_folded = header.nlabels - 1 <= header.dim
        shape = model.input.rows, min(header.nlabels - 1, header.dim)
        self._slot_count = kernels.slot_count(header.size)
        data = self._mapped(8 * self._slot_count + 4 * shape[0] * shape[1] + _CHECKSUM_BYTES)
        slots = np.frombuffer(data, np.uint64, self._slot_count)
        self._weights = np.ndarray(shape, np.float32, data, slots.nbytes)
        ngrams = max(header.word_ngrams, 1)
        self._vocabulary = kernels.Vocabulary(slots, header.nwords, ngrams, header.bucket)

    def probabilities(self, texts: Texts) -> Floats:
        from prep.steps.kernels.fasttext import mean_weights

        logits = mean_weights(texts, self._vocabulary, self._weights)
        if not self._is_folded:  # Not by BLAS, whose rounding depends on the number of rows.
            logits = np.einsum("td,dl->tl", logits, self._output)
        logits = np.concatenate([np.zeros((len(texts), 1)), logits], axis=1)
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities: Floats = odds / odds.sum(axis=1, keepdims=True) + _SMOOTHING
        return probabilities

    def _mapped(self, size: int) -> mmap.mmap:
        cache, name = open_cache(), f"folded {_FOLD_FORMAT} {self._file.sha256}"
        key = hashlib.sha256(name.encode()).hexdigest()[:32]
        if kept := cache.get(key, size):
            with kept:
                if _is_intact(kept, size):  # The kernel checks no bounds.
                    return mmap.mmap(kept.fileno(), 0, access=mmap.ACCESS_READ)
                cache.path(key).unlink(missing_ok=True)
        with added(cache, key, size, self._write) as fresh:
            return mmap.mmap(fresh.fileno(), 0, access=mmap.ACCESS_READ)

    def _write(self, folded: BinaryIO) -> None:
        checksum = xxhash.xxh3_64()
        for part in self._parts():
            checksum.update(part.data)
            folded.write(part.data)
        self._file.require_unchanged()  # Or another model would be kept under this one's hash.
        folded.write(checksum.digest())

    def _parts(self) -> Iterator[NDArray[np.generic]]:
        from prep.steps.kernels.fasttext import add_entries

        model, slots, row = self._model, np.zeros(self._slot_count, np.uint64), 0
        for entries in model.entries():
            add_entries(slots, entries, row)
            row += len(entries)
        yield slots
        del slots
        for rows in model.rows(model.input):
            weights = (rows @ self._output).astype(np.float32) if self._is_folded else rows
            if not np.isfinite(weights).all():
                raise UsageError(
                    f"{self._where}: {model.shown} holds weights that are not numbers. "
                    "Fetch it again, or train it with a lower learning rate."
                )
            yield weights.ravel()


def _is_intact(folded: BinaryIO, size: int) -> bool:
    checksum, end = xxhash.xxh3_64(), size - _CHECKSUM_BYTES
    for start in range(0, end, 1 << 20):
        checksum.update(folded.read(min(1 << 20, end - start)))
    return checksum.digest() == folded.read()
