"""What a survey of a file finds out, and reading it then relies on."""

from dataclasses import dataclass, fields, replace
from typing import Literal

import msgspec

from prep.recipe.settings import SourceSettings

Compression = Literal["gzip", "zstd", "bz2", "xz", "lz4", "brotli", "zlib", "deflate"]
TextMode = Literal["line", "paragraph", "file", "separator"]
FieldPath = tuple[str, ...]  # The keys that lead to a text, spelled as in the file.

_NOT_FOR_MEMBERS = (
    *("hub", "config", "revision", "copy", "builtin", "train", "val", "val_fraction"),
    *("max_bad", "skip_damaged", "limit"),
)


@dataclass(frozen=True)
class ReadOptions:
    """With a file's bytes, this decides its records. It is part of the cache key."""

    FROZEN_FIELDS = """format max_record_bytes compression encoding cr_ends_lines fields text_mode
        separator refuse_marker array delimiter quoted padded header header_line columns"""

    format: str
    max_record_bytes: int
    compression: Compression | None = None
    encoding: str = "utf-8"
    cr_ends_lines: bool = False
    fields: tuple[FieldPath, ...] = ()  # The text's, then the target's if there is one.

    text_mode: TextMode | None = None
    separator: str | None = None
    refuse_marker: bool = False  # The text mode was chosen for want of an <|endoftext|> line.

    array: bool = False  # JSON: an array's items, as opposed to one object after another.
    records: FieldPath = ()  # JSON: the keys that lead to the array, if objects wrap it.

    delimiter: str = ","
    quoted: bool = True
    quoting: str | None = None  # As the user gave it. Without it, doubtful quotes are an error.
    padded: bool = False  # A space follows each delimiter.
    header: tuple[str, ...] = ()
    header_line: int = 0  # -1 if there is none.
    # A byte order mark and the header recur near the start. This only changes the key, because
    # the first release took that row for a document.
    joined: bool = False

    columns: str = ""  # Parquet: a hash of the footer's schema, which most ranges do not hold.

    member_settings: str = ""  # Archives: each member is surveyed when it is reached.
    archive_path: str = ""  # Only under source.exclude, whose patterns may name the archive.

    messages: bool = False  # The one field holds a conversation.


class Survey(msgspec.Struct, frozen=True):
    options: ReadOptions = msgspec.field(name="layout")
    borders: tuple[int, ...]  # Byte offsets from 0 to the file's size; a range lies between two.
    notices: tuple[str, ...] = ()
    revision: int = 0  # Its format's, at the time.


def member_settings(settings: SourceSettings) -> str:
    """The settings that choose and read members, as JSON. Defaults are left out of the key."""
    settings = replace(settings, max_record_mb=float(settings.max_record_mb))
    given = {
        field.name: value
        for field in fields(settings)
        if field.name not in _NOT_FOR_MEMBERS
        and (value := getattr(settings, field.name)) != field.default
    }
    return msgspec.json.encode(given, order="sorted").decode()
