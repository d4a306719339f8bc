"""What each filter rule measured, against its limit, with documents from either side.

A build stores neither those values nor dropped text. So the steps that its log of drops records run
again here, on a sample of the source, and each one's verdicts are checked against that log. The
other steps, such as a user's function, do not run: the log says what they dropped.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from prep.core.columns import Numbers
from prep.core.documents import Documents
from prep.core.errors import DataError, ShardmillError
from prep.core.ragged import Mask
from prep.dataset import Dataset
from prep.dataset.manifest import RecordCounts
from prep.report.page.cut_chart import CutChart, Limit, cut_chart
from prep.report.page.quoting import QUOTES_A_SIDE, Quote, Side, beside, nearest
from prep.report.page.source_sample import SourceSample, sample_source
from prep.report.quotable import Quoting
from prep.report.tables import number
from prep.select.drop_log import DropLog, VersionDrops
from prep.steps.minhash import MinHash
from prep.steps.pii import Pii
from prep.steps.plain import Length, is_blank
from prep.steps.replay import LoggedStep
from prep.steps.step import Measure
from prep.versions.exclusions import REASON
from prep.versions.marks import find_in_batch

_ROW = "row"  # A column: each document's place in the sample.
_NOT_RULES = ("empty", "bad")
_FILTERS = ("language", "gopher_repetition", "gopher_quality", "c4", "fineweb")


@dataclass(frozen=True)
class Rule:
    reason: str
    dropped: int  # Documents, in the whole corpus.
    setting: str = ""  # Its key and its limit.
    chart: CutChart | None = None
    sides: Sequence[Side] = ()


@dataclass(frozen=True)
class Rules:
    rules: list[Rule]  # Those that dropped the most come first.
    sampled: int
    notes: list[str]  # What is left out, and why.


@dataclass(frozen=True)
class _Stage:
    """A step, and what it did to the whole corpus."""

    step: LoggedStep
    dropped: Mapping[str, int]
    rewrote: bool


def describe_rules(dataset: Dataset, log: DropLog, quoting: Quoting) -> Rules:
    steps, records = log.steps, dataset.manifest.records
    stages = list(_stages([step for step in steps if step.name != MinHash.name], records))
    if not stages:
        note = "This folder has no record of its steps: it is a copy, or from an earlier release."
        had_filters = any(row["step"] in _FILTERS for row in records.funnel)
        return Rules([], 0, [note] if had_filters else [])
    sample, problem = sample_source(dataset.store, VersionDrops(dataset.store, dataset.manifest))
    notes = [f"The source's text is not at hand: {problem}"] if problem else []
    if sample is None:
        rules = [Rule(*each) for stage in stages for each in stage.dropped.items()]
    else:
        replay = _Replay(sample, steps, quoting)
        rules = list(replay.rules(stages))
        notes += replay.notes
    rules = [rule for rule in rules if rule.reason not in _NOT_RULES]
    rules.sort(key=lambda rule: -rule.dropped)
    return Rules(rules, len(sample.origins) if sample else 0, notes)


def _stages(steps: Sequence[LoggedStep], records: RecordCounts) -> Iterator[_Stage]:
    # With only the plain keys of [clean], the funnel has no rows for them.
    has_rows = [row["step"] for row in records.funnel[1 : len(steps) + 1]] == [
        step.name for step in steps
    ]
    for position, step in enumerate(steps):
        if has_rows:
            before, row = records.funnel[position : position + 2]
            lost = sum(amount["bytes"] for amount in row["dropped"].values())
            dropped = {reason: amount["documents"] for reason, amount in row["dropped"].items()}
            yield _Stage(step, dropped, rewrote=row["bytes"] != before["bytes"] - lost)
        else:
            starts = ("too_short", "too_long") if step.name == Length.name else step.name
            dropped = {name: n for name, n in records.dropped.items() if name.startswith(starts)}
            yield _Stage(step, dropped, rewrote=True)


class _Replay:
    """Takes the sample through the steps."""

    def __init__(self, sample: SourceSample, steps: Sequence[LoggedStep], quoting: Quoting) -> None:
        self._sample, self._steps, self._quoting = sample, steps, quoting
        rows = Numbers(np.arange(len(sample.origins)))
        self._documents = _without_empty(sample.documents.with_column(_ROW, rows))
        self._hidden = (sample.reasons == REASON) | (not quoting.source)  # Never to be quoted.
        self._stopped = ""  # Why no more steps can be measured.
        self.notes: list[str] = []
        if quoting.dataset and not quoting.source:
            self.notes.append(
                "Nothing is quoted, since a hash in clean.exclude has never matched a document, "
                "and may be that of a dropped one."
            )

    def rules(self, stages: Sequence[_Stage]) -> Iterator[Rule]:
        self._hide_taken_down()
        for position, stage in enumerate(stages):
            got, measures = self._documents, {}
            later = {reason for each in stages[position + 1 :] for reason in each.dropped}
            own = set(stage.dropped).difference(later, _NOT_RULES)
            if stage.step.settings and not self._stopped:
                measures = self._run(stage.step, own)
            if self._documents is got:
                self._documents = got.select(~np.isin(self._reasons(got), list(own)))
                if stage.rewrote and not stage.step.settings and not self._stopped:
                    self._stopped = f"step {stage.step.name} rewrites the text, and is not run here"
            yield from self._rules_of(stage, got, measures)
        if self._stopped and any(s.step.settings and s.dropped for s in stages):
            self.notes.append(f"Some rules have no chart: {self._stopped.rstrip('.')}.")

    def _run(self, logged: LoggedStep, own: Collection[str]) -> dict[str, Measure]:
        """`own` are the reasons that no later step gives."""
        got = self._documents
        try:
            step = logged.load()
            assert step is not None
            measures, left = dict(step.measure(got)), step.apply(got)
            self._check(left, got, own, logged.name)
        except (ShardmillError, OSError, msgspec.ValidationError) as error:
            self._stopped = str(error)
            return {}
        self._documents = _without_empty(left)
        if step.rewrites:
            self._hide_taken_down()
        return measures

    def _check(self, left: Documents, got: Documents, own: Collection[str], name: str) -> None:
        reasons, is_kept = self._reasons(got), np.isin(_rows(got), _rows(left))
        now = {each.reason: len(each.origins) for each in left.drops}
        then = dict(zip(*np.unique(reasons[~is_kept], return_counts=True), strict=True))
        if now != then or np.isin(reasons[is_kept], list(own)).any():
            raise DataError(f"step {name} no longer drops what it dropped in the build")

    def _rules_of(
        self, stage: _Stage, got: Documents, measures: Mapping[str, Measure]
    ) -> Iterator[Rule]:
        reasons, shown = self._reasons(got), ~self._hidden[_rows(got)]
        # A step tries its rules in order, and those without a measure come first.
        reaches = np.isin(_rows(got), _rows(self._documents)) | np.isin(reasons, list(measures))
        for reason, measure in measures.items():
            among = reaches & np.isfinite(measure.values)
            reaches = reaches & ~measure.broken
            is_on = measure.limit > 0 if measure.is_lower_limit else measure.limit < np.inf
            if among.any() and is_on:
                limit = Limit(measure.limit, equal_is_above=measure.is_lower_limit)
                yield Rule(
                    reason,
                    stage.dropped.get(reason, 0),
                    f"{measure.setting} = {number(measure.limit)}",
                    cut_chart(measure.values[among], measure.broken[among], [limit]),
                    self._either_side(got, measure, among & shown),
                )
            elif reason in stage.dropped:
                yield Rule(reason, stage.dropped[reason])
        for reason, dropped in stage.dropped.items():
            if reason not in measures:
                rows = np.flatnonzero((reasons == reason) & shown)
                spread = rows[:: max(1, len(rows) // (2 * QUOTES_A_SIDE))][: 2 * QUOTES_A_SIDE]
                quotes = [self._quote(got, row, "") for row in spread.tolist()]
                sides = [
                    Side("Dropped", half, dropped=True) for half in (quotes[::2], quotes[1::2])
                ]
                yield Rule(reason, dropped, sides=sides)

    def _either_side(self, got: Documents, measure: Measure, among: Mask) -> list[Side]:
        def quotes(side: Mask) -> list[Quote]:
            rows = nearest(measure.values, among & side, measure.limit)
            return [
                self._quote(got, row, beside(measure.values[row], measure.limit)) for row in rows
            ]

        return [
            Side("Dropped, nearest the limit", quotes(measure.broken), dropped=True),
            Side("Passed, nearest the limit", quotes(~measure.broken)),
        ]

    def _quote(self, got: Documents, row: int, label: str) -> Quote:
        """With the recipe's masks, even if they come after this step."""
        one = got.select(np.arange(len(got)) == row)
        for step in self._loaded(Pii.name):
            one = step.apply(one)
        return Quote.of(label, self._sample.origins[_rows(got)[row]], one.texts[0].decode())

    def _hide_taken_down(self) -> None:
        """A build looks for them only among the documents that pass every step."""
        if self._quoting.source and self._quoting.marks and len(documents := self._documents):
            for step in self._loaded(MinHash.name):
                documents = step.apply(documents)
            found, _ = find_in_batch(self._quoting.marks, documents, documents.hashes())
            self._hidden[_rows(documents)[found]] = True

    def _loaded(self, name: str) -> list[Any]:
        return [step.load() for step in self._steps if step.name == name]

    def _reasons(self, documents: Documents) -> NDArray[np.object_]:
        return self._sample.reasons[_rows(documents)]


def _without_empty(documents: Documents) -> Documents:
    empty = documents.are_empty(is_blank(documents.segments), after_last_step=False)
    return replace(documents.select(~empty), drops=())


def _rows(documents: Documents) -> NDArray[np.int64]:
    rows: NDArray[np.int64] = documents.columns[_ROW].values
    return rows
