"""The layouts in which row n is document n, padded or cut short, so that nothing is planned.

`document` has a text in each row. `pairs` has an input and a target: side by side for an
encoder-decoder, or one after the other in a causal row.
"""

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
    length_mask,
)
from prep.dataset.packing.settings import PackSettings


@dataclass(frozen=True)
class _RowPerDocument:
    split: SplitShards
    pack: PackSettings

    def __len__(self) -> int:
        return int(self.split.first_documents[-1])

    @property
    def first_rows(self) -> Array:
        return self.split.first_documents

    def documents(self, row: int) -> list[int]:
        return [row]


class Truncated(_RowPerDocument):
    def batch(self, rows: Array, positions: bool) -> Batch:
        split, pack = self.split, self.pack
        shards, starts, sequences = find_sequences(split, rows)
        lengths = sequences.sum(axis=1)
        kept = np.minimum(lengths, pack.seq_len)
        ids = gather_truncated(split, shards, starts, lengths, kept)
        mask = length_mask(kept, pack.seq_len)
        return causal_rows(ids, kept, pack.ignore, mask, split.pad_id, pack.ignore, positions)


def measure_truncated(lengths: Array, pack: PackSettings) -> PackingStats:
    rows, kept = len(lengths), int(np.minimum(lengths, pack.seq_len).sum())
    return PackingStats(rows, kept, rows * pack.seq_len - kept, int(lengths.sum()) - kept)


class Pairs(_RowPerDocument):
    def batch(self, rows: Array, positions: bool) -> Batch:
        shards, starts, lengths = find_sequences(self.split, rows)
        starts = np.stack([starts, starts + lengths[:, 0]], axis=1)
        kept = _kept(lengths, self.pack)
        ids = gather_truncated(
            self.split, np.repeat(shards, 2), starts.ravel(), lengths.ravel(), kept.ravel()
        )
        if self.pack.causal:
            return self._causal(ids, kept, positions)
        return self._encoder_decoder(ids, kept)

    def _causal(self, ids: Array, kept: Array, positions: bool) -> Batch:
        pack, lengths = self.pack, kept.sum(axis=1)
        mask = length_mask(lengths, pack.seq_len)
        batch = causal_rows(
            ids, lengths, pack.ignore, mask, self.split.pad_id, pack.ignore, positions
        )
        # The input's last position predicts the target's first token.
        batch["targets"][length_mask(kept[:, 0] - 1, pack.seq_len)] = pack.ignore
        return batch

    def _encoder_decoder(self, ids: Array, kept: Array) -> Batch:
        sides = np.repeat(np.arange(kept.size) % 2, kept.ravel())
        batch: Batch = {}
        for side, name in enumerate(("inputs", "targets")):
            mask = length_mask(kept[:, side], pair_limits(self.pack)[side])
            batch[name] = np.full(mask.shape, self.split.pad_id, np.int32)
            batch[name][mask] = ids[sides == side]
            batch[f"{name}_mask"] = mask
        return batch


def pair_limits(pack: PackSettings) -> tuple[int, int]:
    return pack.input_len or pack.seq_len, pack.target_len or pack.seq_len


def measure_pairs(lengths: Array, pack: PackSettings) -> PackingStats:
    pairs = lengths.reshape(-1, 2).astype(np.int64)
    rows, kept = len(pairs), int(_kept(pairs, pack).sum())
    width = pack.seq_len if pack.causal else sum(pair_limits(pack))
    return PackingStats(rows, kept, rows * width - kept, int(pairs.sum()) - kept)


def _kept(lengths: Array, pack: PackSettings) -> Array:
    """How much of each input and target stays. A causal row cuts the longer one first."""
    inputs, targets = np.minimum(lengths, pair_limits(pack)).T
    if pack.causal:
        targets = np.minimum(targets, np.maximum(pack.seq_len - inputs, pack.seq_len // 2))
        inputs = np.minimum(inputs, pack.seq_len - targets)
    return np.stack([inputs, targets], axis=1)
