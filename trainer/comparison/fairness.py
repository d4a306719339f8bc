"""What would tilt a comparison through its held-out text, or make it mislead."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from prep.core.errors import UsageError
from prep.core.ragged import Mask
from trainer.cli import display_path
from trainer.comparison.arrays import kept_array
from trainer.comparison.overlap import seen_in_training
from trainer.comparison.plan import Arm
from trainer.evaluation.items import EvalSet
from trainer.evaluation.models import Tokenizer
from trainer.run.datasets import DatasetRef

log = logging.getLogger(__name__)

_MOST_EPOCHS = 1.02  # A budget of one epoch may be a few rows over.


def unseen_items(
    arms: Sequence[Arm], sets: Sequence[EvalSet], skip_seen: bool, out: Path
) -> list[Mask]:
    """For each set, which items are in no training split. Any other needs `skip_seen`."""
    unseen = [np.ones(len(on.items), bool) for on in sets]
    for arm in arms:
        by_source = [_seen(ref, sets, out) for ref in arm.data.refs]
        for on, keep, *found in zip(sets, unseen, *by_source, strict=True):
            seen = np.any(found, axis=0)
            if seen.any() and not skip_seen:
                first = on.items[seen.argmax()].place
                raise UsageError(
                    f"The training split of {arm.data.name} has {seen.sum():,} of the "
                    f"{len(seen):,} {on.kind} in {on.name}, or much of their text, which would "
                    f"favour it. The first is at {first}. Pass --skip-seen to leave them out for "
                    "every dataset, or evaluate on other text."
                )
            keep &= ~seen
    for on, keep in zip(sets, unseen, strict=True):
        if keep.sum() < 2:
            raise UsageError(
                f"An interval needs two or more {on.kind} that no dataset trains on, and {on.name} "
                f"has {keep.sum()}. Give --on a file with more: a few hundred will do."
            )
        if not keep.all():
            log.info(
                f"Leaving out {(~keep).sum():,} of the {len(keep):,} {on.kind} in {on.name}, "
                "which a training split has."
            )
    return unseen


def _seen(ref: DatasetRef, sets: Sequence[EvalSet], out: Path) -> list[Mask]:
    """One search serves all the sets, and its answer is kept for the next command."""

    def search() -> Mask:
        log.info(f"Looking for the held-out text in {display_path(ref.path)}.")
        return seen_in_training([item for on in sets for item in on.items], ref.open())

    seen = kept_array(out / "seen", [ref.version, *(on.digest for on in sets)], search)
    return np.split(seen, np.cumsum([len(on.items) for on in sets[:-1]], dtype=int))


def check_tokenizers(arms: Sequence[Arm], sets: Sequence[EvalSet]) -> None:
    """A tokenizer that drops text gives every side the same advantage, unless there are several."""
    datasets = {arm.data.name: arm.data.refs[0].open() for arm in arms}
    users = {dataset.tokenizer.identity: name for name, dataset in reversed(datasets.items())}
    for name in users.values():
        tokenizer = Tokenizer.in_folder(datasets[name].tokenizer_path)
        if loss := next(filter(None, map(tokenizer.describe_loss, sets)), None):
            if len(users) > 1:
                raise UsageError(f"The tokenizer of {name} {loss}. Build all with one tokenizer.")
            log.warning(f"The tokenizer {loss}. The differences here are still fair.")


def caveats(arms: Sequence[Arm], sets: Sequence[EvalSet]) -> list[str]:
    """What a reader of the table must know."""
    notes = []
    for arm in arms:
        for source, epochs in arm.epochs.items():
            if epochs > _MOST_EPOCHS:
                name = f"{source} in {arm.data.name}" if len(arm.epochs) > 1 else arm.data.name
                notes.append(
                    f"{name} is so small that it repeats: a run reads it {epochs:.2f} times. "
                    "The result reflects its size as well as its quality."
                )
        if arm.continues:
            notes.append(
                f"{arm.data.name} goes on where --init-from stopped, with the same rows for every "
                "seed. The interval leaves out how much other rows of it would change the result."
            )
        versions = {ref.version for ref in arm.data.refs}
        notes += [
            f"The text of --on {on.name} went through the same recipe as {arm.data.name}, which "
            "favours that dataset. Text that stands for your goal is a better test."
            for on in sets
            if versions.intersection(on.versions)
        ]
    return notes
