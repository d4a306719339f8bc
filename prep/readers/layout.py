"""What a survey of a file finds out, and reading it then relies on."""

from dataclasses import dataclass
from typing import Literal

Format = Literal["jsonl", "json", "parquet", "arrow", "csv", "text"]
Compression = Literal["gzip", "zstd", "bz2", "xz"]
TextMode = Literal["line", "paragraph", "file", "separator"]
FieldPath = tuple[str, ...]  # The keys that lead to a text, spelled as in the file.


@dataclass(frozen=True)
class Layout:
    """With a piece's bytes, this decides its records. It is part of the cache key."""

    format: Format
    max_record_bytes: int
    compression: Compression | None = None
    encoding: str = "utf-8"
    cr_ends_lines: bool = False
    fields: tuple[FieldPath, ...] = ()  # The text's, then the target's if there is one.

    text_mode: TextMode | None = None
    separator: str | None = None
    refuse_marker: bool = False  # The text mode is a default, chosen because no marker was seen.

    array: bool = False  # JSON: an array's items, as opposed to one object after another.

    delimiter: str = ","
    quoted: bool = True
    padded: bool = False  # A space follows each delimiter.
    header: tuple[str, ...] = ()
    header_line: int = 0

    columns: str = ""  # Parquet: a hash of the footer's schema, which most pieces do not hold.

    @property
    def kind(self) -> Literal["line", "row", "item"]:
        """The word for a record's position."""
        if self.format in ("parquet", "arrow"):
            return "row"
        return "item" if self.format == "json" else "line"


@dataclass(frozen=True)
class Survey:
    layout: Layout
    borders: tuple[int, ...]  # Byte offsets from 0 to the file's size; a piece lies between two.
    notices: tuple[str, ...] = ()
