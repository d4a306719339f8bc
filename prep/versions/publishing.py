"""How a version becomes the current one: by a build, by a sync, or by a rollback.

Its files come first, then its manifest in `versions/`, and last, in one atomic step, the current
manifest. Nothing after that step may fail the command, since a failing exit code says that the
previous version stands.

A rollback leaves a hold. Until that is released, new versions are kept but do not become current.
"""

import contextlib
import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, Literal

from msgspec.structs import replace

from prep.core.errors import DataError, Locked, ShardmillError, StartOver, UsageError
from prep.dataset.manifest import stated_version, version_path
from prep.dataset.versions import PINS, match_version
from prep.store import Store
from prep.versions import runlog
from prep.versions.folder import (
    HOLD,
    M,
    current_file,
    current_id,
    is_dataset,
    is_held,
    read_current,
    require_dataset,
    write_lock,
)
from prep.versions.history import Entry, History
from prep.versions.pins import MIX_PIN, mix_pins
from prep.versions.takedowns import Takedowns, in_force, refuse_if_held
from prep.versions.version import Version, unless_damaged

log = logging.getLogger(__name__)

Status = Literal["built", "unchanged", "held"]


@contextlib.contextmanager
def publishing(
    store: Store,
    kind: type[M],
    *,
    exclude: str | None,
    keep: int | None,
    sources: Collection[str] = (),
    of_mix: Takedowns | None = None,
) -> Iterator["Publisher[M]"]:
    """Lock a folder for the build of a dataset, or of a mix with these `sources`.

    `exclude` is the file that `clean.exclude` names, and `keep` the number of versions to keep.
    A source of a mix is given the mix's takedowns.
    """
    with write_lock(store, sources):
        takedowns = of_mix or Takedowns.for_build(store, exclude)
        takedowns.save(store)  # First, so that they hold even if the build fails.
        yield Publisher(store, kind, takedowns, keep, in_mix=bool(of_mix))


class Publisher(Generic[M]):
    """A build's view of its folder. It calls `publish`, and then `finish`."""

    def __init__(
        self, store: Store, kind: type[M], takedowns: Takedowns, keep: int | None, in_mix: bool
    ) -> None:
        self.store, self.takedowns, self._keep, self._in_mix = store, takedowns, keep, in_mix
        self.current: M | None
        self.current, self._replacing = read_current(store, kind)
        self._history = History(store)
        with contextlib.suppress(OSError):  # An old folder gets one, even if the build fails.
            self._history.save()

    @property
    def selection(self) -> str | None:
        """The selection key that the current version was built with, if that is known."""
        return self._history[self.current.version].selection if self.current else None

    def is_new(self, manifest: M) -> bool:
        return manifest.to_bytes() != self._replacing

    def publish(
        self,
        manifest: M,
        *,
        limited: bool,
        selection: str | None = None,
        tokenizer: str | None = None,
        recipe: str | None = None,
    ) -> Status:
        """If `limited`, it holds only the start of the source."""
        self._new = Version(self.store, manifest, manifest.to_bytes())
        if not (limited or self._in_mix):  # Or a listed document may well lie elsewhere.
            self.takedowns.warn_of_unmatched()
        self.takedowns.note_clean(self._new)
        entry = Entry(manifest.version, runlog.now(), selection, tokenizer=tokenizer, recipe=recipe)
        self._status = make_current(self._new, self._replacing, self._history, entry)
        if self._status == "held":
            self.takedowns.refuse_if_still_current(self.store)
        return self._status

    def finish(self, facts: Mapping[str, object]) -> None:
        """Clear out old versions or warn of them, and write the build's line in the run log."""
        # A mix clears out the versions of its sources, once it no longer names them.
        clears = self._keep and not self._in_mix
        warns = not self._keep and self._status == "built" and not self._new.manifest.sources
        if clears or warns:
            from prep.versions import gc  # Late, so that a build with nothing to do does not wait.

            with reporting_failure("clear out old versions"):
                if clears:
                    gc.collect(self.store, self._keep)
                else:
                    top = self.store.url.rpartition("/")[0] if self._in_mix else self.store.url
                    gc.warn_of_old_versions(self._new, top)
        previous = {"previous": self.current.version} if self.current else {}
        log_run(self.store, **{"command": "build", **facts, **previous})


def make_current(new: Version, replacing: bytes | None, history: History, entry: Entry) -> Status:
    """Keep a version whose files are all in place, and make it current unless a rollback holds."""
    store = new.store
    if new.data != replacing:
        history.save(pending=entry)
    # Readers lock this file against gc, and replacing it would void their locks.
    if store.read(version_path(new.id)) != new.data:
        store.flush()
        store.put(version_path(new.id), new.data)
    status: Status = "unchanged" if new.data == replacing else _swap_unless_held(new, replacing)
    with reporting_failure("write the history of versions"):
        history.add(replace(entry, rejected=status == "held"))
        history.save()
    return status


def _swap_unless_held(new: Version, replacing: bytes | None) -> Status:
    held = (new.store.read(HOLD) or b"").decode(errors="replace").strip()
    held_manifest = new.store.read(version_path(held)) if held not in ("", new.id) else None
    # Under a hold, the current manifest is written only if it was lost or damaged.
    if held_manifest is None or held_manifest != replacing:
        new.store.swap(new.manifest.FILE, held_manifest or new.data, replacing)
    return "held" if held_manifest else "built"


def roll_back(store: Store, prefix: str | None) -> str:
    """Make a version current (by default the one before), and hold it against later builds."""
    with write_lock(store, existing=True):
        _refuse_source_of_mix(store, "Roll back")
        history, replacing = History(store), store.read(current_file(store))
        current = stated_version(replacing or b"")
        earlier = (entry.version for entry in history.before(current) if not entry.rejected)
        if not (prefix := prefix or next(earlier, None)):
            raise UsageError(f"{store.url} has no earlier version. `prep versions` lists them.")
        wanted = Version.load(store, match_version(prefix, history.versions, store.url))
        _check_publishable(wanted)
        history.roll_back(current, wanted.id)
        history.save()
        store.put(HOLD, f"{wanted.id}\n".encode())
        store.swap(wanted.manifest.FILE, wanted.data, replacing)
        log_run(store, command="rollback", status="held", version=wanted.id, previous=current)
        return wanted.id


def _refuse_source_of_mix(store: Store, action: str) -> None:
    if mix_pins(store):
        raise UsageError(
            f"{store.url} is a source of a mix, which would go on as it is. {action} the "
            f"mix's folder instead. If there is no such mix any more, delete {PINS}/*{MIX_PIN}."
        )


def _check_publishable(version: Version) -> None:
    for each in version.walk():
        for missing in each.missing_from(each.store):
            path = f"{each.store.url}/{missing.name}".removeprefix(f"{version.store.url}/")
            raise DataError(f"Version {version.id} is not whole: {path} is missing or damaged.")
    refuse_if_held(version, in_force(version), "published")


def release(store: Store) -> None:
    with write_lock(store, existing=True):
        store.delete([HOLD])
        store.flush()
        log_run(store, command="rollback", status="released")


def restore(store: Store, hashes: Collection[str]) -> None:
    """Lift the takedown of these hashes, so that the next build brings their documents back."""
    with write_lock(store, existing=True):
        _refuse_source_of_mix(store, "Restore in")
        Takedowns(store).restore(hashes)
        log_run(store, command="restore", status="restored", hashes=sorted(hashes))


@dataclass(frozen=True)
class Listed:
    """A line of `prep versions`."""

    version: str
    made: str | None
    documents: int | None  # None if its manifest is damaged.
    tokens: int | None
    current: bool
    held: bool


def list_versions(store: Store) -> list[Listed]:
    """Oldest first."""
    require_dataset(store)
    current, held, listed = current_id(store), is_held(store), []
    for entry in History(store):
        totals: tuple[int | None, int | None] = None, None
        with unless_damaged():
            totals = Version.load(store, entry.version).totals()
        is_current = entry.version == current
        listed.append(Listed(entry.version, entry.made, *totals, is_current, is_current and held))
    return listed


def log_run(store: Store, **facts: object) -> None:
    with reporting_failure("write the run log"):
        runlog.record(store, **facts)


@contextlib.contextmanager
def logging_failure(store: Store) -> Iterator[None]:
    """Around a whole build, so that the run log has even one that never took the lock."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(OSError, ShardmillError):  # The log may be what cannot be written.
            if not isinstance(error, Locked | StartOver) and is_dataset(store):
                runlog.record(store, command="build", status="failed", error=runlog.summary(error))
        raise


@contextlib.contextmanager
def reporting_failure(to_do: str) -> Iterator[None]:
    """For work after publishing, which is reported if it fails, and does not fail the command."""
    try:
        yield
    except (OSError, ShardmillError) as error:
        log.error("Could not %s, which does not affect the dataset: %s", to_do, error)
