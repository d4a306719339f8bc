"""S3: the one kind of bucket that a dataset can be built in, since it has conditional writes.

Object stores have no locks, so a writer holds a lease: an object that expires unless its holder
renews it. The endpoint and the credentials come from AWS's usual settings.
"""

import contextlib
import itertools
import json
import os
import platform
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

import fsspec
from fsspec.asyn import sync

from prep.core.errors import DataError, Locked, ShardmillError, UsageError
from prep.store.base import LOCK_FILE
from prep.store.bucket import Bucket, http_status
from prep.store.location import Location
from prep.store.remote import FEW_ATTEMPTS, retried

_APPEND_ATTEMPTS = 5
_LEASE = "lock"
_RENEW_SECONDS = 15
_EXPIRY_SECONDS = 120

Call = Callable[..., dict[str, Any]]


class Conflict(Exception):
    """A conditional write found something other than it expected."""


class S3(Bucket):
    can_write = True

    def __init__(self, location: Location, output: bool = False) -> None:
        super().__init__(location)
        self._output = output
        self._renew_lease: Callable[[], None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return S3, (self.location, self._output)  # No copy has the lease, in any process.

    def put(self, name: str, data: bytes) -> None:
        self.call("put_object", name, Body=data)

    def put_file(self, name: str, scratch: Path) -> None:
        self.call("put_object", name, Body=scratch)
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
        keys = ({"Key": self._key(name)} for name in names)
        while batch := list(itertools.islice(keys, 1000)):
            self._renew_lease()  # Had it been lost, another build might be using these files.
            failed = self.call("delete_objects", "", Delete={"Objects": batch}).get("Errors")
            if failed:
                raise ShardmillError(f"Cannot delete {failed[0]['Key']}: {failed[0]['Message']}")

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        self.put(LOCK_FILE, b"")
        with _lease(self.call, self.locked) as self._renew_lease:
            try:
                yield
            finally:
                self._renew_lease = lambda: None

    def call(self, operation: str, name: str, **arguments: Any) -> dict[str, Any]:
        """A request of S3's own API, retried, with the answer's body read. `Body` may be a path."""
        driver = self._driver()
        arguments["Bucket"] = self.location.path.partition("/")[0]
        if name:
            arguments["Key"] = self._key(name)

        def attempt() -> dict[str, Any]:
            with contextlib.ExitStack() as stack:
                request = dict(arguments)
                if isinstance(body := request.get("Body"), Path):
                    request["Body"] = stack.enter_context(body.open("rb"))
                with self._translating_errors(name):
                    response: dict[str, Any] = driver.call_s3(operation, **request)
                    if "Body" in response:
                        response["Body"] = sync(driver.loop, response["Body"].read)
                    return response

        return retried(attempt, self.shown(name), FEW_ATTEMPTS)

    def _key(self, name: str) -> str:
        return f"{self.location.path}/{name}".partition("/")[2]

    def _identity(self) -> tuple[Any, ...]:
        aws = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
        return *super()._identity(), aws, self._output

    def _connect(self, **options: Any) -> Any:
        # `retried` does the retrying. s3fs and botocore would each multiply the time of a failure.
        config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32}
        config |= {"connect_timeout": 10, "read_timeout": 60}
        if self._output:
            # FSSPEC_S3_* settings are for what is read, such as a public bucket.
            options |= dict.fromkeys(("anon", "key", "secret", "token", "endpoint_url"))
        else:
            config |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        driver = super()._connect(**options, config_kwargs=config, max_concurrency=1)
        driver.retries = 1
        return driver

    def _failure(self, error: Exception, name: str) -> Exception:
        kind, status = type(error).__name__, http_status(error)
        if status in (409, 412):
            return Conflict()
        if kind == "ParamValidationError" or (self._output and kind == "NoCredentialsError"):
            return UsageError(
                f"{self.shown(name)}: {error}. Check the URL and the AWS credentials."
            )
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return DataError(
                f"{self.shown(name)}: the server's certificate is not trusted. See AWS_CA_BUNDLE."
            )
        if self._output and "NoSuchBucket" in str(error.__cause__):
            bucket = self.location.path.partition("/")[0]
            return UsageError(f"There is no bucket {bucket}. Create it first.")
        if status == 501:
            return DataError(
                f"{self.shown(name)}: the store does not support the request (HTTP 501). Check the "
                "endpoint. If the store lacks conditional writes, build to a disk."
            )
        return super()._failure(error, name)


@contextlib.contextmanager
def _lease(call: Call, locked: Callable[[str], Locked]) -> Iterator[Callable[[], None]]:
    """Hold the lease. Yields a function that renews it at once, or raises Locked if it is lost."""
    holder = {"host": platform.node(), "pid": os.getpid(), "id": uuid.uuid4().hex}
    writing = threading.Lock()

    def write(**condition: str) -> str:
        body = json.dumps(holder | {"nonce": uuid.uuid4().hex})  # So that the ETag changes.
        try:
            answer = call("put_object", _LEASE, Body=body, **condition)
        except Conflict:  # Perhaps with our own write, whose answer was lost.
            answer = call("get_object", _LEASE)
            if str(holder["id"]).encode() not in answer["Body"]:
                raise
        return str(answer["ETag"])

    try:
        tag = write(**_write_condition(call))
    except (Conflict, FileNotFoundError):
        raise locked(f"; the lock of one that was killed lapses in {_EXPIRY_SECONDS} s") from None

    def renew() -> None:
        nonlocal tag
        try:
            with writing:
                tag = write(IfMatch=tag)
        except (Conflict, FileNotFoundError):
            raise locked("; this command lost the lock, and has stopped") from None

    def keep_renewing() -> None:
        while not done.wait(_RENEW_SECONDS):
            with contextlib.suppress(OSError, ShardmillError):
                renew()

    done, renewing = threading.Event(), threading.Thread(target=keep_renewing, daemon=True)
    renewing.start()
    try:
        yield renew
    finally:
        done.set()
        renewing.join()
        with contextlib.suppress(OSError, ShardmillError):
            if call("head_object", _LEASE)["ETag"] == tag:
                call("delete_object", _LEASE)


def _write_condition(call: Call) -> dict[str, str]:
    """The condition under which the lease may be taken."""
    try:
        held = call("get_object", _LEASE)
    except FileNotFoundError:
        return {"IfNoneMatch": "*"}
    now = parsedate_to_datetime(held["ResponseMetadata"]["HTTPHeaders"]["date"])
    if (now - held["LastModified"]).total_seconds() > _EXPIRY_SECONDS or _is_dead(held["Body"]):
        return {"IfMatch": held["ETag"]}
    raise Conflict


def _is_dead(lock: bytes) -> bool:
    with contextlib.suppress(PermissionError, ValueError, KeyError, TypeError):
        holder = json.loads(lock)
        try:
            if holder["host"] == platform.node():
                os.kill(holder["pid"], 0)
        except ProcessLookupError:
            return True
    return False
