"""Which text the page may quote, and how a quote looks. Text that was taken down never shows."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from prep.core.errors import ShardmillError
from prep.core.ragged import Mask
from prep.dataset import Dataset, Origin
from prep.report.tables import number
from prep.select.drop_log import DropLog
from prep.sources.built import store_of
from prep.store import Store
from prep.versions.exclusions import ExclusionRecord
from prep.versions.marks import Hashes
from prep.versions.takedowns import in_force, is_from_before
from prep.versions.version import Version

QUOTES_A_SIDE = 2
_CHARS = 600


@dataclass(frozen=True)
class Quoting:
    dataset: bool  # Whether what the version's build stored may be quoted.
    source: bool  # Whether the source may be, apart from the documents that have a mark.
    marks: Hashes

    @classmethod
    def of(cls, dataset: Dataset, log: DropLog) -> Self:
        version = Version(dataset.store, dataset.manifest, b"")
        record = in_force(version)
        for store in _source_datasets(log) if dataset.store.can_write else ():
            with contextlib.suppress(ShardmillError, OSError):  # Then its text is out of reach too.
                theirs = ExclusionRecord.load(store) or ExclusionRecord()
                record = record.merged(theirs.up_to_date() if store.can_write else theirs)
        is_clean = not is_from_before(version, record)
        # A listed hash is that of a cleaned text. Until a build has met that text, nothing tells
        # how it reads in the source, where it may lie among the records that a rule dropped.
        return cls(is_clean, is_clean and not record.listed - record.found, record.marks)


def _source_datasets(log: DropLog) -> list[Store]:
    """A built dataset that is the source may have had a takedown since this version was made."""
    ranges = (each for unit in log.units.values() for each in unit.ranges if each.file.stored)
    return [store_of(each.source_file()) for each in {each.url: each for each in ranges}.values()]


@dataclass(frozen=True)
class Quote:
    label: str
    origin: Origin
    text: str
    omitted: int  # Characters.

    @classmethod
    def of(cls, label: str, origin: Origin, text: str) -> Self:
        text = text.strip()
        return cls(label, origin, text[:_CHARS], max(0, len(text) - _CHARS))


@dataclass(frozen=True)
class Side:
    title: str
    quotes: Sequence[Quote]
    dropped: bool | None = False  # None if it may hold both kinds.


def beside(value: float, limit: float) -> str:
    """A value, with enough digits to tell it from the limit."""
    return f"{value:.9g}" if value != limit and number(value) == number(limit) else number(value)


def nearest(values: NDArray[Any], among: Mask, target: float) -> list[int]:
    """The rows to quote from one side of a limit."""
    rows = np.flatnonzero(among)
    order = np.argsort(np.abs(values[rows] - target), kind="stable")
    return [int(row) for row in rows[order[:QUOTES_A_SIDE]]]
