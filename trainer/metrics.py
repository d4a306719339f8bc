"""Where each step's figures go: `metrics.jsonl`, TensorBoard, the progress line and a picture."""

import json
import logging
import math
import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from trainer.files import write_text, writing
from trainer.run import METRICS

log = logging.getLogger(__name__)

Figures = dict[str, Any]


def read_metrics(out: Path) -> list[Figures]:
    """Every whole line. A crash can tear the last one."""
    if not (out / METRICS).exists():
        return []
    lines = []
    for line in (out / METRICS).read_bytes().splitlines():
        try:
            lines.append(json.loads(line))
        except ValueError:
            continue
    return lines


class Recorder:
    def __init__(self, out: Path, step: int, steps: int) -> None:
        # Steps after the checkpoint are about to be taken again.
        kept = (line for line in read_metrics(out) if line["step"] <= step)
        write_text(out / METRICS, "".join(json.dumps(line) + "\n" for line in kept))
        self.path = out / METRICS
        self.file = self.path.open("ab", buffering=0)
        self.board = _tensorboard(out / "tensorboard", step)
        self.steps = steps
        self.live = sys.stderr.isatty()
        self.first: tuple[int, float] | None = None
        self.shown = -math.inf

    def record(self, figures: Figures) -> None:
        with writing(self.path):
            self.file.write(json.dumps(figures).encode() + b"\n")
        if self.board:
            for name, value in figures.items():
                if name != "step" and value is not None:
                    self.board.add_scalar(name, value, figures["step"])
        now = time.monotonic()
        # The first step may compile the model, so the pace is measured from its end.
        first_step, began = self.first = self.first or (figures["step"], now)
        if "val_loss" in figures or now - self.shown > (0.2 if self.live else 10):
            self.shown = now
            self._show(figures, (now - began) / max(1, figures["step"] - first_step))

    def flush(self) -> None:
        with writing(self.path):
            os.fsync(self.file.fileno())
        if self.board:
            self.board.flush()

    def close(self) -> None:
        self.file.close()
        if self.board:
            self.board.close()
        if self.live:
            sys.stderr.write("\x1b[K")

    def _show(self, figures: Figures, pace: float) -> None:
        step, norm = figures["step"], figures["grad_norm"]
        parts = [
            f"step {step}/{self.steps}",
            f"loss {figures['loss']:.4f}",
            f"lr {figures['lr']:.1e}",
            "overflow" if norm is None else f"norm {norm:.2f}",
            f"{figures['tokens_per_s']:,.0f} tok/s",
            f"data {figures['data_wait']:.1%}",
            *([f"mfu {figures['mfu']:.0%}"] if "mfu" in figures else []),
            *([f"{timedelta(seconds=round(pace * (self.steps - step)))} left"] if pace else []),
        ]
        line = "  ".join(parts)
        if self.live:
            line = line[: (os.get_terminal_size(sys.stderr.fileno()).columns or 120) - 1]
        lines = [line]
        if "val_loss" in figures:
            lines += [f"step {step}/{self.steps}  {describe_validation(figures)}"]
        if self.live:
            # The cursor stays at the start of the line, for whatever is written next.
            sys.stderr.write("".join(f"\x1b[K{kept}\n" for kept in lines[1:]) + f"\x1b[K{line}\r")
        else:
            sys.stderr.write("".join(f"{each}\n" for each in lines))
        sys.stderr.flush()


def describe_validation(figures: Figures) -> str:
    return (
        f"val loss {figures['val_loss']:.4f}  perplexity {figures['val_perplexity']:.4g}  "
        f"bits/byte {figures['val_bits_per_byte']:.3f}  accuracy {figures['val_accuracy']:.1%}"
    )


def draw_losses(lines: list[Figures], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        log.info(f"matplotlib is not installed, so there is no {path.name}.")
        return
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss", title=path.parent.name)
    for key, label, style in (("loss", "train", "-"), ("val_loss", "validation", "o-")):
        if points := [(line["step"], line[key]) for line in lines if key in line]:
            axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1, markersize=4)
            axes.legend(loc="upper right")
    axes.grid(alpha=0.3)
    with writing(path):
        figure.savefig(path, dpi=120)


def _tensorboard(folder: Path, step: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        log.info(f"tensorboard is not installed, so figures go only to {METRICS}.")
        return None
    return SummaryWriter(str(folder), purge_step=step + 1)
