"""A built dataset's files behind a URL: a bucket, a web server or the Hub."""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, BinaryIO
from urllib.parse import quote

from prep.core.errors import DataError, ShardmillError, UsageError
from prep.core.interrupts import in_background
from prep.dataset.checksums import Checksum
from prep.dataset.remote.urls import Url
from prep.sources import cloud, hub, web
from prep.sources.retry import FEW_ATTEMPTS, MANY_ATTEMPTS, Transient, retried
from prep.sources.stream import CHUNK_BYTES

_DOWNLOADS = 3  # Of a file that fails its checksum.
_REQUEST_BYTES = 8 << 20  # fsspec holds a whole answer in memory.
_REQUESTS_AT_ONCE = 3  # For one file.


class Missing(Exception):
    """The store has no such file."""


class RemoteFolder(ABC):
    """Failures that may pass are retried. No message holds a credential."""

    def __init__(self, url: Url) -> None:
        self.url = url

    @abstractmethod
    def _stream(self, name: str, start: int, end: int | None) -> Iterator[bytes]:
        """One try at a range of bytes. Without an end, `start` is 0."""

    def list(self, folder: str) -> list[str] | None:
        """None if this kind of store cannot be listed."""
        return None

    def write(self, name: str, data: bytes | None) -> bool:
        """Create a file, or with None delete it. False if that cannot be done."""
        return False

    def read(self, name: str) -> bytes | None:
        """A small file, unchecked. None if there is none."""
        try:
            return retried(lambda: self._bytes(name, None), self._shown(name), FEW_ATTEMPTS)
        except Missing:
            return None

    def read_head(self, name: str, size: int, patient: bool) -> bytes:
        """A file's first bytes. The manifest has no checksum for those, so two reads must agree."""

        def read_twice() -> bytes:
            first = self._bytes(name, size)
            if len(first) != size or first != self._bytes(name, size):
                raise Transient("two downloads of its start differ, or are cut short")
            return first

        try:
            return retried(read_twice, self._shown(name), _attempts(patient))
        except Missing:
            raise self._gone(name) from None

    def download(self, checksum: Checksum, to: BinaryIO, patient: bool = True) -> None:
        """Write a file that passes its checksum. A dropped connection costs only what is left."""
        digest = hashlib.sha256()

        def go_on() -> None:
            nonlocal digest
            if checksum.size is None or not to.tell():
                to.seek(0)
                digest = hashlib.sha256(checksum.prefix.encode())
            for chunk in self._stream(checksum.name, to.tell(), checksum.size):
                to.write(chunk)
                digest.update(chunk)

        for _ in range(_DOWNLOADS):
            to.seek(0)
            try:
                retried(go_on, self._shown(checksum.name), _attempts(patient))
            except Missing:
                raise self._gone(checksum.name) from None
            if digest.hexdigest().startswith(checksum.sha256):
                to.truncate()
                return
        raise DataError(
            f"{self._shown(checksum.name)} failed its checksum in {_DOWNLOADS} downloads, so the "
            "store's copy is damaged. Build or upload the dataset again; for S3, run `prep verify` "
            "first."
        )

    def _bytes(self, name: str, end: int | None) -> bytes:
        return b"".join(self._stream(name, 0, end))

    def _shown(self, name: str) -> str:
        return f"{self.url}/{name}"

    def _gone(self, name: str) -> DataError:
        return DataError(
            f"{self._shown(name)} is gone. `prep gc` may have removed version {self.url.version}, "
            "or the upload was not whole. Put that version back, or use the current one."
        )


def _attempts(patient: bool) -> int:
    return MANY_ATTEMPTS if patient else 3


class Bucket(RemoteFolder):
    """S3 or Google Cloud Storage, with the credentials that the environment gives."""

    def _stream(self, name: str, start: int, end: int | None) -> Iterator[bytes]:
        if end is None:
            yield self._call("cat_file", name)
            return
        requests = [
            partial(self._call, "cat_file", name, start=first, end=min(end, first + _REQUEST_BYTES))
            for first in range(start, end, _REQUEST_BYTES)
        ]
        # Later parts travel while the caller writes and hashes this one.
        answers = deque(map(in_background, requests[:_REQUESTS_AT_ONCE]))
        for request in requests[_REQUESTS_AT_ONCE:]:
            data = answers.popleft().result()
            answers.append(in_background(request))
            yield data
        while answers:
            yield answers.popleft().result()

    def list(self, folder: str) -> list[str]:
        def look() -> list[str]:
            with suppress(Missing):
                return list(self._call("ls", folder, detail=False, refresh=True))
            return []

        return retried(look, self._shown(folder), FEW_ATTEMPTS)

    def write(self, name: str, data: bytes | None) -> bool:
        def attempt() -> None:
            self._call("rm_file", name) if data is None else self._call("pipe_file", name, data)

        try:
            retried(attempt, self._shown(name), FEW_ATTEMPTS)
        except (ShardmillError, Missing):
            return False
        return True

    def _call(self, method: str, name: str, *arguments: Any, **options: Any) -> Any:
        settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
        driver = _driver(self.url.scheme, os.getpid(), settings)
        with cloud.translate_errors(self._shown(name)), suppress(FileNotFoundError):
            try:
                return getattr(driver, method)(self._shown(name), *arguments, **options)
            except OSError as error:
                if cloud.http_status(error) != 416:
                    raise
                return b""  # The object ends before the range starts.
        raise Missing


@lru_cache
def _driver(scheme: str, process: int, settings: frozenset[tuple[str, str]]) -> Any:
    """A forked loader worker needs a client of its own, and must not close its parent's."""
    if scheme != "s3":
        return cloud.open_driver(f"{scheme}://", skip_instance_cache=True)[0]
    # Retrying is done here. s3fs and botocore would each multiply the time that a failure takes.
    config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32}
    options = {"config_kwargs": config, "max_concurrency": 1, "skip_instance_cache": True}
    driver = cloud.open_driver("s3://", **options)[0]
    driver.retries = 1
    return driver


class WebServer(RemoteFolder):
    def _request(self, name: str) -> tuple[str, str | None]:
        """A file's URL, and the token to send."""
        return self.url.with_credentials(quote(name)), None

    def _refused(self, refusal: web.Refused) -> Exception:
        if refusal.status in (404, 410):
            return Missing()
        if refusal.status in (401, 403) and not (self.url.login or self.url.query):
            return DataError(f"{refusal} If the URL has a password or a query, give all of it.")
        return DataError(str(refusal))

    def _stream(self, name: str, start: int, end: int | None) -> Iterator[bytes]:
        url, token = self._request(name)
        headers = {"Accept-Encoding": "identity"} if end is None else web.byte_range(start, end)
        try:
            with web.get(url, self._shown(name), token, headers) as response:
                if response.status_code == 416:  # The file is short, which its checksum will show.
                    return
                # A server may ignore the range, and send the whole file.
                sent_from = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
                place = int(sent_from[1]) if sent_from else 0
                for chunk in response.iter_content(min(CHUNK_BYTES, end or CHUNK_BYTES)):
                    yield chunk[max(0, start - place) : None if end is None else end - place]
                    place += len(chunk)
                    if end is not None and place >= end and not sent_from:
                        return
        except web.Refused as refusal:
            raise self._refused(refusal) from None


class Hub(WebServer):
    """Files never change under their names, so a branch is as good as a commit."""

    def __init__(self, url: Url) -> None:
        super().__init__(url)
        self._repository, self._revision, self._folder = hub.split_url(url.address)

    def _request(self, name: str) -> tuple[str, str | None]:
        endpoint, token = hub.endpoint_and_token(self.url.address)
        path = f"{quote(self._revision, safe='')}/{quote(f'{self._folder}/{name}'.lstrip('/'))}"
        return f"{endpoint}/datasets/{self._repository}/resolve/{path}", token

    def _refused(self, refusal: web.Refused) -> Exception:
        if refusal.status == 404 and refusal.code in ("", "EntryNotFound"):
            return Missing()
        if refusal.code == "RevisionNotFound":
            return UsageError(f'{self._repository} has no revision "{self._revision}".')
        if refusal.code == "RepoNotFound":
            return UsageError(
                f"The Hub shows no dataset {self._repository}. Check the id; if it is private, set "
                "HF_TOKEN."
            )
        return hub.translate_error(refusal, self._repository, self._revision)


def store_for(url: Url) -> RemoteFolder:
    return {"s3": Bucket, "gs": Bucket, "hf": Hub}.get(url.scheme, WebServer)(url)
