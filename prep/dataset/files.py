"""The kinds of file that a build writes, and what each file of a version must hash to.

All of them are named for a hash, so a file never changes once it has its name.
"""

import hashlib
import re
from collections.abc import Iterable
from enum import Enum
from pathlib import PurePosixPath

from prep.dataset.manifest import VERSION, Manifest, Shard
from prep.store import Checksum, Store, checked_blocks

_HASH_DIGITS = 32
_PATTERNS = {
    "hash": f"[0-9a-f]{{{_HASH_DIGITS}}}",
    "version": VERSION.pattern,
    "type": "(float32|float64|int32|int64|uint64|bool|timestamp|text)",
}


class Kind(Enum):
    """A new kind of file is one line here. gc removes no file whose name fits none of these."""

    IDS = "shards/{hash}.bin"
    INDEX = "shards/{hash}.idx"
    DOCS = "shards/{hash}.docs"
    MASK = "shards/{hash}.mask"
    PLAN = "plans/{hash}.plan"
    ORIGINS = "origins/{hash}.json"
    TOKENIZER = "tokenizers/{hash}/tokenizer.json"
    TOKENIZER_CONFIG = "tokenizers/{hash}/tokenizer_config.json"
    GENERATION_CONFIG = "tokenizers/{hash}/generation_config.json"
    REFERENCE_MODEL = "tokenizers/{hash}/reference.model"
    OLD_REFERENCE_MODEL = "tokenizers/{hash}/tokenizer.model"  # Only in folders of early releases.
    COLUMN = "columns/{hash}.{type}"
    # No manifest names the rest.
    SIGNATURES = "signatures/{hash}.minhash"
    LINES = "signatures/{hash}.lines"
    PAIRS = "cache/{hash}.pairs"
    REJECTS = "rejects/{hash}.jsonl"
    DROPS = "drops/{hash}.drops"
    DUPLICATES = "drops/{hash}.duplicates"
    DROP_LOG = "drops/{version}.log"
    SCRATCH = "tmp/{hash}.part"

    def named(self, sha256: str, **parts: str) -> str:
        """The name of the file of this kind that has this hash."""
        return self.value.format(hash=sha256[:_HASH_DIGITS], **parts)

    def put(self, store: Store, data: bytes, **parts: str) -> str:
        """Write a file that is named for its content, and give its name."""
        store.put(name := self.named(hashlib.sha256(data).hexdigest(), **parts), data)
        return name


def build_outputs() -> re.Pattern[str]:
    """Matches every name that a build could have given a file."""
    return re.compile("|".join(kind.value.replace(".", r"\.").format(**_PATTERNS) for kind in Kind))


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


def check_files(store: Store, shard: Shard, names: Iterable[str]) -> None:
    """Raises `Mismatch` if one of these files of a shard is damaged."""
    for name in names:
        for _ in checked_blocks(store, checksum_of(shard, name)):
            pass


def read_checked(store: Store, shard: Shard, name: str) -> bytes:
    """One of a shard's files, checked, so that files derived from it cannot hide its damage."""
    return b"".join(checked_blocks(store, checksum_of(shard, name)))
