"""`clean.exclude`, from the build that first meets a hash to the versions that are then barred.

1. `record_exclusions` writes the list into the folder, before anything can fail the build.
2. `outdated_units` says which cached units must be built again. The list is no part of a unit's
   key, or one more hash would have everything tokenized again.
3. `report` tells the user of hashes that matched nothing, and of what is left to do.
4. From then on, `refuse_if_held` bars the versions that hold a listed document.

One list serves all the sources of a mix, so the mix reports for them all.
"""

import contextlib
import logging
import os
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from prep.core.alerts import alerts
from prep.core.errors import DataError
from prep.core.printable import one_line, some_of
from prep.dataset.manifest import Manifest
from prep.select.drop_log import displaced
from prep.store import Store
from prep.tasks.results import TaskResult
from prep.versions.exclusions import ExclusionRecord, Hashes, find_listed, hex_of
from prep.versions.folder import is_held, source_folders, write_lock
from prep.versions.version import Version, kept_versions

log = logging.getLogger(__name__)

DISPLACED = "displaced.txt"
_NAMED = 20  # In one message.


def record_exclusions(
    store: Store, listed: Hashes, path: str | None, current: Version | None
) -> ExclusionRecord | None:
    """A build does this first, so that a rollback is refused even if the build then fails."""
    before = ExclusionRecord.load_for_writing(store)
    if before is None and path is None:
        return None
    listed_before = before.listed if before else Hashes()
    if lifted := listed_before - listed:
        alerts.warning(
            "%s no longer excluded, so any document with one comes back: %s. "
            "If that is a mistake, check clean.exclude and its file.",
            *_described(lifted, "is", "are"),
        )
    if current and listed - listed_before:
        # Now, since the build may replace the record of what displaced what.
        with contextlib.suppress(DataError):  # Damage in an old version must not stop a build.
            _name_displaced(current, listed)
    record = _save(store, before, listed, path)
    # A rollback of a mix could bring back a source that this build never gets to.
    if sources := source_folders(store):
        named = {member.name for each in kept_versions(store) for member in each.manifest.sources}
        for source in (sources[name] for name in sources if name in named):
            with write_lock(source):
                _save(source, ExclusionRecord.load_for_writing(source), listed, path)
    return record


def _save(
    store: Store, before: ExclusionRecord | None, listed: Hashes, path: str | None
) -> ExclusionRecord:
    record = replace(before or ExclusionRecord(), path=os.fsencode(path) if path else None)
    if record.listed != listed or not record.clean_version:
        record = replace(record, listed=listed, clean_version=None)
    if record != before:
        record.save(store)
    return record


def outdated_units(store: Store, listed: Hashes, units: Mapping[str, TaskResult]) -> set[str]:
    """The keys of the units that left out a document no longer listed, or kept one that now is."""
    unchecked = {
        key: unit for key, unit in units.items() if unit.exclusions_digest != listed.digest
    }
    holding = find_listed(store, listed, _docs_files(unchecked.values()))
    return {
        key
        for key, unit in unchecked.items()
        if Hashes.of(unit.excluded) - listed or any(s.docs in holding for s in unit.all_shards())
    }


def report(
    record: ExclusionRecord,
    new: Version,
    current: Version | None,
    units: Collection[TaskResult],
    limited: bool,
) -> ExclusionRecord:
    """Warn the user, and give the record with what was said, so that it is not said each night.

    Call this before publishing. After that, a crash would lose the warnings for good.
    """
    if not limited:  # Or a listed document may well lie past the limit.
        record = replace(record, unmatched=_warn_of_unmatched(record, units))
    if current and current.id not in (new.id, record.clean_version):
        with contextlib.suppress(DataError):  # Damage in an old version must not stop a build.
            clean = _docs_files(units).union(*(each.docs_files() for each in new.walk()))
            if _first_finding(current, record.listed, clean):
                _advise_purge(current)
    return record


def refuse_if_held(version: Version, record: ExclusionRecord) -> None:
    """Call this before a version is published again."""
    if version.id != record.clean_version and (finding := _first_finding(version, record.listed)):
        raise DataError(
            f"Version {version.id} {finding}, so it cannot be published. Build from its "
            "source and recipe instead, with clean.exclude set, or choose another version."
        )


def _first_finding(version: Version, listed: Hashes, clean: Collection[str] = ()) -> str | None:
    """What a version holds of the list. The `.docs` files that are `clean` are not read."""
    for each in version.walk() if listed else ():
        suspects = each.docs_files().difference(clean)
        for finding in find_listed(each.store, listed, suspects).values():
            return finding
    return None


def _docs_files(units: Collection[TaskResult]) -> set[str]:
    return {shard.docs for unit in units for shard in unit.all_shards()}


def _warn_of_unmatched(record: ExclusionRecord, units: Collection[TaskResult]) -> Hashes:
    unmatched = record.listed - Hashes.of(each for unit in units for each in unit.excluded)
    if unmatched:
        # Cron should mail this once, and not every night after a source has dropped the document.
        new = unmatched - record.unmatched
        (log.warning if new else log.info)(
            "%s no document: %s. A hash is of the cleaned text, so an edit to the source or to "
            "[clean] can change it: check with `prep search`.",
            *_described(new or unmatched, "in clean.exclude matches", "in clean.exclude match"),
        )
    return unmatched


def _described(hashes: Hashes, one: str, many: str) -> tuple[str, str]:
    subject = f"1 hash {one}" if len(hashes) == 1 else f"{len(hashes):,} hashes {many}"
    return subject, some_of(list(hashes), _NAMED)


def _advise_purge(version: Version) -> None:
    folder = one_line(shlex.quote(version.store.url))
    if is_held(version.store):
        alerts.warning(
            "A rollback holds version %s, so an excluded document is still published. "
            "Run `prep rollback %s --release`, and build again.",
            *(version.id, folder),
        )
    else:
        log.info(
            "To erase the excluded documents from old versions, run: prep gc %s --purge", folder
        )


def _name_displaced(version: Version, listed: Hashes) -> None:
    if lines := list(_displaced([*version.datasets().values()], listed)):
        version.store.put(DISPLACED, "".join(f"{line}\n" for line in lines).encode())
        alerts.warning(
            "The excluded documents had displaced %s near duplicate%s, and one takes the place of "
            "each unless it is excluded too:\n%s\nThey are all listed in %s.",
            *(f"{len(lines):,}", "s" * (len(lines) > 1), "\n".join(lines[:_NAMED])),
            one_line(f"{version.store.url}/{DISPLACED}"),
        )


def _displaced(sources: Sequence[tuple[Store, Manifest]], listed: Hashes) -> Iterator[str]:
    """The near duplicates that were dropped for a listed document, as lines of a list."""
    for each in displaced(sources, listed.among):
        source = f" in {sources[each.source][0].url.rpartition('/')[2]}" * (len(sources) > 1)
        yield f"{hex_of(each.entry)}  # {each.origin}{source}"
