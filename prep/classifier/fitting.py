"""Fits a fastText classifier of two labels, as the logistic regression that it is.

Folded, such a model has one weight for each word and each bucket of bigrams, and a text's logit is
the mean of its features' weights. scikit-learn finds the best weights directly, on one thread and
from a fixed seed. The fastText library takes a few passes of gradient descent on racing threads.
"""

import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from prep.core.ragged import Mask, Texts, gather
from prep.steps.fasttext_file import LABEL_PREFIX, encode_classifier
from prep.steps.kernels import fasttext as kernels

_NGRAMS, _BUCKETS = 2, 2_000_000  # As in DCLM's classifier.
_END_OF_TEXT = b"</s>"
_LEAST_COUNT = 2  # A feature that occurs once can only be memorized.
# For rows whose median length is 1. From 3 to 30, the AUC on real text moves by about 0.01.
_INVERSE_PENALTY = 10
_BATCH_BYTES = 1_000_000


@dataclass(frozen=True)
class Model:
    words: dict[bytes, int]  # With their counts.
    labels: dict[str, int]
    vocabulary: kernels.Vocabulary
    weights: NDArray[np.float32]  # One column, and a row for each feature.

    def logits(self, texts: Texts) -> NDArray[np.float64]:
        return kernels.mean_weights(texts, self.vocabulary, self.weights)[:, 0]

    def encode(self) -> bytes:
        return encode_classifier(self.words, self.labels, _NGRAMS, self.weights, np.eye(2, 1))


def fit(texts: Texts, is_good: Mask) -> Model:
    words = _common_words(texts)
    slots = np.zeros(kernels.slot_count(len(words)), np.uint64)
    kernels.add_entries(slots, Texts.of(words), 0)
    vocabulary = kernels.Vocabulary(slots, len(words), _NGRAMS, _BUCKETS)
    rows, scales = _weighted_rows(texts, vocabulary)
    regression = LogisticRegression(
        C=_INVERSE_PENALTY,
        class_weight="balanced",  # Otherwise a rare label would hardly ever score above 0.5.
        solver="liblinear",
        dual=True,
        tol=0.01,
        random_state=0,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        regression.fit(rows, is_good)  # If it stops short, the held-out figures show the result.
    # fastText has no intercept, but a number that is added to every weight is added to their mean.
    weights = regression.coef_[0] * scales + regression.intercept_[0]
    labels = {"good": int(is_good.sum()), "bad": int(np.sum(~is_good))}
    return Model(words, labels, vocabulary, weights.astype(np.float32)[:, None])


def _common_words(texts: Texts) -> dict[bytes, int]:
    counts, prefix = Counter({_END_OF_TEXT: len(texts)}), LABEL_PREFIX.encode()
    for text in texts:
        counts.update(text.replace(b"\0", b" ").split())
    common = counts.most_common()
    return {word: n for word, n in common if n >= _LEAST_COUNT and not word.startswith(prefix)}


def _weighted_rows(texts: Texts, vocabulary: kernels.Vocabulary) -> tuple[Any, NDArray[np.float64]]:
    """Each feature's share of each text times its inverse document frequency, and the latter."""
    width = vocabulary.words + vocabulary.buckets
    parts, frequencies = [], np.zeros(width, np.int64)
    for batch in gather(texts, _BATCH_BYTES, len):
        features = kernels.features_of(Texts.of(batch), vocabulary)
        shares = (1 / features.lengths).astype(np.float32).repeat(features.lengths)
        columns, offsets = features.values.astype(np.int32), features.offsets.astype(np.int32)
        part = sparse.csr_array((shares, columns, offsets), shape=(len(batch), width))
        part.sum_duplicates()
        np.add.at(frequencies, part.indices, 1)
        parts.append(part.copy())  # Without the room that the duplicates took.
    scales = 1 + np.log((len(texts) + 1) / frequencies.clip(min=1))
    scales[frequencies < _LEAST_COUNT] = 0
    lengths = [np.sqrt(part.power(2) @ scales**2) for part in parts]
    scales /= np.median(np.concatenate(lengths))
    for part in parts:
        part.data *= scales[part.indices]
        part.eliminate_zeros()
    return sparse.vstack(parts, format="csr"), scales
