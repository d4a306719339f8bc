"""A source's files, as a build sees them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Literal

from prep.dataset.manifest import Manifest, Shard, TokenizerInfo
from prep.store import Store


@dataclass(frozen=True)
class BuiltDataset:
    """One version of a dataset that is a source."""

    store: Store
    manifest: Manifest
    lock: BinaryIO | None  # On a disk, this keeps gc away until it is closed.

    def close(self) -> None:
        if self.lock:
            self.lock.close()


@dataclass(frozen=True, slots=True)
class StoredShard:
    """One of its shards, with only the columns that are carried over."""

    version: str
    dtype: str
    shard: Shard
    tokenizer: TokenizerInfo


@dataclass(frozen=True, slots=True)
class SourceFile:
    url: str = field(repr=False)  # Opens it on any worker. May hold credentials: never show it.
    path: str  # Relative to the source's root, so the same wherever the corpus lies.
    shown: str  # For messages.
    size: int
    signature: str  # Local: size, times and inode. Remote: an ETag, a hash or a date.
    remote: bool
    settled: bool  # False if written so recently that another write might keep its signature.
    seekable: bool = True  # False on a server that ignores ranges, where a seek costs a download.
    pinned: bool = False  # It cannot change, as at a Hub commit. Its signature tells its content.
    token: str | None = field(default=None, repr=False)
    # How the files around it suggest cutting it, if it is a .txt file and not wrapped.
    text_mode: Literal["line", "file"] | None = "line"
    # If it only stands in for its records' real source: each of those files' path, the number of
    # its first record here, and what that counts. Such a file is a unit of its own.
    origins: tuple[tuple[str, int, str], ...] = ()
    stored: StoredShard | None = field(default=None, compare=False)  # Then `url` is its dataset's.


@dataclass(frozen=True)
class Listing:
    # "train", and "val" if the source has one; sorted by path. Under --limit, each file of a
    # crawl's list costs a request when it is first taken, so take only those that are read.
    splits: Mapping[str, Sequence[SourceFile]]
    commit: str | None = None
    passed_over: tuple[str, ...] = ()  # Full paths of files in its folders that are not read.
    card_settings: dict[str, Any] = field(default_factory=dict)  # [source] keys from a Hub card.
    dataset: BuiltDataset | None = None  # If the source is one.
    columns: Mapping[str, str] = field(default_factory=dict)  # The type of each that it gives.
