"""Files behind http(s) URLs, the Hub's among them.

fsspec's HTTP driver reports every failure to stat a file as "not found", so this uses `requests`.
Its messages quote URLs, which may hold credentials, so none of them is passed on.
"""

import hashlib
import os
import posixpath
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from urllib.parse import parse_qsl, unquote, urlsplit

import requests
import urllib3

from prep.core.errors import DataError, TryLater, UsageError, is_bad_hub_token, is_temporary
from prep.core.printable import one_line
from prep.sources.file import SourceFile
from prep.sources.folders import FileFilter
from prep.sources.retry import Transient, retried, retried_briefly
from prep.sources.stream import CHUNK_BYTES, Chunks

_TIMEOUTS_S = (5, 30)  # To connect, and between two bytes.
_NO_VALIDATOR = "unvalidated:"
RATE_LIMITED = "the rate limit is reached (HTTP 429)"

# For each parameter that holds a URL's signature, all the parameters that change with it.
_SIGNING = {
    "x-amz-signature": r"x-amz-.*",
    "x-goog-signature": r"x-goog-.*",
    "x-oss-signature": r"x-oss-(signature.*|credential|date|expires|security-token)",
    "signature": r"signature|expires|policy|key-?(pair-id|name)|\w*access(key)?id|.*security-token",
    "sig": r"sig|s(e|t|p|v|r|s|i|rt|pr|ip|dd|es)|sk(oid|tid|t|e|s|v)",  # Azure
}


class Refused(DataError):
    """An HTTP error that a retry will not cure."""

    def __init__(self, message: str, status: int = 0, code: str = "") -> None:
        super().__init__(message)
        self.status, self.code = status, code


def redacted(url: str) -> str:
    """A URL without its user, password and query."""
    scheme, _, rest = url.partition("://")
    host, slash, path = re.split(r"[?#]", rest)[0].partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


@contextmanager
def get(
    url: str, shown: str, token: str | None = None, headers: Mapping[str, str] | None = None
) -> Iterator[requests.Response]:
    def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {token}"  # Not sent on to another host.
        return request

    try:
        with _session(os.getpid()).get(
            url,
            headers=headers,
            auth=authorize if token else None,
            stream=True,
            timeout=_TIMEOUTS_S,
        ) as response:
            _check(response, shown)
            yield response
    except requests.exceptions.SSLError as error:
        if "CERTIFICATE_VERIFY_FAILED" not in str(error):
            raise Transient("the secure connection failed") from None
        raise DataError(
            f"{shown}: the server's certificate is not trusted. See REQUESTS_CA_BUNDLE."
        ) from None
    except (requests.Timeout, urllib3.exceptions.TimeoutError):
        raise Transient("no answer in time") from None
    except requests.TooManyRedirects:
        raise DataError(f"{shown} redirects without end.") from None
    except requests.JSONDecodeError:
        raise Transient("the answer was not the JSON expected") from None
    except ValueError:
        raise UsageError("A source URL, or the token for it, is malformed.") from None
    except (requests.RequestException, urllib3.exceptions.HTTPError):
        raise Transient("the connection failed or was dropped") from None


def find(url: str, chooser: FileFilter) -> tuple[str, list[SourceFile]]:
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018 (it raises for a password with an unescaped slash)
    except ValueError:
        raise UsageError("A source URL is malformed. Percent-encode any password in it.") from None
    shown = one_line(redacted(url))
    if "*" in parts.path:
        raise UsageError(f"{shown}: a web server cannot match patterns. List each file.")
    file = retried_briefly(lambda: stat(url), shown)
    if file.size < 0:  # The server does not say.
        file = replace(file, size=retried(lambda: _count_bytes(url, shown), shown))
    return f"https://{posixpath.dirname(file.path)}", [file]


def fetch(file: SourceFile, start: int, end: int) -> Chunks:
    with get(file.url, file.shown, file.token, byte_range(start, end)) as response:
        validated = not (file.pinned or file.signature.startswith(_NO_VALIDATOR))
        if _size(response) not in (None, file.size) or (
            validated and _signature(file.url, response) not in (None, file.signature)
        ):
            raise TryLater(f"{file.shown} changed while it was being read. Build again.")
        sent_from = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
        skip = start - (int(sent_from[1]) if sent_from else 0)
        if skip < 0:
            raise Transient("the server sent another part of the file")
        for chunk in response.raw.stream(CHUNK_BYTES, decode_content=False):
            if skip < len(chunk):
                yield chunk[skip:]
            skip = max(0, skip - len(chunk))


def is_unchanged(file: SourceFile) -> bool:
    try:
        now = retried(lambda: stat(file.url), file.shown)
    except Refused:
        return False
    if file.signature.startswith(_NO_VALIDATOR):
        return now.size in (-1, file.size)
    return now.signature == file.signature


def stat(url: str, token: str | None = None) -> SourceFile:
    shown = redacted(url)
    with get(url, shown, token, byte_range(0, 1)) as response:  # A presigned URL refuses HEAD.
        size = _size(response)
        return SourceFile(
            url=url,
            path=unquote(shown.partition("://")[2]).rstrip("/"),
            shown=one_line(shown),
            size=-1 if size is None else size,
            signature=_signature(url, response) or _NO_VALIDATOR + secrets.token_hex(16),
            remote=True,
            settled=True,
            seekable=response.status_code == 206,
            token=token,
        )


def _count_bytes(url: str, shown: str) -> int:
    with get(url, shown, headers=byte_range(0, 1)) as response:
        return sum(map(len, response.raw.stream(CHUNK_BYTES, decode_content=False)))


@cache
def _session(process: int) -> requests.Session:
    """Connections are kept, but a forked child must not share its parent's."""
    session = requests.Session()
    session.headers["User-Agent"] = "shardmill"
    for scheme in "http://", "https://":
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=32))
    return session


def byte_range(start: int, end: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}


def _check(response: requests.Response, shown: str) -> None:
    status = response.status_code
    if is_temporary(status):
        asked = response.headers.get("Retry-After", "")
        if status == 429 and (
            reset := re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
        ):
            asked = reset[1]
        reason = RATE_LIMITED if status == 429 else f"HTTP {status}"
        raise Transient(reason, int(asked) if asked.isdecimal() else 0)
    if status >= 300 and status != 416:  # Some servers answer 416 for an empty file.
        hint = "Check the credentials." if status in (401, 403) else "Check the address."
        code = response.headers.get("X-Error-Code", "")
        if is_bad_hub_token(response):
            code = "BadToken"
        raise Refused(f"{shown}: the server answers HTTP {status}. {hint}", status, code)


def _size(response: requests.Response) -> int | None:
    if response.status_code in (206, 416):
        size = response.headers.get("Content-Range", "/0").rpartition("/")[2]
        if not size.isdecimal():
            raise Transient("the server does not give the file's size")
    else:
        size = response.headers.get("Content-Length", "")
    return int(size) if size.isdecimal() else None


def _signature(url: str, response: requests.Response) -> str | None:
    validator = response.headers.get("ETag") or response.headers.get("Last-Modified")
    return validator and f"{redacted(url)}{_query_hash(url)}:{validator}:{_size(response)}"


def _query_hash(url: str) -> str:
    """A query can choose the file, so it counts, apart from a signature. It may hold secrets."""
    query = parse_qsl(urlsplit(url).query, keep_blank_values=True, errors="backslashreplace")
    signing = "|".join(_SIGNING[name.lower()] for name, _ in query if name.lower() in _SIGNING)
    kept = [item for item in query if not (signing and re.fullmatch(signing, item[0].lower()))]
    return f"?{hashlib.sha256(repr(kept).encode()).hexdigest()}" if kept else ""
