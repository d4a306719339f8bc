"""What a folder holds (a dataset, a mix, or someone else's files), and who may write to it."""

import contextlib
from collections.abc import Collection, Iterator
from typing import TypeVar, cast

from prep.core.errors import DataError, UsageError
from prep.dataset.manifest import (
    MANIFEST,
    MIX,
    SOURCE_NAME,
    AnyManifest,
    Manifest,
    MixManifest,
    NewerFormat,
    stated_version,
)
from prep.dataset.versions import read_optional
from prep.store import LOCK_FILE, Store, translate_os_errors

HOLD = "hold"  # While it exists, builds leave the current version alone.

M = TypeVar("M", bound=AnyManifest)


def current_file(store: Store) -> str:
    """The file that holds the current version."""
    return MANIFEST if read_optional(store, MIX) is None else MIX


def current_id(store: Store) -> str | None:
    """The current version, without the cost of parsing its manifest."""
    return stated_version(read_optional(store, MIX) or store.read(MANIFEST) or b"")


def read_current(store: Store, kind: type[M]) -> tuple[M | None, bytes | None]:
    """The current manifest, parsed and raw. A damaged one parses as None: a build rewrites it."""
    data = store.read(kind.FILE)
    try:
        return cast(M, kind.parse(data, store.shown(kind.FILE))) if data else None, data
    except NewerFormat:
        raise
    except DataError:
        return None, data


def is_held(store: Store) -> bool:
    return read_optional(store, HOLD) is not None


def is_dataset(store: Store) -> bool:
    """Whether it has the lock file or, as a copy without hidden files would, a manifest."""
    if read_optional(store, LOCK_FILE) is not None:
        return True
    is_mix = current_file(store) == MIX and read_current(store, MixManifest)[0]
    return bool(is_mix or read_current(store, Manifest)[0])


def require_dataset(store: Store) -> None:
    with translate_os_errors(store.url):
        if not is_dataset(store):
            raise DataError(f"No dataset in {store.url}. Build one with `prep build`.")


def source_folders(store: Store) -> dict[str, Store]:
    """Every dataset in a mix's folder, even if no version names it yet. A dataset has none."""
    names = sorted(store.top_level())
    if MIX not in names and _is_single(names):
        return {}
    folders = {name: store.child(name) for name in filter(SOURCE_NAME.fullmatch, names)}
    return {name: folder for name, folder in folders.items() if is_dataset(folder)}


def check_writable(store: Store, sources: Collection[str] = ()) -> None:
    """Refuse a folder that holds something other than a dataset, or a mix with these sources."""
    with translate_os_errors(store.url):
        others = [n for n in store.top_level() if not n.startswith(".") and n != "lost+found"]
        # A dataset may be moved into a new mix, to become one of its sources.
        others = [
            name for name in others if not (name in sources and is_dataset(store.child(name)))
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
    if sources and _is_single(others):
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


def _is_single(top_level: list[str]) -> bool:
    return MANIFEST in top_level or "shards" in top_level
