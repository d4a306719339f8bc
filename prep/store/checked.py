"""Reading a dataset's file, and holding it against its checksum on the way."""

import hashlib
from collections.abc import Iterator

from prep.dataset.checksums import Checksum, checksum_of
from prep.dataset.manifest import Shard
from prep.store.base import Mismatch, Store

_BLOCK = 8 << 20


def read_checked(store: Store, shard: Shard, name: str) -> bytes:
    """One of a shard's files, checked, so that files derived from it cannot hide its damage."""
    return b"".join(checked_blocks(store, checksum_of(shard, name)))


def checked_blocks(store: Store, checksum: Checksum) -> Iterator[bytes]:
    """A file's bytes, followed by `Mismatch` if they were not the right ones."""
    digest, size = hashlib.sha256(checksum.prefix.encode()), 0
    try:
        with store.open(checksum.name) as file:
            while block := file.read(_BLOCK):
                digest.update(block)
                size += len(block)
                yield block
    except FileNotFoundError:
        raise Mismatch(checksum.name, "it is missing") from None
    except OSError as error:
        raise Mismatch(checksum.name, f"it cannot be read ({error.strerror})") from None
    if checksum.size not in (None, size):
        raise Mismatch(checksum.name, f"it has {size:,} bytes, not {checksum.size:,}")
    if not digest.hexdigest().startswith(checksum.sha256):
        raise Mismatch(checksum.name, "its checksum is wrong")
