"""Web crawls: WARC files, and WET files, which are WARC files that hold each page's text.

The usual libraries read a file that was cut short without an error, so records are framed here.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from prep.core.documents import Documents
from prep.core.errors import DamagedFile, DataError
from prep.core.ragged import Texts, gather
from prep.readers import compression, web_pages
from prep.readers.detect import FileHead
from prep.readers.options import Survey
from prep.readers.ranges import PartialRecord, RangeReader
from prep.readers.records import BATCH_BYTES, RawRecords, Record, all_utf8, is_utf8, too_long
from prep.readers.web_pages import NoText, header
from prep.recipe.settings import SourceSettings

_LONGEST_HEADERS = 256 << 10
_HEADERS = re.compile(rb"[\r\n]*+WARC/\d+\.\d+\r?(\n(?:[^\r\n].*+\n)*+)\r?\n")
_RECORD_END = re.compile(rb"\r\n\r\n|\n\n")
_TYPE, _LENGTH = header("WARC-Type"), header("Content-Length")
_URL, _DATE = header("WARC-Target-URI"), header("WARC-Date")
_PAGE_TYPES = (b"conversion", b"response", b"resource", b"revisit", b"continuation")
# Crawlers also store their logs and DNS look-ups as resources and responses.
_NOT_A_PAGE_URL = (b"metadata:", b"urn:", b"dns:")

# A record's number, its headers, and its text: or why it has none, or None if it is too long.
_Page = tuple[int, bytes, bytes | NoText | None]


def survey(head: FileHead, settings: SourceSettings, unit_bytes: int) -> Survey:
    file = head.file
    if settings.target_field is not None:
        raise DataError(f"{file.shown} is a web crawl, so it has no --target-field.")
    if not head.text.strip():
        raise DamagedFile(f"{file.shown} is truncated: it holds no WARC record.")
    options = replace(head.options, fields=((settings.text_field,),))
    # Reading the first page finds a missing extra before any work begins.
    list(islice(_pages(head.reader(options), most_records=10), 1))
    return Survey(options, (0, file.size))


def read(reader: RangeReader, fields: Sequence[str]) -> Iterator[Documents]:
    for pages in gather(_pages(reader), BATCH_BYTES, _memory):
        yield _documents(pages, reader, fields)


def _memory(page: _Page) -> int:
    _, headers, text = page
    return len(headers) + (len(text) if isinstance(text, bytes) else 0)


def _documents(pages: list[_Page], reader: RangeReader, fields: Sequence[str]) -> Documents:
    numbers, headers, texts = zip(*pages, strict=True)
    records, reasons = RawRecords(np.array(numbers, np.int64)), list(NoText)
    verdicts = np.zeros(len(pages), int)
    for index, text in enumerate(texts):
        if text is None:
            records.reject(index, too_long(reader.options.max_record_bytes))
        elif isinstance(text, NoText):
            verdicts[index] = reasons.index(text) + 1
    records.columns.append(column := Texts.of(t if isinstance(t, bytes) else b"" for t in texts))
    if not all_utf8(column):
        for index, text in enumerate(column):
            if not is_utf8(text):
                records.reject(index, "not UTF-8, which the text in a WET file must be")

    def record_at(index: int) -> Record:
        return {
            reader.options.fields[0][0]: records.columns[0][index].decode(),
            "url": _url(headers[index]).decode(errors="replace") or None,
            "date": _DATE(headers[index]).decode(errors="replace") or None,
        }

    documents = records.finish(fields, record_at)
    return documents.drop_by_rule(np.delete(verdicts, list(records.bad)), reasons)


def _url(headers: bytes) -> bytes:
    return _URL(headers).removeprefix(b"<").removesuffix(b">")  # As wget writes it.


def _pages(reader: RangeReader, most_records: int | None = None) -> Iterator[_Page]:
    limit = reader.options.max_record_bytes
    for number, headers, body, rest in islice(_records(reader), most_records):
        kind = _TYPE(headers).lower()
        if kind not in _PAGE_TYPES:
            continue
        if kind != b"conversion" and _url(headers).startswith(_NOT_A_PAGE_URL):
            continue
        text = web_pages.text_of(kind, headers, body, limit, reader.file.shown)
        if text is None:
            too_much = PartialRecord(reader)  # Gives up on a record that goes on and on.
            too_much.size = len(body)
            for part in rest:
                too_much.add(part)
        yield number, headers, text


def _records(reader: RangeReader) -> Iterator[tuple[int, bytes, bytes, Iterator[bytes]]]:
    """Each record's number, headers and body. A body well past the limit comes in two parts."""
    stream, shown = _Stream(reader), reader.file.shown
    most = reader.options.max_record_bytes + _LONGEST_HEADERS

    def damage(problem: str) -> DamagedFile:
        return DamagedFile(
            f"{shown} is truncated or corrupt: WARC record {reader.lines_read + 1:,} {problem}."
        )

    while (found := stream.match(_HEADERS)) or not stream.is_finished():
        if not found:
            raise damage("does not start with a version line and whole headers")
        headers, length = found[1], _LENGTH(found[1])
        if not length.isdigit() or len(length) > 18:
            raise damage("has no valid Content-Length")
        size = int(length)
        body = stream.read(min(size, most))
        if len(body) < min(size, most):
            raise damage("stops short")
        rest = stream.parts(size - most) if size > most else _NOTHING
        yield reader.lines_read, headers, body, rest
        for _ in rest:
            pass
        if not stream.match(_RECORD_END):
            raise damage("does not end where its Content-Length says (were line ends converted?)")
        reader.lines_read += 1


_NOTHING: Iterator[bytes] = iter(())


class _Stream:
    """A range's decompressed bytes, taken from the front."""

    def __init__(self, reader: RangeReader) -> None:
        self._chunks = (
            compression.gunzip_small_members(reader.read, reader.step, reader.file.shown)
            if reader.options.compression == "gzip"
            else reader.decompressed()
        )
        self._buffer, self._at = b"", 0

    def match(self, pattern: re.Pattern[bytes]) -> re.Match[bytes] | None:
        """Take what `pattern` matches next."""
        while not (found := pattern.match(self._buffer, self._at, self._at + _LONGEST_HEADERS)):
            if len(self._buffer) - self._at >= _LONGEST_HEADERS:
                return None
            if not (chunk := next(self._chunks, b"")):
                return None
            self._buffer, self._at = self._buffer[self._at :] + chunk, 0
        self._at = found.end()
        return found

    def read(self, size: int) -> bytes:
        if (end := self._at + size) > len(self._buffer):
            return b"".join(self.parts(size))
        start, self._at = self._at, end
        return self._buffer[start:end]

    def parts(self, size: int) -> Iterator[bytes]:
        """The next `size` bytes, or as many as there are."""
        while size > len(self._buffer) - self._at:
            yield (part := self._buffer[self._at :])
            size -= len(part)
            self._buffer, self._at = next(self._chunks, b""), 0
            if not self._buffer:
                return
        yield self.read(size)

    def is_finished(self) -> bool:
        """Whether only line ends are left. Call it after a `match` that failed."""
        left = self._buffer[self._at :]
        return len(left) < _LONGEST_HEADERS and not left.strip(b"\r\n")
