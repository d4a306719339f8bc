"""`--extend`: make a run longer, from the last checkpoint before its learning rate fell."""

import itertools
import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from prep.core.errors import UsageError
from prep.core.files import fsync_path, write_atomically
from trainer.config import LENGTH_FLAGS, Settings
from trainer.run import checkpoint
from trainer.run.datasets import DatasetRef
from trainer.run.defaults import check_schedule, length_in_steps
from trainer.run.folder import (
    CHECKPOINTS,
    EARLIER,
    LOSS_PLOT,
    METRICS,
    MODEL,
    RUN,
    translate_write_errors,
)
from trainer.run.record import read_run

log = logging.getLogger(__name__)

EXTENDABLE = ("wsd", "constant")
_MOVING = f"{EARLIER}/.moving"


def needs_extending(out: Path, saved: Settings, given: dict[str, Any]) -> bool:
    """False if the run has the `given` length: the command that extended a run also resumes it."""
    length = {key: given[key] for key in LENGTH_FLAGS if key in given}
    if not length:
        raise UsageError("--extend needs the run's new length: --steps, --tokens or --epochs.")
    if all(getattr(saved, key) == value for key, value in length.items()):
        return False
    if saved.schedule not in EXTENDABLE:
        raise UsageError(
            f"The run in {out} has a {saved.schedule} schedule, in which every step's rate depends "
            "on the length, so it cannot be extended. Start a new run with --init-from, which "
            "goes on in the data too. Runs with --schedule wsd or constant can be extended."
        )
    return True


def longer_settings(
    out: Path, saved: Settings, given: dict[str, Any], datasets: Sequence[DatasetRef]
) -> Settings:
    """`saved` at the length, and with any decay, that is `given`."""
    longer = replace(saved, tokens=given.get("tokens"), epochs=given.get("epochs"))
    steps = given.get("steps") or length_in_steps(longer, datasets)
    if steps <= saved.steps:
        raise UsageError(
            f"--extend needs more than the {saved.steps:,} steps that the run in {out} has, and "
            f"this length is {steps:,}. To resume it, leave out --extend and the length."
        )
    longer = replace(longer, steps=steps, decay=given.get("decay", saved.decay))
    check_schedule(longer)
    return longer


def step_to_extend_from(out: Path, saved: Settings, longer: Settings) -> int:
    """The newest checkpoint that a run planned with `longer` would have written too."""
    stable = min(saved.before_decay or saved.steps, longer.before_decay or longer.steps)
    steps = checkpoint.saved_steps(out)
    usable = [step for step in steps if step <= stable]
    if not usable and (steps or (out / MODEL).is_dir()):
        raise UsageError(
            f"Extending {out} in this way needs a checkpoint from step {stable:,} or before, and "
            "it has none. Restore one, give a shorter --decay, or start a new run with --init-from."
        )
    return max(usable, default=0)


def set_aside_ending(out: Path, step: int) -> None:
    """Move the model and the checkpoints after `step` to a run's folder under `earlier/`.

    They gather in a hidden folder, which gets its name last. After a crash, `restore_ending`
    moves them back.
    """
    later = [checkpoint.folder_for(out, n) for n in checkpoint.saved_steps(out) if n > step]
    # The model goes first: without it, the next command takes the lock and so may restore the rest.
    ending = [path for path in (out / MODEL, out / LOSS_PLOT, *reversed(later)) if path.exists()]
    if not ending:
        return
    name = f"steps-{read_run(out / RUN).settings.steps}"
    names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
    earlier = next(path for each in names if not (path := out / EARLIER / each).exists())
    moving = out / _MOVING
    with translate_write_errors(earlier):
        (moving / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
        for file in RUN, METRICS:
            if (out / file).exists():
                write_atomically(moving / file, (out / file).read_bytes())
        for path in ending:
            path.rename(moving / path.relative_to(out))
        for folder in moving / CHECKPOINTS, moving, out / CHECKPOINTS, out:
            fsync_path(folder)
        moving.rename(earlier)
        fsync_path(earlier.parent)
    log.info(f"The run's earlier ending is kept in {earlier}.")


def restore_ending(out: Path) -> None:
    """Undo a `set_aside_ending` that did not finish, so that the shorter run is whole again."""
    moving = out / _MOVING
    if not moving.exists() or (out / MODEL).exists():  # With the model in place, nothing has moved.
        return
    with translate_write_errors(out):
        for path in *sorted(moving.glob(f"{CHECKPOINTS}/*")), moving / LOSS_PLOT, moving / MODEL:
            if path.exists():
                path.rename(out / path.relative_to(moving))
        shutil.rmtree(moving)
