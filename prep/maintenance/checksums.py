"""What each file of a version must hash to, and reading a file against that."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from prep.dataset.manifest import Manifest
from prep.dataset.versions import hold_version, split_version
from prep.errors import DataError
from prep.publishing import load_version
from prep.storage import Disk, Storage, explained, open_storage

_BLOCK = 8 << 20


@dataclass(frozen=True, slots=True)
class Checksum:
    name: str
    sha256: str  # Whole, or the part that the file's name holds.
    size: int | None = None
    salt: str = ""  # Hashed before the file's bytes.


class Mismatch(DataError):
    """A file is not what the manifest says."""


def checksums(manifest: Manifest) -> dict[str, Checksum]:
    found = {name: Checksum(name, PurePosixPath(name).stem) for name in manifest.paths()}
    for name, sha256 in manifest.tokenizer.files.items():
        path = f"{manifest.tokenizer.path}/{name}"
        found[path] = Checksum(path, sha256)
    for shard in manifest.shards():
        for name, size in shard.sizes(manifest.dtype, 1 + manifest.pairs).items():
            sha256 = shard.sha256 if name == shard.bin else found[name].sha256
            found[name] = Checksum(name, sha256, size, shard.sha256 if name == shard.idx else "")
    return found


def checked_blocks(storage: Storage, checksum: Checksum) -> Iterator[bytes]:
    """A file's bytes, followed by `Mismatch` if they were not the right ones."""
    digest, size = hashlib.sha256(checksum.salt.encode()), 0
    try:
        with storage.open(checksum.name) as file:
            while block := file.read(_BLOCK):
                digest.update(block)
                size += len(block)
                yield block
    except FileNotFoundError:
        raise Mismatch("it is missing") from None
    except OSError as error:
        raise Mismatch(f"it cannot be read ({error.strerror})") from None
    if checksum.size not in (None, size):
        raise Mismatch(f"it has {size:,} bytes, not {checksum.size:,}")
    if not digest.hexdigest().startswith(checksum.sha256):
        raise Mismatch("its checksum is wrong")


@contextlib.contextmanager
def reading(location: str) -> Iterator[tuple[Storage, Manifest, bytes]]:
    """`DIR` or `DIR@VERSION`: its manifest, parsed and raw. On a disk, gc spares it meanwhile."""
    folder, version = split_version(location)
    storage = open_storage(folder)
    with explained(storage.url), contextlib.ExitStack() as stack:
        if isinstance(storage, Disk) and (lock := hold_version(storage.root, version)[1]):
            stack.enter_context(lock)
        yield storage, *load_version(storage, version)
