"""What an export was asked to do, and the checks that several formats share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from prep.dataset import Dataset, Split
from prep.errors import UsageError


@dataclass(frozen=True)
class Job:
    dataset: Dataset
    format: str
    shard_tokens: int | None = None  # The most in one file. Unset: the format's own default.
    shuffle: int | None = None  # A seed.
    pack: Mapping[str, Any] = field(default_factory=dict)  # Changes to the recipe's [pack] table.
    progress: Callable[[int], object] = lambda tokens: None


class Format(Protocol):
    """What each format's module provides."""

    def check(self, job: Job) -> None:
        """Refuse a dataset that the format cannot hold, and warn of one its readers may misread."""

    def write(self, job: Job, split: Split, folder: Path) -> None:
        """Write one split, which is not empty."""


def refuse_pairs(job: Job) -> None:
    if job.dataset.manifest.pairs:
        raise UsageError(
            f"{job.dataset.path} holds input/target pairs, and the {job.format} format cannot say "
            "where an input ends. Use --format parquet."
        )
