"""`prep classifier train`: a fastText classifier of good and bad documents.

examples.py      samples them from sources, or from a scored dataset
holding_out.py   sets some aside to measure on, with no copy of them left to train on
fitting.py       fits the model
"""

import logging
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from prep.classifier.examples import Examples
from prep.core.errors import MissingExtra
from prep.core.files import write_atomically
from prep.core.tables import size
from prep.store import translate_os_errors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    """Precision and recall are of `good`, at a score of 0.5."""

    good: int
    bad: int
    held_out: int
    precision: float
    recall: float
    auc: float


def require_libraries() -> None:
    if not (find_spec("sklearn") and find_spec("numba")):
        raise MissingExtra("prep classifier train", "classifier")


def train(examples: Examples, out: Path) -> Report:
    """Measure a model that was fitted without the held-out examples, then fit one on them all."""
    from sklearn.metrics import precision_score, recall_score, roc_auc_score

    from prep.classifier.fitting import fit
    from prep.classifier.holding_out import hold_out

    texts, is_good = examples.texts, examples.is_good
    held = hold_out(texts, is_good)
    log.info("Training on %s documents, %s.", f"{len(texts):,}", size(len(texts.values)))
    logits = fit(texts.select(~held), is_good[~held]).logits(texts.select(held))
    with translate_os_errors(str(out)):
        write_atomically(out, fit(texts, is_good).encode())
    return Report(
        good=int(is_good.sum()),
        bad=int(np.sum(~is_good)),
        held_out=len(logits),
        precision=float(precision_score(is_good[held], logits > 0, zero_division=0)),
        recall=float(recall_score(is_good[held], logits > 0)),
        auc=float(roc_auc_score(is_good[held], logits)),
    )
