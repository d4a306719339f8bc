"""A bounded sample of a version's source, with what the build did to each record."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from prep.core.documents import Documents, Origin
from prep.core.errors import ShardmillError
from prep.report.read_back import places_of, read_back
from prep.select.decisions import read_unit_table
from prep.select.drop_log import LoggedUnit, VersionDrops
from prep.store import Store

MOST_RECORDS = 10_000
_MOST_TEXT_BYTES = 32_000_000
_MOST_UNITS = 16


@dataclass(frozen=True)
class SourceSample:
    documents: Documents  # Before any step.
    origins: list[Origin]
    reasons: NDArray[np.object_]  # Why its unit dropped each, or "".


def sample_source(store: Store, drops: VersionDrops) -> tuple[SourceSample | None, str | None]:
    """The first records of units from all over the corpus, and why any could not be read."""
    units = [(number, unit) for number, unit in drops.log.units.items() if unit.records]
    chosen = np.linspace(0, len(units) - 1, min(len(units), _MOST_UNITS)).round().astype(int)
    units = [units[n] for n in chosen]
    total = sum(unit.records for _, unit in units)
    batches, origins, reasons, problem = [], [], [], None
    for number, unit in units:
        try:
            # Each gives its share, so that small files count for no more than they hold.
            documents = _head(store, unit, unit.records / total)
            table = read_unit_table(store, unit.drops)
        except (ShardmillError, OSError) as error:
            problem = problem or str(error)
            continue
        if documents is not None:
            places, dropped = places_of(documents.origins), places_of(table.rows)
            near = dropped <= places.max(initial=-1)
            why = dict(zip(dropped[near].tolist(), table.rows["reason"][near], strict=True))
            reasons += [table.reasons[why[at]] if at in why else "" for at in places.tolist()]
            origins += [drops.origin(number, row) for row in documents.origins]
            batches.append(documents)
    if not origins:
        return None, problem
    return SourceSample(Documents.concatenate(batches), origins, np.array(reasons, object)), problem


def _head(store: Store, unit: LoggedUnit, share: float) -> Documents | None:
    """Its start, up to this share of the sample's limits."""
    records, size, batches = (
        min(unit.records, max(1, int(MOST_RECORDS * share))),
        _MOST_TEXT_BYTES * share,
        [],
    )
    for batch in read_back(store, unit):
        sizes, places = batch.sum_by_document(batch.segments.lengths), places_of(batch.origins)
        # A limit may have stopped the build within the batch, and bad records counted towards it.
        bad = np.sort(np.concatenate([places[:0], *(places_of(d.origins) for d in batch.drops)]))
        before = np.arange(len(batch)) + bad.searchsorted(places)
        wanted = (before < records) & (sizes.cumsum() - sizes < size)
        batches.append(replace(batch.select(wanted), fields={}, columns={}, drops=()))
        records, size = records - batch.records, size - sizes.sum()
        if records <= 0 or size <= 0:
            break
    return Documents.concatenate(batches) if batches else None
