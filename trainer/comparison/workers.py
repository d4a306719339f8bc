"""Runs the trials, each in a process of its own and on a GPU of its own, and shows the progress."""

import logging
import multiprocessing
import os
import statistics
import sys
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from multiprocessing.context import ForkServerContext, SpawnContext
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
from tqdm import tqdm

from prep.core.cpus import usable_cpus
from prep.core.errors import ShardmillError, TryLater, UsageError
from trainer.cli import deferred_signals, run_command
from trainer.comparison.trial import CURVE_POINTS, Trial, curve_sample
from trainer.config import Options
from trainer.evaluation.items import EvalSet
from trainer.run import checkpoint
from trainer.run.folder import translate_write_errors
from trainer.run.metrics import read_metrics

log = logging.getLogger(__name__)

_PRELOADED = [__name__, "torch._dynamo", "torch.utils.tensorboard", "matplotlib.figure"]
_POLL_SECONDS = 1.0
_STEPS_TO_TIME = 10


def count_jobs(device: torch.device, jobs: int | None) -> int:
    """How many trials run at one time. `jobs` is the flag."""
    if device.type == "cpu":  # A small model gains little from more than two threads.
        return jobs or max(1, usable_cpus() // 2)
    gpus = torch.cuda.device_count()
    if jobs and jobs > gpus:
        raise UsageError(f"Each run needs a GPU, and torch sees {gpus}. Lower --jobs.")
    return jobs or gpus


def run_trials(
    trials: Sequence[Trial], options: Options, sets: Sequence[EvalSet], jobs: int
) -> int:
    """Returns the signal that stopped them, or 0 once all are done."""
    context = _process_context(options)
    jobs, waiting = min(jobs, len(trials)), list(trials)
    threads = max(1, min(usable_cpus(), torch.get_num_threads()) // jobs)
    running: dict[int, tuple[Trial, BaseProcess]] = {}  # By slot, which is the GPU's number.
    progress = _Progress(trials, sets, jobs)
    with deferred_signals() as signals:
        try:
            while (waiting or running) and not signals:
                for slot in range(jobs):
                    if waiting and slot not in running:
                        trial = waiting.pop(0)
                        _empty_log(trial)
                        work = trial, options, sets, slot, threads
                        process = context.Process(target=_work, args=work)
                        process.start()
                        progress.started(trial)
                        running[slot] = trial, process
                wait([process.sentinel for _, process in running.values()], _POLL_SECONDS)
                progress.update([trial for trial, _ in running.values()])
                for slot, (trial, worker) in list(running.items()):
                    if worker.exitcode is not None and not signals:
                        del running[slot]
                        _raise_if_failed(trial, worker.exitcode)
                        progress.finished(trial)
        finally:
            for _, worker in running.values():
                worker.terminate()  # The trainer saves a checkpoint.
            for _, worker in running.values():
                worker.join()
            progress.close()
    return max(signals, default=0)


def _process_context(options: Options) -> SpawnContext | ForkServerContext:
    """Forking saves seconds for each run, but is not safe with CUDA or on macOS."""
    if options.device != "cpu" or sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


def _empty_log(trial: Trial) -> None:
    with translate_write_errors(trial.log):
        trial.log.parent.mkdir(parents=True, exist_ok=True)
        trial.log.write_bytes(b"")


def _work(trial: Trial, options: Options, sets: Sequence[EvalSet], slot: int, threads: int) -> None:
    os.environ["LOCAL_RANK"] = str(slot)  # The trainer takes that GPU, as it does under torchrun.
    torch.set_num_threads(threads)
    with trial.log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    sys.exit(run_command(lambda: trial.run(options, sets)))


def _exit_with_parent() -> None:
    """After `kill -9`, an orphan would hold its GPU and its folder against the next command."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _raise_if_failed(trial: Trial, code: int) -> None:
    if not code:
        return
    _, found, message = f"\n{trial.log.read_text(errors='replace')}".rpartition("\nerror: ")
    cause = f"It was ended by signal {-code}." if code < 0 else f"It exited with code {code}."
    kinds = {kind.exit_code: kind for kind in (UsageError, TryLater)}
    raise kinds.get(code, ShardmillError)(
        f"The run of {trial} failed. {message.strip() if found else cause}\n"
        f"Its output is in {trial.log}. The runs' checkpoints are kept."
    )


class _Progress:
    """Follows the runs' metrics. A terminal gets a bar, and a log a line for each run."""

    def __init__(self, trials: Sequence[Trial], sets: Sequence[EvalSet], jobs: int) -> None:
        self.sets, self.jobs, self.left = sets, jobs, list(trials)
        self.speed = 0.0  # Of `_work_left`, in a second. 0 until it has been measured.
        self.starts: dict[Path, tuple[float, float]] = {}  # The time, and the work left then.
        self.steps = {trial.folder: self._steps_saved(trial) for trial in trials}
        self.first_steps = dict(self.steps)
        self.bar = tqdm(
            total=sum(trial.arm.settings.steps for trial in trials),
            initial=sum(self.steps.values()),
            unit="step",
            smoothing=0.1,
            leave=False,
            disable=None,
        )

    def started(self, trial: Trial) -> None:
        self.starts[trial.folder] = time.monotonic(), self._work_left(trial)

    def update(self, running: Sequence[Trial]) -> None:
        for trial in running:
            lines = read_metrics(trial.folder)
            if (new := len(lines) - self.steps[trial.folder]) > 0:
                self.steps[trial.folder] += new
                self.bar.update(new)
            timed = lines[self.first_steps[trial.folder] :]
            if not self.speed and len(timed) >= _STEPS_TO_TIME:
                self.speed = statistics.median(line["tokens_per_s"] for line in timed)
                self._say(f"At {self.speed:,.0f} tokens a second, expect {self._time_left()}.")

    def finished(self, trial: Trial) -> None:
        self.left.remove(trial)
        began, work = self.starts[trial.folder]
        if self.first_steps[trial.folder] == 0:  # A whole run says more than ten steps did.
            self.speed = work / (time.monotonic() - began)
        done, total = len(self.steps) - len(self.left), len(self.steps)
        rest = f" Expect {self._time_left()} more." if self.left and self.speed else ""
        self._say(f"Finished {trial} ({done} of {total}).{rest}")

    def close(self) -> None:
        self.bar.close()

    def _say(self, text: str) -> None:
        with self.bar.external_write_mode(sys.stderr):
            log.info(text)

    def _time_left(self) -> str:
        clocks = [0.0] * self.jobs
        for trial in self.left:
            clocks[clocks.index(min(clocks))] += self._work_left(trial) / self.speed
        minutes = max(clocks) / 60
        if minutes < 1.5:
            return "about a minute" if minutes > 0.75 else "less than a minute"
        return f"about {minutes:.0f} minutes" if minutes < 90 else f"about {minutes / 60:.1f} hours"

    def _work_left(self, trial: Trial) -> float:
        """In tokens to train on. Scoring one takes about a third of that work."""
        steps = trial.arm.settings.steps - self.steps[trial.folder]
        return steps * trial.arm.tokens_per_step + self._tokens_scored(trial) / 3

    def _tokens_scored(self, trial: Trial) -> float:
        split, characters = trial.arm.data.refs[0].open()["train"], 0
        for on in self.sets:
            items = [*on.items, *list(on.items[curve_sample(on)]) * (CURVE_POINTS - 1)]
            characters += sum(len(item.prompt + each) for item in items for each in item.choices)
        return characters * split.tokens / split.text_bytes

    @staticmethod
    def _steps_saved(trial: Trial) -> int:
        if trial.is_trained:
            return trial.arm.settings.steps
        return max(checkpoint.saved_steps(trial.folder), default=0)
