"""`prep sync`: copies one version to a disk or an object store.

The copy publishes it as a build would: the missing files first, each checked on the way, then the
children, and the manifest last. The takedowns and the version's entry in the history go with it,
so that the copy refuses and purges as the original does.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from prep.core.errors import DataError
from prep.core.interrupts import thread_pool
from prep.dataset.manifest import version_of
from prep.store import Checksum, Mismatch, Store, checked_blocks, open_output
from prep.tasks.cache import report_damage, reported_damage
from prep.versions import runlog
from prep.versions.folder import read_current, write_lock
from prep.versions.history import History
from prep.versions.pins import pin_for_mix
from prep.versions.publishing import Status, log_run, make_current
from prep.versions.takedowns import Takedowns, in_force, is_from_before, refuse_if_held
from prep.versions.version import Version, open_version

_THREADS = 8


@dataclass(frozen=True)
class SyncResult:
    status: Status
    version: str
    files: int
    copied_bytes: int


class _Carried(NamedTuple):
    takedowns: Takedowns  # The copy's.
    is_clean: bool  # Whether the version was made since the original's last takedown.


def sync(origin: str, destination: str) -> SyncResult:
    target = open_output(destination)
    with open_version(origin) as version:
        return _sync(version, target)


def _sync(version: Version, target: Store, of_mix: _Carried | None = None) -> SyncResult:
    manifest = version.manifest
    with write_lock(target, [member.name for member in manifest.sources]):
        if version_of(version.data) != version.id:
            fault = "its content does not hash to its version"
            raise _not_copied(version.store, manifest.FILE, fault)
        _, replacing = read_current(target, type(manifest))  # This refuses a newer format.
        history = History(target)
        takedowns, is_clean = carried = of_mix or _carry_takedowns(version, target)
        takedowns.save(target)
        files, copied = _copy_missing(version, target)
        for name, child in version.children().items():
            done = _sync(child, folder := target.child(name), carried)
            pin_for_mix(folder, child.id)
            files, copied = files + done.files, copied + done.copied_bytes
        entry = History(version.store)[version.id]
        entry = replace(entry, made=entry.made or runlog.now(), rejected=False)
        copy = Version(target, manifest, version.data)
        if is_clean:
            takedowns.note_clean(copy)
        status = make_current(copy, replacing, history, entry)
        if status == "held":
            takedowns.refuse_if_still_current(target)
        log_run(target, command="sync", status=status, version=version.id)
        return SyncResult(status, version.id, files, copied)


def _carry_takedowns(version: Version, target: Store) -> _Carried:
    """The copy gains those of the original, and keeps its own."""
    record, takedowns = in_force(version), Takedowns(target)
    takedowns.record = takedowns.record.merged(record)
    takedowns.save()
    refuse_if_held(version, takedowns.record, "published")
    return _Carried(takedowns, not is_from_before(version, record))


def _copy_missing(version: Version, target: Store) -> tuple[int, int]:
    """The number of files that were copied, and of bytes."""
    missing = version.missing_from(target)
    with thread_pool(_THREADS) as pool:
        copied = sum(pool.map(partial(_copy, version.store, target), missing))
    if missing:
        report_damage(target, reported_damage(target) - {checksum.name for checksum in missing})
    return len(missing), copied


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
