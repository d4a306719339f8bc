"""A histogram of each score before [select], with the cut-off and documents from either side."""

import contextlib
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.core.errors import ShardmillError
from prep.core.ragged import Mask
from prep.dataset import Dataset, Split
from prep.dataset.columns import column_types
from prep.dataset.manifest import Manifest, SplitInfo
from prep.report.columns import COUNTED_TYPES, is_known, sample_column
from prep.report.page.cut_chart import CutChart, Limit, cut_chart
from prep.report.page.quoting import Quote, Side, beside, nearest
from prep.report.passages import read_document
from prep.report.quotable import Quoting
from prep.report.stored import open_beside
from prep.report.tables import number
from prep.select.decisions import read_shard_table
from prep.select.drop_log import Cutoff, DropLog

_MOST_DOCUMENTS = 1_000_000
_BY_VALUE = ("select.where", "select.top")  # The budget drops at random, and so is not drawn.
_EQUAL_IS_ABOVE = {">=": True, "<": True, ">": False, "<=": False}
_WITHOUT_CUTOFF = {"Lower scores": (10, 50), "Higher scores": (90, 99)}  # The percentiles to quote.

_Quoter = Callable[..., Quote]


@dataclass(frozen=True)
class Score:
    name: str
    conditions: list[str]  # Those that [select] puts on it.
    chart: CutChart
    sides: list[Side]
    nulls: float  # Their share.
    estimated: bool
    only_kept: bool  # Whether the documents that [select] dropped are no longer at hand.


@dataclass(frozen=True)
class _Candidates:
    """The training documents that [select] chose from."""

    split: Split
    decisions: Sequence[str | None]  # The table of each shard.
    only_kept: bool


def describe_scores(dataset: Dataset, log: DropLog, quoting: Quoting) -> list[Score]:
    """Also any other column of numbers that [select] has a condition on."""
    train, stage = dataset["train"], log.stage("select")
    was_selected = any(dataset.manifest.records.dropped.get(reason) for reason in _BY_VALUE)
    kept = candidates = _Candidates(train, [None] * len(train.shards), was_selected)
    if stage:
        its = [
            pair
            for pair in zip(stage.inputs, stage.shards, strict=True)
            if pair[1].split == "train"
        ]
        manifest = replace(dataset.manifest, splits={"train": SplitInfo.of([s for s, _ in its])})
        # Parsing checks that every file lies inside the folder.
        manifest = Manifest.parse(manifest.to_bytes(), dataset.path)
        before = open_beside(dataset.store, manifest, dataset)["train"]
        candidates = _Candidates(before, [logged.decisions for _, logged in its], only_kept=False)
    cut = {cutoff.column for cutoff in log.cutoffs}
    scores = []
    for name, type in column_types(train.shards).items():
        # A copy has no log, and a pool's scores are not the recipe's, so any fractions may be one.
        is_score = name in log.scores or name in cut or type.startswith("float")
        if is_score and type not in (*COUNTED_TYPES, "timestamp"):
            cutoffs = [cutoff for cutoff in log.cutoffs if cutoff.column == name]
            try:
                scores.append(_describe(candidates, name, cutoffs, quoting))
            except (ShardmillError, OSError):  # gc keeps them only for the last build.
                scores.append(_describe(kept, name, cutoffs, quoting))
    return sorted(filter(None, scores), key=lambda score: not score.conditions)


def _describe(
    candidates: _Candidates, name: str, cutoffs: list[Cutoff], quoting: Quoting
) -> Score | None:
    split, parts, sampled = candidates.split, [], 0
    for shard, rows, column in sample_column(split, name, _MOST_DOCUMENTS):
        table = read_shard_table(split.dataset.store, candidates.decisions[shard])
        dropped = np.isin(rows, table.rows["document"][table.has_reason(_BY_VALUE)])
        known, sampled = is_known(column), sampled + len(rows)
        parts.append(
            [part[known] for part in (split.first_documents[shard] + rows, column.values, dropped)]
        )
    documents, values, dropped = map(np.concatenate, zip(*parts, strict=True))
    if not len(values):
        return None
    values = values.astype(np.float64)
    # The quotes are for the first, which is that of `top` if there is one.
    bounds = [each for each in cutoffs[::-1] if each.comparison in _EQUAL_IS_ABOVE]
    bounds = [each for each in bounds if np.isfinite(each.value)]

    def quote(row: int, prefix: str = "") -> Quote:
        passage = read_document(split, int(documents[row]))
        label = beside(values[row], bounds[0].value) if bounds else number(values[row])
        return Quote.of(prefix + label, passage.origin, passage.text)

    sides = []
    if quoting.dataset:
        with contextlib.suppress(ShardmillError, OSError):  # Their ids may be gone.
            sides = (
                _either_side(values, dropped, bounds[0], quote) if bounds else _ends(values, quote)
            )
    limits = [Limit(each.value, _EQUAL_IS_ABOVE[each.comparison]) for each in bounds]
    return Score(
        name=name,
        conditions=[*map(_condition, cutoffs)],
        chart=cut_chart(values, dropped, limits),
        sides=sides,
        nulls=1 - len(values) / sampled,
        estimated=sampled < len(split),
        only_kept=candidates.only_kept,
    )


def _either_side(values: NDArray[Any], dropped: Mask, bound: Cutoff, quote: _Quoter) -> list[Side]:
    # A document on the right side of this cut-off was dropped for another column. One that is
    # right on it may have lost a tie.
    fails = values < bound.value if ">" in bound.comparison else values > bound.value
    if bound.key == "top" or "=" not in bound.comparison:
        fails |= values == bound.value
    lost, kept = (nearest(values, side, bound.value) for side in (dropped & fails, ~dropped))
    return [
        Side("Dropped, nearest the cut-off", [*map(quote, lost)], dropped=True),
        Side("Kept, nearest the cut-off", [*map(quote, kept)]),
    ]


def _ends(values: NDArray[Any], quote: _Quoter) -> list[Side]:
    """Without a cut-off, documents from along the scale help to choose one."""
    order = np.argsort(values, kind="stable")
    return [
        Side(
            title,
            [quote(order[-(-len(order) * p // 100) - 1], f"p{p}: ") for p in percentiles],
            None,
        )
        for title, percentiles in _WITHOUT_CUTOFF.items()
    ]


def _condition(cutoff: Cutoff) -> str:
    value = (
        number(cutoff.value)
        if isinstance(cutoff.value, int | float)
        else reprlib.repr(cutoff.value)
    )
    return f"select.{cutoff.key} keeps {cutoff.comparison} {value}"
