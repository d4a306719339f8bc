"""Each step's metrics go to `metrics.jsonl`, TensorBoard and the progress line."""

import json
import logging
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from prep.core.printable import one_line
from prep.dataset import Batches
from trainer.run.folder import METRICS, translate_write_errors, write_text
from trainer.run.record import Run
from trainer.run.stages import describe_stage, rows_read

log = logging.getLogger(__name__)

Metrics = dict[str, Any]

EVALUATION_FAILED = "evaluation_failed"


def read_metrics(out: Path) -> list[Metrics]:
    """Every whole line. A crash can leave the last one cut short."""
    if not (out / METRICS).exists():
        return []
    lines = []
    for line in (out / METRICS).read_bytes().splitlines():
        try:
            lines.append(json.loads(line))
        except ValueError:
            continue
    return lines


def lacks_evaluation(out: Path) -> bool:
    """Whether the last step's evaluation could not read its data."""
    return any(EVALUATION_FAILED in line for line in read_metrics(out)[-1:])


def add_evaluation(out: Path, evaluation: Metrics) -> None:
    """Put an evaluation in the last line, in place of the note that it failed."""
    *lines, last = read_metrics(out)
    del last[EVALUATION_FAILED]
    _write_all(out, [*lines, last | evaluation])


def _write_all(out: Path, lines: Iterable[Metrics]) -> None:
    write_text(out / METRICS, "".join(json.dumps(line) + "\n" for line in lines))


class MetricsWriter:
    def __init__(self, out: Path, run: Run, step: int, batches: Batches) -> None:
        # Steps after the checkpoint are about to be taken again.
        _write_all(out, (line for line in read_metrics(out) if line["step"] <= step))
        self.path = out / METRICS
        self.file = self.path.open("ab", buffering=0)
        self.tensorboard = _open_tensorboard(out / "tensorboard", step)
        self.run, self.steps = run, run.settings.steps
        self.names, self.names_in_batches = run.source_names, run.stages[-1].names
        self.rows_read = rows_read(run, step) if self.names else Counter()
        self.batches = batches.at(0)  # A copy, since the thread that reads ahead moves its cache.
        self.on_terminal = sys.stderr.isatty()
        self.first_step_end: tuple[int, float] | None = None
        self.last_shown = -math.inf

    def write(self, metrics: Metrics) -> None:
        """Call it once for each step, in order."""
        metrics = metrics | self._enter_stage(metrics["step"]) | self._count_tokens(metrics["step"])
        with translate_write_errors(self.path):
            self.file.write(json.dumps(metrics).encode() + b"\n")
        if self.tensorboard:
            for name, value in metrics.items():
                if name != "step" and value is not None:
                    self.tensorboard.add_scalar(name, value, metrics["step"])
        now = time.monotonic()
        # The first step may compile the model, so the time left is measured from its end.
        first_step, began = self.first_step_end = self.first_step_end or (metrics["step"], now)
        if _was_evaluated(metrics) or now - self.last_shown > (0.2 if self.on_terminal else 10):
            self.last_shown = now
            self._show_progress(metrics, (now - began) / max(1, metrics["step"] - first_step))

    def flush(self) -> None:
        with translate_write_errors(self.path):
            os.fsync(self.file.fileno())
        if self.tensorboard:
            self.tensorboard.flush()

    def close(self) -> None:
        self.file.close()
        if self.tensorboard:
            self.tensorboard.close()
        if self.on_terminal:
            sys.stderr.write("\x1b[K")

    def _enter_stage(self, step: int) -> Metrics:
        """The stage's number, if there are several. Its first step is announced."""
        number = self.run.stage_number(step)
        if number and step == self.run.stages[number].first_step:
            text = f"Stage {number + 1}, {describe_stage(self.run, number)}"
            log.info(text)
            if self.tensorboard:  # It renders Markdown, and an indented line as it is.
                self.tensorboard.add_text("stages", f"    {one_line(text)}", step)
        return {"stage": number + 1} if len(self.run.stages) > 1 else {}

    def _count_tokens(self, step: int) -> Metrics:
        if not self.names:
            return {}
        counts = np.bincount(self.batches.samples(step - 1)[0]).tolist()
        self.rows_read.update(dict(zip(self.names_in_batches, counts, strict=False)))
        seq_len = self.run.settings.seq_len
        return {f"tokens/{name}": self.rows_read[name] * seq_len for name in self.names}

    def _show_progress(self, metrics: Metrics, step_seconds: float) -> None:
        step, norm = metrics["step"], metrics["grad_norm"]
        parts = [
            f"step {step}/{self.steps}",
            f"loss {metrics['loss']:.4f}",
            f"lr {metrics['lr']:.1e}",
            "overflow" if norm is None else f"norm {norm:.2f}",
            f"{metrics['tokens_per_s']:,.0f} tok/s",
            f"data {metrics['data_wait']:.1%}",
        ]
        if "mfu" in metrics:
            parts.append(f"mfu {metrics['mfu']:.0%}")
        if step_seconds:
            parts.append(f"{timedelta(seconds=round(step_seconds * (self.steps - step)))} left")
        line = "  ".join(parts)
        if self.on_terminal:
            line = line[: (os.get_terminal_size(sys.stderr.fileno()).columns or 120) - 1]
        lines = [line]
        if "val_loss" in metrics:
            lines += [f"step {step}/{self.steps}  {describe_validation(metrics)}"]
        if _was_evaluated(metrics):
            lines += describe_sources(metrics)
        if self.on_terminal:
            # The cursor stays at the start of the line, for whatever is written next.
            sys.stderr.write("".join(f"\x1b[K{kept}\n" for kept in lines[1:]) + f"\x1b[K{line}\r")
        else:
            sys.stderr.write("".join(f"{each}\n" for each in lines))
        sys.stderr.flush()


def _was_evaluated(metrics: Metrics) -> bool:
    return any(key.startswith("val_loss") for key in metrics)


def describe_validation(metrics: Metrics) -> str:
    return (
        f"val loss {metrics['val_loss']:.4f}  perplexity {metrics['val_perplexity']:.4g}  "
        f"bits/byte {metrics['val_bits_per_byte']:.3f}  accuracy {metrics['val_accuracy']:.1%}"
    )


def describe_sources(metrics: Metrics) -> list[str]:
    """A line for each source that has metrics of its own."""
    names = [key.removeprefix("tokens/") for key in metrics if key.startswith("tokens/")]
    width = max((len(one_line(name)) for name in names), default=0)
    lines = []
    for name in names:
        line = f"  {one_line(name):<{width}}  {metrics[f'tokens/{name}']:>15,} tokens"
        loss = metrics.get(f"val_loss/{name}")
        lines.append(line if loss is None else f"{line}  val loss {loss:.4f}")
    return lines


def _open_tensorboard(folder: Path, step: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        log.info(f"tensorboard is not installed, so metrics go only to {METRICS}.")
        return None
    return SummaryWriter(str(folder), purge_step=step + 1)
