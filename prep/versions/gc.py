"""`prep gc`: removes old versions, and then the files that no kept version needs.

A version stays if it is among the newest, or is in use: current, pinned, or open in a reader. A
purge also removes every version from before the last takedown, and the cached units that hold an
excluded document. In a mix, the mix's own versions go first, which frees those of its sources.
"""

import contextlib
import logging
import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import msgspec

from prep.core.files import lock_file
from prep.core.printable import one_line
from prep.dataset.files import build_outputs
from prep.dataset.manifest import version_path
from prep.select.drop_log import drop_files
from prep.store import Disk, Store
from prep.tasks.cache import Cache
from prep.versions import runlog
from prep.versions.folder import current_file, current_id, is_held, source_folders, write_lock
from prep.versions.history import History
from prep.versions.marks import MarkFiles, find_stored
from prep.versions.pins import Pins, check_pins, mix_pins, pin_for_mix
from prep.versions.takedowns import Takedowns
from prep.versions.version import Version, kept_versions

log = logging.getLogger(__name__)

_OPEN = "open in a reader"


@dataclass(frozen=True)
class GcResult:
    """Of one folder."""

    kept: dict[str, str]  # Version -> why.
    removed: list[str]
    files: int
    freed_bytes: int
    findings: dict[str, str]  # In a purge: a version -> why it must go.
    blockers: dict[str, list[str]]  # One of those that had to stay -> why.


@dataclass(frozen=True)
class _Found:
    """What a purge must remove from one folder."""

    versions: dict[str, str] = field(default_factory=dict)  # As `GcResult.findings`.
    docs_files: Collection[str] = ()


def collect(store: Store, keep: int | None, purge: bool = False) -> dict[str | None, GcResult]:
    """Keep the newest `keep` versions, or all. The caller holds the folder's lock.

    Gives the folder's result under None, and after it that of each source of a mix.
    """
    sources = source_folders(store)
    with contextlib.ExitStack() as locks:
        for source in sources.values():
            locks.enter_context(write_lock(source, existing=True))
        found = _search(store, sources) if purge else dict.fromkeys([None, *sources], _Found())
        own = _collect_folder(store, keep, found[None], has_files=not sources)
        _pin_sources(store, sources)
        results: dict[str | None, GcResult] = {None: own}
        for name, source in sources.items():
            results[name] = _collect_folder(source, keep, found[name], is_source=True)
        for folder in (store, *sources.values()) if purge else ():
            runlog.scrub(folder)
        return results


def warn_of_old_versions(current: Version, top_folder: str) -> None:
    """`top_folder` is the one to run gc on: for a source of a mix, the mix's."""
    store = current.store
    sizes, needed = store.sizes(), _files_of(current)

    def weigh() -> tuple[int, int]:
        return sum(_unneeded(sizes, needed).values()), sum(sizes.get(name, 0) for name in needed)

    old_bytes, current_bytes = weigh()
    if old_bytes > current_bytes:  # Only then is it worth loading a second copy of the cache.
        needed |= _last_attempt(Cache(store))
        old_bytes, current_bytes = weigh()
    if old_bytes > current_bytes:
        log.warning(
            "Old versions take %s MB, and the current one %s MB. Add --keep N to the build, or "
            "run: prep gc %s --keep 1",
            f"{old_bytes / 1e6:,.1f}",
            f"{current_bytes / 1e6:,.1f}",
            one_line(shlex.quote(top_folder)),
        )


def _collect_folder(
    store: Store, keep: int | None, found: _Found, has_files: bool = True, is_source: bool = False
) -> GcResult:
    pins, history, current = check_pins(store), History(store), _current(store)
    recent = [each for each in history.versions[-(keep or 0) :] if each not in found.versions]
    reasons = dict.fromkeys(recent, "recent") | pins.versions
    reasons |= {current.id: "current"} if current else {}
    removed = [v for v in history.versions if v not in reasons and _remove_unless_open(store, v)]
    store.flush()  # Or a power cut could bring back a manifest whose shards are gone.
    history.remove(removed)
    kept = {version: reasons.get(version, _OPEN) for version in history.versions}
    garbage = _remove_files(store, found.docs_files) if has_files else {}
    with contextlib.suppress(OSError):  # Nothing is written before here: the disk may be full.
        pins.save(store)
        history.save()
    store.flush()
    blockers = {
        version: list(_blockers(store, version, pins, kept.get(version), is_source))
        for version in found.versions
        if version not in removed
    }
    return GcResult(kept, removed, len(garbage), sum(garbage.values()), found.versions, blockers)


def _current(store: Store) -> Version | None:
    """A damaged one stops gc, since what it names is not known."""
    return None if store.read(current_file(store)) is None else Version.load(store)


def _remove_unless_open(store: Store, version: str) -> bool:
    name = version_path(version)
    try:
        with lock_file(store.root / name) if isinstance(store, Disk) else contextlib.nullcontext():
            store.delete([name])
    except BlockingIOError:
        return False
    return True


def _remove_files(store: Store, unwanted_docs: Collection[str]) -> dict[str, int]:
    """Remove what neither a kept version nor the last build needs. Gives each file's size.

    The last build's claim does not count for a unit that has one of these `.docs` files.
    """
    cache = Cache(store)
    needed = _last_attempt(cache, unwanted_docs)
    for version in kept_versions(store):
        needed |= _files_of(version)
    garbage = _unneeded(store.sizes(), needed)
    store.delete(garbage)
    # A build ignores any entry of the cache whose files are gone, so a failure does no harm.
    with contextlib.suppress(OSError):
        products = {
            key: product
            for key, product in cache.known.products.items()
            if needed.issuperset(product.paths())
            and not any(docs in unwanted_docs for docs in product.docs_with_text())
        }
        cache.rewrite(msgspec.structs.replace(cache.known, products=products))
    return garbage


def _files_of(version: Version) -> set[str]:
    """Its files, and its record of what it dropped."""
    return {*version.files(), *drop_files(version.store, version.id)}


def _last_attempt(cache: Cache, unwanted_docs: Collection[str] = ()) -> set[str]:
    """The files that the last build used, whether or not it published."""
    products, selection = cache.known.products, cache.known.selection
    used = (products[key] for key in cache.known.used & products.keys())
    wanted = (p for p in used if not any(docs in unwanted_docs for docs in p.docs_with_text()))
    files = {path for product in wanted for path in product.paths()}
    if not selection:
        return files
    from prep.select.known_pairs import KnownPairs  # Late, so that no other build waits.

    if (pairs := KnownPairs.load(cache.store)).is_of_any(files):
        files.update(pairs.files)
    return files.union(selection.paths())


def _unneeded(sizes: dict[str, int], needed: set[str]) -> dict[str, int]:
    ours = build_outputs()
    return {
        name: size for name, size in sizes.items() if name not in needed and ours.fullmatch(name)
    }


def _pin_sources(store: Store, sources: Mapping[str, Store]) -> None:
    """Pin just those versions of each source that a kept version of the mix names."""
    members = [m for mix in kept_versions(store) for m in mix.manifest.sources] if sources else []
    for name, source in sources.items():
        named = {member.version for member in members if member.name == name}
        for version in named:
            pin_for_mix(source, version)
        source.delete(pin for version, pin in mix_pins(source).items() if version not in named)
        if not named:
            log.warning(
                "No kept version of the mix has the source %s. Unless the recipe or a training run "
                "still needs it, delete %s.",
                *(name, one_line(source.url)),
            )


def _search(store: Store, sources: Mapping[str, Store]) -> dict[str | None, _Found]:
    """By folder, as in `collect`."""
    takedowns = Takedowns(store)
    takedowns.record = takedowns.record.up_to_date()
    takedowns.save(search_again=True)
    if not takedowns.marks:
        log.warning("No document is excluded here. Set clean.exclude and build, then purge.")
    found: dict[str | None, _Found] = {}
    for name, folder in [(None, store), *sources.items()]:
        known = Cache(folder).known  # gc removes the units that the last build did not use.
        used = (known.products[key] for key in known.used & known.products.keys())
        shards = [MarkFiles(docs) for product in used for docs in product.docs_with_text()]
        holding = {shard.docs for shard in find_stored(takedowns.marks, folder, shards)}
        found[name] = _Found(takedowns.findings(folder), holding)
    return found


def _blockers(
    store: Store, version: str, pins: Pins, reason: str | None, is_source: bool
) -> Iterator[str]:
    """Everything that keeps a version from being purged, each with what to do about it."""
    if version == current_id(store):
        release = "run `prep rollback --release`, and " * is_held(store)
        yield f"It is the current version: {release}build or sync again."
        if is_source and version not in mix_pins(store):
            yield f"If the source has left the recipe, delete {one_line(store.url)}."
    if version in mix_pins(store):
        yield "A kept version of the mix has it: purge the mix's folder, once that is free."
    for pin, run in pins.runs.get(version, {}).items():
        yield (
            f"It is pinned by {run}: finish that run, resume it with --switch-data, or give it up "
            f"and delete {one_line(f'{store.url}/{pin}')}."
        )
    readers = _readers(store, version)
    if not readers and reason == _OPEN:
        readers = ["a process of another user or machine"]
    yield from (f"It is open in {reader}: let that end." for reader in readers)


def _readers(store: Store, version: str) -> list[str]:
    if not isinstance(store, Disk):
        return []
    import psutil  # Late, since a build loads this module.

    path, readers = os.path.realpath(store.root / version_path(version)), []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(file.path == path for file in process.open_files()):
                readers.append(f"process {process.pid} ({one_line(process.name())})")
    return readers
