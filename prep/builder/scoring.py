"""A build's [score] and [select]: the checks that come before any long work, and the two stages."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from prep.builder.assembly import files_by_unit
from prep.builder.inputs import Input
from prep.builder.unit_stage import Units
from prep.core.columns import COPIES, RESERVED, TOKENS
from prep.core.documents import Origin
from prep.core.errors import UsageError
from prep.dataset.columns import column_types
from prep.dataset.manifest import Shard
from prep.dataset.text import Decoder
from prep.score.kinds import parse_scorer
from prep.score.stage import ScoreStage, Surroundings
from prep.select.by_columns import select_by_columns
from prep.select.drop_log import DropLog
from prep.select.rules import Rules
from prep.select.stages import StageDrops
from prep.select.survivors import survivors
from prep.store import Store
from prep.tasks.cache import Cache, CachedTasks
from prep.tasks.results import SourceShards

Splits = dict[str, list[Shard]]


class Scoring:
    def __init__(self, source: Input, show_progress: bool) -> None:
        """Checks all that can be told before the source is read."""
        recipe = source.recipe
        self._recipe, self._rules, self._show_progress = recipe, Rules(recipe.select), show_progress
        # For the later sources of a mix, with the number of stages that these have passed.
        self.survivors: tuple[SourceShards, int] | None = None
        self._scorers = [parse_scorer(name, table) for name, table in recipe.score.items()]
        self._stages: list[ScoreStage] = []
        fields = recipe.source.kept_columns
        _check_names(recipe.score, fields)
        self._counts = {TOKENS: "int64"} | ({COPIES: "int64"} if recipe.clean.dedup else {})
        named = [*recipe.select.top, *(each.field for each in self._rules.conditions)]
        if COPIES in named and source.lacks_copies:  # Counting now would give 1 for every document.
            raise UsageError(
                f"[select] needs `{COPIES}`, but the source dataset dropped its duplicates without "
                "counting them. Build that dataset again with --set shard.keep_text=true."
            )
        self._rules.check_names([*source.columns, *fields, *recipe.score, *self._counts])
        for name, type in self._counts.items():
            self._rules.check_type(name, type, is_score=False)
        for scorer in self._scorers:
            scorer.key()
            if kind := scorer.gives():
                self._check_score(scorer.column, kind)

    def start(self, tasks: CachedTasks, other_folders: Callable[[], list[Store]]) -> None:
        """Before any source is read. A mix's other sources share their scores and commits."""
        self._tasks, self._other_folders = tasks, other_folders

        def pin(name: str, look_up: Callable[[], str]) -> str:
            def shared() -> str:
                theirs = (Cache(folder).known.pins.get(name) for folder in other_folders())
                return next(filter(None, theirs), None) or look_up()

            return tasks.cache.pin(name, shared)

        self._stages = [ScoreStage(scorer.pinned(pin), tasks) for scorer in self._scorers]
        for stage in self._stages:
            stage.start()

    def check_columns(self, shards: Sequence[Shard]) -> None:
        """Once the units have told what columns there are, and before any is scored."""
        if shards:
            types = column_types(shards) | self._counts
            self._rules.check_names([*types, *self._recipe.score])
            for name in types.keys() - self._recipe.score.keys():
                self._rules.check_type(name, types[name], is_score=False)

    def score(self, splits: Splits, units: Units, decoder: Decoder) -> Splits:
        if not self._stages:
            return splits
        distinct = bool(self._recipe.clean.dedup)
        caches = cache(lambda: list(map(Cache, self._other_folders())))
        around = Surroundings(
            decoder, _origins(units), self._check_score, distinct, self._show_progress, caches
        )
        shards, border = splits["val"] + splits["train"], len(splits["val"])
        for stage in self._stages:
            shards = stage.add_column(shards, around)
        return {"train": shards[border:], "val": shards[:border]}

    def select(self, splits: Splits, stages: list[StageDrops]) -> tuple[Splits, list[StageDrops]]:
        if not self._recipe.select:
            return splits, stages
        splits, drops = select_by_columns(splits, self._rules, self._tasks)
        return splits, [*stages, drops]

    def finish(self, units: SourceShards, log: DropLog) -> None:
        log.scores += self._recipe.score
        if self._recipe.select and self._recipe.in_mix:
            self.survivors = survivors(units, log, self._tasks), 1 + len(log.stages)

    def scored(self) -> dict[str, int]:
        """For each score, the documents that this build had to run its model on."""
        return {stage.scorer.column: stage.scored for stage in self._stages}

    def _check_score(self, name: str, kind: str) -> None:
        self._rules.check_type(name, kind, is_score=True)


def _check_names(scores: Iterable[str], fields: Iterable[str]) -> None:
    """Many readers of an export ignore a name's case."""
    owners = {name.lower(): "source.keep_fields has a field" for name in fields}
    owners |= dict.fromkeys(RESERVED, "shardmill has its own column")
    for name in scores:
        if owner := owners.get(name.lower()):
            raise UsageError(f"score.{name}: {owner} of that name. Choose another.")
        owners[name.lower()] = "[score] has another entry"


def _origins(units: Units) -> Callable[[Shard, Any], str]:
    files = cache(lambda: list(files_by_unit(units.jobs)))

    def origin(shard: Shard, entry: Any) -> str:
        file, first_line = files()[shard.unit][entry["file"]]
        return str(Origin(file.shown, first_line + int(entry["line"]), file.position))

    return origin
