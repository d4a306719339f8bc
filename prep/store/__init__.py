"""Every write to a dataset: atomic, on a disk or an object store."""

from prep.core.errors import UsageError
from prep.core.files import fsync_path, write_atomically
from prep.store.base import (
    LOCK_FILE,
    Mismatch,
    Store,
    content_name,
    put_by_content,
    read_by_content,
    translate_os_errors,
)
from prep.store.disk import Disk

__all__ = [
    "LOCK_FILE",
    "Disk",
    "Mismatch",
    "Store",
    "content_name",
    "fsync_path",
    "open_store",
    "put_by_content",
    "read_by_content",
    "translate_os_errors",
    "write_atomically",
]


def open_store(location: str) -> Store:
    scheme, found, _ = location.partition("://")
    if not found:
        return Disk(location)
    if scheme != "s3":
        raise UsageError(f"A dataset can live on a disk or at s3://..., but not at {scheme}://...")
    from prep.store.s3 import S3

    return S3(location)
