"""Lists the kept versions, and goes back to one of them."""

from dataclasses import dataclass

from prep.core.errors import DataError, UsageError
from prep.dataset.checksums import checksums
from prep.dataset.manifest import Manifest, NewerFormat, stated_version
from prep.dataset.versions import PINS, match_version
from prep.store import Store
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


def list_versions(store: Store) -> list[Version]:
    """Oldest first."""
    require_dataset(store)
    current = stated_version(store.read(manifest_name(store)) or b"")
    held = store.read(HOLD) is not None
    first_made = {run.get("version"): run.get("time") for run in reversed(runlog.runs(store))}
    versions = []
    for name in runlog.history(store):
        now = name == current
        versions.append(Version(name, first_made.get(name), *_size(store, name), now, now and held))
    return versions


def _size(store: Store, version: str) -> tuple[int | None, int | None]:
    try:
        contents = load_contents(store, version)
    except NewerFormat:
        raise
    except DataError:
        return None, None
    return contents.documents, contents.tokens


def roll_back(store: Store, prefix: str | None) -> str:
    """Make a version current (by default the one before), and hold it against later builds."""
    with write_lock(store, existing=True):
        if mix_pins(store):
            raise UsageError(
                f"{store.url} is a source of a mix, which would go on as it is. Roll back the "
                f"mix's folder instead. If there is no such mix any more, delete {PINS}/*{MIX_PIN}."
            )
        name = manifest_name(store)
        replacing = store.read(name)
        current = stated_version(replacing or b"")
        wanted = match_version(
            prefix or _previous(store, current), runlog.history(store), store.url
        )
        contents = load_contents(store, wanted)
        for source, manifest in contents.datasets:
            _check_whole(source, manifest, wanted, source.url.removeprefix(store.url))
            refuse_if_held(source, manifest, in_force(source))
        store.put(HOLD, f"{wanted}\n".encode())
        store.swap(name, contents.data, replacing)
        with reporting_failure("write the run log"):
            versions = {"version": wanted, "previous": current}
            runlog.record(store, command="rollback", status="held", **versions)
        return wanted


def _check_whole(source: Store, manifest: Manifest, version: str, subfolder: str) -> None:
    sizes, damaged = source.sizes(), reported_damage(source)
    for name, checksum in checksums(manifest).items():
        if name in damaged or not checksum.fits(sizes):
            path = f"{subfolder}/{name}".lstrip("/")
            raise DataError(f"Version {version} is not whole: {path} is missing or damaged.")


def release(store: Store) -> None:
    with write_lock(store, existing=True):
        store.delete([HOLD])
        store.flush()
        with reporting_failure("write the run log"):
            runlog.record(store, command="rollback", status="released")


def _previous(store: Store, current: str | None) -> str:
    """The version that was current before this one, skipping any that was rolled back from."""
    kept = runlog.history(store)
    rejected = set()
    for run in runlog.runs(store):
        if run.get("status") == "built":
            rejected.discard(run.get("version"))
        elif run.get("status") == "held":
            rejected.add(run.get("previous" if run["command"] == "rollback" else "version"))
    earlier = kept[: kept.index(current)] if current in kept else kept
    earlier = [version for version in earlier if version not in rejected]
    if not earlier:
        raise UsageError(f"{store.url} has no earlier version. `prep versions` lists them.")
    return earlier[-1]
