"""An object store, or whatever else fsspec has a driver for, with the environment's credentials.

Any bucket can be read and listed, and takes `put` and `delete`, which is enough for a run's pin.
Building in one takes conditional writes as well, which `S3` adds.
"""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from importlib import import_module
from typing import Any

import fsspec

from prep.core.errors import MissingExtra, UsageError, is_temporary
from prep.core.interrupts import in_background
from prep.store.base import FileInfo
from prep.store.remote import (
    CHUNK_BYTES,
    FEW_ATTEMPTS,
    Chunks,
    Refused,
    RemoteStore,
    Transient,
    retried,
)

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_CONTENT_KEYS = ("ETag", "md5Hash", "etag")
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "created")
_REQUEST_BYTES = 8 << 20  # fsspec holds a whole answer in memory.
_REQUESTS_AT_ONCE = 3  # For one file.

# By `Bucket._identity`. None is ever dropped, since a forked child must not close its parent's.
_drivers: dict[tuple[Any, ...], Any] = {}


class Bucket(RemoteStore):
    def top_level(self) -> list[str]:
        with suppress(FileNotFoundError):
            return [*filter(None, map(self._name, self._ask("ls", "", detail=False)))]
        return []

    def list(self, folder: str = "") -> dict[str, FileInfo]:
        with suppress(FileNotFoundError):
            files = self._files(self._ask("find", folder, detail=True))
            files.pop(folder, None)  # fsspec lists a file as if it were a folder that holds it.
            return files
        return {}

    def glob(self, pattern: str) -> dict[str, FileInfo]:
        """The files that a pattern matches, and those in the folders that it matches."""
        with suppress(FileNotFoundError):
            found = self._ask("glob", pattern, detail=True)
            files = self._files(found)
            for path, entry in found.items():
                if entry["type"] == "directory" and not pattern.endswith("**"):
                    files |= self.list(self._name(path))
            return files
        return {}

    def put(self, name: str, data: bytes) -> None:
        self._ask("pipe_file", name, value=data)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self._ask("rm_file", name)

    def _stat(self, name: str) -> FileInfo:
        self._driver().invalidate_cache()
        if (entry := self._call("info", name))["type"] != "file":
            raise self.missing(name)
        return _info(self._path(name), entry)

    def _fetch(self, name: str, start: int, end: int | None, known: FileInfo | None) -> Chunks:
        if end is None:
            yield self._call("cat_file", name)
            return
        firsts = range(start, end, _REQUEST_BYTES)
        requests = deque(
            partial(self._call, "cat_file", name, start=first, end=min(end, first + _REQUEST_BYTES))
            for first in firsts
        )
        # Later parts travel while the caller deals with this one.
        answers = deque[Any]()
        for _ in firsts:
            while requests and len(answers) < _REQUESTS_AT_ONCE:
                answers.append(in_background(requests.popleft()))
            data = answers.popleft().result()
            for place in range(0, len(data), 2 * CHUNK_BYTES):
                yield data[place : place + 2 * CHUNK_BYTES]
            if len(data) < _REQUEST_BYTES:
                return

    def _ask(self, method: str, name: str, **options: Any) -> Any:
        """A request that is retried, and is never answered from the driver's memory."""
        self._driver().invalidate_cache()
        return retried(partial(self._call, method, name, **options), self.shown(name), FEW_ATTEMPTS)

    def _call(self, method: str, name: str, **options: Any) -> Any:
        driver, path = self._driver(), self._path(name)
        with self._translating_errors(name):
            try:
                return getattr(driver, method)(path, **options)
            except Exception as error:
                if http_status(error) != 416:
                    raise
                return b""  # The object ends before the range starts.

    def _path(self, name: str) -> str:
        """The driver's name for a file."""
        folder: str = self._driver()._strip_protocol(
            f"{self.location.scheme}://{self.location.path}"
        )
        return f"{folder.rstrip('/')}/{name}" if name else folder

    def _name(self, path: str) -> str:
        return path.removeprefix(self._path("")).strip("/")

    def _files(self, found: dict[str, dict[str, Any]]) -> dict[str, FileInfo]:
        folder = self._path("")
        return {
            path.removeprefix(folder).lstrip("/"): _info(path, entry)
            for path, entry in found.items()
            if entry["type"] == "file" and not path.endswith("/")
        }

    def _driver(self) -> Any:
        identity = self._identity()
        return _drivers.get(identity) or _drivers.setdefault(identity, self._connect())

    def _identity(self) -> tuple[Any, ...]:
        """All that a driver depends on. A forked loader worker needs one of its own."""
        host = self.location.path.partition("/")[0]
        return self.location.scheme, host, os.getpid(), repr(fsspec.config.conf)

    def _connect(self, **options: Any) -> Any:
        scheme, host = self.location.scheme, self.location.path.partition("/")[0]
        try:
            if scheme in ("gs", "gcs"):
                # The class that gcsfs registers calls gRPC, after which a forked worker hangs.
                return import_module("gcsfs.core").GCSFileSystem(skip_instance_cache=True)
            return fsspec.url_to_fs(f"{scheme}://{host}", skip_instance_cache=True, **options)[0]
        except ImportError as error:
            if scheme in _EXTRAS:
                raise MissingExtra(f"{scheme}://", _EXTRAS[scheme]) from None
            raise UsageError(f"The driver for {scheme}:// is not installed. {error}") from None
        except ValueError:
            raise UsageError(f"Cannot read {scheme}:// URLs. Try https, s3, gs or hf.") from None

    @contextmanager
    def _translating_errors(self, name: str) -> Iterator[None]:
        """Drivers raise their own kinds of error, whose text may quote a signed request."""
        try:
            yield
        except Exception as error:
            raise self._failure(error, name) from None

    def _failure(self, error: Exception, name: str) -> Exception:
        if isinstance(error, FileNotFoundError):
            return self.missing(name)
        status = http_status(error)
        kind = f"HTTP {status}" if status else type(error).__name__
        denied = isinstance(error, PermissionError) or status in (401, 403)
        if denied or "Credential" in kind or kind == "RefreshError":  # The last is Google's.
            return Refused(
                f"{self.shown(name)}: access is denied ({kind}). Check the credentials in the "
                "environment; to read a public S3 bucket, set FSSPEC_S3_ANON=true."
            )
        if status and not is_temporary(status):
            return Refused(
                f"{self.shown(name)}: the store refuses the request ({kind}). Check the URL, the "
                "endpoint and the credentials."
            )
        return Transient(kind)


def http_status(error: Exception) -> int | None:
    if isinstance(answer := getattr(error.__cause__, "response", None), dict):  # s3fs
        return int(answer["ResponseMetadata"]["HTTPStatusCode"])
    # gcsfs gives these as built-in errors, and the rest with a `code`.
    for start, status in ("Forbidden", 403), ("Bad Request", 400), ("Bucket is requester", 400):
        if str(error).startswith(start):
            return status
    code = str(getattr(error, "code", ""))
    return int(code) if re.fullmatch(r"[45]\d\d", code) else None


def _info(path: str, entry: dict[str, Any]) -> FileInfo:
    size = entry["size"]
    tag = next(filter(None, map(entry.get, _CONTENT_KEYS)), None)
    time = next(filter(None, map(entry.get, _TIME_KEYS)), None)
    # Two files may well have one date, so a date counts only together with the name.
    signature = f":{tag}:{size}" if tag else f"{path}:{time}:{size}" if time else None
    return FileInfo(size, signature, time.timestamp() if isinstance(time, datetime) else 0.0)
