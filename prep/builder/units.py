"""Cuts the input into units: slices that stay put when other files come or go."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from prep.core import keys
from prep.core.formats import FORMATS
from prep.readers import RangeReader, ReadOptions, open_range
from prep.sources import SourceFile

_FILES_PER_GROUP = 2_000  # On average, when they are tiny.
_BYTES_PER_OPEN = 100_000  # As much is read in the time that it takes to go to the next file.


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

    def digest(self, finished: RangeReader | None = None) -> str:
        """A hash of its content. A reader that has been through it saves reading it again."""
        if self.file.remote:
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


@dataclass(frozen=True, slots=True)
class Unit:
    """One range of a large file, or several small files."""

    ranges: tuple[FileRange, ...]
    val_fraction: float  # 1 for a unit of the source's own validation split.
    limit: int | None = None

    @property
    def size(self) -> int:
        return sum(each.end - each.start for each in self.ranges)

    @property
    def text_bytes(self) -> int:
        """A guess."""
        first = self.ranges[0].options
        return self.size * (3 if first.compression or FORMATS[first.format].compressed else 1)

    @property
    def is_quick_to_read(self) -> bool:
        """Whether one thread can read it as fast as several others tokenize it."""
        file, options = self.ranges[0].file, self.ranges[0].options
        return (
            FORMATS[options.format].quick
            and options.compression in (None, "gzip", "zstd")
            and not file.remote
            and self.size >= _BYTES_PER_OPEN * (len(self.ranges) - 1)
        )

    @property
    def settled(self) -> bool:
        return all(each.file.settled for each in self.ranges)

    def files(self, members: Mapping[int, list[tuple[str, str]]]) -> list[UnitFile]:
        """A member is named as if its archive were a folder."""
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
        content = [each.name if self.limit else digests[each.name] for each in self.ranges]
        return keys.unit(self.settings_key(encoding_key), content)

    def settings_key(self, encoding_key: str) -> str:
        """Everything that decides its shards, other than its content."""
        ranges = [(each.options, each.start, each.end) for each in self.ranges]
        return keys.unit_settings(encoding_key, self.val_fraction, self.limit, ranges)

    def __str__(self) -> str:
        first, *others = self.ranges
        if others:
            return f"{first.file.shown} and {len(others):,} more"
        whole = self.size == first.file.size
        return first.file.shown + ("" if whole else f", bytes {first.start:,} to {first.end:,}")


def group_files(files: Sequence[SourceFile], unit_bytes: int) -> Iterator[list[SourceFile]]:
    """Each large file alone, and runs of small ones together.

    A file closes its group by a draw from the hash of its path, weighted by its size. So a new
    file disturbs only the group it lands in, where filling groups in turn would shift them all.
    """
    usual = unit_bytes / 4
    group: list[SourceFile] = []
    filled = 0.0
    for file in files:
        large = file.size >= usual / 4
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
