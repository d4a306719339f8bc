"""A run: its settings and the dataset versions it reads, as saved in its folder."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from prep.dataset import Batches, Dataset, Rows, open_dataset
from prep.dataset.manifest import TokenizerInfo
from prep.errors import DataError
from trainer.config import Settings
from trainer.files import shown
from trainer.model import IGNORE

FORMAT = 1

# What a run's folder holds.
RUN = "run.json"
METRICS = "metrics.jsonl"
CHECKPOINTS = "checkpoints"
MODEL = "model"


@dataclass(frozen=True)
class Source:
    path: str
    version: str
    weight: float | None = None

    def open(self) -> Dataset:
        return open_dataset(f"{self.path}@{self.version}")

    def __str__(self) -> str:
        weight = "" if self.weight is None else f"={self.weight:g}"
        return f"{shown(self.path)}@{self.version}{weight}"


@dataclass(frozen=True)
class Stage:
    """The data from one step on. `--switch-data` starts another."""

    first_step: int
    sources: tuple[Source, ...]


@dataclass(frozen=True)
class Run:
    settings: Settings
    tokenizer: TokenizerInfo
    stages: tuple[Stage, ...]

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.stages[-1].sources

    def sources_at(self, step: int) -> tuple[Source, ...]:
        return next(stage.sources for stage in reversed(self.stages) if stage.first_step <= step)

    def versions(self) -> set[tuple[Path, str]]:
        return {(Path(s.path), s.version) for stage in self.stages for s in stage.sources}

    def to_json(self, **more: Any) -> str:
        return json.dumps({"format": FORMAT, **more, **asdict(self)}, indent=2) + "\n"


def read_run(path: Path) -> Run:
    try:
        table = json.loads(path.read_bytes())
        if table["format"] > FORMAT:
            raise DataError(
                f"{path} has format {table['format']}, and this trainer reads up to format "
                f"{FORMAT}. Upgrade shardmill."
            )
        stages = tuple(
            Stage(stage["first_step"], tuple(Source(**source) for source in stage["sources"]))
            for stage in table["stages"]
        )
        return Run(Settings(**table["settings"]), TokenizerInfo(**table["tokenizer"]), stages)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(path, error) from error


def damaged(path: Path, error: Exception) -> DataError:
    reason = str(error).strip().partition("\n")[0]
    advice = "Delete that checkpoint to use the one before it."
    if CHECKPOINTS not in path.parts[-3:]:
        advice = "Restore it, or start again in another folder."
    return DataError(f"Cannot read {path}: {reason}. {advice}")


def rows_of(sources: Sequence[Source], split: str, mode: str | None, seq_len: int) -> list[Rows]:
    """Each recipe's layout unless `mode` is set, in the form that a causal model learns from."""
    rows = []
    for dataset in map(Source.open, sources):
        layout = mode or dataset.manifest.pack["mode"]
        causal = True if layout == "pairs" else None
        rows.append(dataset[split].rows(mode=layout, seq_len=seq_len, causal=causal, ignore=IGNORE))
    return rows


def weights_of(sources: Sequence[Source]) -> list[float] | None:
    return [source.weight for source in sources if source.weight is not None] or None


def batches_of(
    sources: Sequence[Source], settings: Settings, rank: int = 0, ranks: int = 1
) -> Batches:
    """Step `n` trains on batch `n - 1`."""
    return Batches(
        rows_of(sources, "train", settings.pack, settings.seq_len),
        settings.global_batch,
        weights=weights_of(sources),
        seed=settings.seed,
        shuffle=settings.shuffle,
        positions=settings.document_mask,
        rank=rank,
        world_size=ranks,
    )
