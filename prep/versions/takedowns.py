"""Takedowns. After a purge exits 0, no file in the folder holds the text, and no command publishes,
exports or trains on it again.

1. A folder's record gains every hash that a build is given, and loses one only to `restore`.
2. A new hash is traced through all that the folder stores, which gives the marks of its documents
   and of their near copies. Units add what they find as they read. See marks.py.
3. A build drops every document that has one of those marks.
4. A kept version that holds one is barred. A purge also removes every version from before the last
   takedown, since that may have the text in a form that no hash tells.

A mix and its sources have one record, and each folder keeps a copy. A dataset that is built from
another adds that one's record to its own.
"""

import logging
import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import compress, islice

import msgspec
from msgspec.structs import replace

from prep.core.errors import DataError, UsageError
from prep.core.printable import one_line, some_of
from prep.dataset.barred import BARRED, why_barred
from prep.dataset.manifest import Shard
from prep.dataset.versions import read_optional
from prep.select.drop_log import DropLog
from prep.steps import Curator
from prep.store import Store
from prep.tasks.cache import Cache
from prep.tasks.results import TaskResult
from prep.versions.exclusions import RECORD, ExclusionRecord, damaged
from prep.versions.folder import current_id, source_folders
from prep.versions.history import History
from prep.versions.marks import HASH_BYTES, Hashes, MarkFiles, Marks, find_stored
from prep.versions.version import Version, kept_versions

log = logging.getLogger(__name__)

_NAMED = 20  # In one message.


class Verdicts(msgspec.Struct, frozen=True):
    """`barred.json`. Each half counts only while its digest matches the record."""

    barred: dict[str, str] = {}  # A version -> what it holds.
    marks: str = ""
    clean: list[str] = []  # The versions that were made with every listed hash in force.
    listed: str = ""

    @classmethod
    def load(cls, store: Store) -> "Verdicts":
        try:
            return msgspec.json.decode(read_optional(store, BARRED) or b"{}", type=cls)
        except (msgspec.MsgspecError, UnicodeDecodeError):
            return cls(marks="damaged")


@dataclass
class _Folder:
    """What one folder has saved."""

    store: Store
    record: ExclusionRecord | None  # None if it is damaged.
    verdicts: Verdicts

    @classmethod
    def load(cls, store: Store) -> "_Folder":
        record = ExclusionRecord.load(store)
        return cls(store, record, Verdicts.load(store))

    def clean(self, listed: Hashes) -> list[str]:
        """The versions that are known to have been made with these hashes in force."""
        if self.record and self.record.clean_version and self.record.listed == listed:
            return [self.record.clean_version]
        return self.verdicts.clean if self.verdicts.listed == listed.digest else []

    def save(self, record: ExclusionRecord, verdicts: Verdicts) -> None:
        changed = record != self.record or verdicts != self.verdicts
        if verdicts != self.verdicts:
            self.store.put(BARRED, msgspec.json.encode(verdicts) + b"\n")
        if record != self.record:
            record.save(self.store)
        if changed:
            self.store.flush()
        self.record, self.verdicts = record, verdicts


class Takedowns:
    """Those of a dataset, or of a mix and its sources. To save, the caller holds the lock."""

    def __init__(self, store: Store) -> None:
        self._store, self._folders = store, dict[str, _Folder]()
        self._traced = Hashes()
        self._left_out: set[Marks] = set()  # By this build.
        self._inherited = Hashes()  # Listed in a dataset that is a source.
        for each in *source_folders(store).values(), store:  # A mix holds what its sources hold.
            self._folders[each.url] = _Folder.load(each)
        own = self._folders[store.url].record or ExclusionRecord()
        self.record = replace(own, clean_version=None)
        for folder in self._folders.values():
            self.record = self.record.merged(folder.record or self.record)

    @classmethod
    def for_build(cls, store: Store, list_path: str | None) -> "Takedowns":
        """With the hashes in `clean.exclude`. Nothing is saved yet."""
        takedowns = cls(store)
        takedowns.record = takedowns.record.with_list(list_path)
        takedowns._trace()
        return takedowns

    @property
    def marks(self) -> Hashes:
        return self.record.marks

    def barred(self, store: Store) -> Mapping[str, str]:
        """The versions in one of the folders that hold an excluded document, and which."""
        return self._folders[store.url].verdicts.barred

    def findings(self, store: Store) -> dict[str, str]:
        """The versions in one of the folders that a purge removes, each with the reason."""
        verdicts = self._folders[store.url].verdicts
        kept = [*History(store).versions, *filter(None, [current_id(store)])] if self.marks else []
        earlier = "is from before the last takedown"
        suspects = (v for v in kept if v in verdicts.barred or v not in verdicts.clean)
        return {version: verdicts.barred.get(version, earlier) for version in suspects}

    def save(self, store: Store | None = None, *, search_again: bool = False) -> None:
        """Trace what is new in the record, and bring every folder up to it.

        `store` may be a source that the mix has just gained.
        """
        if store and store.url not in self._folders:
            self._folders = {store.url: _Folder.load(store)} | self._folders
        self._trace(search_again)
        record = self.record
        for folder in self._folders.values():
            listed, verdicts = record.listed, folder.verdicts
            # A damaged record may be replaced only by one that is known to list the same.
            if folder.record is None and not (listed and verdicts.listed == listed.digest):
                raise damaged(folder.store)
            verdicts = replace(verdicts, clean=folder.clean(listed), listed=listed.digest)
            if verdicts.marks != self.marks.digest or search_again:
                verdicts = replace(verdicts, barred=self._judge(folder), marks=self.marks.digest)
            folder.save(record, verdicts)

    def learn(self, units: Iterable[TaskResult]) -> bool:
        """Add the documents that these units left out. True if that excludes any more."""
        return self.learn_marks({bytes.fromhex(marks) for u in units for marks in u.excluded})

    def learn_marks(self, left_out: set[Marks]) -> bool:
        before = self.record
        self._left_out |= left_out
        self.record = before.with_documents(left_out)
        if self.record is not before:
            self.save()
        return self.marks != before.marks

    def inherit(self, source: Version) -> None:
        """Add the takedowns of a dataset that is a source. Nothing is saved yet.

        Only that folder knows its documents' text as it was read. So the hashes that it has not
        traced itself, such as ours, are traced through it here.
        """
        theirs = in_force(source)
        if not theirs.marks and (finding := why_barred(source.store, source.id)):
            raise DataError(
                f"Version {source.id} of {source.store.url} {finding}, and this copy lacks the "
                f"file `{RECORD}`, which tells all such documents. Upload that, or use a newer "
                "version."
            )
        self._inherited |= theirs.listed
        self.record = self.record.merged(theirs)
        searched = (ExclusionRecord.load(source.store) or ExclusionRecord()).marks
        while new := self.marks - searched:
            versions = [source, *(kept_versions(source.store) if source.store.can_write else ())]
            rewritten = {files for each in versions for files in _marks_of(each) if files.as_read}
            found = find_stored(new, source.store, rewritten, by_bands=False).values()
            searched |= new
            self.record = self.record.with_documents(each for held in found for each in held)
        self._trace()

    def note_clean(self, version: Version) -> None:
        """Call this before a version that was made under the record is kept."""
        folder = self._folders[version.store.url]
        if self.record.listed:
            clean = sorted({*folder.verdicts.clean, version.id})
            barred = {v: why for v, why in folder.verdicts.barred.items() if v != version.id}
            folder.save(self.record, replace(folder.verdicts, clean=clean, barred=barred))

    def unmatched(self) -> Hashes:
        """The listed hashes that led to no document in this build."""
        documents, met = self.record.documents, Hashes.of_marks(self._left_out)
        if unmatched := self.record.listed - met - self._inherited:
            # It may be the hash that one of those documents had under other cleaning.
            unmatched -= Hashes.of_marks(compress(documents, met.matching(documents)))
        return unmatched

    def warn_of_unmatched(self) -> None:
        """The page may have been edited."""
        if unmatched := self.unmatched():
            new = unmatched - self.record.unmatched  # Cron should mail this once, not every night.
            count = len(named := new or unmatched)
            subject = f"{count:,} hashes in clean.exclude match"
            subject = "1 hash in clean.exclude matches" if count == 1 else subject
            log.log(
                logging.WARNING if new else logging.INFO,
                "%s no document: %s. If its page was edited, it has a new hash: check with "
                "`prep search`.",
                subject,
                ", ".join(islice(named, _NAMED)) + " and more" * (count > _NAMED),
            )
        if unmatched != self.record.unmatched:
            self.record = replace(self.record, unmatched=unmatched)
            self.save()

    def refuse_if_still_current(self, store: Store) -> None:
        """Call this when a rollback has kept a new version from becoming current."""
        version = current_id(store) or ""
        if finding := self.barred(store).get(version):
            folder = one_line(shlex.quote(store.url))
            raise DataError(
                f"A rollback keeps version {version} current, and it {finding}. Run "
                f"`prep rollback {folder} --release`, and then this command again."
            )

    def restore(self, hexes: Collection[str]) -> None:
        for each in hexes:
            if not re.fullmatch(r"[0-9a-fA-F]{32}", each):
                raise UsageError(f"{each[:80]!r} is not a document's hash of 32 hex digits.")
        self.save()
        before, lifted = self.record, Hashes.of(hexes)
        for each in lifted - before.listed:
            raise UsageError(
                f"{each} was never listed in clean.exclude for {self._store.url}. To bring back a "
                "copy of a document, restore the hash that was listed for that document."
            )
        self.record = before.without(lifted)
        for folder in self._folders.values():  # What was clean before is clean with fewer hashes.
            folder.save(before, replace(folder.verdicts, listed=self.record.listed.digest))
        self.save()
        if copies := lifted - (lifted - self.marks):
            log.warning("%s stays out, as a copy of another excluded document.", some_of([*copies]))
        if again := lifted - (lifted - self.record.up_to_date().listed):
            log.warning(
                "Remove %s from %s too, or the next build excludes it again.",
                *(some_of([*again]), one_line(os.fsdecode(self.record.path or b""))),
            )

    def _trace(self, again: bool = False) -> None:
        """Add every stored document that shares a mark with the record, until there is no more."""
        folders = self._folders.values()
        is_saved = all(folder.verdicts.marks == self.marks.digest for folder in folders)
        if not self.marks or (not again and (is_saved or self.marks == self._traced)):
            return
        stored, searched = [(f.store, set(_stored_marks(f.store))) for f in folders], Hashes()
        while new := self.marks - searched:
            # Bands without a sketch may be left from an earlier recipe or release, and would lead
            # to every page with the same template. Units that still use them follow them.
            found = (find_stored(new, *each, by_bands=False).values() for each in stored)
            documents = [each for shards in found for held in shards for each in held]
            searched, self.record = self.marks, self.record.with_documents(documents)
        self._traced = searched

    def _judge(self, folder: _Folder) -> dict[str, str]:
        versions = list(kept_versions(folder.store)) if self.marks else []
        barred = _findings(self.marks, folder.store, versions)
        for version in versions:
            for member in version.manifest.sources:
                source = self._folders.get(folder.store.child(member.name).url)
                if finding := source and source.verdicts.barred.get(member.version):
                    barred[version.id] = f"{finding}, in the source {member.name}"
        return barred


def in_force(version: Version) -> ExclusionRecord:
    """The takedowns of a version's folder and of its sources', for a command that only reads."""
    records = []
    for store in version.store, *(version.store.child(m.name) for m in version.manifest.sources):
        if (record := ExclusionRecord.load(store)) is None:
            raise damaged(store)
        records.append(record)
    # Where nothing builds, the folder is someone's upload, and its path is not one of this machine.
    own = records[0].up_to_date() if version.store.can_write else records[0]
    return reduce(ExclusionRecord.merged, records[1:], own)


def is_from_before(version: Version, record: ExclusionRecord) -> bool:
    """Whether a version is older than the last takedown in its folder's record."""
    listed = record.listed
    return bool(listed) and version.id not in _Folder.load(version.store).clean(listed)


def refuse_if_held(version: Version, record: ExclusionRecord, action: str) -> None:
    """Call this before a version is published again, or exported."""
    for each in version.walk() if record.marks else ():
        verdicts = Verdicts.load(each.store)
        is_judged = verdicts.marks == record.marks.digest and each.id in verdicts.clean
        barred = verdicts.barred if is_judged else _findings(record.marks, each.store, [each])
        if finding := barred.get(each.id):
            raise DataError(
                f"Version {version.id} {finding}, so it cannot be {action}. Use a version that was "
                "built since the takedown, with clean.exclude set. `prep restore` lifts a takedown."
            )


def outdated_units(
    store: Store, marks: Hashes, units: Mapping[str, TaskResult], curator: Curator
) -> set[str]:
    """The keys of the units that left out a document that is restored, or kept one now excluded.

    The marks are no part of a unit's key, or one more would have everything tokenized again.
    """
    unchecked = {key: unit for key, unit in units.items() if unit.exclusions_digest != marks.digest}
    files = {key: [*map(MarkFiles.of, unit.all_shards())] for key, unit in unchecked.items()}
    holding = find_stored(marks, store, [each for its in files.values() for each in its])
    outdated = {
        key
        for key, unit in unchecked.items()
        if not marks.matching([*map(bytes.fromhex, unit.excluded)]).all()
        or holding.keys() & files[key]
    }
    if curator.rewrites or curator.annotators:
        # Earlier releases noted only the cleaned hash of what they left out.
        noted = {key: len(unit.excluded[0]) // 2 for key, unit in units.items() if unit.excluded}
        outdated |= {key for key, size in noted.items() if size == HASH_BYTES}
    return outdated


def _stored_marks(store: Store) -> Iterator[MarkFiles]:
    shards: list[Shard] = [s for p in Cache(store).known.products.values() for s in p.all_shards()]
    for version in kept_versions(store):
        yield from _marks_of(version)
    yield from map(MarkFiles.of, shards)


def _marks_of(version: Version) -> Iterator[MarkFiles]:
    logged = DropLog.load(version.store, version.id).shards_of_all_stages()
    yield from (MarkFiles(shard.docs, shard.read_hashes) for shard in logged)
    yield from map(MarkFiles.of, version.manifest.shards())


def _findings(marks: Hashes, store: Store, versions: Collection[Version]) -> dict[str, str]:
    """What each of these versions holds in its own folder, if anything."""
    # A document that has lost lines keeps the hash of its whole text in a column.
    files = {each.id: [*map(MarkFiles.of, each.manifest.shards())] for each in versions}
    holding = find_stored(marks, store, [each for its in files.values() for each in its])
    findings = {
        shard: f"holds the excluded document {held[0][:HASH_BYTES].hex()}"
        if held
        else f"may hold an excluded document, since {shard.docs} is missing or damaged"
        for shard, held in holding.items()
    }
    return {version: findings[f] for version, its in files.items() for f in its if f in findings}
