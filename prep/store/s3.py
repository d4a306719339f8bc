"""A dataset in an S3 bucket. The endpoint and credentials come from AWS's usual settings."""

import contextlib
import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

import aiohttp
from fsspec.asyn import sync
from fsspec.spec import AbstractBufferedFile

from prep.core.errors import MissingExtra, ShardmillError, TryLater, UsageError, is_temporary
from prep.store.base import LOCK_FILE, Store
from prep.store.lease import Conflict, lease

try:
    import s3fs
    from botocore.exceptions import BotoCoreError, NoCredentialsError, ParamValidationError
except ImportError:
    raise MissingExtra("s3://", "s3") from None

_APPEND_ATTEMPTS = 5


class S3(Store):
    def __init__(self, location: str) -> None:
        self._bucket, _, prefix = location.removeprefix("s3://").strip("/").partition("/")
        if "@" in self._bucket:
            raise UsageError("Leave credentials out of s3:// URLs; set AWS_ACCESS_KEY_ID instead.")
        self._prefix = f"{prefix}/" if prefix else ""
        self.url = f"s3://{self._bucket}/{prefix}".rstrip("/")
        self._renew_lease: Callable[[], None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return S3, (self.url,)  # The lease stays with the process that took it.

    def open(self, name: str) -> BinaryIO:
        size = self.call("head_object", name)["ContentLength"]
        return cast(BinaryIO, _File(self, name, block_size=1 << 16, size=size))

    def read(self, name: str) -> bytes | None:
        try:
            data: bytes = self.call("get_object", name)["Body"]
        except FileNotFoundError:
            return None
        return data

    def sizes(self, folder: str = "") -> dict[str, int]:
        pages = self._list(Prefix=self._prefix + (folder and f"{folder}/"))
        found = (entry for page in pages for entry in page.get("Contents", []))
        return {entry["Key"].removeprefix(self._prefix): entry["Size"] for entry in found}

    def modified(self, name: str) -> float:
        return float(self.call("head_object", name)["LastModified"].timestamp())

    def top_level(self) -> list[str]:
        names = []
        for page in self._list(Prefix=self._prefix, Delimiter="/"):
            names += [entry["Key"] for entry in page.get("Contents", [])]
            names += [entry["Prefix"] for entry in page.get("CommonPrefixes", [])]
        return [
            name.removeprefix(self._prefix).strip("/") for name in names if name != self._prefix
        ]

    def scratch(self) -> Path:
        descriptor, path = tempfile.mkstemp(prefix="shardmill-", suffix=".part")
        os.close(descriptor)
        return Path(path)

    def put(self, name: str, data: bytes) -> None:
        self.call("put_object", name, Body=data)

    def put_file(self, name: str, scratch: Path) -> None:
        with scratch.open("rb") as file:
            self.call("put_object", name, Body=file)
        scratch.unlink()

    def swap(self, name: str, data: bytes, expected: bytes | None) -> None:
        self._renew_lease()  # Had it been lost, another command's gc might have taken our files.
        if not self._put_if(name, data, expected):
            raise self.changed_meanwhile()

    def _put_if(self, name: str, data: bytes, expected: bytes | None) -> bool:
        try:
            condition = {"IfNoneMatch": "*"}
            if expected is not None:
                found = self.call("get_object", name)
                if found["Body"] != expected:
                    raise Conflict
                condition = {"IfMatch": found["ETag"]}
            self.call("put_object", name, Body=data, **condition)
        except (Conflict, FileNotFoundError):
            return self.read(name) == data  # A retried request conflicts with its own first try.
        return True

    def add_line(self, name: str, line: str) -> None:
        # A failure is logged without the lock, so two commands may append at once.
        for _ in range(_APPEND_ATTEMPTS):
            before = self.read(name)
            if self._put_if(name, (before or b"") + line.encode() + b"\n", before):
                return
        raise self.changed_meanwhile()

    def delete(self, names: Iterable[str]) -> None:
        keys = ({"Key": self._prefix + name} for name in names)
        while batch := list(itertools.islice(keys, 1000)):
            self._renew_lease()  # Had it been lost, another build might be using these files.
            failed = self.call("delete_objects", None, Delete={"Objects": batch}).get("Errors")
            if failed:
                raise ShardmillError(f"Cannot delete {failed[0]['Key']}: {failed[0]['Message']}")

    def flush(self) -> None:
        """An object is durable once its put has returned."""

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        self.put(LOCK_FILE, b"")
        with lease(self.call, self.locked) as self._renew_lease:
            try:
                yield
            finally:
                self._renew_lease = lambda: None

    def call(self, operation: str, name: str | None, **arguments: Any) -> dict[str, Any]:
        """One request, with its body read and its errors translated."""
        where = f"{self.url}/{name}" if name else self.url
        key = {"Key": self._prefix + name} if name else {}
        try:
            client = _client()
            response: dict[str, Any] = client.call_s3(
                operation, Bucket=self._bucket, **key, **arguments
            )
            if "Body" in response:
                response["Body"] = sync(client.loop, response["Body"].read)
            return response
        except (NoCredentialsError, ParamValidationError) as error:
            raise UsageError(f"{where}: {error}. Check the URL and the AWS credentials.") from None
        except (OSError, BotoCoreError, aiohttp.ClientError) as error:
            # s3fs raises an OSError, with the server's answer as its cause.
            answer = getattr(error.__cause__, "response", None)
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise ShardmillError(
                    f"{where}: the server's certificate is not trusted. See AWS_CA_BUNDLE."
                ) from None
            if not isinstance(answer, dict):
                raise TryLater(f"Cannot reach {where}: {error}") from None
            status = answer["ResponseMetadata"]["HTTPStatusCode"]
            if answer["Error"].get("Code") == "NoSuchBucket":
                raise UsageError(f"There is no bucket {self._bucket}. Create it first.") from None
            if status == 404:
                raise FileNotFoundError(2, "No such object", where) from None
            if status in (409, 412):
                raise Conflict from None
            kind = TryLater if is_temporary(status) else ShardmillError
            advice = "Check the bucket and the AWS credentials."
            if status == 501:
                advice = "Use a store that supports conditional writes, or build to a disk."
            raise kind(f"{where}: {error.__cause__}. {advice}") from None

    def _list(self, **arguments: str) -> Iterator[dict[str, Any]]:
        while True:
            page = self.call("list_objects_v2", None, **arguments)
            yield page
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]


class _File(AbstractBufferedFile):  # type: ignore[misc]
    """Unlike s3fs' own file, it raises TryLater for an outage, which must not look like damage."""

    def _fetch_range(self, start: int, end: int) -> Any:
        if start >= min(end, self.size):
            return b""
        return self.fs.call("get_object", self.path, Range=f"bytes={start}-{end - 1}")["Body"]


def _client() -> Any:
    return _client_for(frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")))


@functools.lru_cache(maxsize=1)
def _client_for(environment: frozenset[tuple[str, str]]) -> Any:
    # FSSPEC_S3_* settings are for sources, such as a public bucket, and must not apply here.
    unset = dict.fromkeys(("anon", "key", "secret", "token", "endpoint_url"))
    config = {"retries": {"mode": "standard"}, "connect_timeout": 10, "read_timeout": 60}
    client = s3fs.S3FileSystem(**unset, config_kwargs=config, skip_instance_cache=True)
    client.retries = 1  # botocore retries, and rewinds an upload first, which s3fs would not.
    return client
