"""`Version`: one published state of a dataset or a mix.

A version has files, and children. A dataset's has only files, and a mix's only children: a version
of each source, in a folder of its own. So a command that does its work on a version's files, and
then on its children, serves both.
"""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from prep.core.errors import DataError, UsageError
from prep.core.printable import did_you_mean
from prep.dataset.files import checksums
from prep.dataset.manifest import (
    AnyManifest,
    Manifest,
    Member,
    NewerFormat,
    parse_manifest,
    version_path,
)
from prep.dataset.versions import find_manifest, lock_version
from prep.store import Checksum, Disk, Location, Store, open_store, translate_os_errors
from prep.tasks.cache import reported_damage
from prep.versions.folder import current_file
from prep.versions.history import History


@dataclass(frozen=True)
class Version:
    store: Store  # Its folder.
    manifest: AnyManifest
    data: bytes = field(repr=False)  # The manifest, as it is stored.

    @classmethod
    def load(cls, store: Store, version: str | None = None) -> "Version":
        """A kept version, named in full, or the current one."""
        name = version_path(version) if version else current_file(store)
        data = _read(store, name)
        return cls(store, parse_manifest(data, store.shown(name)), data)

    @property
    def id(self) -> str:
        return self.manifest.version

    def files(self) -> dict[str, Checksum]:
        """The files that it names in its own folder."""
        return checksums(self.manifest) if isinstance(self.manifest, Manifest) else {}

    def missing_from(self, store: Store) -> list[Checksum]:
        """Those of its files that a folder lacks, or has at a wrong size or as known damage."""
        if not (files := self.files()):
            return []
        sizes, damaged = store.sizes(), reported_damage(store)
        return [each for name, each in files.items() if name in damaged or not each.fits(sizes)]

    def child(self, member: Member) -> "Version":
        store = self.store.child(member.name)
        return Version(store, *load_dataset(store, member.version))

    def children(self) -> dict[str, "Version"]:
        """By source, in the order of the recipe."""
        return {member.name: self.child(member) for member in self.manifest.sources}

    def walk(self) -> list["Version"]:
        """Itself, and then its children."""
        return [self, *self.children().values()]

    def datasets(self, only: str | None = None) -> dict[str | None, tuple[Store, Manifest]]:
        """A mix's sources, or `only` that one. A dataset is its own source, by the name None."""
        members = {member.name: member for member in self.manifest.sources}
        check_source(only, members, self.store.url)
        versions = {n: self.child(m) for n, m in members.items() if only in (None, n)}
        return {
            name: (each.store, each.manifest)
            for name, each in [(None, self), *versions.items()]
            if isinstance(each.manifest, Manifest)
        }

    def totals(self) -> tuple[int, int]:
        """The documents and the tokens in all its splits."""
        splits = [s for _, manifest in self.datasets().values() for s in manifest.splits.values()]
        return sum(split.documents for split in splits), sum(split.tokens for split in splits)


@contextlib.contextmanager
def open_version(location: str) -> Iterator[Version]:
    """`DIR` or `DIR@VERSION`. On a disk, gc spares it and its children while it is open."""
    store = open_store(Location.parse(location))
    if not isinstance(store, Disk):
        name, data = find_manifest(store)
        yield Version(store, parse_manifest(data, store.shown(name)), data)
        return
    wanted = store.location.version
    with translate_os_errors(store.url):
        locked, lock = lock_version(store.root, wanted, current_file(store), parse_manifest)
        with lock or contextlib.nullcontext():
            version = Version.load(store, wanted and locked.version)
            if version.id != locked.version:  # A build has replaced the current one meanwhile.
                version = Version.load(store, locked.version)
            yield version


def kept_versions(store: Store) -> Iterator[Version]:
    """Oldest first, without those whose manifest is damaged."""
    # The current one comes twice, since its copy in `versions/` may be missing or damaged.
    for name in [*map(version_path, History(store).versions), current_file(store)]:
        data = store.read(name) or b""  # A refusal is no damage: gc would remove what it names.
        with unless_damaged():
            yield Version(store, parse_manifest(data, store.shown(name)), data)


@contextlib.contextmanager
def unless_damaged() -> Iterator[None]:
    """Leave the block at a missing or damaged manifest. One of a later release is not damaged."""
    try:
        yield
    except NewerFormat:
        raise
    except DataError:
        pass


def load_dataset(store: Store, version: str) -> tuple[Manifest, bytes]:
    """A kept version of what must be a single dataset: its manifest, parsed and raw."""
    data = _read(store, name := version_path(version))
    return Manifest.parse(data, store.shown(name)), data


def check_source(name: str | None, sources: Collection[str], where: object) -> None:
    """Refuse a `--source` that is not among these. A dataset has none."""
    if name is not None and not sources:
        raise UsageError(f"--source chooses among the sources of a mix, and {where} is none.")
    if name is not None and name not in sources:
        raise UsageError(
            f"{where} has no source {name!r}.{did_you_mean(name, sources)} "
            f"Its sources are: {', '.join(sources)}."
        )


def _read(store: Store, name: str) -> bytes:
    if (data := store.read(name)) is None:
        raise DataError(f"No dataset in {store.url}: it has no {name}. Run `prep build`.")
    return data
