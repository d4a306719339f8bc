"""Decisions about the whole corpus, such as duplicates. They tokenize nothing again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Mask, gather
from prep.dataset.checksums import Checksum
from prep.dataset.index import DOCS
from prep.dataset.manifest import Shard
from prep.select import shuffle
from prep.select.shuffle import Part, Shuffle
from prep.store import Store
from prep.store.checked import read_checked
from prep.tasks.cached_task import Job
from prep.tasks.executor import Executor


@dataclass(frozen=True)
class SourceShards:
    """What one source's units stored."""

    store: Store
    shards: list[Shard]  # Validation first.
    val_shards: int
    signatures: Mapping[str, str]  # As in `TaskResult`.

    @classmethod
    def of(cls, store: Store, units: Sequence[Job[Any]]) -> "SourceShards":
        from prep.builder.assembly import shards_by_split  # Late, since it imports this package.

        splits = shards_by_split(units)
        signatures = {docs: name for job in units for docs, name in job.result().signatures.items()}
        return cls(store, splits["val"] + splits["train"], len(splits["val"]), signatures)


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

    @cached_property
    def shards(self) -> list[Shard]:
        return [shard for source in (*self.earlier, self.own) for shard in source.shards]

    @property
    def earlier_shards(self) -> int:
        return len(self.shards) - len(self.own.shards)

    def files(
        self, pick: Callable[[SourceShards, Shard], Checksum | None]
    ) -> dict[int, tuple[Store, Checksum]]:
        """The file that `pick` names for each shard, if any, by the shard's position."""
        shards = (
            (source, shard) for source in (*self.earlier, self.own) for shard in source.shards
        )
        picked = ((source.store, pick(source, shard)) for source, shard in shards)
        return {n: (store, file) for n, (store, file) in enumerate(picked) if file}

    @cached_property
    def val_borders(self) -> NDArray[np.int64]:
        """The documents at which each source's validation split starts and ends."""
        positions, start = [], 0
        for source in *self.earlier, self.own:
            positions += [start, start + source.val_shards]
            start += len(source.shards)
        return self.first_documents[positions]

    @cached_property
    def first_documents(self) -> NDArray[np.int64]:
        """One entry a shard, and a last one for the end."""
        return np.cumsum([0, *(shard.documents for shard in self.shards)])

    def runs(self, documents: int) -> list[list[int]]:
        """The shards' positions, in runs that each hold about so many documents."""
        return list(gather(range(len(self.shards)), documents, lambda n: self.shards[n].documents))

    @cached_property
    def partitions(self) -> list[list[int]]:
        return self.runs(shuffle.CHUNK_ENTRIES // 2)

    @cached_property
    def links(self) -> Shuffle:
        """Takes a link, which is a document's number and that of an earlier one, to its shard."""
        firsts = self.first_documents[[run[0] for run in self.partitions]]
        return Shuffle(self.store, firsts.astype(np.uint64), words=2)


class Selector(Protocol):
    """One decision that needs the whole corpus."""

    def key(self) -> tuple[object, ...]:
        """Its part of the cache key: the settings and file contents that decide its answer."""
        ...

    def select(self, corpus: Corpus, executor: Executor) -> dict[int, list[Part]]:
        """By partition, a link from each document to drop, to the one that displaces it."""
        ...

    def reasons(self, in_validation: Mask) -> dict[str, Mask]:
        """Which links count for each reason, given whether each end of each is in validation."""
        ...


def read_docs(store: Store, shard: Shard) -> NDArray[Any]:
    return np.frombuffer(read_checked(store, shard, shard.docs), DOCS)
