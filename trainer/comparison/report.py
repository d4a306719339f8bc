"""A comparison's results, and its picture."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from prep.core.printable import one_line
from prep.core.ragged import Mask
from trainer.comparison.interval import difference
from trainer.comparison.plan import Arm
from trainer.comparison.trial import Trial, curve_sample
from trainer.evaluation.items import EvalSet
from trainer.evaluation.scoring import Scores, summarize
from trainer.evaluation.table import Result
from trainer.run.folder import translate_write_errors

if TYPE_CHECKING:
    from matplotlib.axes import Axes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """The finished trials, on one evaluation set."""

    arms: Sequence[Arm]
    seeds: Sequence[int]
    on: EvalSet
    unseen: Mask  # The items that count.

    def results(self) -> Iterator[Result]:
        sizes, first = self.on.sizes[self.unseen], self._scores(self.arms[0])
        for number, arm in enumerate(self.arms):
            scores = self._scores(arm)
            found = difference(first["bits"], scores["bits"], sizes) if number else None
            yield {
                "dataset": arm.data.name,
                "on": self.on.name,
                **summarize(scores, sizes, self.on),
                "difference": found and found.mean,
                "interval": found and found.interval,
                "verdict": found and found.verdict,
                "by_seed": (scores["bits"].sum(1) / sizes.sum()).tolist(),
                "version": arm.data.named.version,
                "tokens": arm.tokens,
                "epochs": max(arm.epochs.values()),
                "runs": [str(Trial(arm, seed).folder) for seed in self.seeds],
            }

    def curve(self, arm: Arm) -> dict[int, list[float]]:
        """By the tokens trained on, each seed's bits a byte on the sample."""
        sample = curve_sample(self.on)
        keep = self.unseen[sample]
        curves = [Trial(arm, seed).curve(self.on) for seed in self.seeds]
        size = self.on.sizes[sample][keep].sum()
        return {
            step * arm.tokens_per_step: [curve[step]["bits"][keep].sum() / size for curve in curves]
            for step in sorted(curves[0])
            if size and all(step in curve for curve in curves)
        }

    def _scores(self, arm: Arm) -> Scores:
        """(seeds, items)."""
        by_seed = np.array([Trial(arm, seed).scores(self.on) for seed in self.seeds])
        return by_seed[:, self.unseen]


def draw(outcomes: Sequence[Outcome], path: Path) -> None:
    """A row for each set: the curves, and beside them the differences, which they often hide."""
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        log.info(f"matplotlib is not installed, so there is no {path.name}.")
        return
    with rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The font may lack a letter of a name.
        figure = Figure(figsize=(11, 4 * len(outcomes)), layout="constrained")
        rows = figure.subplots(len(outcomes), 2, squeeze=False, width_ratios=[3, 2])
        for outcome, (left, right) in zip(outcomes, rows, strict=True):
            _draw_curves(left, outcome)
            _draw_differences(right, list(outcome.results()))
        with translate_write_errors(path):
            figure.savefig(path, dpi=120)


def _draw_curves(axes: "Axes", outcome: Outcome) -> None:
    from matplotlib.ticker import EngFormatter

    for number, arm in enumerate(outcome.arms):
        curve, color = outcome.curve(arm), f"C{number}"
        tokens, bits = list(curve), np.reshape(list(curve.values()), (-1, len(outcome.seeds)))
        axes.plot(tokens, bits.mean(1), color=color, marker="o", markersize=4, linewidth=1.2)
        axes.fill_between(tokens, bits.min(1), bits.max(1), color=color, alpha=0.2, linewidth=0)
    # Given by hand, since matplotlib hides a label that starts with _.
    axes.legend(axes.lines, [one_line(arm.data.name) for arm in outcome.arms])
    sampled = "a sample of " if curve_sample(outcome.on).step > 1 else ""
    axes.set_title(f"On {sampled}{one_line(outcome.on.name)}", loc="left")
    axes.set_xlabel("tokens trained on")
    axes.set_ylabel(f"bits a byte: mean and range of {len(outcome.seeds)} seeds")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)


def _draw_differences(axes: "Axes", results: Sequence[Result]) -> None:
    axes.axvline(0, color="C0", linewidth=1.2)
    backing = {"facecolor": "white", "linewidth": 0}
    for number, result in enumerate(results[1:], 1):
        mean, margin = result["difference"], result["interval"][1] - result["difference"]
        axes.errorbar(mean, number, xerr=margin, color=f"C{number}", marker="o", capsize=4)
        label = f"{one_line(result['dataset'])}: {result['verdict']}"
        axes.text(0.02, number - 0.12, label, transform=axes.get_yaxis_transform(), bbox=backing)
    reach = 1.15 * max(abs(end) for result in results[1:] for end in result["interval"]) or 1
    axes.set(xlim=(-reach, reach), ylim=(len(results) - 0.4, 0.4), yticks=[])
    axes.locator_params("x", nbins=6)
    axes.set_title(f"Against {one_line(results[0]['dataset'])}", loc="left")
    axes.set_xlabel("final difference and its 95% interval (left is better)")
    axes.grid(alpha=0.3)
