"""`document`: one padded document a row. A long one is truncated, split or covered by windows."""

from dataclasses import dataclass

import numpy as np

from prep.packing.gather import causal_rows, filled, find_sequences, gather_truncated
from prep.packing.layout import Array, Batch, Corpus, PackingStats
from prep.packing.plan import Plan, cut
from prep.packing.settings import PackSettings


def plan(lengths: Array, pack: PackSettings) -> Plan:
    pieces = cut(lengths, pack)
    return Plan(np.arange(len(pieces) + 1), pieces)


def measure_truncated(lengths: Array, pack: PackSettings) -> PackingStats:
    rows, kept = len(lengths), int(np.minimum(lengths, pack.seq_len).sum())
    return PackingStats(rows, kept, rows * pack.seq_len - kept, int(lengths.sum()) - kept)


@dataclass(frozen=True)
class Truncated:
    """Row n is document n, so there is nothing to plan."""

    corpus: Corpus
    pack: PackSettings

    def __len__(self) -> int:
        return int(self.corpus.first_documents[-1])

    def batch(self, rows: Array, positions: bool) -> Batch:
        corpus, pack = self.corpus, self.pack
        shards, starts, sequences = find_sequences(corpus, rows)
        lengths = sequences.sum(axis=1)
        kept = np.minimum(lengths, pack.seq_len)
        ids = gather_truncated(corpus, shards, starts, lengths, kept)
        mask = filled(kept, pack.seq_len)
        return causal_rows(ids, kept, pack.ignore, mask, corpus.pad_id, pack.ignore, positions)

    def documents(self, row: int) -> list[int]:
        return [row]
