"""`loss.png`: the losses and, for a mix, the tokens seen of each source, with the stages marked."""

import logging
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prep.core.printable import one_line
from trainer.run.folder import translate_write_errors
from trainer.run.metrics import Metrics
from trainer.run.record import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)


def draw_losses(run: Run, lines: list[Metrics], path: Path) -> None:
    try:
        figure = loss_figure(run, lines)
    except ImportError:
        log.info(f"matplotlib is not installed, so there is no {path.name}.")
        return
    with translate_write_errors(path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The font may lack a letter of a name.
        figure.savefig(path, dpi=120)


def loss_figure(run: Run, lines: list[Metrics]) -> "Figure":
    from matplotlib.figure import Figure

    names = run.source_names
    figure = Figure(figsize=(8, 7 if names else 4.5), layout="constrained")
    heights = [2, 1] if names else [1]
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    losses, bottom = panels[0], panels[-1]
    losses.set_ylabel("loss")
    bottom.set_xlabel("step")

    _plot(losses, lines, "loss", "train", color="silver" if names else "C0")
    _plot(losses, lines, "val_loss", "validation", marker="o", color="black" if names else "C1")
    for number, name in enumerate(names):
        color = f"C{number}"
        _plot(losses, lines, f"val_loss/{name}", f"validation: {name}", marker="o", color=color)
        _plot(bottom, lines, f"tokens/{name}", name, color=color)
        bottom.set_ylabel("tokens seen")

    for axes, corner in zip(panels, ("upper right", "upper left"), strict=False):
        if axes.lines:
            # Given by hand, since matplotlib hides a label that starts with _, and reads $ as math.
            legend = axes.legend(axes.lines, [each.get_label() for each in axes.lines], loc=corner)
            for text in legend.get_texts():
                text.set_parse_math(False)
        axes.grid(alpha=0.3)
        for stage in run.stages[1:]:
            axes.axvline(stage.first_step, color="gray", linestyle="--", linewidth=1)
    for number, stage in enumerate(run.stages[1:], 2):
        above = losses.get_xaxis_transform()
        losses.text(stage.first_step, 1.01, f"stage {number}", transform=above, ha="center")
    return figure


def _plot(axes: "Axes", lines: list[Metrics], key: str, label: str, **style: Any) -> None:
    if points := [(line["step"], line[key]) for line in lines if key in line]:
        steps, values = zip(*points, strict=True)
        axes.plot(steps, values, label=one_line(label), linewidth=1, markersize=4, **style)
