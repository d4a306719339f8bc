"""Row layouts: indexes over a split's tokens. Needs only NumPy."""

from collections.abc import Callable, Iterable

from prep.core.errors import UsageError
from prep.dataset.packing import concat, padded
from prep.dataset.packing.layout import Array, Layout, PackingStats, SplitShards, document_lengths
from prep.dataset.packing.plan import Plan, best_fit, one_piece_a_row, piece_lengths
from prep.dataset.packing.settings import PackSettings

__all__ = [
    "PackSettings",
    "PackingStats",
    "make_plan",
    "measure",
    "needs_plan",
    "plan_shard",
    "unplanned_layout",
]

_PLANNERS = {"best_fit": best_fit, "document": one_piece_a_row}
_UNPLANNED: dict[str, Callable[[SplitShards, PackSettings], Layout]] = {
    "concat": concat.Concat,
    "document": padded.Truncated,
    "pairs": padded.Pairs,
}


def needs_plan(pack: PackSettings) -> bool:
    """False where a row's tokens can be found from its number alone."""
    return pack.mode not in _UNPLANNED or pack.overflow in ("split", "window")


def make_plan(
    lengths: Array, pack: PackSettings, per_document: int, kept: Array | None = None
) -> Plan:
    """`kept` is for conversations, as `whole_answers.fit` gives it."""
    return _PLANNERS[pack.mode](document_lengths(lengths, per_document), pack, kept)


def plan_shard(lengths: Array, pack: PackSettings, per_document: int) -> tuple[bytes, int]:
    """The plan file of a shard whose sequences have these lengths, and its row count."""
    plan = make_plan(lengths, pack, per_document)
    return plan.to_bytes(), len(plan)


def unplanned_layout(split: SplitShards, pack: PackSettings) -> Layout:
    _check_pairs(pack, split.per_document)
    return _UNPLANNED[pack.mode](split, pack)


def measure(
    lengths_by_shard: Iterable[Array], pack: PackSettings, per_document: int
) -> PackingStats:
    _check_pairs(pack, per_document)
    if pack.mode == "concat":
        return concat.measure(sum(int(lengths.sum()) for lengths in lengths_by_shard), pack)
    return PackingStats.total(
        _measure_shard(lengths, pack, per_document) for lengths in lengths_by_shard
    )


def _measure_shard(lengths: Array, pack: PackSettings, per_document: int) -> PackingStats:
    if pack.mode == "pairs":
        return padded.measure_pairs(lengths, pack)
    if not needs_plan(pack):
        return padded.measure_truncated(document_lengths(lengths, per_document), pack)
    plan = make_plan(lengths, pack, per_document)
    tokens = int(piece_lengths(plan.pieces, pack).sum())
    return PackingStats(len(plan), tokens, len(plan) * pack.seq_len - tokens)


def _check_pairs(pack: PackSettings, per_document: int) -> None:
    if pack.mode == "pairs" and per_document != 2:
        raise UsageError(
            'pack.mode is "pairs", but these documents have no targets. '
            "Build them with source.target_field."
        )
