"""Web crawls: WARC files, and WET files, which are WARC files that hold each page's text.

The usual libraries read a file that was cut short without an error, so records are framed here.
"""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import StrEnum
from importlib.util import find_spec
from itertools import islice

import numpy as np

from prep.core.documents import Documents
from prep.core.errors import DamagedFile, DataError, MissingExtra
from prep.core.ragged import Texts, gather
from prep.readers import compression
from prep.readers.detect import FileHead
from prep.readers.page_limits import is_too_costly
from prep.readers.ranges import PartialRecord, RangeReader, Survey
from prep.readers.records import BATCH_BYTES, RawRecords, Record, all_utf8, is_utf8, too_long
from prep.recipe.settings import SourceSettings


class NoText(StrEnum):
    """Why a page is dropped. Every crawl has such pages, so they are not bad records."""

    HTTP_STATUS = "warc.http_status"  # An error or a redirect.
    NOT_TEXT = "warc.not_text"
    REVISIT = "warc.revisit"  # Stands for a page that is stored elsewhere.
    SEGMENT = "warc.segment"  # A part of a page that is spread over several files.
    GARBLED = "warc.garbled"  # It is not in the charset that it claims.
    TOO_COSTLY = "warc.too_costly"
    TOO_DEEP = "warc.too_deep"  # The extractor's time grows with the square of the nesting.
    UNDECODABLE = "warc.undecodable"


def _header(name: str) -> Callable[[bytes], bytes]:
    """A function that finds this header's value in a block of headers, or else b""."""
    search = re.compile(rb"\n(?i:%b):(.*+(?:\n[ \t].*+)*+)" % name.encode()).search
    return lambda headers: found[1].strip() if (found := search(headers)) else b""


_LONGEST_HEADERS = 256 << 10
_HEADERS = re.compile(rb"[\r\n]*+WARC/\d+\.\d+\r?(\n(?:[^\r\n].*+\n)*+)\r?\n")
# Some releases of wget count the first byte of a record's end as part of its body.
_RECORD_END = re.compile(rb"\r?\n\r\n|\n\n")
_TYPE, _LENGTH = _header("WARC-Type"), _header("Content-Length")
_URL, _DATE = _header("WARC-Target-URI"), _header("WARC-Date")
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
    options = replace(head.options, fields=((settings.text_field,),), extractor=settings.extractor)
    # Reading the first page finds a missing extra before any work begins.
    first = next(_pages(head.reader(options), most_records=10), None)
    if first and _TYPE(first[1]).lower() == b"conversion" and settings.extractor == "resiliparse":
        options = replace(options, extractor="")  # WET keeps the key that it has always had.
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
    for number, headers, body, rest in islice(_records(reader), most_records):
        kind = _TYPE(headers).lower()
        if kind not in _PAGE_TYPES:
            continue
        if kind != b"conversion" and _url(headers).startswith(_NOT_A_PAGE_URL):
            continue
        text = _text_of(kind, headers, body, reader)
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
        rest = stream.parts(size - most) if size > most else iter(())
        if size <= most and body.endswith(b"\r") and stream.peek(3) == b"\n\r\n":
            body = body[:-1]
        elif size <= most and stream.peek(5)[1:] == b"\r\n\r\n":  # The length is one too small.
            body += stream.read(1)
        yield reader.lines_read, headers, body, rest
        for _ in rest:
            pass
        if not stream.match(_RECORD_END):
            raise damage("does not end where its Content-Length says (were line ends converted?)")
        reader.lines_read += 1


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

    def peek(self, size: int) -> bytes:
        while len(self._buffer) - self._at < size and (chunk := next(self._chunks, b"")):
            self._buffer, self._at = self._buffer[self._at :] + chunk, 0
        return self._buffer[self._at : self._at + size]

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


# From one record to its text: through its HTTP encodings, its charset and its HTML.

_CONTENT_TYPE, _DETECTED_TYPE = _header("Content-Type"), _header("WARC-Identified-Payload-Type")
_CONTENT_ENCODING, _TRANSFER_ENCODING = _header("Content-Encoding"), _header("Transfer-Encoding")
_SEGMENT_NUMBER = _header("WARC-Segment-Number")

_HTML, _PLAIN = (b"text/html", b"application/xhtml+xml"), b"text/plain"
_RESPONSE = re.compile(rb"\s*+HTTP/[\d.]++ ++(\d{3}).*+(\n(?:[^\r\n].*+\n)*+)\r?\n")
_CHUNK_SIZE = re.compile(rb"(?:\r?\n)?([0-9a-fA-F]{1,15})[ \t]*+(?:;.*+)?\r?\n")
_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1a\x1c-\x1f]")
_CONTROL = re.compile(_CONTROL_BYTE.pattern.decode())
_MOST_CONTROLS = 4  # In a page's first 1,024 characters.
_OTHER_DOCUMENTS = ("%PDF-", "%!PS", "{\\rtf")  # Their starts look like text.
_MOST_REPLACED = 0.005  # Of a text's characters. French or German in the wrong charset has more.


def _text_of(
    kind: bytes, warc_headers: bytes, body: bytes, reader: RangeReader
) -> bytes | NoText | None:
    """None for a page that is longer than a record may be. `kind` is the record's WARC-Type."""
    limit, extractor = reader.options.max_record_bytes, reader.options.extractor
    content_type = _CONTENT_TYPE(warc_headers).lower()
    if kind == b"conversion" and (content_type or _PLAIN).startswith(_PLAIN):
        return body if len(body) <= limit else None  # WET, which is UTF-8.
    if kind == b"revisit":
        return NoText.REVISIT
    if _SEGMENT_NUMBER(warc_headers):
        return NoText.SEGMENT
    if not (find_spec("resiliparse") and find_spec("w3lib")):
        raise MissingExtra(f"Reading the web pages in {reader.file.shown}", "html")
    if extractor == "trafilatura" and not find_spec("trafilatura"):
        raise MissingExtra('source.extractor = "trafilatura"', "trafilatura")

    http_headers = b""
    if kind == b"response":
        response = _RESPONSE.match(body)
        while response and response[1].startswith(b"1"):  # Such as 103 Early Hints.
            response = _RESPONSE.match(body, response.end())
        if not response:
            return NoText.UNDECODABLE
        if response[1] not in (b"200", b"203"):
            return NoText.HTTP_STATUS
        http_headers, body = response[2], body[response.end() :]
        content_type = _CONTENT_TYPE(http_headers).lower()
    # Servers call all sorts of files HTML, so what the crawler found comes first.
    media_type = _DETECTED_TYPE(warc_headers).lower() or content_type
    if not media_type.startswith((*_HTML, _PLAIN)):
        return NoText.NOT_TEXT
    if len(body) > limit:
        return None
    if (payload := _payload(http_headers, body, limit + 1)) is None:
        return NoText.UNDECODABLE
    is_html = media_type.startswith(_HTML)
    return _text(payload, content_type, is_html, extractor) if len(payload) <= limit else None


def _payload(headers: bytes, body: bytes, most: int) -> bytes | None:
    """Some crawlers undo an encoding and keep its header, so the body has the last word."""
    from urllib3 import HTTPResponse
    from urllib3.exceptions import DecodeError

    if b"chunked" in _TRANSFER_ENCODING(headers).lower() and _CHUNK_SIZE.match(body):
        joined, at = io.BytesIO(), 0
        while (found := _CHUNK_SIZE.match(body, at)) and (size := int(found[1], 16)):
            at = found.end() + size
            joined.write(body[found.end() : at])
        if not found and len(body) - at > len(b"\r\nffffffff\r"):  # Not just cut by the crawler.
            return None
        body = joined.getvalue()
    encoding = _CONTENT_ENCODING(headers).decode("latin-1")
    if not (encoding and _CONTROL_BYTE.search(body, 0, 1024)):
        return body
    try:
        named = {"Content-Encoding": encoding}
        return HTTPResponse(io.BytesIO(body), named, preload_content=False).read(most)
    except DecodeError:
        return None


def _text(payload: bytes, content_type: bytes, is_html: bool, extractor: str) -> bytes | NoText:
    from w3lib.encoding import html_to_unicode

    from prep.readers.main_text import main_text

    charset, page = html_to_unicode(content_type.decode("latin-1"), payload)
    if is_html and charset.startswith("utf-16") and payload and b"\0" not in payload:
        return NoText.GARBLED  # Its header is wrong, and any two bytes would give some character.
    start = page[:1024]
    if start.lstrip().startswith(_OTHER_DOCUMENTS) or len(_CONTROL.findall(start)) > _MOST_CONTROLS:
        return NoText.NOT_TEXT
    if is_html and is_too_costly(page):
        return NoText.TOO_COSTLY
    text = main_text(page, extractor) if is_html else page.replace("\r\n", "\n")
    if text is None:
        return NoText.TOO_DEEP
    # A crawler may cut a page in the middle of its last character.
    is_garbled = text.count("\ufffd", 0, -1) > _MOST_REPLACED * len(text)
    return NoText.GARBLED if is_garbled else text.encode()
