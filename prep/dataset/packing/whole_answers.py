"""Rows of conversations, in which no answer is parted from what came before it.

A conversation is never split over rows. One that is longer than a row is cut after the last
learned answer that fits whole, or left out if none does. Where all fit, nothing here changes a row.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from prep.core.errors import UsageError
from prep.dataset.packing.layout import Array, unpack_mask
from prep.dataset.packing.settings import PackSettings

TOO_LONG = "too_long"  # In a manifest's `pack`: the `Cuts` of each split that has any.


@dataclass(frozen=True)
class Cuts:
    cut: int = 0  # Conversations that end early.
    left_out: int = 0
    lost_tokens: int = 0
    lost_learned_tokens: int = 0
    longest: int = 0

    def __bool__(self) -> bool:
        return bool(self.cut or self.left_out)

    def describe(self, seq_len: int, documents: int, learned: int) -> str:
        return (
            f"Conversations longer than a row of {seq_len:,} tokens: {self.cut + self.left_out:,} "
            f"of {documents:,}. Cutting {self.cut:,} after a whole answer and leaving out "
            f"{self.left_out:,} loses {self.lost_learned_tokens / learned:.1%} of the "
            "learned tokens."
        )

    def check(self, pack: PackSettings, documents: int, learned: int, advice: str) -> None:
        """Raises UsageError if too much is lost. `advice` says how to get longer rows."""
        share = self.lost_learned_tokens / max(1, learned)
        if share > pack.max_lost or share == 1:
            enough = np.floor(share * 100 + 1) / 100
            accept = f" To accept the loss, build with --set pack.max_lost={enough:g}."
            raise UsageError(
                f"{self.describe(pack.seq_len, documents, learned)} {advice}{accept * (share < 1)}"
            )


def refuse_concat(pack: PackSettings) -> None:
    if pack.mode == "concat":
        raise UsageError(
            "The concat layout cuts conversations wherever a row ends, so answers would be learned "
            "without their questions. Use best_fit, which conversations get if no layout is named "
            "(pack.mode, or the trainer's --pack)."
        )


def fit(
    shards: Iterable[Array], mask_of: Callable[[int], Array], seq_len: int
) -> tuple[list[Array], Cuts]:
    """Given each shard's lengths, how many tokens of each conversation are in a row."""
    kept_by_shard, cut, left_out, lost, lost_learned, longest = [], 0, 0, 0, 0, 0
    for shard, lengths in enumerate(shards):
        kept, too_long = lengths.astype(np.int64), np.flatnonzero(lengths > seq_len)
        starts, longest = np.cumsum(kept) - kept, max(longest, int(kept.max(initial=0)))
        mask = mask_of(shard) if len(too_long) else np.empty(0, np.uint8)
        for document in too_long.tolist():
            learned = unpack_mask(mask, int(starts[document]), int(lengths[document]))
            ends = np.flatnonzero(learned[:seq_len] & ~learned[1 : seq_len + 1]) + 1
            kept[document] = end = int(ends.max(initial=0))
            cut, left_out = cut + bool(end), left_out + (not end)
            lost += len(learned) - end
            lost_learned += int(learned[end:].sum())
        kept_by_shard.append(kept)
    return kept_by_shard, Cuts(cut, left_out, lost, lost_learned, longest)
