"""Lists the kept versions, and goes back to one of them."""

from dataclasses import dataclass

from prep import runlog
from prep.dataset.manifest import MANIFEST
from prep.errors import DataError, UsageError
from prep.maintenance.checksums import checksums
from prep.publishing import HOLD, claimed, current_manifest, load_version, require_dataset
from prep.storage import Storage


@dataclass(frozen=True)
class Version:
    version: str
    made: str | None
    documents: int
    tokens: int
    current: bool
    held: bool


def list_versions(storage: Storage) -> list[Version]:
    """Oldest first."""
    require_dataset(storage)
    current = current_manifest(storage.read(MANIFEST), storage)
    held = storage.read(HOLD) is not None
    first_made = {run.get("version"): run.get("time") for run in reversed(runlog.runs(storage))}
    versions = []
    for name in runlog.history(storage):
        manifest, _ = load_version(storage, name)
        tokens = sum(split.tokens for split in manifest.splits.values())
        now = current is not None and current.version == name
        versions.append(
            Version(name, first_made.get(name), manifest.records.kept, tokens, now, now and held)
        )
    return versions


def roll_back(storage: Storage, prefix: str | None) -> str:
    """Make a version current (by default the one before), and hold it against later builds."""
    with claimed(storage, existing=True):
        replacing = storage.read(MANIFEST)
        manifest, data = load_version(storage, prefix or _previous(storage, replacing))
        sizes = storage.sizes()
        for name, checksum in checksums(manifest).items():
            if name not in sizes or checksum.size not in (None, sizes[name]):
                raise DataError(f"Version {manifest.version} is not whole: check {name}.")
        storage.put(HOLD, f"{manifest.version}\n".encode())
        storage.swap(MANIFEST, data, replacing)
        runlog.record(storage, command="rollback", status="held", version=manifest.version)
        return manifest.version


def release(storage: Storage) -> None:
    with claimed(storage, existing=True):
        storage.delete([HOLD])
        storage.flush()
        runlog.record(storage, command="rollback", status="released")


def _previous(storage: Storage, manifest: bytes | None) -> str:
    versions, current = runlog.history(storage), current_manifest(manifest, storage)
    if current and current.version in versions:
        versions = versions[: versions.index(current.version)]
    if not versions:
        raise UsageError(f"{storage.url} has no earlier version. `prep versions` lists them.")
    return versions[-1]
