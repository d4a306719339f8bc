"""A fastText classifier's probability for one label, or else its best label."""

from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec

import numpy as np

from prep.core import keys
from prep.core.columns import Numbers, Strings
from prep.core.errors import MissingExtra
from prep.score.scorer import Model, Scorer, ValueKind
from prep.steps.builtin import Name
from prep.steps.fasttext_file import LABEL_PREFIX
from prep.steps.fasttext_model import load_classifier, require_labels
from prep.steps.step_file import StepFile


@dataclass(frozen=True)
class FastTextScorer(Scorer):
    fasttext: Name
    label: Name | None = None

    batch_bytes = 4_000_000
    batch_documents = 10_000

    @cached_property
    def _file(self) -> StepFile:
        return StepFile.model(self.fasttext)

    @property
    def _label(self) -> str | None:
        return self.label and self.label.removeprefix(LABEL_PREFIX)

    def key(self) -> object:
        if not (find_spec("fasttext") and find_spec("numba")):
            raise MissingExtra(self.where, "curate")
        require_labels(self._file, [] if self._label is None else [self._label], self.where)
        return keys.scorer("fasttext", self._file.sha256, label=self._label)

    def gives(self) -> ValueKind:
        return "number" if self.label else "text"

    def load(self) -> Model:
        classifier, label = load_classifier(self._file, self.where), self._label
        if label is None:
            return lambda texts: Strings.of(classifier.best_labels(texts))
        return lambda texts: Numbers(classifier.scores(texts, [label]).astype(np.float32))
