"""Keeps the documents to which a fastText classifier gives a score in some range."""

import functools
from dataclasses import dataclass

import numpy as np

from prep.core.documents import Documents
from prep.core.ragged import Texts
from prep.steps.builtin import BuiltinStep, ExcerptBytes, Name, Names, Share, excerpts
from prep.steps.fasttext_file import LABEL_PREFIX
from prep.steps.fasttext_model import load_classifier, require_labels
from prep.steps.step import Measure
from prep.steps.step_file import StepFile
from prep.store import is_url

_WHERE = "Step fasttext"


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
        return {label.removeprefix(LABEL_PREFIX) for label in labels}

    def key(self) -> dict[str, object]:
        return super().key() | {"model": self._file.sha256}

    def prepare(self) -> None:
        require_labels(self._file, self._labels, _WHERE)

    @property
    def replayable(self) -> bool:
        return not is_url(self.model)  # A URL may hold credentials.

    def measure(self, documents: Documents) -> dict[str, Measure]:
        texts = documents.texts
        if (texts.lengths > self.excerpt_bytes).any():
            texts = Texts.of(excerpts(texts, self.excerpt_bytes))
        scores = np.nan_to_num(load_classifier(self._file, _WHERE).scores(texts, self._labels))
        return {
            "fasttext.low_score": Measure("min_score", scores, self.min_score),
            "fasttext.high_score": Measure("max_score", scores, self.max_score),
        }

    def apply(self, documents: Documents) -> Documents:
        rules = self.measure(documents)
        verdicts = np.select([rule.broken for rule in rules.values()], [1, 2])
        return documents.drop_by_rule(verdicts, list(rules))
