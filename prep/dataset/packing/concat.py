"""`concat`: windows over the whole split, across the borders of documents and shards."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from prep.dataset.packing.layout import (
    Array,
    Batch,
    PackingStats,
    SplitShards,
    blank_rows,
    count_within,
    locate,
)
from prep.dataset.packing.settings import PackSettings


def measure(tokens: int, pack: PackSettings) -> PackingStats:
    rows = _count_rows(tokens, pack)
    return PackingStats(rows, rows * pack.seq_len, 0, tokens - tokens_needed(rows, pack))


def tokens_needed(rows: int, pack: PackSettings) -> int:
    return (rows - 1) * pack.step + pack.seq_len + 1 if rows else 0


def _count_rows(tokens: int, pack: PackSettings) -> int:
    return max(0, (tokens - pack.seq_len - 1) // pack.step + 1)


@dataclass(frozen=True)
class Concat:
    split: SplitShards
    pack: PackSettings

    def __len__(self) -> int:
        return _count_rows(int(self.split.first_tokens[-1]), self.pack)

    @property
    def first_rows(self) -> Array:
        firsts: Array = np.minimum(-(-self.split.first_tokens // self.pack.step), len(self))
        return firsts

    def batch(self, rows: Array, positions: bool) -> Batch:
        firsts, width = rows * self.pack.step, self.pack.seq_len
        if positions:
            windows, sizes = self._read_pieces(firsts, width + 1)
        else:
            windows = self._read(firsts, width + 1)
        batch = blank_rows(np.ones((len(rows), width), np.bool_), positions)
        batch["input_ids"][:] = windows[:, :-1]
        batch["targets"][:] = windows[:, 1:]
        if positions:
            counts = count_within(sizes, np.min_scalar_type(width))
            batch["position_ids"][:] = counts.reshape(windows.shape)[:, :-1]
        return batch

    def documents(self, row: int) -> list[int]:
        first = row * self.pack.step
        return list(range(self._document(first), self._document(first + self.pack.seq_len - 1) + 1))

    def _document(self, token: int) -> int:
        split = self.split
        shard, start = map(int, locate(split.first_tokens, np.array(token)))
        _, offsets = split.shard_views(shard)
        local = bisect_right(offsets, start * split.dtype.itemsize) - 1
        return int(split.first_documents[shard]) + local

    def _read(self, firsts: Array, width: int) -> Array:
        """The windows. The index is left alone, so a store need not send it."""
        split, size = self.split, self.split.dtype.itemsize
        shards, starts = locate(split.first_tokens, firsts)
        numbers, wanted = shards.tolist(), width * size
        data = {shard: split.shard_bytes(shard) for shard in dict.fromkeys(numbers)}
        places = zip(numbers, (starts * size).tolist(), strict=True)
        views = [data[shard][start : start + wanted] for shard, start in places]
        if len(joined := b"".join(views)) < len(views) * wanted:
            for row, shard in enumerate(numbers):
                while missing := wanted - len(views[row]):  # The window ends in a later shard.
                    shard += 1
                    head = split.shard_bytes(shard)[:missing]
                    views[row] = memoryview(b"".join((views[row], head)))
            joined = b"".join(views)
        return np.frombuffer(joined, split.dtype).reshape(-1, width)

    def _read_pieces(self, firsts: Array, width: int) -> tuple[Array, Array]:
        """The windows, and the length of each document's piece in them."""
        split, size = self.split, self.split.dtype.itemsize
        shards, starts = locate(split.first_tokens, firsts)
        views = []
        borders = [0]
        for shard, start in zip(shards.tolist(), (starts * size).tolist(), strict=True):
            missing = width * size
            while missing:
                data, offsets = split.shard_views(shard)
                view = data[start : start + missing]
                shift, stop = borders[-1] - start, start + len(view)
                for offset in offsets[bisect_right(offsets, start) :]:
                    if offset >= stop:
                        break
                    borders.append(offset + shift)
                borders.append(stop + shift)
                views.append(view)
                shard, start, missing = shard + 1, 0, missing - len(view)
        places = np.array(borders, np.int64) // size
        windows = np.frombuffer(b"".join(views), split.dtype).reshape(-1, width)
        return windows, places[1:] - places[:-1]
