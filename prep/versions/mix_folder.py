"""A mix as the commands see it: the datasets behind a version, and the pins that keep them.

A dataset passes for a mix of one source, whose name is None, so a command can treat both alike.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prep.core.errors import DataError, UsageError
from prep.core.printable import did_you_mean
from prep.dataset.manifest import MANIFEST, MIX, Manifest, version_path
from prep.dataset.mix_manifest import SOURCE_NAME, MixManifest
from prep.dataset.versions import PINS, M, lock_version, match_version, split_version
from prep.store import Disk, Store, open_store, translate_os_errors
from prep.versions import runlog
from prep.versions.pins import MIX_PIN
from prep.versions.publishing import holds_mix, is_dataset, parse_mix_or_none, source_store


def source_folders(mix: Store) -> dict[str, Store]:
    """Every dataset in the mix's folder, including those that no version of the mix names."""
    names = filter(SOURCE_NAME.fullmatch, sorted(mix.top_level()))
    folders = {name: source_store(mix, name) for name in names}
    return {name: store for name, store in folders.items() if is_dataset(store)}


def has_sources(store: Store) -> bool:
    """Whether it is a mix, even one whose first build has not finished."""
    is_single = not {MANIFEST, "shards"}.isdisjoint(store.top_level())
    return holds_mix(store) or (not is_single and bool(source_folders(store)))


def load_mix(store: Store, version: str | None) -> tuple[MixManifest, bytes]:
    """A kept version, named in full, or the current one."""
    return _load(store, version, MIX, MixManifest.parse)


def _load(
    store: Store, version: str | None, current: str, parse: Callable[[bytes, object], M]
) -> tuple[M, bytes]:
    name = version_path(version) if version else current
    if (data := store.read(name)) is None:
        raise DataError(f"{store.url}/{name} is missing.")
    return parse(data, f"{store.url}/{name}"), data


def kept_mixes(store: Store) -> dict[str, MixManifest]:
    names = [*map(version_path, runlog.history(store)), MIX]
    parsed = (parse_mix_or_none(store.read(name), store) for name in names)
    return {mix.version: mix for mix in parsed if mix}


@dataclass(frozen=True)
class Contents:
    """One version of a dataset or a mix."""

    data: bytes  # Of its manifest.
    datasets: list[tuple[Store, Manifest]]

    @property
    def documents(self) -> int:
        return sum(manifest.records.kept for _, manifest in self.datasets)

    @property
    def tokens(self) -> int:
        return sum(split.tokens for _, each in self.datasets for split in each.splits.values())


def load_contents(store: Store, version: str | None) -> Contents:
    """A kept version, named in full, or the current one."""
    if not holds_mix(store):
        manifest, data = _load(store, version, MANIFEST, Manifest.parse)
        return Contents(data, [(store, manifest)])
    mix, data = load_mix(store, version)
    sources = [(source_store(store, member.name), member.version) for member in mix.sources]
    return Contents(data, [(s, _load(s, v, MANIFEST, Manifest.parse)[0]) for s, v in sources])


@contextlib.contextmanager
def open_mix_version(location: str) -> Iterator[tuple[Store, MixManifest, bytes]]:
    """As `open_version`. While the mix is locked, gc spares the versions that it names."""
    folder, version = split_version(location)
    store = open_store(folder)
    with contextlib.ExitStack() as stack:
        with translate_os_errors(store.url):
            if isinstance(store, Disk):
                locked, lock = lock_version(store.root, version, MIX, MixManifest.parse)
                if lock:
                    stack.enter_context(lock)
                    version = locked.version  # A build may replace the current one meanwhile.
            elif version:
                version = match_version(version, runlog.history(store), store.url)
            mix, data = load_mix(store, version)
        yield store, mix, data


def names_a_mix(location: str) -> bool:
    return holds_mix(open_store(split_version(location)[0]))


@contextlib.contextmanager
def source_locations(location: str, only: str | None = None) -> Iterator[dict[str | None, str]]:
    """The `DIR@VERSION` of each source, in order, or of `only` that one."""
    if not names_a_mix(location):
        if only is not None:
            raise UsageError(
                f"--source chooses among the sources of a mix, and {location} is none."
            )
        yield {None: location}
        return
    with open_mix_version(location) as (store, mix, _):
        found = {m.name: f"{store.url}/{m.name}@{m.version}" for m in mix.sources}
        if only is not None and only not in found:
            raise UsageError(
                f"{location} has no source {only!r}.{did_you_mean(only, found)} "
                f"Its sources are: {', '.join(found)}."
            )
        yield {name: each for name, each in found.items() if only in (None, name)}


def pin_for_mix(source: Store, version: str) -> None:
    """Keep a version from any gc, even one that is run on the source's own folder."""
    if source.read(name := f"{PINS}/{version}{MIX_PIN}") is None:
        source.put(name, b"{}\n")
        source.flush()


def mix_pins(source: Store) -> dict[str, str]:
    """Version -> the name of its pin."""
    names = (name for name in source.sizes(PINS) if name.endswith(MIX_PIN))
    return {name.removeprefix(f"{PINS}/").removesuffix(MIX_PIN): name for name in names}
