"""What a file's first bytes say: its compression, encoding, line ends and format."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, BinaryIO

from prep.core.errors import DamagedFile, DataError
from prep.core.formats import (
    ARCHIVE_SUFFIXES,
    BY_SUFFIX,
    DOCUMENT_SUFFIXES,
    FORMATS,
    has_compressed_suffix,
    is_crawl_index,
    suffix_of,
)
from prep.core.ragged import gather
from prep.readers import compression, field_names, ranges
from prep.readers.ranges import RangeReader, ReadOptions
from prep.readers.records import is_utf8
from prep.recipe.settings import MB, SourceSettings
from prep.sources import SourceFile

HEAD_BYTES = 64 << 10
_SHORTEST_COMPRESSED_BYTES = 9  # An empty zstd frame.

_ZIP_START = (b"PK\x03\x04", b"PK\x05\x06")
_TAR_START = re.compile(rb".{257}ustar(\0|  \0)", re.S)
_OTHER_ARCHIVE_START = (b"7z\xbc\xaf", b"Rar!\x1a")
_WARC_START = re.compile(rb"WARC/\d+\.\d+\r?\n[\w-]+:")
_OBJECT_LINE = re.compile(rb'^\{\s*".*\}[ \t\r]*$', re.M)
_OBJECT_START = re.compile(rb'\s*\{[ \t]*"[^"\n]*"[ \t]*:')
_NOT_ASCII = bytes(range(128, 256))
_ARRAY_START = re.compile(rb'\s*\[\s*(\{|"|\]|null|$)')
_OBJECT_ARRAY_START = re.compile(rb'\s*\[\s*\{\s*"')


@dataclass(frozen=True)
class FileHead:
    """An open file, with those of its options that all formats have in common."""

    file: SourceFile
    stream: BinaryIO
    options: ReadOptions
    text: bytes = b""  # The first HEAD_BYTES of a textual file, as UTF-8.

    @property
    def is_whole(self) -> bool:
        return len(self.text) < HEAD_BYTES // 2  # Converting line ends may have shortened it.

    def reader(self, options: ReadOptions | None = None) -> RangeReader:
        options = options or self.options
        return RangeReader(self.file, self.stream, options, 0, self.file.size, HEAD_BYTES)


def examine(file: SourceFile, stream: BinaryIO, settings: SourceSettings) -> FileHead:
    head = _examine(file, stream, settings)
    if not settings.holds_chats:
        return head
    prompts = sum(flag == "--prompt-field" for flag, _ in settings.fields)
    if head.options.format in ("text", "warc") or (head.options.format == "csv" and not prompts):
        raise DataError(
            f"{file.shown} is read as {head.options.format}, which cannot hold what "
            f"{settings.fields[0][0]} needs. Save the conversations as JSON Lines, JSON or Parquet."
        )
    return replace(head, options=replace(head.options, messages=True, prompts=prompts))


def _examine(file: SourceFile, stream: BinaryIO, settings: SourceSettings) -> FileHead:
    limit, suffix = max(1, int(settings.max_record_mb * MB)), suffix_of(file.path)
    reader = FileHead(file, stream, ReadOptions("text", limit)).reader
    head = reader().read(HEAD_BYTES)
    codec = compression.detect(head, file)
    if codec:
        head = _first(reader(ReadOptions("text", limit, codec)).decompressed())
    _refuse_what_is_not_data(file, head, codec)
    if settings.format != "text":
        _refuse_other_files_of_crawls(file, head)
    marked = (format for format, about in FORMATS.items() if head.startswith(about.magic))
    if binary := _archive_format(head, suffix) or next(marked, None):
        if codec and binary != "tar":
            raise DataError(f"{file.shown} is {binary} inside {codec}. Decompress it first.")
        return FileHead(file, stream, ReadOptions(binary, limit, codec))
    if _is_crawl(head, suffix, settings):
        if settings.format or not (settings.separator or "").startswith("WARC/"):
            return FileHead(file, stream, ReadOptions("warc", limit, codec), head)
        suffix = ""  # The user means to cut it up as text.

    charset = ranges.detect_encoding(head, settings.encoding)
    if charset != "utf-8":
        if not charset.startswith("utf") and _has_utf8_letters(head):
            raise DataError(
                f"{file.shown} is in UTF-8, which --encoding {settings.encoding} would garble. "
                "Convert the other files to UTF-8, and build without that setting."
            )
        head = _first(reader(ReadOptions("text", limit, codec, charset)).chunks())
    head = head.removeprefix(codecs.BOM_UTF8)
    format = _format(head, suffix, settings)
    if FORMATS[format].magic:  # By its name only. Its module will say what is wrong.
        return FileHead(file, stream, ReadOptions(format, limit))
    misnamed = not codec and has_compressed_suffix(file.path)
    if (_is_binary(head) or (misnamed and b"\0" in head)) and not _OBJECT_START.match(head):
        raise DamagedFile(
            f"{file.shown} is corrupt, or is not text in a format that can be read. "
            "If it is UTF-16 with no byte order mark, give --encoding utf-16, which applies to "
            "every file."
        )
    cr_ends_lines = _ends_lines_with_cr(head, format)
    if cr_ends_lines:
        head = head.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        format = _format(head, suffix, settings)
    if format == "jsonl" and settings.records and not _is_unwrapped(head, suffix, settings):
        format = "json"
    return FileHead(file, stream, ReadOptions(format, limit, codec, charset, cr_ends_lines), head)


def module_for(options: ReadOptions) -> Any:
    # Imported on demand, because pyarrow is slow to load.
    return import_module(f"{__package__}.{FORMATS[options.format].module}")


def _refuse_what_is_not_data(file: SourceFile, head: bytes, codec: str | None) -> None:
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise DataError(
            f"{file.shown} is a Git LFS pointer, not the data. Run `git lfs pull` in its clone."
        )
    if not codec and file.size < _SHORTEST_COMPRESSED_BYTES and has_compressed_suffix(file.path):
        raise DamagedFile(f"{file.shown} is truncated: it has only {file.size} bytes.")
    if head.startswith(_OTHER_ARCHIVE_START):
        raise DataError(
            f"{file.shown} is a 7z or RAR archive. Unpack it, or pack it as tar or zip."
        )


def _refuse_other_files_of_crawls(file: SourceFile, head: bytes) -> None:
    if head.startswith(b"filedesc://"):
        raise DataError(
            f"{file.shown} is a crawl in the ARC format, which cannot be read. Convert it to "
            "WARC, as `warcio recompress` does."
        )
    if is_crawl_index(file.path) or head.startswith(b" CDX "):
        raise DataError(
            f"{file.shown} is an index of a crawl, and holds none of its pages. Leave it out with "
            "source.exclude, or match only the WARC or WET files."
        )


def _archive_format(head: bytes, suffix: str) -> str | None:
    if head.startswith(_ZIP_START):
        return "zip"
    if _TAR_START.match(head):
        return "tar"
    # The oldest tars have no mark, and nor has a download that failed.
    if suffix in ARCHIVE_SUFFIXES and not _OBJECT_LINE.match(head):
        return "zip" if suffix == "zip" else "tar"
    return None


def _is_crawl(head: bytes, suffix: str, settings: SourceSettings) -> bool:
    if named := settings.format or BY_SUFFIX.get(suffix):
        return named == "warc"
    return bool(_WARC_START.match(head)) and not (settings.text_mode or settings.separator)


def _first(chunks: Iterator[bytes]) -> bytes:
    return next(map(b"".join, gather(chunks, HEAD_BYTES, len)), b"")[:HEAD_BYTES]


def _format(head: bytes, suffix: str, settings: SourceSettings) -> str:
    if settings.format not in (None, "json"):  # People say "json" for JSON Lines too.
        return settings.format
    named = settings.format or BY_SUFFIX.get(suffix)
    if named is None and (settings.text_mode or settings.separator or suffix in DOCUMENT_SUFFIXES):
        return "text"
    named_json = named in ("json", "jsonl")
    if (_ARRAY_START if named_json else _OBJECT_ARRAY_START).match(head):
        return "json"
    lines = head.lstrip().split(b"\n", 10)[:10]
    if _OBJECT_START.match(head) and (len(lines) == 1 or _OBJECT_LINE.match(lines[0])):
        return "jsonl"
    if named_json:
        indented = lines[0].startswith(b"{") and len(lines) > 1 and re.match(rb'[ \t"]', lines[1])
        return "json" if indented and not any(map(_OBJECT_LINE.match, lines)) else "jsonl"
    if named:
        return named
    is_table = settings.delimiter or settings.columns or _has_header(head, settings.text_field)
    return "csv" if is_table else "text"


def _is_unwrapped(head: bytes, suffix: str, settings: SourceSettings) -> bool:
    """Ordinary JSON Lines may share a folder with the files that `records` is meant for."""
    line, ended, _ = head.lstrip().partition(b"\n")
    key = settings.records_path[0]
    has_key = any(json.dumps(key, ensure_ascii=way).encode() in line for way in (True, False))
    return BY_SUFFIX.get(suffix) == "jsonl" and bool(ended) and not has_key


def _has_header(head: bytes, name: str) -> bool:
    """Spreadsheets save tab-separated files as .txt."""
    line = head.partition(b"\n")[0].decode(errors="replace")
    cells = line.split("\t") if " " in line else re.split(r"[\t,;]", line)
    return len(cells) > 1 and bool(
        field_names.matches(name, ((c.strip().strip('"'),) for c in cells))
    )


def _has_utf8_letters(head: bytes) -> bool:
    """Text in another encoding is next to never valid UTF-8, unless it is all ASCII."""
    whole = head if len(head) < HEAD_BYTES else head.rstrip(_NOT_ASCII)
    return not whole.isascii() and is_utf8(whole)


def _is_binary(head: bytes) -> bool:
    sample = head[:4096]
    zeros = sample.count(0)
    # The last line may stop in the middle of a character.
    return zeros > len(sample) / 4 or (zeros > 0 and not is_utf8(sample.rstrip(_NOT_ASCII)))


def _ends_lines_with_cr(head: bytes, format: str) -> bool:
    first = head.find(b"\r", 0, HEAD_BYTES - 1)
    if first < 0 or b"\n" in head[: first + 2]:
        return False
    # Old spreadsheets end rows with CR, but break lines inside cells with LF.
    return format == "csv" or head.count(b"\r") > head.count(b"\n")
