"""What a survey finds out about a file, and reading one byte range of it by those findings.

`RangeReader` gives a range as stored, then decompressed, then as UTF-8, then as whole lines. Each
format's module starts from the form that suits it.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import BinaryIO, Literal

import msgspec
import numpy as np
import xxhash

from prep.core.errors import DamagedFile, DataError, UsageError
from prep.core.ragged import gather
from prep.readers import compression
from prep.readers.compression import Compression
from prep.readers.field_names import FieldPath
from prep.readers.records import BATCH_BYTES, RawRecords, too_long
from prep.recipe.settings import MB, SourceSettings
from prep.sources import SourceFile, open_file

TextMode = Literal["line", "paragraph", "file", "separator"]

# How far past the limit a record is followed in the hope of reading the ones after it.
_GIVE_UP_BYTES = 256 * MB

_BOMS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # Before UTF-16, whose mark it starts with.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_WITHOUT_BOM = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}

_NOT_FOR_MEMBERS = (
    *("hub", "config", "revision", "copy", "builtin", "train", "val", "val_fraction"),
    *("max_bad", "skip_damaged", "limit"),
)


@dataclass(frozen=True)
class ReadOptions:
    """With a file's bytes, this decides its records. It is part of the cache key."""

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

    extractor: str = ""  # WARC. Earlier releases, whose text lacked some words, named none.

    member_settings: str = ""  # Archives: each member is surveyed when it is reached.
    archive_path: str = ""  # Only under source.exclude, whose patterns may name the archive.

    messages: bool = False  # The fields hold a conversation.
    prompts: int = 0  # If they are a prompt and an answer: how many of them are the prompt.

    # A .txt file that is one document by the rules. Earlier releases cut it into other ranges.
    kept_whole: bool = False


class Survey(msgspec.Struct, frozen=True):
    options: ReadOptions = msgspec.field(name="layout")
    borders: tuple[int, ...]  # Byte offsets from 0 to the file's size; a range lies between two.
    notices: tuple[str, ...] = ()
    revision: int = 0  # Its format's, at the time.
    text_mode: str | None = "line"  # Its `SourceFile`'s, at the time.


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


class _RunningHash:
    """Of a range's first `size` bytes. A reader's copies share it, so it skips what it has seen."""

    def __init__(self) -> None:
        self.hash, self.size = xxhash.xxh3_128(), 0

    def see(self, offset: int, data: bytes) -> None:
        if offset == self.size:
            self.hash.update(data)
            self.size += len(data)


@dataclass
class RangeReader:
    """An open range, and how far its format's module has come in it."""

    file: SourceFile
    stream: BinaryIO
    options: ReadOptions
    start: int
    end: int
    step: int = BATCH_BYTES
    bytes_read: int = 0  # As stored, so before decompression.
    lines_read: int = 0
    # For an archive: each member's name and `Format.position`. An origin's file indexes this.
    members: list[tuple[str, str]] = field(default_factory=list)
    _hashed: _RunningHash = field(default_factory=_RunningHash)

    def next_records(self, count: int) -> RawRecords:
        """A batch for the next `count` lines, rows or items."""
        self.lines_read += count
        return RawRecords(np.arange(self.lines_read - count, self.lines_read))

    def read(self, size: int) -> bytes:
        if not (size := min(size, self.end - self.start - self.bytes_read)):
            return b""
        self.stream.seek(self.start + self.bytes_read)
        data = self.stream.read(size)
        if len(data) < size:
            raise DataError(f"{self.file.shown} shrank while it was being read. Build again.")
        self._hashed.see(self.bytes_read, data)
        self.bytes_read += size
        return data

    def digest(self) -> str:
        """A hash of the range as stored. It reads only what has not passed through `read`."""
        while self._hashed.size < self.end - self.start:
            replace(self, bytes_read=self._hashed.size).read(self.step)
        return self._hashed.hash.hexdigest()

    def decompressed(self) -> Iterator[bytes]:
        if (codec := self.options.compression) is None:
            return iter(lambda: self.read(self.step), b"")
        chunks = compression.decompress(self.read, codec, self.step, self.file.shown)
        return map(b"".join, gather(chunks, self.step // 2, len))

    def chunks(self) -> Iterator[bytes]:
        """UTF-8 without a byte order mark, cut anywhere."""
        chunks = self.decompressed()
        if self.options.encoding != "utf-8":
            chunks = _to_utf8(chunks, self.options.encoding, self.file.shown)
        if self.options.cr_ends_lines:
            chunks = _cr_to_lf(chunks)
        if self.start == 0:
            yield next(chunks, b"").removeprefix(codecs.BOM_UTF8)
        yield from chunks

    def blocks(self) -> Iterator[bytes]:
        """Whole lines, each with its newline. One over the limit may be cut, but stays over."""
        partial = PartialRecord(self)
        for chunk in self.chunks():
            view = memoryview(chunk)
            first, last = chunk.find(b"\n"), chunk.rfind(b"\n") + 1
            if last:
                partial.add(view[:first])
                yield partial.take(view[first:last])
            partial.add(view[last:])
        if partial.size:
            yield partial.take(b"\n")


@contextmanager
def open_range(
    file: SourceFile, options: ReadOptions, start: int, end: int
) -> Iterator[RangeReader]:
    with open_file(file, end) as stream:
        yield RangeReader(file, stream, options, start, end)


class PartialRecord:
    """A record that is arriving in parts. Past the limit, the parts are only counted."""

    def __init__(self, reader: RangeReader) -> None:
        self._limit, self._shown = reader.options.max_record_bytes, reader.file.shown
        self._parts: list[bytes | memoryview] = []
        self.size = 0

    def add(self, part: bytes | memoryview) -> None:
        # The slack keeps it over the limit when a line end or two are trimmed from it.
        if part and self.size <= self._limit + 16:
            self._parts.append(part)
        self.size += len(part)
        if self.size > self._limit + _GIVE_UP_BYTES:
            raise DamagedFile(
                f"{self._shown}: a record has not ended after {self.size / MB:.0f} MB, so it is "
                f"{too_long(self._limit)}. Check --format and --text-mode."
            )

    def take(self, tail: bytes | memoryview = b"") -> bytes:
        data = b"".join([*self._parts, tail])
        self._parts, self.size = [], 0
        return data


def cut_after(ending: re.Pattern[bytes], reader: RangeReader, unit_bytes: int) -> tuple[int, ...]:
    """Borders after the first `ending` past each multiple of `unit_bytes`.

    A border depends only on the bytes just before it, so an append moves none.
    """
    file, stream, options, borders = reader.file, reader.stream, reader.options, [0]
    if file.seekable and not (options.compression or options.cr_ends_lines):
        for target in range(
            unit_bytes, file.size if options.encoding == "utf-8" else 0, unit_bytes
        ):
            if target > borders[-1]:
                border = _find(ending, stream, target - 1, min(target + unit_bytes, file.size))
                if border is not None and border < file.size:
                    borders.append(border)
    return (*borders, file.size)


def _find(ending: re.Pattern[bytes], stream: BinaryIO, start: int, stop: int) -> int | None:
    step, overlap = 16 << 10, 1 << 10
    while start < stop:
        stream.seek(start)
        if found := ending.search(stream.read(step + overlap)):
            return start + found.end()
        start += step
        step = min(step * 4, BATCH_BYTES)
    return None


def _cr_to_lf(chunks: Iterable[bytes]) -> Iterator[bytes]:
    after_cr = False
    for chunk in filter(None, chunks):
        rest = chunk.removeprefix(b"\n") if after_cr else chunk
        after_cr = chunk.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def detect_encoding(head: bytes, given: str | None) -> str:
    """A byte order mark outranks the setting, so that one folder may hold both kinds of file."""
    named = given and _canonical(given)
    marked = (encoding for bom, encoding in _BOMS.items() if head.startswith(bom))
    return next(marked, named or json.detect_encoding(head))


def _to_utf8(chunks: Iterable[bytes], encoding: str, shown: str) -> Iterator[bytes]:
    """What cannot be decoded comes out as invalid UTF-8, and so spoils only its own record."""
    errors = "surrogatepass" if encoding.startswith("utf") else "surrogateescape"
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    try:
        for chunk in chunks:
            yield decoder.decode(chunk).encode(errors=errors)
        yield decoder.decode(b"", final=True).encode(errors=errors)
    except UnicodeError:
        raise DamagedFile(f"{shown} is truncated, or is not {encoding}.") from None


def _canonical(encoding: str) -> str:
    try:
        "a".encode(encoding)  # Refuses codecs that are not for text, too.
    except (LookupError, ValueError):
        advice = "Try cp1252, latin-1 or utf-16."
        raise UsageError(f"--encoding {encoding} is not a known encoding. {advice}") from None
    name = codecs.lookup(encoding).name
    return _WITHOUT_BOM.get(name, name)
