"""What each file of a version must hash to."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from prep.dataset.manifest import Manifest, Shard


@dataclass(frozen=True, slots=True)
class Checksum:
    name: str
    sha256: str  # All of it, or the leading digits that the file's name holds.
    size: int | None = None
    prefix: str = ""  # Hashed before the file's bytes.

    @classmethod
    def by_name(cls, name: str) -> "Checksum":
        """For a file that is named for the hash of its content."""
        return cls(name, PurePosixPath(name).stem)

    def fits(self, sizes: dict[str, int]) -> bool:
        """Whether a listing has this file, at the right size."""
        return self.name in sizes and self.size in (None, sizes[self.name])


def checksums(manifest: Manifest) -> dict[str, Checksum]:
    found = [Checksum.by_name(manifest.origins)]
    for name, sha256 in manifest.tokenizer.files.items():
        found.append(Checksum(f"{manifest.tokenizer.path}/{name}", sha256))
    for shard in manifest.shards():
        sizes = shard.sizes(manifest.dtype, 1 + manifest.pairs)
        found += (checksum_of(shard, name, sizes.get(name)) for name in shard.paths())
    return {checksum.name: checksum for checksum in found}


def checksum_of(shard: Shard, name: str, size: int | None = None) -> Checksum:
    sha256 = shard.sha256 if name == shard.bin else PurePosixPath(name).stem
    return Checksum(name, sha256, size, prefix=shard.sha256 if name == shard.idx else "")
