"""gc for a mix: first its own versions, and then whatever those no longer keep in each source."""

import contextlib
import logging
from collections.abc import Collection, Iterator, Mapping
from functools import reduce
from operator import or_

from prep.core.printable import one_line
from prep.dataset.mix_manifest import MixManifest
from prep.store import Store
from prep.versions import purge
from prep.versions.exclusions import Hashes, in_force
from prep.versions.gc import GcResult, collect, remove_versions
from prep.versions.mix_folder import kept_mixes, load_mix, mix_pins, pin_for_mix, source_folders
from prep.versions.pins import check_pins
from prep.versions.publishing import holds_mix, write_lock
from prep.versions.purge import PurgeResult

log = logging.getLogger(__name__)


def collect_mix(store: Store, keep: int | None) -> dict[str | None, GcResult]:
    """By source, after the mix's own result under None. The caller holds the mix's lock."""
    with _locked_sources(store) as sources:
        own = _remove_mixes(store, sources, keep)
        return {None: own, **{name: collect(source, keep) for name, source in sources.items()}}


def purge_mix(store: Store, keep: int | None) -> dict[str | None, PurgeResult]:
    """As `collect_mix`. A version of the mix goes if any of its sources holds an excluded text."""
    with _locked_sources(store) as sources:
        mix = _current_mix(store)
        # A source that has left the recipe may never have heard of the list.
        current = [sources[m.name] for m in mix.sources if m.name in sources] if mix else []
        listed = reduce(or_, (in_force(each).listed for each in (store, *current)), Hashes())
        purge.warn_if_empty(listed)
        found = {name: purge.search(source, listed) for name, source in sources.items()}
        findings = {
            version: f"{finding}, in the source {member.name}"
            for version, kept in kept_mixes(store).items()
            for member in kept.sources
            if member.name in found and (finding := found[member.name].versions.get(member.version))
        }
        own = purge.outcome(store, _remove_mixes(store, sources, keep, findings), findings)
        return {None: own, **{n: purge.erase(sources[n], keep, each) for n, each in found.items()}}


def _current_mix(store: Store) -> MixManifest | None:
    """A damaged one stops gc, since what it names is not known."""
    return load_mix(store, None)[0] if holds_mix(store) else None


@contextlib.contextmanager
def _locked_sources(store: Store) -> Iterator[dict[str, Store]]:
    sources = source_folders(store)
    with contextlib.ExitStack() as locks:
        for source in sources.values():
            locks.enter_context(write_lock(source, existing=True))
        yield sources


def _remove_mixes(
    store: Store,
    sources: Mapping[str, Store],
    keep: int | None,
    unwanted: Collection[str] = (),
) -> GcResult:
    """Remove versions of the mix, and then pin just what the others name."""
    pins, current = check_pins(store), _current_mix(store)
    kept, removed = remove_versions(
        store, keep, current.version if current else None, pins, unwanted
    )
    members = [member for mix in kept_mixes(store).values() for member in mix.sources]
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
    return GcResult(kept, removed, 0, 0, pins.runs)
