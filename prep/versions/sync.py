"""Copies one version between disks and object stores: missing files first, the manifest last."""

from dataclasses import dataclass
from functools import partial

from prep.core.alerts import alerts
from prep.core.errors import DataError
from prep.core.interrupts import thread_pool
from prep.core.printable import some_of
from prep.dataset.checksums import Checksum, checksums
from prep.dataset.manifest import MANIFEST, MIX, Manifest, version_of
from prep.store import Mismatch, Store, open_store
from prep.store.checked import checked_blocks
from prep.tasks.cache import report_damage, reported_damage
from prep.versions import runlog
from prep.versions.exclusions import ExclusionRecord, in_force, refuse_if_held
from prep.versions.mix_folder import names_a_mix, open_mix_version, pin_for_mix
from prep.versions.publishing import (
    parse_mix_or_none,
    parse_or_none,
    publish,
    reporting_failure,
    source_store,
    write_lock,
)
from prep.versions.verify import open_version


@dataclass(frozen=True)
class SyncResult:
    status: str  # As for a build.
    version: str
    files: int
    copied_bytes: int


def sync(origin: str, destination: str) -> SyncResult:
    target = open_store(destination)
    return _sync_mix(origin, target) if names_a_mix(origin) else _sync_dataset(origin, target)


def _sync_mix(origin: str, target: Store) -> SyncResult:
    with (
        open_mix_version(origin) as (source, mix, data),
        write_lock(target, [m.name for m in mix.sources]),
    ):
        if version_of(data) != mix.version:
            raise _not_copied(source, MIX, "its content does not hash to its version")
        replacing = target.read(MIX)
        parse_mix_or_none(replacing, target)  # Refuses to replace a newer format.
        parts = []
        for member in mix.sources:
            copy = source_store(target, member.name)
            parts.append(_sync_dataset(f"{source.url}/{member.name}@{member.version}", copy))
            pin_for_mix(copy, member.version)
        status = publish(target, mix.version, data, replacing, MIX)
        with reporting_failure("write the run log"):
            runlog.record(target, command="sync", status=status, version=mix.version)
        files, copied = sum(p.files for p in parts), sum(p.copied_bytes for p in parts)
        return SyncResult(status, mix.version, files, copied)


def _sync_dataset(origin: str, target: Store) -> SyncResult:
    with open_version(origin) as (source, manifest, data), write_lock(target):
        if version_of(data) != manifest.version:
            raise _not_copied(source, MANIFEST, "its content does not hash to its version")
        replacing = target.read(MANIFEST)
        parse_or_none(replacing, target)  # Refuses to replace a newer format.
        _carry_exclusions(source, target, manifest)
        sizes, damaged = target.sizes(), reported_damage(target)
        missing = [
            checksum
            for name, checksum in checksums(manifest).items()
            if name in damaged or not checksum.fits(sizes)
        ]
        with thread_pool(8) as pool:
            copied = sum(pool.map(partial(_copy, source, target), missing))
        report_damage(target, damaged - {checksum.name for checksum in missing})
        status = publish(target, manifest.version, data, replacing)
        with reporting_failure("write the run log"):
            runlog.record(target, command="sync", status=status, version=manifest.version)
        return SyncResult(status, manifest.version, len(missing), copied)


def _carry_exclusions(source: Store, target: Store, manifest: Manifest) -> None:
    """The copy takes over the source's list. If the source never had one, the copy's own holds."""
    if (record := ExclusionRecord.load(source)) is None:
        refuse_if_held(source, manifest, in_force(target))
        return
    record = record.up_to_date()
    refuse_if_held(source, manifest, record)
    copy = ExclusionRecord(record.listed, clean_version=manifest.version)
    before = ExclusionRecord.load_for_writing(target)
    if before and (lifted := before.listed - record.listed):
        alerts.warning("The source does not exclude %s, so nor does the copy.", some_of([*lifted]))
    if copy != before:
        copy.save(target)


def _copy(source: Store, target: Store, checksum: Checksum) -> int:
    try:
        with target.writing(checksum.name) as file:
            return sum(map(file.write, checked_blocks(source, checksum)))
    except Mismatch as error:
        raise _not_copied(source, checksum.name, error.fault) from None


def _not_copied(source: Store, name: str, fault: str) -> DataError:
    return DataError(
        f"{source.url}/{name}: {fault}, so the copy was not published. "
        f"Run `prep verify {source.url}`, then build it again."
    )
