"""A mix: datasets in the subfolders of one folder, each with a weight. See docs/format.md."""

import json
import math
import os
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prep.dataset.manifest import MIX, TokenizerInfo, check_format, version_of
from prep.dataset.reader import Dataset, Rows, Split
from prep.dataset.versions import lock_version, split_version
from prep.errors import DataError
from prep.frozen import to_table

MIX_FORMAT = 1
SOURCE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")  # It is the name of a folder.
_VERSION = re.compile(r"[0-9a-f]{16}")


@dataclass(frozen=True, slots=True)
class Member:
    """The dataset that one source was built into."""

    FROZEN_FIELDS = "name version weight"

    name: str
    version: str
    weight: float  # 0 for a source that only a later stage of training reads.


@dataclass(frozen=True, slots=True, kw_only=True)
class MixManifest:
    FROZEN_FIELDS = "format version sources"

    format: int = MIX_FORMAT
    version: str = ""
    sources: tuple[Member, ...]  # In the order of the recipe.

    def with_version(self) -> "MixManifest":
        return replace(self, version=version_of(self.to_bytes()))

    def to_bytes(self) -> bytes:
        return json.dumps(self, default=to_table, separators=(",", ":")).encode() + b"\n"

    @classmethod
    def parse(cls, data: bytes, where: object) -> "MixManifest":
        try:
            table = json.loads(data)
            check_format(table["format"], MIX_FORMAT, where)
            members = (Member(m["name"], m["version"], m["weight"]) for m in table["sources"])
            mix = cls(format=table["format"], version=table["version"], sources=tuple(members))
            mix._check()
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(
                f"{where} is damaged or is not a shardmill mix ({error!r}). "
                "If the folder is a shardmill mix, build it again."
            ) from error
        return mix

    def _check(self) -> None:
        names = [member.name for member in self.sources]
        if not all(map(SOURCE_NAME.fullmatch, names)) or len(set(names)) < len(names):
            raise ValueError(f"the sources {names} are not different folders inside it")
        if not all(map(_VERSION.fullmatch, [self.version, *(m.version for m in self.sources)])):
            raise ValueError("a version is not 16 hex digits")
        weights = [member.weight for member in self.sources]
        if not (all(0 <= weight < math.inf for weight in weights) and any(weights)):
            raise ValueError(f"the weights are {weights}")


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
