"""`history.json`: the order of a folder's versions, and what a rollback or a guard needs of each.

None of this can be in a manifest, since it would change the version's hash, nor in the run log,
which users rotate. Earlier releases kept it in that log, so a version that the file lacks is looked
up there. Loading never writes. See docs/format.md.

Publishing cannot replace this file and the manifest in one step. So it first saves the new entry as
`pending`, which counts only if the manifest is found to have been replaced as well.
"""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec
from msgspec.structs import replace

from prep.core.errors import DataError
from prep.core.printable import one_line
from prep.dataset.manifest import VERSION, check_format, version_path
from prep.dataset.versions import HISTORY, read_optional, stored_versions
from prep.store import Store
from prep.versions import runlog
from prep.versions.folder import current_id

log = logging.getLogger(__name__)

_FORMAT = 1


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    version: Annotated[str, msgspec.Meta(pattern=f"^{VERSION.pattern}$")]
    made: str | None = None  # When it was first built. If unknown, its place is only a guess.
    selection: str | None = None  # Stands for what its recipe said about which documents are kept.
    rejected: bool = False  # It was rolled back from, or was never current.
    tokenizer: str | None = None  # Stands for its recipe's [tokenizer]. See tokenizer_pin.py.
    recipe: str | None = None  # For its dataset card. See recipe/public.py.


class _Header(msgspec.Struct):
    format: int


class _File(_Header, omit_defaults=True):
    versions: list[Entry]
    pending: Entry | None = None


class History:
    """The kept versions of one folder, in the order in which they were last made, oldest first."""

    def __init__(self, store: Store) -> None:
        self._store, self._saved = store, read_optional(store, HISTORY)
        stored, current = self._decode(), current_id(store)
        self._entries = {entry.version: entry for entry in stored.versions}
        if (pending := stored.pending) and pending.version == current:
            _add(self._entries, pending)
        elif pending and pending.version not in self._entries:
            self._entries = {pending.version: replace(pending, rejected=True)} | self._entries
        self._fit_to_folder(current)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())

    def __getitem__(self, version: str) -> Entry:
        """An empty entry, for a version of which nothing is known."""
        return self._entries.get(version) or Entry(version)

    @property
    def versions(self) -> list[str]:
        return list(self._entries)

    def before(self, version: str | None) -> list[Entry]:
        """The entries older than a version, newest first. If it has none itself, all of them."""
        end = self.versions.index(version) if version in self._entries else None
        return list(self)[:end][::-1]

    def add(self, entry: Entry) -> None:
        """Make a version the newest."""
        _add(self._entries, entry)

    def roll_back(self, start: str | None, to: str) -> None:
        _roll_back(self._entries, start, to)

    def remove(self, versions: Iterable[str]) -> None:
        for version in versions:
            del self._entries[version]

    def save(self, pending: Entry | None = None) -> None:
        """Write it, if it has changed. The caller holds the lock."""
        data = msgspec.json.format(msgspec.json.encode(_File(_FORMAT, list(self), pending))) + b"\n"
        if data != self._saved and (self._entries or pending or self._saved):
            self._store.put(HISTORY, data)
            self._saved = data

    def _decode(self) -> _File:
        where = f"{self._store.url}/{HISTORY}"
        try:
            if self._saved is not None:
                check_format(msgspec.json.decode(self._saved, type=_Header).format, _FORMAT, where)
                return msgspec.json.decode(self._saved, type=_File)
        except (msgspec.MsgspecError, UnicodeDecodeError):
            log.warning(
                "%s is damaged, so the run log gives the order of versions. "
                "The next build or sync writes it anew.",
                one_line(where),
            )
        return _File(_FORMAT, [])

    def _fit_to_folder(self, current: str | None) -> None:
        """Leave an entry for each kept version, and no other."""
        entries, listed = self._entries, stored_versions(self._store)
        if not entries or (listed and listed.keys() - entries.keys()):
            entries |= {v: e for v, e in _from_run_log(self._store).items() if v not in entries}
        if current:
            entries.setdefault(current, Entry(current))
        if listed is None:  # Then only the versions that are named somewhere can be found.
            listed = {version: 0.0 for version in entries if _exists(self._store, version)}
        # What not even the log knows is from before it was rotated, and so older than the rest.
        unknown = sorted(listed.keys() - entries.keys(), key=lambda each: (listed[each], each))
        self._entries = {version: Entry(version) for version in unknown}
        self._entries |= {version: entry for version, entry in entries.items() if version in listed}


def _exists(store: Store, version: str) -> bool:
    with contextlib.suppress(DataError):  # As in `read_optional`.
        return bool(VERSION.fullmatch(version) and store.stat(version_path(version)))
    return False


def _from_run_log(store: Store) -> dict[str, Entry]:
    """Replay the log, as earlier releases wrote it."""
    entries: dict[str, Entry] = {}
    for run in runlog.runs(store):
        version, previous = run.get("version"), run.get("previous")
        if previous:  # A build that crashed after publishing is logged only as this.
            entries.setdefault(previous, Entry(previous))
        if version and run.get("command") == "rollback":
            _roll_back(entries, previous, version)
        elif version:
            is_held = run.get("status") == "held"
            _add(entries, Entry(version, run.get("time"), run.get("selection"), is_held))
    return entries


def _add(entries: dict[str, Entry], new: Entry) -> None:
    old = entries.pop(new.version, new)
    made, selection = old.made or new.made, new.selection or old.selection
    entries[new.version] = replace(new, made=made, selection=selection)


def _roll_back(entries: dict[str, Entry], start: str | None, to: str) -> None:
    for version in entries.keys() & {start, to}:
        entries[version] = replace(entries[version], rejected=version != to)
