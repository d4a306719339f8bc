"""`prep gc --purge`: erases whatever still holds an excluded document."""

import contextlib
import logging
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import psutil

from prep.core.alerts import alerts
from prep.core.printable import one_line, some_of
from prep.dataset.manifest import MANIFEST, stated_version, version_path
from prep.store import Disk, Store
from prep.tasks.cache import Cache
from prep.versions import runlog
from prep.versions.exclusions import Hashes, docs_files_of, find_listed, in_force
from prep.versions.gc import GcResult, collect
from prep.versions.mix_folder import mix_pins
from prep.versions.publishing import HOLD, manifest_name, parse_or_none

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PurgeResult:
    collected: GcResult
    findings: dict[str, str]  # A version -> what it holds, or held.
    obstacles: dict[str, list[str]]  # One of those that had to stay -> why.


@dataclass(frozen=True)
class Found:
    versions: dict[str, str]  # As `PurgeResult.findings`.
    docs_files: Collection[str]


def purge(store: Store, keep: int | None) -> PurgeResult:
    """The caller holds the lock."""
    listed = in_force(store).listed
    warn_if_empty(listed)
    return erase(store, keep, search(store, listed))


def warn_if_empty(listed: Hashes) -> None:
    if not listed:
        log.warning("No document is excluded here. Set clean.exclude and build, then purge.")


def search(store: Store, listed: Hashes) -> Found:
    """What holds a listed document.

    gc removes every file that neither a kept version nor the last build's units need, so only
    those two are searched.
    """
    files, current = {}, parse_or_none(store.read(MANIFEST), store)
    for version in runlog.history(store):
        if manifest := parse_or_none(store.read(version_path(version)), store):
            files[version] = docs_files_of(manifest)
    if current:
        files[current.version] = docs_files_of(current)
    known = Cache(store).known
    used = [known.products[key] for key in known.used & known.products.keys()]
    cached = [shard.docs for product in used for shard in product.all_shards()]
    holding = find_listed(store, listed, set(cached).union(*files.values()))
    findings = {v: holding[name] for v, names in files.items() for name in names if name in holding}
    return Found(findings, holding.keys())


def erase(store: Store, keep: int | None, found: Found) -> PurgeResult:
    collected = collect(store, keep, found.versions.keys(), found.docs_files)
    store.flush()
    if found.versions and (current := stated_version(store.read(MANIFEST) or b"")):
        _warn_of_other_hashes(store, current, collected.kept.keys() - found.versions.keys())
    return outcome(store, collected, found.versions)


def outcome(store: Store, collected: GcResult, findings: dict[str, str]) -> PurgeResult:
    obstacles = {
        version: list(_obstacles(store, version, collected))
        for version in findings
        if version not in collected.removed
    }
    return PurgeResult(collected, findings, obstacles)


def _obstacles(store: Store, version: str, collected: GcResult) -> Iterator[str]:
    if version == stated_version(store.read(manifest_name(store)) or b""):
        release = "run `prep rollback --release`, and " * (store.read(HOLD) is not None)
        yield f"It is the current version: {release}build or sync again."
    if version in mix_pins(store):
        yield "A kept version of the mix has it: purge the mix's folder, once that is free."
    for pin, run in collected.pinned_by.get(version, {}).items():
        yield (
            f"It is pinned by {run}: finish that run, resume it with --switch-data, or give it up "
            f"and delete {one_line(f'{store.url}/{pin}')}."
        )
    readers = _readers(store, version)
    if not readers and collected.kept.get(version) == "open in a reader":
        readers = ["a process of another user or machine"]
    yield from (f"It is open in {reader}: let that end." for reader in readers)


def _readers(store: Store, version: str) -> list[str]:
    if not isinstance(store, Disk):
        return []
    path, readers = os.path.realpath(store.root / version_path(version)), []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(file.path == path for file in process.open_files()):
                readers.append(f"process {process.pid} ({one_line(process.name())})")
    return readers


def _warn_of_other_hashes(store: Store, current: str, kept: set[str]) -> None:
    cleanings = {r.get("version"): r["cleaning"] for r in runlog.runs(store) if "cleaning" in r}
    if others := sorted(each for each in kept if cleanings.get(each) != cleanings.get(current)):
        alerts.warning(
            "Other settings may have made %s, and so given an excluded text another hash. "
            "Search with DIR@VERSION, or add --keep 1.",
            some_of(others),
        )
