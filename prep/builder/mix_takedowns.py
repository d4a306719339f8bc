"""A mix's part in `clean.exclude`. One list serves all its sources, so it reports for them all."""

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from prep.builder import takedowns
from prep.builder.units import Unit
from prep.core.errors import DataError
from prep.dataset.mix_manifest import MixManifest
from prep.store import Store
from prep.tasks.cached_task import Job
from prep.versions.exclusions import ExclusionRecord, docs_files_of, find_listed, read_list
from prep.versions.mix_folder import kept_mixes, load_contents, source_folders
from prep.versions.publishing import write_lock


def record_exclusions(store: Store, path: str | None) -> ExclusionRecord | None:
    """Tell every source that a rollback could bring back, even if the build never gets to it."""
    listed, before = read_list(path), ExclusionRecord.load_for_writing(store) or ExclusionRecord()
    if listed - before.listed:
        # Now, since each source's build replaces its record of what displaced what.
        with contextlib.suppress(DataError):  # There is no mix yet, or it is damaged.
            takedowns.name_displaced(store, load_contents(store, None).datasets, listed, set())
    if record := takedowns.record_exclusions(store, listed, path):
        named = {member.name for mix in kept_mixes(store).values() for member in mix.sources}
        for name, source in source_folders(store).items():
            if name in named:
                with write_lock(source):
                    takedowns.record_exclusions(source, listed, path, warn=False)
    return record


def report(
    store: Store,
    record: ExclusionRecord,
    units: Sequence[Job[Unit]],
    new: MixManifest,
    current: MixManifest | None,
) -> None:
    """As `takedowns.report`, given the units of all the sources."""
    unmatched = takedowns.warn_of_unmatched(record, units)
    if current and current.version not in (new.version, record.clean_version):
        with contextlib.suppress(DataError):  # Damage in an old version must not stop a build.
            clean = {shard.docs for job in units for shard in job.result().all_shards()}
            if any(
                find_listed(source, record.listed, set(docs_files_of(manifest)) - clean)
                for source, manifest in load_contents(store, None).datasets
            ):
                takedowns.say_what_is_left_to_do(store, current.version)
    if (updated := replace(record, unmatched=unmatched, clean_version=new.version)) != record:
        updated.save(store)
