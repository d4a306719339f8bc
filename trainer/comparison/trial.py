"""One run of a comparison: an ordinary run of the trainer, and then its scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from trainer.comparison.arrays import kept_array, read_array
from trainer.comparison.plan import Arm
from trainer.config import Options
from trainer.distributed import World
from trainer.evaluation.items import EvalSet
from trainer.evaluation.models import open_model
from trainer.evaluation.scoring import Scores, score
from trainer.hardware import select_device
from trainer.run import checkpoint
from trainer.run.folder import MODEL
from trainer.train import run_to_end

CURVE_POINTS = 5
_CURVE_BYTES = 2**16
_VALIDATION_ROWS = 32


def curve_sample(on: EvalSet) -> slice:
    """The items that the checkpoints are scored on. The final model is scored on all."""
    return slice(None, None, math.ceil(on.sizes.sum() / _CURVE_BYTES))


@dataclass(frozen=True)
class Trial:
    arm: Arm
    seed: int

    def __str__(self) -> str:
        return f"{self.arm.data.name}, seed {self.seed}"

    @property
    def folder(self) -> Path:
        return self.arm.folder / f"seed-{self.seed}"

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    @property
    def is_trained(self) -> bool:
        return (self.folder / MODEL).is_dir()

    def scores(self, on: EvalSet, step: int | None = None) -> Scores | None:
        """Those of the final model, or of a checkpoint. None until they have been made."""
        return read_array(self.folder / "scores", [on.digest, step or self.arm.settings.steps])

    def curve(self, on: EvalSet) -> dict[int, Scores]:
        """By step, the scores of the items in `curve_sample`."""
        steps = self.arm.settings.steps
        found = {step: self.scores(on, step) for step in checkpoint.saved_steps(self.folder)}
        curve = {step: scores for step, scores in found.items() if scores is not None}
        final = self.scores(on)
        return curve if final is None else curve | {steps: final[curve_sample(on)]}

    def run(self, options: Options, sets: Sequence[EvalSet]) -> int:
        """Do whatever is left to do. Returns an exit code."""
        if not self.is_trained:
            flags = self.arm.flags | {"seed": self.seed}
            if code := run_to_end(flags, self._trainer_options(options), World()):
                return code
        # The final scores come last, since they mark the trial as done.
        for step in sorted({*checkpoint.saved_steps(self.folder), self.arm.settings.steps}):
            self._score(step, sets, select_device(options.device))
        return 0

    def _score(self, step: int, sets: Sequence[EvalSet], device: torch.device) -> None:
        folder, final = checkpoint.folder_for(self.folder, step), step == self.arm.settings.steps
        (folder / checkpoint.OPTIMIZER).unlink(missing_ok=True)  # Two thirds of its size.
        model = open_model(str(self.folder if final else folder), device)
        for on in sets:
            items = on.items if final else on.items[curve_sample(on)]
            kept_array(self.folder / "scores", [on.digest, step], partial(score, model, items))

    def _trainer_options(self, options: Options) -> Options:
        """Every checkpoint is kept, as a point of the curve.

        Each dataset's own validation loss says nothing about the others, so it gets little time.
        """
        steps = self.arm.settings.steps
        return replace(
            options,
            shards=[self.arm.data.location],
            out=self.folder,
            checkpoint_every=options.checkpoint_every or math.ceil(steps / CURVE_POINTS),
            keep=steps,
            eval_every=options.eval_every or steps,
            eval_rows=options.eval_rows or _VALIDATION_ROWS,
        )
