"""Reads a unit's records from the source again, since a dataset's folder stores no dropped text."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.builder.unit_reader import UnitReader
from prep.builder.units import FileRange, Unit
from prep.core.documents import Documents
from prep.core.errors import DataError
from prep.select.drop_log import LoggedUnit
from prep.sources import is_unchanged
from prep.steps import Curator
from prep.store import Store

_LINE_BITS = 40


def read_back(store: Store, unit: LoggedUnit) -> Iterator[Documents]:
    """As the source has them, before any step. Raises DataError if they are not at hand."""
    if not store.can_write:
        # Anyone may have uploaded it, and its log could name any file or host of ours.
        raise DataError("a source is read back only for a dataset on a disk or S3.")
    ranges = tuple(FileRange(r.source_file(), "", r.options, r.start, r.end) for r in unit.ranges)
    for each in ranges:
        if each.file.origins and not each.file.stored:
            raise DataError("the dataset was built from data in memory.")
        if not is_unchanged(each.file):
            raise DataError(f"{each.file.shown} has changed or moved since the last build.")
    return UnitReader(Unit(ranges, 0), Curator()).batches()


def places_of(origins: NDArray[Any]) -> NDArray[np.int64]:
    """One number for each origin in a unit, in source order."""
    places: NDArray[np.int64] = origins["file"].astype(np.int64) << _LINE_BITS | origins["line"]
    return places
