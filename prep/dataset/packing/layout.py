"""The interface of a layout, and the copying of tokens into rows that all layouts share."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Batch = dict[str, Array]  # Rows for a model: `input_ids` and so on, each of shape (rows, length).


class SplitShards(Protocol):
    """A split's shards. `first_*` hold one entry a shard, and a last one for the end."""

    first_documents: Array
    first_tokens: Array
    per_document: int
    masked: bool  # Whether only some tokens are learned.
    dtype: np.dtype[Any]
    pad_id: int
    end_id: int | None  # The EOS id, if every sequence ends in it.

    def shard_bytes(self, shard: int) -> memoryview: ...

    def shard_index(self, shard: int) -> tuple[NDArray[np.int32], NDArray[np.int64]]: ...

    def shard_views(self, shard: int) -> tuple[memoryview, memoryview]: ...

    def shard_mask(self, shard: int) -> NDArray[np.uint8]: ...


class Layout(Protocol):
    @property
    def first_rows(self) -> Array:
        """The first row that starts in each shard, and a last entry for the end."""

    def __len__(self) -> int: ...

    def batch(self, rows: Array, positions: bool) -> Batch: ...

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
    """The shard that holds each token, document or row, and its number within that shard."""
    shards = firsts.searchsorted(numbers, side="right") - 1
    return shards, numbers - firsts[shards]


def count_within(sizes: Array, dtype: DTypeLike = np.int64) -> Array:
    """0, 1, ... up to each size in turn: [2, 3] gives [0, 1, 0, 1, 2].

    `dtype` need only hold the largest size: any overflow cancels in the subtraction.
    """
    firsts: Array = np.repeat((np.cumsum(sizes) - sizes).astype(dtype), sizes)
    counts: Array = np.subtract(np.arange(len(firsts), dtype=dtype), firsts, out=firsts)
    return counts


def document_lengths(lengths: Array, per_document: int) -> Array:
    totals: Array = lengths.reshape(-1, per_document).sum(axis=1, dtype=np.int64)
    return totals


def gather(split: SplitShards, shards: Array, starts: Array, lengths: Array) -> Array:
    """The runs end to end, made in one copy however many shards they lie in."""
    firsts, ends = starts * split.dtype.itemsize, (starts + lengths) * split.dtype.itemsize
    spans = zip(shards.tolist(), firsts.tolist(), ends.tolist(), strict=True)
    views = [split.shard_bytes(shard)[first:end] for shard, first, end in spans]
    return np.frombuffer(bytearray().join(views), split.dtype)


def unpack_mask(packed: Array, start: int, count: int) -> NDArray[np.bool_]:
    """Whether each of `count` tokens of a shard is learned. There are fewer at its end."""
    bits = np.unpackbits(packed[start // 8 : (start + count + 7) // 8], bitorder="little")
    return bits[start % 8 :][:count].view(np.bool_)


def learned_targets(
    split: SplitShards, shards: Array, starts: Array, lengths: Array
) -> NDArray[np.bool_] | None:
    """For the tokens that `gather` gives: whether the next one is learned. None if all are."""
    if not split.masked:
        return None
    learned, done = np.zeros(int(lengths.sum()), np.bool_), 0
    for shard, start, length in zip(
        shards.tolist(), starts.tolist(), lengths.tolist(), strict=True
    ):
        bits = unpack_mask(split.shard_mask(shard), start + 1, length)
        learned[done : done + len(bits)] = bits
        done += length
    return learned


def gather_truncated(
    split: SplitShards, shards: Array, starts: Array, lengths: Array, kept: Array
) -> Array:
    """The first `kept` tokens of each run. One that is cut short still ends in its EOS."""
    ids = gather(split, shards, starts, kept)
    if split.end_id is not None:
        ids[np.cumsum(kept)[kept < lengths] - 1] = split.end_id
    return ids


def find_sequences(split: SplitShards, documents: Array) -> tuple[Array, Array, Array]:
    """Each document's shard, its first token there, and a row with its sequences' lengths."""
    shards, numbers = locate(split.first_documents, documents)
    starts, sizes = [], []
    firsts = numbers * split.per_document
    for shard, first in zip(shards.tolist(), firsts.tolist(), strict=True):
        lengths, offsets = split.shard_index(shard)
        starts.append(offsets[first])
        sizes.append(lengths[first : first + split.per_document])
    return shards, np.array(starts) // split.dtype.itemsize, np.array(sizes, np.int64)


def length_mask(row_lengths: Array, width: int) -> Array:
    """A mask of the positions that hold tokens."""
    mask: Array = np.arange(width, dtype=np.int32) < row_lengths.astype(np.int32)[:, None]
    return mask


def blank_rows(mask: Array, positions: bool) -> Batch:
    """A causal batch with this attention mask, and the rest still to be written."""
    names = ["input_ids", "targets", "position_ids"] if positions else ["input_ids", "targets"]
    # Separate allocations make glibc shrink and regrow its heap for every batch, and the page
    # faults cost twice as much as all the real work.
    block = np.empty((len(names), *mask.shape), np.int64)
    return dict(zip(names, block, strict=True), attention_mask=mask)


def causal_rows(
    ids: Array,
    lengths: Array,
    last_targets: Array | int,
    mask: Array,
    pad_id: int,
    ignore: int,
    positions: bool,
    learned: NDArray[np.bool_] | None = None,
) -> Batch:
    """Copy `ids`, which holds pieces of these lengths end to end, to where `mask` is set."""
    targets = np.empty(len(ids), np.int32)
    targets[:-1] = ids[1:]
    real = lengths > 0
    targets[np.cumsum(lengths)[real] - 1] = np.broadcast_to(last_targets, lengths.shape)[real]
    if learned is not None:
        targets[~learned] = ignore
    fields = {"input_ids": (ids, pad_id), "targets": (targets, ignore)}
    if positions:
        fields["position_ids"] = count_within(lengths, np.min_scalar_type(mask.shape[1])), 0
    batch = blank_rows(mask, positions)
    for name, (values, padding) in fields.items():
        batch[name].fill(padding)
        batch[name][mask] = values
    return batch
