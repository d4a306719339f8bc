"""Bytes at a location: a disk, a bucket, a web server or the Hub. All I/O goes through a `Store`.

Importing this, and using a disk, needs only the standard library. The network's libraries load
when a URL is opened.
"""

from typing import TYPE_CHECKING

from prep.core.errors import UsageError
from prep.store.base import LOCK_FILE, FileInfo, Store, translate_os_errors
from prep.store.checked import (
    Checksum,
    Mismatch,
    checked_blocks,
    read_by_content,
)
from prep.store.disk import Disk
from prep.store.location import WEB_SCHEMES, Location, is_url

if TYPE_CHECKING:
    from prep.store.remote import RemoteStore

__all__ = [
    "LOCK_FILE",
    "Checksum",
    "Disk",
    "FileInfo",
    "Location",
    "Mismatch",
    "Store",
    "checked_blocks",
    "is_url",
    "open_output",
    "open_remote",
    "open_store",
    "read_by_content",
    "translate_os_errors",
]


def open_store(location: Location | str) -> Store:
    """The store of a folder that is to be read. A string is not split at `@VERSION`."""
    if isinstance(location, str):
        location = Location.parse(location, versioned=False)
    return open_remote(location) if location.scheme else Disk(location)


def open_output(location: Location | str) -> Store:
    """The store of a folder that a command will change."""
    if isinstance(location, str):
        location = Location.parse(location, versioned=False)
    store = open_remote(location, output=True) if location.scheme else Disk(location)
    if not store.can_write:
        raise store.read_only()
    return store


def open_remote(location: Location, output: bool = False) -> "RemoteStore":
    """The kind of store that a URL's scheme calls for. This makes no request."""
    try:
        if location.scheme in WEB_SCHEMES:
            from prep.store.web import WebServer

            return WebServer(location)
        if location.scheme == "hf":
            from prep.store.hub import Hub

            return Hub(location)
        if location.scheme in ("s3", "s3a"):
            from prep.store.s3 import S3

            return S3(location, output)
        from prep.store.bucket import Bucket

        return Bucket(location)
    except ModuleNotFoundError as error:  # As where shardmill was installed with --no-deps.
        raise UsageError(
            f"Reading {location.scheme}:// needs the library {error.name}. Install it with pip."
        ) from None
