"""What every layout reads, and what it offers."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Batch = dict[str, Array]


class Corpus(Protocol):
    """A split's shards. `first_*` hold one entry a shard, and a last one for the end."""

    first_documents: Array
    first_tokens: Array
    per_document: int
    dtype: np.dtype[Any]
    pad_id: int
    end_id: int | None  # The marker that ends every sequence, if there is one.

    def shard_tokens(self, shard: int) -> Array: ...

    def shard_index(self, shard: int) -> tuple[NDArray[np.int32], NDArray[np.int64]]: ...

    def shard_starts(self, shard: int) -> Sequence[int]: ...


class Layout(Protocol):
    def __len__(self) -> int: ...

    def batch(self, rows: Array) -> Batch: ...

    def documents(self, row: int) -> list[int]: ...


@dataclass(frozen=True)
class PackingStats:
    rows: int = 0
    tokens: int = 0  # Positions that hold a token. Where rows overlap, a token counts each time.
    padding: int = 0  # All the other positions.
    lost_tokens: int = 0  # Tokens that are in no row.

    @classmethod
    def total(cls, parts: Iterable["PackingStats"]) -> "PackingStats":
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))


def locate(firsts: Array, numbers: Array) -> tuple[Array, Array]:
    """The shard that holds each numbered thing, and its number within that shard."""
    shards = firsts.searchsorted(numbers, side="right") - 1
    return shards, numbers - firsts[shards]


def count_within(sizes: Array) -> Array:
    """0, 1, ... up to each size in turn: [2, 3] gives [0, 1, 0, 1, 2]."""
    firsts = np.repeat(np.cumsum(sizes) - sizes, sizes)
    counts: Array = np.subtract(np.arange(len(firsts)), firsts, out=firsts)
    return counts


def document_lengths(lengths: Array, per_document: int) -> Array:
    totals: Array = lengths.reshape(-1, per_document).sum(axis=1, dtype=np.int64)
    return totals
