"""Keeps the documents to which a fastText classifier gives a score in some range."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from prep.core.documents import Documents
from prep.core.errors import UsageError
from prep.steps.builtin import BuiltinStep
from prep.steps.excerpt import MIN_EXCERPT_BYTES, excerpts
from prep.steps.fasttext_format import read_labels
from prep.steps.step_file import StepFile

_PREFIX = "__label__"
_LABELS_SHOWN = 20


@dataclass(frozen=True)
class FastText(BuiltinStep):
    model: str
    label: str | tuple[str, ...]
    min_score: float = 0.5
    max_score: float = 1.0
    excerpt_bytes: int = 1_000_000

    FROZEN_FIELDS = "model label min_score max_score excerpt_bytes"
    name = "fasttext"
    library = "fasttext"
    shares = ("min_score", "max_score")
    cost = 20  # From 7 without subwords to 40 with them.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(bool(self.label), "label", "name one of the model's labels")
        self.require_order("min_score", "max_score")
        enough = self.excerpt_bytes >= MIN_EXCERPT_BYTES
        self.require(enough, "excerpt_bytes", f"be {MIN_EXCERPT_BYTES} or more")

    @functools.cached_property
    def _file(self) -> StepFile:
        """Kept in the instance, so that workers get the hash that went into the key."""
        return StepFile.model(self.model)

    @property
    def _labels(self) -> set[str]:
        labels = [self.label] if isinstance(self.label, str) else self.label
        return {label.removeprefix(_PREFIX) for label in labels}

    def load(self) -> Self:
        loaded = replace(super().load())  # A copy looks at the file anew.
        loaded.key()
        return loaded

    def key(self) -> dict[str, object]:
        return super().key() | {"model": self._file.sha256}

    def prepare(self) -> None:
        shown = self._file.source.shown
        with self._file.on_disk() as path:
            known = [label.removeprefix(_PREFIX) for label in read_labels(path, shown)]
        if unknown := sorted(self._labels.difference(known)):
            some = ", ".join(known[:_LABELS_SHOWN]) + ", ..." * (len(known) > _LABELS_SHOWN)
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
