"""Which text `prep inspect` may quote. Text that was taken down never shows."""

import contextlib
from dataclasses import dataclass
from typing import Self

from prep.core.errors import DataError, ShardmillError
from prep.dataset import Dataset
from prep.select.drop_log import DropLog
from prep.sources.built import store_of
from prep.store import Store
from prep.versions.exclusions import ExclusionRecord
from prep.versions.marks import Hashes
from prep.versions.takedowns import in_force, is_from_before
from prep.versions.version import Version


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


def drop_log(dataset: Dataset) -> DropLog:
    try:
        return DropLog.load(dataset.store, dataset.version)
    except DataError:  # A copy has none, and a server may deny what it does not have.
        return DropLog()


def _source_datasets(log: DropLog) -> list[Store]:
    """A built dataset that is the source may have had a takedown since this version was made."""
    ranges = (each for unit in log.units.values() for each in unit.ranges if each.file.stored)
    return [store_of(each.source_file()) for each in {each.url: each for each in ranges}.values()]
