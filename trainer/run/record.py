"""What defines a run, and its JSON form in `run.json` and in each checkpoint."""

import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from prep.core.errors import DataError
from prep.core.frozen import to_table
from prep.dataset.manifest import TokenizerInfo
from prep.dataset.order import Place
from trainer.config import Options, Settings
from trainer.run.datasets import DatasetRef, source_names
from trainer.run.folder import unreadable

FORMAT = 3  # A run declares the oldest format whose readers would read it correctly.
_SOURCE_KEYS = ("path", "version", "weight")


@dataclass(frozen=True)
class Stage:
    """How a run mixes its datasets from `first_step` on. `--stage` and `--switch-data` add one."""

    first_step: int
    datasets: tuple[DatasetRef, ...]  # With their weights in --shards.
    weights: tuple[float, ...]  # Those in force. Empty in an early run: see `stages.in_samples`.
    places: tuple[Place, ...]  # At the start of the stage.
    flag: str | None = None  # The --stage that gave the weights.
    # An early --switch-data carried no places over: it read what this stage would have read at
    # each step, had it been the first. Runs that did so keep their batches.
    as_if_first: bool = False

    @property
    def names(self) -> list[str]:
        return source_names(self.datasets)


@dataclass(frozen=True)
class Bookmark:
    """A place in one version of a dataset."""

    version: str
    name: str
    place: Place


@dataclass(frozen=True)
class GivenData:
    """A version that the weights may have been trained on, and what to go by once it is gone."""

    path: str
    version: str
    split_as_read: bool = False  # Whether the cleaned texts would have been split another way.
    val_share: float | None = None  # Of its documents. An early run did not record it.


@dataclass(frozen=True)
class SavedOptions:
    """The options that a run keeps until a later command gives them again.

    Those that describe the machine, such as `--device`, are chosen anew by each command.
    """

    keep: int | None = None  # None keeps every checkpoint.
    checkpoint_every: int | None = None
    eval_every: int | None = None
    eval_rows: int | None = None

    def updated(self, options: Options) -> "SavedOptions":
        given = {key.name: getattr(options, key.name) for key in fields(self)}
        return replace(self, **{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True)
class Run:
    settings: Settings
    tokenizer: TokenizerInfo
    stages: tuple[Stage, ...]
    options: SavedOptions
    inherited: tuple[Bookmark, ...] = ()  # Where the run that --init-from names had got to.
    given: tuple[GivenData, ...] = ()  # To this run, and to those that it started from.
    unvalidated: tuple[str, ...] = ()  # Versions whose validation documents were in those.
    whole_answers: bool = False  # False if it began when rows could end inside a conversation.

    @property
    def datasets(self) -> tuple[DatasetRef, ...]:
        """Those of the latest stage."""
        return self.stages[-1].datasets

    @property
    def source_names(self) -> list[str]:
        """The sources, in any stage, that get metrics of their own. A lone source gets none."""
        names = list(dict.fromkeys(name for stage in self.stages for name in stage.names))
        return names if len(names) > 1 else []

    @property
    def eval_every(self) -> int:
        return self.options.eval_every or self._default_interval

    def evaluates_after(self, step: int) -> bool:
        return step % self.eval_every == 0 or step == self.settings.steps

    def saves_after(self, step: int) -> bool:
        """The last step before a decay is saved too, since `--extend` goes on from it."""
        every = self.options.checkpoint_every or self._default_interval
        return step % every == 0 or step == self.settings.before_decay

    @property
    def _default_interval(self) -> int:
        return min(max(self.settings.steps // 10, 50), 1000)

    def stage_number(self, step: int) -> int:
        """The index in `stages` of the one that `step` belongs to."""
        return sum(stage.first_step <= step for stage in self.stages) - 1

    def last_step(self, stage_number: int) -> int:
        later = self.stages[stage_number + 1 :]
        return later[0].first_step - 1 if later else self.settings.steps

    def versions(self) -> set[tuple[str, str]]:
        """The folder or URL, and the version of every dataset in every stage."""
        return {(ref.path, ref.version) for stage in self.stages for ref in stage.datasets}

    def to_json(self, **more: Any) -> str:
        table = {"format": self._format(), **more, **asdict(self)}
        if not self.whole_answers:
            del table["whole_answers"]
        table["settings"] = to_table(self.settings)
        for stage in table["stages"]:
            # Format 1 has `sources`, and refuses any key in them but these three.
            datasets = stage.pop("datasets")
            stage["sources"] = [{key: ref.pop(key) for key in _SOURCE_KEYS} for ref in datasets]
            stage["named"] = datasets
        return json.dumps(table, indent=2) + "\n"

    def _format(self) -> int:
        if self.settings.shuffle_window:
            return 3
        return 1 if self._fits_format_1() else 2

    def _fits_format_1(self) -> bool:
        settings = self.settings
        return (
            list(to_table(settings)) == settings.FROZEN_FIELDS.split()
            and not self.inherited
            and all(stage.first_step == 1 or stage.as_if_first for stage in self.stages)
            and not any(stage.flag or 0 in stage.weights for stage in self.stages)
        )


def read_run(path: Path) -> Run:
    try:
        table = json.loads(path.read_bytes())
        if table["format"] > FORMAT:
            raise DataError(
                f"{path} has format {table['format']}, and this trainer reads up to format "
                f"{FORMAT}. Upgrade shardmill."
            )
        settings, tokenizer = Settings(**table["settings"]), TokenizerInfo(**table["tokenizer"])
        stages = tuple(_read_stage(stage, settings.seed) for stage in table["stages"])
        inherited = tuple(
            Bookmark(mark["version"], mark["name"], Place(**mark["place"]))
            for mark in table.get("inherited", ())
        )
        # An early run saved no options. Its --keep may have been any number, so all are kept.
        options = SavedOptions(**table.get("options", {}))
        given = tuple(GivenData(**each) for each in table.get("given", ()))
        unvalidated, whole = tuple(table.get("unvalidated", ())), "whole_answers" in table
        return Run(settings, tokenizer, stages, options, inherited, given, unvalidated, whole)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise unreadable(path, error) from error


def _read_stage(table: dict[str, Any], seed: int) -> Stage:
    first_step, sources = table["first_step"], table["sources"]
    if "places" not in table:
        datasets = tuple(DatasetRef(**ref, name=Path(ref["path"]).name) for ref in sources)
        places = tuple(Place(seed, number) for number in range(len(sources)))
        return Stage(first_step, datasets, (), places, as_if_first=first_step > 1)
    datasets = tuple(
        DatasetRef(**ref, name=named["name"], mix=named["mix"] and DatasetRef(**named["mix"]))
        for ref, named in zip(sources, table["named"], strict=True)
    )
    places = tuple(Place(**place) for place in table["places"])
    weights = tuple(table["weights"])
    return Stage(first_step, datasets, weights, places, table["flag"], table["as_if_first"])
