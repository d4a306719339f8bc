"""A web server: files by name, in ranges if it allows them. It can be neither listed nor written.

fsspec's HTTP driver reports every failure to stat a file as "not found", so this uses `requests`.
Its messages quote URLs, which may hold credentials, so none of them is passed on.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cache
from urllib.parse import parse_qsl, quote

import requests
import urllib3

from prep.core.errors import DataError, TryLater, UsageError, is_temporary
from prep.store.base import FileInfo
from prep.store.location import Location
from prep.store.remote import (
    CHUNK_BYTES,
    MANY_ATTEMPTS,
    Chunks,
    Refused,
    RemoteStore,
    Throttled,
    Transient,
    retried,
    retried_briefly,
)

_TIMEOUTS_S = (5, 30)  # To connect, and between two bytes.
# Its files, there or on a mirror. They are public, so a 403 is throttling too.
_COMMON_CRAWL = re.compile(r"//data\.commoncrawl\.org/|/crawl-data/|\b(warc|wet)\.paths(\.gz)?$")

# For each parameter that holds a URL's signature, all the parameters that change with it.
_SIGNING = {
    "x-amz-signature": r"x-amz-.*",
    "x-goog-signature": r"x-goog-.*",
    "x-oss-signature": r"x-oss-(signature.*|credential|date|expires|security-token)",
    "signature": r"signature|expires|policy|key-?(pair-id|name)|\w*access(key)?id|.*security-token",
    "sig": r"sig|s(e|t|p|v|r|s|i|rt|pr|ip|dd|es)|sk(oid|tid|t|e|s|v)",  # Azure
}


class WebServer(RemoteStore):
    can_list = False

    def __init__(self, location: Location, token: str | None = None) -> None:
        super().__init__(location)
        self._token = token

    @property
    def token(self) -> str | None:
        """The bearer token that goes with each request."""
        return self._token

    def request_url(self, name: str) -> str:
        """It may hold credentials."""
        return self.location.with_credentials(quote(name))

    def stat(self, name: str) -> FileInfo | None:
        def count_bytes() -> int:
            with self._get(self.request_url(name), name, _range(0, 1)) as response:
                return sum(map(len, response.raw.stream(CHUNK_BYTES, decode_content=False)))

        with suppress(FileNotFoundError):
            info = retried_briefly(lambda: self._stat(name), self.shown(name))
            if info.size < 0:
                return info._replace(size=retried(count_bytes, self.shown(name), MANY_ATTEMPTS))
            return info
        return None

    def _stat(self, name: str) -> FileInfo:
        url = self.request_url(name)
        with self._get(url, name, _range(0, 1)) as response:  # A presigned URL refuses HEAD.
            size, seekable = _size(response), response.status_code == 206
            signature = _signature(url, response)
            return FileInfo(-1 if size is None else size, signature, _date(response), seekable)

    def _fetch(self, name: str, start: int, end: int | None, known: FileInfo | None) -> Chunks:
        url = self.request_url(name)
        with self._get(url, name, {} if end is None else _range(start, end)) as response:
            if known and not _is_same_file(url, response, known):
                raise TryLater(f"{self.shown(name)} changed while it was being read. Try again.")
            if response.status_code == 416:  # The file ends before the range starts.
                return
            # A server may ignore the range, and send the whole file.
            sent_from = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            skip = start - (int(sent_from[1]) if sent_from else 0)
            if skip < 0:
                raise Transient("the server sent another part of the file")
            # A known size counts the bytes as sent, even if the server calls them an encoding.
            for chunk in response.raw.stream(CHUNK_BYTES, decode_content=not known):
                if skip < len(chunk):
                    yield chunk[skip:]
                skip = max(0, skip - len(chunk))

    @contextmanager
    def _get(self, url: str, name: str, headers: Mapping[str, str]) -> Iterator[requests.Response]:
        """One attempt at a request that concerns the file `name`, with its failures translated."""
        token = self.token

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
                # Some servers answer 416 for an empty file.
                if response.status_code >= 300 and response.status_code != 416:
                    raise self._failure(response, name)
                yield response
        except requests.exceptions.SSLError as error:
            if "CERTIFICATE_VERIFY_FAILED" not in str(error):
                raise Transient("the secure connection failed") from None
            raise DataError(
                f"{self.shown(name)}: the server's certificate is not trusted. "
                "See REQUESTS_CA_BUNDLE."
            ) from None
        except (requests.Timeout, urllib3.exceptions.TimeoutError):
            raise Transient("no answer in time") from None
        except requests.TooManyRedirects:
            raise DataError(f"{self.shown(name)} redirects without end.") from None
        except requests.JSONDecodeError:
            raise Transient("the answer was not the JSON expected") from None
        except ValueError:
            raise UsageError("A URL, or the token for it, is malformed.") from None
        except (requests.RequestException, urllib3.exceptions.HTTPError):
            raise Transient("the connection failed or was dropped") from None

    def _failure(self, response: requests.Response, name: str) -> Exception:
        status = response.status_code
        if status in (404, 410):
            return self.missing(name)
        is_anonymous = not (self.location.login or self.location.query or self.token)
        if is_anonymous and status in (403, 429, 503) and _COMMON_CRAWL.search(self.shown(name)):
            return Throttled(f"the server is throttling (HTTP {status})", seconds_to_wait(response))
        if is_temporary(status):
            reason = "the rate limit is reached (HTTP 429)" if status == 429 else f"HTTP {status}"
            return Transient(reason, seconds_to_wait(response))
        advice = "Check the credentials." if status in (401, 403) else "Check the address."
        if status in (401, 403) and is_anonymous:
            advice += " If the URL has a password or a query, give all of it."
        return Refused(f"{self.shown(name)}: the server answers HTTP {status}. {advice}")


def seconds_to_wait(response: requests.Response) -> int:
    """What the server asks for before the next attempt, or 0."""
    asked = response.headers.get("Retry-After", "")
    reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
    if reset and response.status_code == 429:
        asked = reset[1]
    return int(asked) if asked.isdecimal() else 0


@cache
def _session(process: int) -> requests.Session:
    """Connections are kept, but a forked child must not share its parent's."""
    session = requests.Session()
    session.headers["User-Agent"] = "shardmill"
    for scheme in "http://", "https://":
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=32))
    return session


def _range(start: int, end: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}


def _size(response: requests.Response) -> int | None:
    if response.status_code in (206, 416):
        size = response.headers.get("Content-Range", "/0").rpartition("/")[2]
        if not size.isdecimal():
            raise Transient("the server does not give the file's size")
    else:
        size = response.headers.get("Content-Length", "")
    return int(size) if size.isdecimal() else None


def _date(response: requests.Response) -> float:
    with suppress(ValueError):
        return parsedate_to_datetime(response.headers.get("Last-Modified", "")).timestamp()
    return 0.0


def _is_same_file(url: str, response: requests.Response, known: FileInfo) -> bool:
    same_tag = not known.signature or _signature(url, response) in (None, known.signature)
    return same_tag and _size(response) in (None, known.size)


def _signature(url: str, response: requests.Response) -> str | None:
    validator = response.headers.get("ETag") or response.headers.get("Last-Modified")
    location = Location.of(url)
    return validator and f"{location}{_query_hash(location.query)}:{validator}:{_size(response)}"


def _query_hash(query: str) -> str:
    """A query can choose the file, so it counts, apart from a signature. It may hold secrets."""
    items = parse_qsl(query[1:], keep_blank_values=True, errors="backslashreplace")
    signing = "|".join(_SIGNING[name.lower()] for name, _ in items if name.lower() in _SIGNING)
    kept = [item for item in items if not (signing and re.fullmatch(signing, item[0].lower()))]
    return f"?{hashlib.sha256(repr(kept).encode()).hexdigest()}" if kept else ""
