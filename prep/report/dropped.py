"""The records that a version dropped, with their text read back from the source."""

import functools
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.builder.unit_reader import UnitReader
from prep.builder.units import FileRange, Unit
from prep.core.documents import CONVERSATION, ORIGIN, Documents, Message, text_of
from prep.core.errors import DataError, ShardmillError, UsageError
from prep.core.printable import did_you_mean, one_line, some_of
from prep.dataset import Dataset, Origin
from prep.dataset.manifest import Manifest
from prep.report.passages import read_document
from prep.select.drop_log import Clusters, DropLog, LoggedSource, LoggedUnit, read_drops
from prep.sources import is_unchanged
from prep.steps import Curator
from prep.store import Disk, Store, open_store, read_by_content
from prep.versions.publishing import load_version
from prep.versions.verify import open_version

log = logging.getLogger(__name__)

_ENTRY = np.dtype([("reason", object), *ORIGIN.descr, ("displaced_by", np.int64)])
_NOT_DISPLACED = np.iinfo(np.int64).min
_LINE_BITS = 40
_Warn = Callable[..., None]


@dataclass(frozen=True)
class Dropped:
    reason: str
    origin: Origin
    text: str | None = None  # As the source has it, before any step.
    target: str | None = None  # For a pair, whose input is `text`.
    kept: "KeptInstead | None" = None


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


def list_dropped(
    sources: Mapping[str | None, str], reason: str | None, limit: int | None
) -> Iterator[tuple[str | None, Dropped]]:
    """In source order, each with its source. `reason` may also be a step, for all of its rules."""
    with ExitStack() as stack:
        opened = {name: stack.enter_context(open_version(at))[:2] for name, at in sources.items()}
        wanted = _matching_reasons(reason, [manifest for _, manifest in opened.values()])
        for name, (store, manifest) in opened.items():
            expected = sum(manifest.records.dropped.get(each, 0) for each in wanted)
            left = expected if limit is None else min(expected, limit)
            limit = None if limit is None else limit - left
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
        self._log = DropLog.load(store, manifest.version)
        self._shards = self._log.all_shards(manifest)
        self._clusters = Clusters(store, self._shards)
        self._earlier: dict[str, _Lister | None] = {}
        self._files = json.loads(read_by_content(store, manifest.origins))
        self._warn_once = functools.cache(log.warning)
        self._dataset = Dataset(store.root, manifest.version) if isinstance(store, Disk) else None

    def dropped(self) -> Iterator[Dropped]:
        shards = defaultdict(list)
        for position, shard in enumerate(self._log.shards):
            shards[shard.unit].append(position)
        for number, unit in self._log.units.items():
            entries = np.concatenate([np.empty(0, _ENTRY), *self._entries(unit, shards[number])])
            entries = entries[np.argsort(_places(entries))]
            texts = _read_back(unit, _places(entries), self._warn_once)
            for entry, segments in zip(entries, texts, strict=True):
                text, target = [*segments, None, None][:2]
                origin, kept = self._origin(number, entry), self._kept(entry["displaced_by"])
                yield Dropped(entry["reason"], origin, text, target, kept)

    def _entries(self, unit: LoggedUnit, shards: list[int]) -> Iterator[NDArray[Any]]:
        if unit.drops:
            reasons, drops = read_drops(self._store, unit.drops)
            yield self._wanted_entries(reasons, drops["reason"], drops, _NOT_DISPLACED)
        for position in (n for n in shards if self._log.shards[n].duplicates):
            reasons, listed = self._clusters.duplicates(position)
            origins = self._clusters.docs(position)[listed["document"]]
            yield self._wanted_entries(reasons, listed["reason"], origins, listed["displaced_by"])

    def _wanted_entries(
        self, reasons: list[str], numbers: NDArray[Any], origins: NDArray[Any], displaced_by: Any
    ) -> NDArray[Any]:
        entries = np.empty(len(numbers), _ENTRY)
        entries["reason"], entries["displaced_by"] = (
            np.array(reasons, object)[numbers],
            displaced_by,
        )
        entries["file"], entries["line"] = origins["file"], origins["line"]
        wanted: NDArray[Any] = entries[np.array([r in self._wanted for r in reasons])[numbers]]
        return wanted

    def _kept(self, displaced_by: int) -> KeptInstead | None:
        if displaced_by == _NOT_DISPLACED:
            return None
        kept = self._clusters.kept(displaced_by)
        if isinstance(kept, int):
            return self._kept_in_earlier_source(kept)
        text = (
            read_document(self._dataset[kept.split], kept.document).text if self._dataset else None
        )
        return KeptInstead(kept.split, kept.document, self._origin(kept.unit, kept.entry), text)

    def _kept_in_earlier_source(self, number: int) -> KeptInstead | None:
        for source in reversed(self._log.earlier):
            if (number := number + source.documents) >= 0:
                break
        if source.name not in self._earlier:
            self._earlier[source.name] = self._open_earlier(source)
        lister = self._earlier[source.name]
        kept = lister._kept(number) if lister else KeptInstead(None, None, None, None)
        if kept is None or kept.source:
            return kept
        return replace(kept, source=source.name, version=source.version)

    def _open_earlier(self, source: LoggedSource) -> "_Lister | None":
        store = open_store(f"{self._store.url.rpartition('/')[0]}/{source.name}")
        with suppress(ShardmillError):
            lister = _Lister(store, load_version(store, source.version)[0], set())
            if sum(shard.documents for shard in lister._shards) == source.documents:
                return lister
        log.warning(
            "%s@%s, or its record of drops, is gone, so what it kept cannot be shown.",
            *(one_line(store.url), source.version),
        )
        return None

    def _origin(self, unit: int, entry: Any) -> Origin:
        path, first_line, kind = self._files[unit][entry["file"]]
        return Origin(path, first_line + int(entry["line"]), kind)


def _read_back(unit: LoggedUnit, places: NDArray[np.int64], warn: _Warn) -> Iterator[list[str]]:
    """The segments of the record at each place. None for a bad record, or without the source."""
    ranges = tuple(FileRange(r.source_file(), "", r.options, r.start, r.end) for r in unit.ranges)
    done = 0
    try:
        for each in ranges if len(places) else ():
            if not is_unchanged(each.file):
                raise DataError(f"{each.file.shown} has changed or moved since the last build.")
        for documents in UnitReader(Unit(ranges, 0), Curator()).batches() if len(places) else ():
            found = _places(documents.origins)
            for place in places[done : places.searchsorted(found.max(initial=-1), "right")]:
                row, done = int(found.searchsorted(place)), done + 1
                yield _texts_of(documents, row) if found[row] == place else []
            if done == len(places):
                break
    except (ShardmillError, OSError) as error:
        warn("The text is not at hand: %s", str(error))
    yield from ([] for _ in places[done:])


def _texts_of(documents: Documents, row: int) -> list[str]:
    if documents.are_chats:
        return ["\n".join(map(_as_line, documents.fields[CONVERSATION][row].messages))]
    first = documents.first_segments[row]
    return [documents.segments[first + n].decode() for n in range(documents.segment_counts[row])]


def _as_line(message: Message) -> str:
    calls = message.get("tool_calls")
    parts = [text_of(message), calls and json.dumps(calls, ensure_ascii=False)]
    return " ".join([f"{message['role']}:", *filter(None, parts)])


def _places(origins: NDArray[Any]) -> NDArray[np.int64]:
    """One number for each origin in a unit, in source order."""
    places: NDArray[np.int64] = origins["file"].astype(np.int64) << _LINE_BITS | origins["line"]
    return places
