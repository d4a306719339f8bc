"""A mix: datasets in the subfolders of one folder, each with a weight. See docs/format.md."""

import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prep.dataset.manifest import MIX, TokenizerInfo
from prep.dataset.mix_manifest import MixManifest
from prep.dataset.reader import Dataset, Rows, Split
from prep.dataset.versions import lock_version, split_version


def is_mix(location: str | os.PathLike[str]) -> bool:
    """Whether `DIR` or `DIR@VERSION`, on a disk, is a mix."""
    return os.path.isfile(os.path.join(split_version(os.fspath(location))[0], MIX))


class Mix:
    """One version of a mix: `sources` and `weights` by name, in the order of the recipe."""

    def __init__(self, folder: Path, version: str | None = None) -> None:
        manifest, lock = lock_version(folder, version, MIX, MixManifest.parse)
        if lock is not None:
            weakref.finalize(self, lock.close)
        self._locked = lock is not None
        self.path: Path | str = folder.absolute()  # A string only for a URL.
        self.version = manifest.version
        self.sources = {m.name: Dataset(folder / m.name, m.version) for m in manifest.sources}
        self.weights = {m.name: m.weight for m in manifest.sources}

    @property
    def name(self) -> str:
        """The name of its folder."""
        return Path(self.path).resolve().name

    @property
    def tokenizer(self) -> TokenizerInfo:
        """All the sources have the same one."""
        return self._first.tokenizer

    @property
    def tokenizer_path(self) -> Path:
        return self._first.tokenizer_path

    @property
    def _first(self) -> Dataset:
        return next(iter(self.sources.values()))

    def __getitem__(self, split: str) -> "MixedSplit":
        return MixedSplit({name: each[split] for name, each in self.sources.items()}, self.weights)

    def __iter__(self) -> Iterator[str]:
        return iter(self._first)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mix, (self.path, self.version if self._locked else None)

    def __repr__(self) -> str:
        weights = ", ".join(f"{name}={weight:g}" for name, weight in self.weights.items())
        return f"<Mix {self.path}@{self.version}: {weights}>"


@dataclass(frozen=True)
class MixedSplit:
    sources: dict[str, Split]
    weights: dict[str, float]

    def rows(self, **pack: Any) -> "MixedRows":
        rows = {name: split.rows(**pack) for name, split in self.sources.items()}
        return MixedRows(rows, self.weights)


@dataclass(frozen=True)
class MixedRows:
    """What `Batches` takes in place of one dataset's `Rows`. A weight is a share of the rows."""

    sources: dict[str, Rows]
    weights: dict[str, float]
