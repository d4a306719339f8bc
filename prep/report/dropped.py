"""The records that a version dropped, with their text read back from the source."""

import functools
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from prep.builder.emptied import load_emptied
from prep.core.documents import Origin
from prep.core.errors import DataError, ShardmillError, UsageError
from prep.core.printable import did_you_mean, one_line, some_of
from prep.core.sketches import SCALE
from prep.dataset import Dataset
from prep.dataset.manifest import Manifest, version_path
from prep.dataset.mapping import Folder
from prep.report.passages import read_document
from prep.report.read_back import places_of, read_back
from prep.select.drop_log import SIMILARITY, Kept, LoggedSource, LoggedUnit, VersionDrops
from prep.store import Disk, Location, Store, open_store, translate_os_errors
from prep.versions.folder import source_folders
from prep.versions.version import load_dataset, open_version

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dropped:
    reason: str
    origin: Origin
    text: str | None = None  # As the source has it, before any step.
    target: str | None = None  # For a pair, whose input is `text`.
    kept: "KeptInstead | None" = None
    similarity: float | None = None  # Of a near duplicate to `kept`, as estimated.


@dataclass(frozen=True)
class KeptInstead:
    """The document that stands for a duplicate."""

    # These three are None if it is in a version of another source that is gone.
    split: str | None
    document: int | None
    origin: Origin | None
    text: str | None  # Decoded from its tokens, if the dataset is on a disk.
    # These two are set if it is in an earlier source of a mix.
    source: str | None = None
    version: str | None = None


@dataclass(frozen=True)
class DroppedInTurn(KeptInstead):
    """It stood for a duplicate until a later stage dropped it, so it has no number and no text."""

    dropped_as: str = ""


@contextmanager
def open_drops(
    location: str, source: str | None
) -> Iterator[Mapping[str | None, tuple[Store, Manifest]]]:
    """The datasets of a version, or the one that the last build left with no documents."""
    store = open_store(Location.parse(location))
    if store.can_write and not store.location.version:
        folders: list[tuple[str | None, Store]] = [(None, store)]
        with translate_os_errors(store.url), suppress(DataError):  # A key may read and not list.
            folders += source_folders(store).items()
        for name, folder in folders:
            if source in (None, name) and (manifest := load_emptied(folder)):
                log.info(
                    "These are from the last build, which kept nothing to train on and was not "
                    "published. For a published version's, name it as DIR@VERSION."
                )
                yield {name: (folder, manifest)}
                return
    with open_version(location) as version:
        yield version.datasets(source)


def list_dropped(
    sources: Mapping[str | None, tuple[Store, Manifest]], reason: str | None, limit: int | None
) -> Iterator[tuple[str | None, Dropped]]:
    """In source order, each with its source. `reason` may also be a step, for all of its rules."""
    wanted = _matching_reasons(reason, [manifest for _, manifest in sources.values()])
    for name, (store, manifest) in sources.items():
        expected = sum(manifest.records.dropped.get(each, 0) for each in wanted)
        left = expected if limit is None else min(expected, limit)
        limit = None if limit is None else limit - left
        if not left:
            continue
        for dropped in islice(_Lister(store, manifest, wanted).dropped(), left):
            left -= 1
            yield name, dropped
        if left:
            raise DataError(
                f"{store.url} has no record of {left:,} more that were dropped. It is a "
                "copy, or its units are from a release that kept none. A build into a new "
                "folder keeps one."
            )


def _matching_reasons(reason: str | None, manifests: list[Manifest]) -> set[str]:
    records = [manifest.records for manifest in manifests]
    used = list(dict.fromkeys(name for each in records for name, n in each.dropped.items() if n))
    wanted = {name for name in used if not reason or f"{name}.".startswith(f"{reason}.")}
    stages = [stage for each in records for stage in each.funnel]
    # Not every reason starts with its step's name: `dedup` drops a `duplicate`. One that several
    # steps share, such as `empty`, is not recorded by step.
    wanted |= {name for s in stages if s["step"] == reason for name in s["dropped"]} - {
        name for s in stages if s["step"] != reason for name in s["dropped"]
    }
    if reason and not wanted:
        known = {stage["step"] for stage in stages}
        if reason.partition(".")[0] not in known.union(*(each.dropped for each in records)):
            raise UsageError(
                f"Nothing was dropped as {reason!r}.{did_you_mean(reason, used)} "
                f"The reasons are: {some_of(used, 40) or 'none'}."
            )
        log.info("Nothing was dropped as %r.%s", reason, did_you_mean(reason, used))
    return wanted


class _Lister:
    def __init__(self, store: Store, manifest: Manifest, wanted: set[str]) -> None:
        self._store, self._wanted = store, wanted
        self._drops = VersionDrops(store, manifest)
        self._earlier: dict[str, _Lister | None] = {}
        self._warn_once = functools.cache(log.warning)
        self._dataset = None
        if isinstance(store, Disk) and store.stat(version_path(manifest.version)):
            self._dataset = Dataset(Folder(Disk(store.location.at(manifest.version))))

    def dropped(self) -> Iterator[Dropped]:
        for number, unit in self._drops.log.units.items():
            drops = self._drops.of_unit(number, self._wanted)
            texts = self._read_back(unit, places_of(drops))
            for drop, segments in zip(drops, texts, strict=True):
                text, target = [*segments, None, None][:2]
                origin = self._drops.origin(number, drop)
                kept = self._kept(int(drop["displaced_by"]), int(drop["stage"]))
                similarity = int(drop[SIMILARITY]) / SCALE or None
                yield Dropped(drop["reason"], origin, text, target, kept, similarity)

    def _kept(self, number: int, after_stages: int) -> KeptInstead | None:
        kept = self._drops.kept(number, after_stages)
        if not isinstance(kept, Kept):
            return self._kept_in_earlier_source(*kept) if kept else None
        if kept.dropped_as:
            return DroppedInTurn(kept.split, None, kept.origin, None, dropped_as=kept.dropped_as)
        assert kept.document is not None
        text = (
            read_document(self._dataset[kept.split], kept.document).text if self._dataset else None
        )
        return KeptInstead(kept.split, kept.document, kept.origin, text)

    def _kept_in_earlier_source(self, source: LoggedSource, number: int) -> KeptInstead | None:
        if source.name not in self._earlier:
            self._earlier[source.name] = self._open_earlier(source)
        lister = self._earlier[source.name]
        gone = KeptInstead(None, None, None, None)
        kept = lister._kept(number, source.after_stages) if lister else gone
        if kept is None or kept.source:
            return kept
        return replace(kept, source=source.name, version=source.version)

    def _open_earlier(self, source: LoggedSource) -> "_Lister | None":
        store = self._store.sibling(source.name)
        with suppress(ShardmillError):
            lister = _Lister(store, load_dataset(store, source.version)[0], set())
            if lister._drops.has_numbers_of(source):
                return lister
        log.warning(
            "%s@%s, or its record of drops, is gone, so what it kept cannot be shown.",
            *(one_line(store.url), source.version),
        )
        return None

    def _read_back(self, unit: LoggedUnit, places: NDArray[np.int64]) -> Iterator[list[str]]:
        """The texts of each place's record: none for a bad one, or without the source."""
        if not len(places):
            return
        done = 0
        try:
            for documents in read_back(self._store, unit):
                found = places_of(documents.origins)
                for place in places[done : places.searchsorted(found.max(initial=-1), "right")]:
                    row, done = int(found.searchsorted(place)), done + 1
                    yield documents.shown(row) if found[row] == place else []
                if done == len(places):
                    break
        except (ShardmillError, OSError) as error:
            self._warn_once("The text is not at hand: %s", str(error))
        yield from ([] for _ in places[done:])
