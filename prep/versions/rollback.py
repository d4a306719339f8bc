"""Lists the kept versions, and goes back to one of them."""

from dataclasses import dataclass

from prep.core.errors import DataError, UsageError
from prep.dataset.checksums import checksums
from prep.dataset.manifest import Manifest, NewerFormat, stated_version
from prep.dataset.versions import PINS, match_version
from prep.store import Storage
from prep.tasks.cache import reported_damage
from prep.versions import runlog
from prep.versions.exclusions import in_force, refuse_if_held
from prep.versions.mix_folder import load_contents, mix_pins
from prep.versions.pins import MIX_PIN
from prep.versions.publishing import (
    HOLD,
    manifest_name,
    reporting_failure,
    require_dataset,
    write_lock,
)


@dataclass(frozen=True)
class Version:
    version: str
    made: str | None
    documents: int | None  # None if its manifest is damaged.
    tokens: int | None
    current: bool
    held: bool


def list_versions(storage: Storage) -> list[Version]:
    """Oldest first."""
    require_dataset(storage)
    current = stated_version(storage.read(manifest_name(storage)) or b"")
    held = storage.read(HOLD) is not None
    first_made = {run.get("version"): run.get("time") for run in reversed(runlog.runs(storage))}
    versions = []
    for name in runlog.history(storage):
        now = name == current
        versions.append(
            Version(name, first_made.get(name), *_size(storage, name), now, now and held)
        )
    return versions


def _size(storage: Storage, version: str) -> tuple[int | None, int | None]:
    try:
        contents = load_contents(storage, version)
    except NewerFormat:
        raise
    except DataError:
        return None, None
    return contents.documents, contents.tokens


def roll_back(storage: Storage, prefix: str | None) -> str:
    """Make a version current (by default the one before), and hold it against later builds."""
    with write_lock(storage, existing=True):
        if mix_pins(storage):
            raise UsageError(
                f"{storage.url} is a source of a mix, which would go on as it is. Roll back the "
                f"mix's folder instead. If there is no such mix any more, delete {PINS}/*{MIX_PIN}."
            )
        name = manifest_name(storage)
        replacing = storage.read(name)
        current = stated_version(replacing or b"")
        wanted = match_version(
            prefix or _previous(storage, current), runlog.history(storage), storage.url
        )
        contents = load_contents(storage, wanted)
        for source, manifest in contents.datasets:
            _check_whole(source, manifest, wanted, source.url.removeprefix(storage.url))
            refuse_if_held(source, manifest, in_force(source))
        storage.put(HOLD, f"{wanted}\n".encode())
        storage.swap(name, contents.data, replacing)
        with reporting_failure("write the run log"):
            versions = {"version": wanted, "previous": current}
            runlog.record(storage, command="rollback", status="held", **versions)
        return wanted


def _check_whole(source: Storage, manifest: Manifest, version: str, subfolder: str) -> None:
    sizes, damaged = source.sizes(), reported_damage(source)
    for name, checksum in checksums(manifest).items():
        if name in damaged or not checksum.fits(sizes):
            path = f"{subfolder}/{name}".lstrip("/")
            raise DataError(f"Version {version} is not whole: {path} is missing or damaged.")


def release(storage: Storage) -> None:
    with write_lock(storage, existing=True):
        storage.delete([HOLD])
        storage.flush()
        with reporting_failure("write the run log"):
            runlog.record(storage, command="rollback", status="released")


def _previous(storage: Storage, current: str | None) -> str:
    """The version that was current before this one, skipping any that was rolled back from."""
    kept = runlog.history(storage)
    rejected = set()
    for run in runlog.runs(storage):
        if run.get("status") == "built":
            rejected.discard(run.get("version"))
        elif run.get("status") == "held":
            rejected.add(run.get("previous" if run["command"] == "rollback" else "version"))
    earlier = kept[: kept.index(current)] if current in kept else kept
    earlier = [version for version in earlier if version not in rejected]
    if not earlier:
        raise UsageError(f"{storage.url} has no earlier version. `prep versions` lists them.")
    return earlier[-1]
