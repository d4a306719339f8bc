"""Planning: cuts a source into units, which are slices that stay put when other files come or go.

Each file is surveyed, which finds how to read it and where it can be cut into ranges. A unit is one
range of a large file, or a run of small files. Damaged files are left out if the recipe allows it.
Planning knows nothing of results: `unit_stage.py` looks the units up and runs them.
"""

import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import xxhash

from prep import readers
from prep.core import keys
from prep.core.errors import DamagedFile, DataError, TryLater
from prep.core.formats import ARCHIVE_FORMATS, FORMATS, suffix_of
from prep.core.interrupts import thread_pool
from prep.core.printable import one_line
from prep.readers import RangeReader, ReadOptions, open_range
from prep.recipe.loading import Recipe
from prep.recipe.settings import SourceSettings
from prep.sources import Listing, SourceFile, is_unchanged
from prep.tasks.cache import Cache, Entries

_FILES_PER_GROUP = 2_000  # On average, when they are tiny.
_DEFAULT_VAL_FRACTION = 0.01
_SURVEYS_AT_ONCE = 16  # Of remote files.


@dataclass(frozen=True, slots=True)
class FileRange:
    """A byte range of one file, made of whole records."""

    file: SourceFile
    file_key: str  # Changes whenever the file, or the way it is read, may have.
    options: ReadOptions
    start: int
    end: int

    @property
    def name(self) -> str:
        return keys.file_range(self.file_key, self.start)

    @property
    def may_give_path(self) -> bool:
        return self.options.text_mode == "file" or self.options.format in ARCHIVE_FORMATS

    def digest(self, finished: RangeReader | None = None) -> str:
        """A hash of its content. A reader that has been through it saves reading it again."""
        if self.file.remote or self.file.pinned:
            return keys.remote_content(self.file.signature, self.start)
        # In a file written moments ago, only a fresh read shows a change under the reader.
        if finished and self.file.settled:
            return finished.digest()
        with open_range(self.file, self.options, self.start, self.end) as reader:
            return reader.digest()


class UnitFile(NamedTuple):
    """What an origin's file stands for: one of a unit's files, or a member of an archive."""

    range: int
    path: str
    shown: str
    position: str  # What its records are counted in: "line", "row", "item" or "record".
    first: int = 0  # The number of its first record, if its source file states that.


@dataclass(frozen=True, slots=True)
class Unit:
    """One range of a large file, or several small files."""

    ranges: tuple[FileRange, ...]
    val_fraction: float  # 1 for a unit of the source's own validation split.
    limit: int | None = None
    reads_path: bool = False  # Whether a step may look at the path of a file that is one record.
    tail: float = 0  # If set, this share of each document is for validation: see tails.py.

    @property
    def size(self) -> int:
        return sum(each.end - each.start for each in self.ranges)

    @property
    def text_bytes(self) -> int:
        """A guess at its size once it is decompressed."""
        first = self.ranges[0].options
        return self.size * (3 if first.compression or FORMATS[first.format].compressed else 1)

    @property
    def has_html(self) -> bool:
        """Whether reading it means extracting the text of web pages, which only one thread does."""
        return any(r.options.extractor or suffix_of(r.file.path) == "wacz" for r in self.ranges)

    @property
    def settled(self) -> bool:
        return all(each.file.settled for each in self.ranges)

    def files(self, members: Mapping[int, list[tuple[str, str]]]) -> list[UnitFile]:
        """A member is named as if its archive were a folder."""
        if origins := self.ranges[0].file.origins:
            return [UnitFile(0, path, one_line(path), kind, first) for path, first, kind in origins]
        files = []
        for number, each in enumerate(self.ranges):
            inside = [(f"/{name}", position) for name, position in members.get(number, ())]
            for name, position in inside or [("", FORMATS[each.options.format].position)]:
                files.append(
                    UnitFile(number, each.file.path + name, each.file.shown + name, position)
                )
        return files

    def is_hashed(self, digests: Mapping[str, str]) -> bool:
        """Under a limit it needs no hashes, since only the start of it is read."""
        return bool(self.limit) or all(each.name in digests for each in self.ranges)

    def key(self, encoding_key: str, digests: Mapping[str, str]) -> str | None:
        if not self.is_hashed(digests):
            return None
        return keys.unit(self.settings_key(encoding_key), self.content(digests))

    def content(self, digests: Mapping[str, str]) -> list[str]:
        content = [each.name if self.limit else digests[each.name] for each in self.ranges]
        if self.reads_path:
            content += [each.file.path for each in self.ranges if each.may_give_path]
        return content

    def settings_key(self, encoding_key: str) -> str:
        """Everything that decides its shards, other than its content."""
        encoding_key = keys.with_tail(encoding_key, self.tail)
        ranges = [(each.options, each.start, each.end) for each in self.ranges]
        return keys.unit_settings(encoding_key, self.val_fraction, self.limit, ranges)

    def __str__(self) -> str:
        first, *others = self.ranges
        if others:
            return f"{first.file.shown} and {len(others):,} more"
        whole = self.size == first.file.size
        return first.file.shown + ("" if whole else f", bytes {first.start:,} to {first.end:,}")


class SourceChanged(TryLater):
    def __init__(self, file: SourceFile) -> None:
        super().__init__(
            f"{file.shown} changed while it was being read. Build again once it is complete; "
            "writers can use a hidden name until then."
        )
        self.shown = file.shown


class Planner:
    """Cuts one listing into units. Asked again, it leaves out files found damaged since."""

    def __init__(self, recipe: Recipe, listing: Listing, detection_key: str, cache: Cache) -> None:
        self.listing = listing
        self.skipped: dict[SourceFile, str] = {}  # Each damaged file, and what is wrong with it.
        self.notices: dict[str, dict[str, None]] = defaultdict(dict)  # What was detected, where.
        self._source, self._unit_bytes = recipe.source, recipe.shard.unit_bytes
        self._detection_key, self._cache = detection_key, cache
        self._nonce = uuid.uuid4().hex

    def units(self, split: str) -> Iterator[Unit]:
        """In source order. Under --limit, a file is opened only when its unit is asked for."""
        files, fraction = self.listing.splits[split], self._source.val_fraction
        if "val" in self.listing.splits:
            fraction = float(split == "val")
        elif fraction is None:
            fraction = _DEFAULT_VAL_FRACTION
        with thread_pool(_SURVEYS_AT_ONCE) as pool:
            parallel = not self._source.limit and any(file.remote for file in files)
            surveyed = (pool.map if parallel else map)(self._ranges, files)
            for group in group_files(files, self._unit_bytes):
                ranges = [each for _ in group for each in next(surveyed)]
                if len(group) == 1:
                    yield from (Unit((each,), fraction) for each in ranges)
                elif ranges:
                    yield Unit(tuple(ranges), fraction)

    def _ranges(self, file: SourceFile) -> list[FileRange]:
        # A file written moments ago can change again with no trace in its signature.
        nonce = None if file.settled else self._nonce
        key = keys.survey(file.path, file.signature, self._detection_key, nonce)
        known = self._cache.known
        try:
            survey = known.surveys.get(key)
            if not (survey and readers.is_current(survey, file, self._source)):
                survey = readers.survey(file, self._source, self._unit_bytes)
            self._cache.needed.surveys[key] = known.surveys[key] = survey
            key = keys.surveyed_file(key, survey.options)
            if self._source.skip_damaged and key in known.damaged_sources:
                raise DamagedFile(known.damaged_sources[key])
        except (DataError, FileNotFoundError) as error:
            raise_unless_skipped(file, error, self._source, self.listing)
            self._cache.add(Entries(damaged_sources={key: str(error)}))
            self.skipped[file] = str(error)
            return []
        for notice in survey.notices:
            self.notices[notice][file.shown] = None
        return [FileRange(file, key, survey.options, *span) for span in pairwise(survey.borders)]


def raise_unless_skipped(
    file: SourceFile, error: Exception, source: SourceSettings, listing: Listing
) -> None:
    """For a file that could not be read. Returns only if the build may go on without it."""
    if not is_unchanged(file):
        raise SourceChanged(file) from error
    if not isinstance(error, DamagedFile):
        raise error
    if not source.skip_damaged:
        needless = "--skip-damaged" in str(error) or listing.splits["train"] == [file]
        advice = "" if needless else "\n--skip-damaged builds without it."
        raise DamagedFile(f"{error}{advice}") from error


def group_files(files: Sequence[SourceFile], unit_bytes: int) -> Iterator[list[SourceFile]]:
    """Each large file alone, and runs of small ones together.

    A file closes its group by a draw from the hash of its path, weighted by its size. So a new
    file disturbs only the group it lands in, where filling groups in turn would shift them all.
    """
    usual = unit_bytes / 4
    group: list[SourceFile] = []
    filled = 0.0
    for file in files:
        large = file.size >= usual / 4 or bool(file.origins)
        if large and group:
            yield group
            group, filled = [], 0
        weight = max(file.size, usual / _FILES_PER_GROUP)
        group.append(file)
        filled += weight
        draw = xxhash.xxh3_64_intdigest(file.path.encode(errors="surrogatepass")) / 2**64
        if large or draw < weight / usual or filled >= unit_bytes:
            yield group
            group, filled = [], 0
    if group:
        yield group
