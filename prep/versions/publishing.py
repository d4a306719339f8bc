"""Who may write to a dataset's folder, and how a version becomes the current one."""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Literal

from prep.core.errors import DataError, ShardmillError, UsageError
from prep.dataset.manifest import MANIFEST, MIX, Manifest, NewerFormat, version_path
from prep.dataset.mix_manifest import MixManifest
from prep.dataset.versions import M, match_version
from prep.store import LOCK_FILE, Store, open_store, translate_os_errors
from prep.versions.runlog import history

log = logging.getLogger(__name__)

HOLD = "hold"  # While it exists, builds leave the current version alone.


def holds_mix(store: Store) -> bool:
    with translate_os_errors(store.url):
        return store.read(MIX) is not None


def source_store(mix: Store, name: str) -> Store:
    return open_store(f"{mix.url}/{name}")


def manifest_name(store: Store) -> str:
    """The file that holds the current version."""
    return MIX if holds_mix(store) else MANIFEST


def is_dataset(store: Store) -> bool:
    """Whether it has the lock file or, as a copy without hidden files would, a manifest."""
    if store.read(LOCK_FILE) is not None:
        return True
    if parse_mix_or_none(store.read(MIX), store):
        return True
    return parse_or_none(store.read(MANIFEST), store) is not None


def check_writable(store: Store, sources: Collection[str] = ()) -> None:
    """Refuse a folder that holds something other than a dataset, or a mix with these sources."""
    with translate_os_errors(store.url):
        others = [n for n in store.top_level() if not n.startswith(".") and n != "lost+found"]
        # A dataset may be moved into a new mix, to become one of its sources.
        others = [
            name
            for name in others
            if not (name in sources and is_dataset(source_store(store, name)))
        ]
        if others and not is_dataset(store):
            raise UsageError(
                f"{store.url} holds {min(others)} and is not a shardmill dataset. "
                "Choose an empty or new folder."
            )
    if not sources and MIX in others:
        raise UsageError(
            f"{store.url} holds a mix, and this is a single dataset. Choose another folder, or "
            "write the input as a [sources.NAME] table."
        )
    if sources and not {MANIFEST, "shards"}.isdisjoint(others):
        raise UsageError(
            f"{store.url} holds a single dataset, and this is a mix. Choose another folder. To "
            "reuse the dataset's tokens, copy it into that one, under the name of its source."
        )


@contextlib.contextmanager
def write_lock(
    store: Store, sources: Collection[str] = (), *, existing: bool = False
) -> Iterator[None]:
    """Be the only writer of a dataset, or of a mix with these sources, or of what is `existing`."""
    if existing:
        require_dataset(store)
    else:
        check_writable(store, sources)
    with translate_os_errors(store.url), store.lock():
        yield


def require_dataset(store: Store) -> None:
    with translate_os_errors(store.url):
        if not is_dataset(store):
            raise DataError(f"No dataset in {store.url}. Build one with `prep build`.")


def parse_or_none(data: bytes | None, store: Store) -> Manifest | None:
    """None if there is no manifest or it is damaged, since a build rewrites both."""
    return _unless_damaged(Manifest.parse, data, f"{store.url}/{MANIFEST}")


def parse_mix_or_none(data: bytes | None, store: Store) -> MixManifest | None:
    return _unless_damaged(MixManifest.parse, data, f"{store.url}/{MIX}")


def _unless_damaged(
    parse: Callable[[bytes, object], M], data: bytes | None, where: str
) -> M | None:
    try:
        return parse(data, where) if data else None
    except NewerFormat:
        raise
    except DataError:
        return None


def load_version(store: Store, prefix: str | None) -> tuple[Manifest, bytes]:
    """A kept version, or the current one."""
    name = MANIFEST
    if prefix is not None:
        name = version_path(match_version(prefix, history(store), store.url))
    data = store.read(name)
    if data is None:
        raise DataError(f"No dataset in {store.url}: it has no {name}. Run `prep build`.")
    return Manifest.parse(data, f"{store.url}/{name}"), data


def publish(
    store: Store, version: str, data: bytes, replacing: bytes | None, manifest: str = MANIFEST
) -> Literal["built", "unchanged", "held"]:
    """Save a manifest whose files are all in place, and make it current unless a rollback holds."""
    # Readers lock this file against gc, and replacing it would void their locks.
    if store.read(version_path(version)) != data:
        store.flush()
        store.put(version_path(version), data)
    if data == replacing:
        return "unchanged"
    held = (store.read(HOLD) or b"").decode(errors="replace").strip()
    held_manifest = store.read(version_path(held)) if held not in ("", version) else None
    # Under a hold, the current manifest is written only if it was lost or damaged.
    if held_manifest is None or held_manifest != replacing:
        store.swap(manifest, held_manifest or data, replacing)
    return "held" if held_manifest else "built"


@contextlib.contextmanager
def reporting_failure(to_do: str) -> Iterator[None]:
    """For work after publishing. A failing exit code would say that the old version stands."""
    try:
        yield
    except (OSError, ShardmillError) as error:
        log.error("Could not %s, which does not affect the dataset: %s", to_do, error)
