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
from prep.readers.ranges import PartialRecord, RangeReader, Survey
from prep.readers.records import BATCH_BYTES, RawRecords, Record, all_utf8, is_utf8, too_long
from prep.recipe.settings import SourceSettings


class NoText(StrEnum):
    """Why a page is dropped. Every crawl has such pages, so they are not bad records."""

    HTTP_STATUS = "warc.http_status"  # An error or a redirect.
    NOT_TEXT = "warc.not_text"
    REVISIT = "warc.revisit"  # Stands for a page that is stored elsewhere.
    SEGMENT = "warc.segment"  # A part of a page that is spread over several files.
    TOO_DEEP = "warc.too_deep"  # The extractor's time grows with the square of the nesting.
    UNDECODABLE = "warc.undecodable"


def _header(name: str) -> Callable[[bytes], bytes]:
    """A function that finds this header's value in a block of headers, or else b""."""
    search = re.compile(rb"\n(?i:%b):(.*+(?:\n[ \t].*+)*+)" % name.encode()).search
    return lambda headers: found[1].strip() if (found := search(headers)) else b""


_LONGEST_HEADERS = 256 << 10
_HEADERS = re.compile(rb"[\r\n]*+WARC/\d+\.\d+\r?(\n(?:[^\r\n].*+\n)*+)\r?\n")
_RECORD_END = re.compile(rb"\r\n\r\n|\n\n")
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
        text = _text_of(kind, headers, body, limit, reader.file.shown)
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
_CHARSET = re.compile(rb"""charset\s*=\s*["']?([\w.:-]+)""", re.I)
_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1a\x1c-\x1f]")
_NOT_ASCII = bytes(range(128, 256))
_TOO_DEEP = " > ".join("*" * 1000)
_BOMS = {b"\xef\xbb\xbf": "utf-8", b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}


def _text_of(
    kind: bytes, warc_headers: bytes, body: bytes, limit: int, shown: str
) -> bytes | NoText | None:
    """None for a page of more than `limit` bytes. `kind` is the record's WARC-Type."""
    content_type = _CONTENT_TYPE(warc_headers).lower()
    if kind == b"conversion" and (content_type or _PLAIN).startswith(_PLAIN):
        return body if len(body) <= limit else None  # WET, which is UTF-8.
    if kind == b"revisit":
        return NoText.REVISIT
    if _SEGMENT_NUMBER(warc_headers):
        return NoText.SEGMENT
    if not find_spec("resiliparse"):
        raise MissingExtra(f"Reading the web pages in {shown}", "html")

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
    return _text(payload, content_type, media_type) if len(payload) <= limit else None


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


def _text(payload: bytes, content_type: bytes, media_type: bytes) -> bytes | NoText:
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.encoding import bytes_to_str
    from resiliparse.parse.html import HTMLTree

    text = bytes_to_str(payload, _charset(payload, content_type), "replace", fallback_encodings=())
    if text.count("\0", 0, 1024) > 4:
        return NoText.NOT_TEXT
    if not media_type.startswith(_HTML):
        return text.replace("\r\n", "\n").encode()
    tree = HTMLTree.parse(text)
    if tree.document and tree.document.query_selector(_TOO_DEEP):
        return NoText.TOO_DEEP
    return extract_plain_text(tree, main_content=True, alt_texts=False).encode()


def _charset(payload: bytes, content_type: bytes) -> str:
    """A byte order mark comes first, then the HTTP header, as in a browser."""
    from resiliparse.parse.encoding import detect_encoding, map_encoding_to_html5

    for bom, name in _BOMS.items():
        if payload.startswith(bom):
            return name
    named = _CHARSET.search(content_type)
    if named and (known := map_encoding_to_html5(named[1].decode(), fallback_utf8=False)):
        return known
    # The detector often mistakes UTF-8 that is mostly ASCII. The end may be half a character.
    if not (start := payload.rstrip(_NOT_ASCII)).isascii() and is_utf8(start):
        return "utf-8"
    return detect_encoding(payload, from_html_meta=True) or "utf-8"
