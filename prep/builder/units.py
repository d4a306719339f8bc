"""Cuts the input into units: slices that stay put when other files come or go."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import xxhash

from prep import readers
from prep.cache import key_of
from prep.readers import Layout
from prep.sources import SourceFile, open_file

_FILES_PER_GROUP = 2_000  # On average, when they are tiny.
_BLOCK = 1 << 20


@dataclass(frozen=True, slots=True)
class Piece:
    """A byte range of one file, made of whole records."""

    file: SourceFile
    stamp: str  # Changes whenever the file may have.
    layout: Layout
    start: int
    end: int

    @property
    def name(self) -> str:
        return f"{self.stamp}:{self.start}"

    def read(self, whole_records: bool) -> Iterator[readers.Records]:
        return readers.read(
            self.file, self.layout, self.start, self.end, whole_records=whole_records
        )

    def place(self, line: int) -> str:
        """Names one of its lines by its true number. Slow: for errors only."""
        number = readers.lines_before(self.file, self.layout, self.start) + line + 1
        return f"{self.file.shown}, {self.layout.kind} {number}"

    def digest(self) -> str:
        """A hash of its content."""
        if self.file.remote:  # The server's own hash or tag saves a second download.
            return key_of(self.file.signature, self.start)
        digest, left = xxhash.xxh3_128(), self.end - self.start
        with open_file(self.file) as stream:
            stream.seek(self.start)
            while block := stream.read(min(left, _BLOCK)):
                digest.update(block)
                left -= len(block)
        return digest.hexdigest()


@dataclass(frozen=True, slots=True)
class Unit:
    """One piece of a large file, or several small files."""

    pieces: tuple[Piece, ...]
    val_fraction: float  # 1 for a unit of the source's own validation split.
    limit: int | None = None

    @property
    def size(self) -> int:
        return sum(piece.end - piece.start for piece in self.pieces)

    @property
    def work(self) -> int:
        """A guess at its bytes of text."""
        return sum(
            (piece.end - piece.start) * (3 if _is_packed(piece.layout) else 1)
            for piece in self.pieces
        )

    def digests(self) -> list[str]:
        # A trial reads only the start of its files, so their stamps stand in for their content.
        return [piece.name if self.limit else piece.digest() for piece in self.pieces]

    def shape(self, settings_key: str) -> str:
        """Everything that decides its shards, other than its content."""
        pieces = [(_layout_key(p.layout), p.start == 0, p.end - p.start) for p in self.pieces]
        return key_of(settings_key, float(self.val_fraction), self.limit, pieces)

    def __str__(self) -> str:
        first, *others = self.pieces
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


@functools.lru_cache(maxsize=1024)
def _layout_key(layout: Layout) -> str:
    return key_of(layout)


def _is_packed(layout: Layout) -> bool:
    return bool(layout.compression) or layout.format == "parquet"
