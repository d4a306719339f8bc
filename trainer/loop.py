"""The training loop: take a step, and evaluate, record and save when each is due.

On a GPU a step is only queued. Its metrics are read after the next step has been queued, so that
the GPU always has work. The loop waits for a step only when it evaluates or saves after it.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from prep.core.errors import DataError, ShardmillError
from trainer import hardware
from trainer.data import Tensors
from trainer.learner import Learner
from trainer.run import checkpoint
from trainer.run.metrics import EVALUATION_FAILED, Metrics, MetricsWriter
from trainer.run.record import Run
from trainer.validation import Validation


class Step:
    """Trains on the next batch of `feed`. On a GPU, that work goes on after this returns."""

    def __init__(self, number: int, feed: Iterator[Tensors], learner: Learner) -> None:
        self.number, self.learner = number, learner
        self.began = hardware.Timestamp(learner.compute.device)
        batch = next(feed)
        self.waited = time.perf_counter() - self.began.host_time
        self.pending = learner.step(number, batch)

    def metrics(self) -> Metrics:
        """Waits for this step, and for none that was queued after it."""
        learner, settings = self.learner, self.learner.settings
        tokens = settings.global_batch * settings.seq_len
        seconds = self.pending.ended.seconds_since(self.began)
        metrics: Metrics = {
            "step": self.number,
            **vars(self.pending.result()),
            "tokens": self.number * tokens,
            "tokens_per_s": tokens / seconds,
            "data_wait": min(self.waited / seconds, 1.0),  # A wait may overlap the step before.
        }
        if peak := hardware.peak_flops(hardware.device_name(learner.compute.device)):
            flops = hardware.flops_per_token(learner.model, settings.seq_len) * tokens
            metrics["mfu"] = flops / learner.world.size / seconds / peak
        return metrics


@dataclass
class Loop:
    run: Run
    learner: Learner
    validation: Validation
    writer: MetricsWriter | None  # Only rank 0 writes.
    checkpoints: checkpoint.Writer
    step: int  # The last one that was taken.
    _saved: int = field(init=False)  # The step of the newest checkpoint.
    _unrecorded: Step | None = None

    def __post_init__(self) -> None:
        self._saved = self.step

    def train_until(self, last: int, feed: Iterator[Tensors], signals: Sequence[int]) -> int:
        """Take steps until `last` or a signal, and save the run. Returns that signal, or 0."""
        caught = 0
        try:
            while self.step < last and not caught:
                self._take_step(feed)
                caught = self._agree_on(signals)
                if self.validation and self.run.evaluates_after(self.step):
                    self._evaluate()
                if caught or self.step == last or self.run.saves_after(self.step):
                    self._save()
        except _DataUnavailable as unavailable:
            self._save()
            caught = self._agree_on(signals)
            # A signal interrupts any download in progress, and that is no failure.
            if self.step == self.run.settings.steps or not caught:
                self.checkpoints.wait()
                raise unavailable.explained(self.step) from None
        self.checkpoints.wait()
        return caught

    def _take_step(self, feed: Iterator[Tensors]) -> None:
        try:
            queued = Step(self.step + 1, feed, self.learner)
        except ShardmillError as error:
            raise _DataUnavailable(error) from error
        self._record()
        self.step, self._unrecorded = queued.number, queued
        self.checkpoints.raise_if_failed()

    def _evaluate(self) -> None:
        assert self._unrecorded
        self._check_finite(self._unrecorded.metrics())
        try:
            evaluation = self.validation(self.step)
        except ShardmillError as error:
            self._record({EVALUATION_FAILED: True})
            raise _DataUnavailable(error) from error
        self._record(evaluation)

    def _save(self) -> None:
        self._record()  # First, so that no checkpoint follows a loss that is not finite.
        if self.writer and self.step > self._saved:
            self.writer.flush()
            self.checkpoints.save(self.step)
        self._saved = self.step

    def _record(self, evaluation: Metrics | None = None) -> None:
        """Wait for the step whose metrics are still to be written, if any, and write them."""
        step, self._unrecorded = self._unrecorded, None
        if step:
            metrics = step.metrics() | (evaluation or {})
            self._check_finite(metrics)
            if self.writer:
                self.writer.write(metrics)

    def _agree_on(self, signals: Sequence[int]) -> int:
        """A signal that any rank has caught, or 0. All ranks must stop after the same step."""
        return self.learner.world.all_reduce_max(max(signals, default=0))

    def _check_finite(self, metrics: Metrics) -> None:
        for name in ("loss", "grad_norm", "val_loss"):
            if math.isfinite(metrics.get(name) or 0):
                continue
            self.checkpoints.wait()
            step, out = metrics["step"], self.checkpoints.out
            saved = checkpoint.saved_steps(out)
            kept = checkpoint.folder_for(out, saved[-1]) if saved else None
            raise DataError(
                f"{name} is {metrics[name]} at step {step}, so the run stops. "
                + (f"The last good checkpoint is {kept}.\n" if kept else "It has no checkpoint.\n")
                + f"`python -m trainer.show {out} --step {step}` lists that step's documents. "
                "A lower --lr often helps."
            )


class _DataUnavailable(Exception):
    """Reading a batch failed. The weights are sound, so the run is saved before it stops."""

    def __init__(self, error: ShardmillError) -> None:
        self.error = error

    def explained(self, step: int) -> ShardmillError:
        kept = f"\nThe run is saved after step {step:,}, and the same command resumes it."
        stopped = ShardmillError(f"{self.error}{kept if step else ''}")
        stopped.exit_code = self.error.exit_code
        return stopped
