"""`document`: one padded document a row. A long one is truncated, split or covered by windows."""

from dataclasses import dataclass

import numpy as np

from prep.dataset.packing.layout import (
    Array,
    Batch,
    PackingStats,
    SplitShards,
    causal_rows,
    find_sequences,
    gather_truncated,
    learned_targets,
    length_mask,
)
from prep.dataset.packing.plan import Plan, cut
from prep.dataset.packing.settings import PackSettings


def plan(lengths: Array, pack: PackSettings) -> Plan:
    pieces = cut(lengths, pack)
    return Plan(np.arange(len(pieces) + 1), pieces)


def measure_truncated(lengths: Array, pack: PackSettings) -> PackingStats:
    rows, kept = len(lengths), int(np.minimum(lengths, pack.seq_len).sum())
    return PackingStats(rows, kept, rows * pack.seq_len - kept, int(lengths.sum()) - kept)


@dataclass(frozen=True)
class Truncated:
    """Row n is document n, so there is nothing to plan."""

    split: SplitShards
    pack: PackSettings

    def __len__(self) -> int:
        return int(self.split.first_documents[-1])

    @property
    def first_rows(self) -> Array:
        return self.split.first_documents

    def batch(self, rows: Array, positions: bool) -> Batch:
        split, pack = self.split, self.pack
        shards, starts, sequences = find_sequences(split, rows)
        lengths = sequences.sum(axis=1)
        kept = np.minimum(lengths, pack.seq_len)
        ids = gather_truncated(split, shards, starts, lengths, kept)
        mask = length_mask(kept, pack.seq_len)
        learned = learned_targets(split, shards, starts, kept)
        return causal_rows(
            ids, kept, pack.ignore, mask, split.pad_id, pack.ignore, positions, learned
        )

    def documents(self, row: int) -> list[int]:
        return [row]
