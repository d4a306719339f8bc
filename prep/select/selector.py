"""What a selector is, and the stored corpus as it sees it.

The corpus is cut into partitions: runs of shards that one task can hold a row for. A selector
first does its work over the whole corpus, and leaves what it found for each partition in scratch
files. A task for each partition then turns that into decisions.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Mask, gather
from prep.dataset.files import checksum_of
from prep.dataset.manifest import Shard
from prep.select import shuffle
from prep.select.decisions import Decisions
from prep.select.shuffle import Part, Shuffle
from prep.store import Checksum, Store
from prep.tasks.executor import Executor
from prep.tasks.results import SourceShards


class ShardFile(NamedTuple):
    store: Store
    checksum: Checksum
    first_document: int
    documents: int


@dataclass(frozen=True)
class Partition:
    """All that the task for one partition needs to know of the corpus."""

    links: Shuffle
    val_borders: NDArray[np.int64]  # As `Corpus.val_borders`.
    shards: dict[int, Shard]  # The source's own, by their position in it.
    documents: range  # The numbers of all their documents.

    def in_validation(self, documents: NDArray[np.int64]) -> Mask:
        """For any documents of the corpus."""
        inside: Mask = self.val_borders.searchsorted(documents, "right") % 2 == 1
        return inside


class Selector(Protocol):
    """One decision that needs the whole corpus."""

    def key(self) -> tuple[object, ...]:
        """Its part of the cache key: the settings and file contents that decide its answer."""
        ...

    def search(self, corpus: "Corpus", executor: Executor) -> dict[int, list[Part]]:
        """In the driver. What it found for each partition that it may drop documents from."""
        ...

    def decide(self, partition: Partition, found: list[Part]) -> Iterator[Decisions]:
        """In a task, for each partition that it named."""
        ...


@dataclass(frozen=True)
class Corpus:
    """A source, after any that come before it in a mix. Those displace documents, but lose none.

    Documents are numbered through all the shards.
    """

    own: SourceShards
    earlier: Sequence[SourceShards] = ()

    @property
    def store(self) -> Store:
        return self.own.store

    @property
    def sources(self) -> list[SourceShards]:
        return [*self.earlier, self.own]

    @cached_property
    def shards(self) -> list[Shard]:
        return [shard for source in self.sources for shard in source.shards]

    def files(self, pick: Callable[[Shard], str | None]) -> list[ShardFile]:
        """The file that `pick` names for each shard, if any."""
        shards = ((source.store, shard) for source in self.sources for shard in source.shards)
        return [
            ShardFile(store, checksum_of(shard, name), int(first), shard.documents)
            for (store, shard), first in zip(shards, self.first_documents[:-1], strict=True)
            if (name := pick(shard))
        ]

    @cached_property
    def val_borders(self) -> NDArray[np.int64]:
        """The documents at which each source's validation split starts and ends."""
        positions, start = [], 0
        for source in self.sources:
            positions += [start, start + source.val_shards]
            start += len(source.shards)
        return self.first_documents[positions]

    @cached_property
    def first_documents(self) -> NDArray[np.int64]:
        """One entry a shard, and a last one for the end."""
        return np.cumsum([0, *(shard.documents for shard in self.shards)])

    @cached_property
    def partitions(self) -> list[list[int]]:
        """The shards' positions, in runs."""
        positions, documents = range(len(self.shards)), shuffle.CHUNK_ENTRIES // 2
        return list(gather(positions, documents, lambda n: self.shards[n].documents))

    @cached_property
    def links(self) -> Shuffle:
        """Takes a link, which is a document's number and that of an earlier one, to its shard."""
        firsts = self.first_documents[[run[0] for run in self.partitions]]
        return Shuffle(self.store, firsts.astype(np.uint64), words=2)

    def own_partitions(self) -> Iterator[tuple[int, Partition]]:
        """With their numbers, and without the shards of earlier sources."""
        earlier, firsts = len(self.shards) - len(self.own.shards), self.first_documents.tolist()
        for number, run in enumerate(self.partitions):
            if own := [position for position in run if position >= earlier]:
                shards = {position - earlier: self.shards[position] for position in own}
                documents = range(firsts[own[0]], firsts[own[-1] + 1])
                yield number, Partition(self.links, self.val_borders, shards, documents)
