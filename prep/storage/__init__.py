"""Every write to a dataset: atomic, on a disk or an object store."""

from prep.errors import UsageError
from prep.storage.base import MARKER, Storage, content_name, explained, put_by_content
from prep.storage.disk import Disk, fsync_path, write_atomically

__all__ = [
    "MARKER",
    "Disk",
    "Storage",
    "content_name",
    "explained",
    "fsync_path",
    "open_storage",
    "put_by_content",
    "write_atomically",
]


def open_storage(location: str) -> Storage:
    scheme, found, _ = location.partition("://")
    if not found:
        return Disk(location)
    if scheme != "s3":
        raise UsageError(f"A dataset can live on a disk or at s3://..., but not at {scheme}://...")
    from prep.storage.s3 import S3

    return S3(location)
