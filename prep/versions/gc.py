"""Removes what no kept version needs."""

import re
import shlex
from collections.abc import Collection
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import msgspec

from prep.core.alerts import alerts
from prep.core.files import lock_file
from prep.core.printable import one_line
from prep.dataset.manifest import MANIFEST, Manifest, version_path
from prep.select.drop_log import DropLog, log_path
from prep.store import Disk, Store
from prep.tasks.cache import Cache
from prep.versions import runlog
from prep.versions.pins import Pins, check_pins
from prep.versions.publishing import load_version, parse_or_none

# gc removes only files that a build could have named.
_BUILD_OUTPUT = re.compile(
    r"shards/{0}\.(bin|idx|docs)|plans/{0}\.plan|origins/{0}\.json|rejects/{0}\.jsonl|tmp/{0}\.part"
    r"|tokenizers/{0}/(tokenizer\.json|tokenizer_config\.json|(tokenizer|reference)\.model)"
    r"|signatures/{0}\.minhash|drops/{0}\.(drops|duplicates)|drops/[0-9a-f]{{16}}\.log".format(
        "[0-9a-f]{32}"
    )
)


@dataclass(frozen=True)
class GcResult:
    kept: dict[str, str]  # Version -> why.
    removed: list[str]
    files: int
    freed_bytes: int
    pinned_by: dict[str, dict[str, str]]  # As `Pins.runs`.


def collect(
    store: Store,
    keep: int | None,
    unwanted_versions: Collection[str] = (),
    unwanted_docs: Collection[str] = (),
) -> GcResult:
    """Keep the newest `keep` versions, or all, and those in use. The caller holds the lock.

    An unwanted version stays only if it is in use, and a cached shard with an unwanted `.docs`
    file only if a version needs it.
    """
    pins = check_pins(store)
    current = None if store.read(MANIFEST) is None else load_version(store, None)[0]
    kept, removed = remove_versions(
        store, keep, current.version if current else None, pins, unwanted_versions
    )
    needed = _files_of(current, store) if current else set()
    for version in kept:
        manifest = parse_or_none(store.read(version_path(version)), store)
        needed.update(_files_of(manifest, store) if manifest else ())

    cache = Cache(store)
    for key, product in list(cache.known.products.items()):
        if any(shard.docs in unwanted_docs for shard in product.all_shards()):
            del cache.known.products[key]
    needed |= _last_attempt(cache)
    garbage = _unneeded(store.sizes(), needed)
    store.delete(garbage)
    # Nothing is written before here, since the disk may be full. A build ignores any entry of the
    # cache whose files are gone, so it does no harm if this fails.
    with suppress(OSError):
        pins.save(store)
        known = cache.known
        products = {k: p for k, p in known.products.items() if needed.issuperset(p.paths())}
        cache.rewrite(msgspec.structs.replace(known, products=products))
    return GcResult(kept, removed, len(garbage), sum(garbage.values()), pins.runs)


def remove_versions(
    store: Store, keep: int | None, current: str | None, pins: Pins, unwanted: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """Remove only their manifests. Returns the kept versions with the reasons, and the others."""
    versions = runlog.history(store)
    recent = [each for each in versions[-(keep or 0) :] if each not in unwanted]
    reasons = dict.fromkeys(recent, "recent") | pins.versions
    kept, removed = {}, []
    for version in versions:
        reason = "current" if version == current else reasons.get(version)
        if reason is None and _remove_unless_open(store, version):
            removed.append(version)
        else:
            kept[version] = reason or "open in a reader"
    store.flush()  # Or a power cut could bring back a manifest whose shards are gone.
    return kept, removed


def warn_of_old_versions(store: Store, current: Manifest, top_folder: str) -> None:
    sizes, needed = store.sizes(), _files_of(current, store)

    def weigh() -> tuple[int, int]:
        return sum(_unneeded(sizes, needed).values()), sum(sizes.get(name, 0) for name in needed)

    old_bytes, current_bytes = weigh()
    if old_bytes > current_bytes:  # Only then is it worth loading a second copy of the cache.
        needed |= _last_attempt(Cache(store))
        old_bytes, current_bytes = weigh()
    if old_bytes > current_bytes:
        alerts.warning(
            "Old versions take %s MB, and the current one %s MB. Add --keep N to the build, or "
            "run: prep gc %s --keep 1",
            f"{old_bytes / 1e6:,.1f}",
            f"{current_bytes / 1e6:,.1f}",
            one_line(shlex.quote(top_folder)),
        )


def _files_of(manifest: Manifest, store: Store) -> set[str]:
    drops = DropLog.load(store, manifest.version)
    return {*manifest.paths(), log_path(manifest.version), *drops.paths()}


def _last_attempt(cache: Cache) -> set[str]:
    """The files that the last build used, whether or not it published."""
    products, selection = cache.known.products, cache.known.selection
    used = {path for key in cache.known.used & products.keys() for path in products[key].paths()}
    return used | {name for name, _ in (selection.lists.values() if selection else ())}


def _unneeded(sizes: dict[str, int], needed: set[str]) -> dict[str, int]:
    return {n: size for n, size in sizes.items() if n not in needed and _BUILD_OUTPUT.fullmatch(n)}


def _remove_unless_open(store: Store, version: str) -> bool:
    name = version_path(version)
    try:
        with lock_file(store.root / name) if isinstance(store, Disk) else nullcontext():
            store.delete([name])
    except BlockingIOError:
        return False
    return True
