"""`concat`: windows over the whole split, across the borders of documents and shards."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from prep.packing.gather import blank_rows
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

    def batch(self, rows: Array, positions: bool) -> Batch:
        width = self.pack.seq_len
        windows, sizes = self._read(rows * self.pack.step, width + 1, cut=positions)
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
        corpus = self.corpus
        shard, start = map(int, locate(corpus.first_tokens, np.array(token)))
        _, offsets = corpus.shard_views(shard)
        local = bisect_right(offsets, start * corpus.dtype.itemsize) - 1
        return int(corpus.first_documents[shard]) + local

    def _read(self, firsts: Array, width: int, cut: bool) -> tuple[Array, Array]:
        """The windows, and the sizes of the pieces that documents cut them into, if `cut`."""
        corpus, size = self.corpus, self.corpus.dtype.itemsize
        shards, starts = locate(corpus.first_tokens, firsts)
        views = []
        borders = [0]
        for shard, start in zip(shards.tolist(), (starts * size).tolist(), strict=True):
            missing = width * size
            while missing:
                data, offsets = corpus.shard_views(shard)
                views.append(view := data[start : start + missing])
                if cut:
                    shift, stop = borders[-1] - start, start + len(view)
                    for offset in offsets[bisect_right(offsets, start) :]:
                        if offset >= stop:
                            break
                        borders.append(offset + shift)
                    borders.append(stop + shift)
                shard, start, missing = shard + 1, 0, missing - len(view)
        places = np.array(borders, np.int64) // size
        windows = np.frombuffer(b"".join(views), corpus.dtype).reshape(-1, width)
        return windows, places[1:] - places[:-1]
