"""Object stores have no locks. A lease is an object that expires unless its holder renews it."""

import contextlib
import json
import os
import platform
import threading
import uuid
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from typing import Any

from prep.core.errors import Locked, ShardmillError

_NAME = "lock"
_RENEW_SECONDS = 15
_EXPIRY_SECONDS = 120

Call = Callable[..., dict[str, Any]]


class Conflict(Exception):
    """A conditional write found something other than it expected."""


@contextlib.contextmanager
def lease(call: Call, locked: Callable[[str], Locked]) -> Iterator[Callable[[], None]]:
    """Yields a function that renews the lease at once, or raises Locked if it has been lost."""
    holder = {"host": platform.node(), "pid": os.getpid(), "id": uuid.uuid4().hex}
    writing = threading.Lock()

    def write(**condition: str) -> str:
        body = json.dumps(holder | {"nonce": uuid.uuid4().hex})  # So that the ETag changes.
        try:
            answer = call("put_object", _NAME, Body=body, **condition)
        except Conflict:  # Perhaps with our own write, whose answer was lost.
            answer = call("get_object", _NAME)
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
            if call("head_object", _NAME)["ETag"] == tag:
                call("delete_object", _NAME)


def _write_condition(call: Call) -> dict[str, str]:
    """The condition under which the lease may be taken."""
    try:
        held = call("get_object", _NAME)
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
