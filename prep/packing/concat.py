"""`concat`: windows over the whole split, across the borders of documents and shards."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass

import numpy as np

from prep.packing.gather import gather
from prep.packing.layout import Array, Batch, Corpus, PackingStats, count_within, locate
from prep.packing.settings import PackSettings


def measure(tokens: int, pack: PackSettings) -> PackingStats:
    rows = _count_rows(tokens, pack)
    return PackingStats(rows, rows * pack.seq_len, 0, tokens - tokens_needed(rows, pack))


def tokens_needed(rows: int, pack: PackSettings) -> int:
    return (rows - 1) * pack.step + pack.seq_len + 1 if rows else 0


def _count_rows(tokens: int, pack: PackSettings) -> int:
    return max(0, (tokens - pack.seq_len - 1) // pack.step + 1)


@dataclass(frozen=True)
class Concat:
    corpus: Corpus
    pack: PackSettings

    def __len__(self) -> int:
        return _count_rows(int(self.corpus.first_tokens[-1]), self.pack)

    def batch(self, rows: Array) -> Batch:
        width = self.pack.seq_len
        shards, starts, lengths = self._runs(rows * self.pack.step, width + 1)
        windows = gather(self.corpus, shards, starts, lengths).reshape(-1, width + 1)
        return {
            "input_ids": windows[:, :-1].astype(np.int64),
            "targets": windows[:, 1:].astype(np.int64),
            "attention_mask": np.ones((len(rows), width), np.bool_),
            "position_ids": self._positions(rows),
        }

    def documents(self, row: int) -> list[int]:
        first = row * self.pack.step
        return list(range(self._document(first), self._document(first + self.pack.seq_len - 1) + 1))

    def _document(self, token: int) -> int:
        corpus = self.corpus
        shard, start = map(int, locate(corpus.first_tokens, np.array(token)))
        local = bisect_right(corpus.shard_starts(shard), start * corpus.dtype.itemsize) - 1
        return int(corpus.first_documents[shard]) + local

    def _runs(self, firsts: Array, width: int) -> tuple[Array, Array, Array]:
        """Windows of the split, cut where they cross shards: each run's shard, start and length."""
        borders = self.corpus.first_tokens
        shards, starts = locate(borders, firsts)
        counts = borders.searchsorted(firsts + width) - shards
        if counts.max() == 1:
            return shards, starts, np.full(len(firsts), width)
        shards, firsts = np.repeat(shards, counts) + count_within(counts), np.repeat(firsts, counts)
        starts = np.maximum(firsts, borders[shards])
        stops = np.minimum(firsts + width, borders[shards + 1])
        return shards, starts - borders[shards], stops - starts

    def _positions(self, rows: Array) -> Array:
        """Counts that restart at each row and each document."""
        corpus, width = self.corpus, self.pack.seq_len
        shards, starts, lengths = self._runs(rows * self.pack.step, width)
        size = corpus.dtype.itemsize
        restarts = []
        place = 0
        runs = zip(
            shards.tolist(), (starts * size).tolist(), (lengths * size).tolist(), strict=True
        )
        for shard, start, length in runs:
            offsets = corpus.shard_starts(shard)
            restarts.append(place)
            first = bisect_right(offsets, start)
            for offset in offsets[first : bisect_left(offsets, start + length, first)]:
                restarts.append(place + offset - start)
            place += length
        restarts.append(place)
        return count_within(np.diff(restarts) // size).reshape(-1, width)
