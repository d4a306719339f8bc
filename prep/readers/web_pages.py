"""The text of one record of a crawl: through its HTTP encodings, its charset and its HTML."""

import io
import re
from collections.abc import Callable
from enum import StrEnum
from importlib.util import find_spec

from prep.core.errors import MissingExtra
from prep.readers.records import is_utf8


class NoText(StrEnum):
    """Why a page is dropped. Every crawl has such pages, so they are not bad records."""

    HTTP_STATUS = "warc.http_status"  # An error or a redirect.
    NOT_TEXT = "warc.not_text"
    REVISIT = "warc.revisit"  # Stands for a page that is stored elsewhere.
    SEGMENT = "warc.segment"  # A part of a page that is spread over several files.
    TOO_DEEP = "warc.too_deep"  # The extractor's time grows with the square of the nesting.
    UNDECODABLE = "warc.undecodable"


def header(name: str) -> Callable[[bytes], bytes]:
    """A function that finds this header's value in a block of headers, or else b""."""
    search = re.compile(rb"\n(?i:%b):(.*+(?:\n[ \t].*+)*+)" % name.encode()).search
    return lambda headers: found[1].strip() if (found := search(headers)) else b""


_CONTENT_TYPE, _DETECTED_TYPE = header("Content-Type"), header("WARC-Identified-Payload-Type")
_CONTENT_ENCODING, _TRANSFER_ENCODING = header("Content-Encoding"), header("Transfer-Encoding")
_SEGMENT_NUMBER = header("WARC-Segment-Number")

_HTML, _PLAIN = (b"text/html", b"application/xhtml+xml"), b"text/plain"
_RESPONSE = re.compile(rb"\s*+HTTP/[\d.]++ ++(\d{3}).*+(\n(?:[^\r\n].*+\n)*+)\r?\n")
_CHUNK_SIZE = re.compile(rb"(?:\r?\n)?([0-9a-fA-F]{1,15})[ \t]*+(?:;.*+)?\r?\n")
_CHARSET = re.compile(rb"""charset\s*=\s*["']?([\w.:-]+)""", re.I)
_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1a\x1c-\x1f]")
_NOT_ASCII = bytes(range(128, 256))
_TOO_DEEP = " > ".join("*" * 1000)
_BOMS = {b"\xef\xbb\xbf": "utf-8", b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}


def text_of(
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
