"""How long a split's documents are, and what each row layout would cost in padding and lost tokens.

Only the indexes are read. A figure is exact where the manifest gives it or the split is small.
Otherwise it comes from a sample of bounded size that spans the whole split, and says so.
"""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from prep.dataset import Split
from prep.dataset.packing import PackingStats, PackSettings, concat, measure, needs_plan
from prep.dataset.packing.layout import Array

MOST_DOCUMENTS = 20_000_000
_WINDOWS = 1000
# Planning takes time for each piece of a document, and a step for each distinct length in each
# shard. Past either limit, the figures come from a sample.
MOST_PIECES = 2_000_000
MOST_STEPS = 100_000
_STEPS_TO_OPEN_A_SHARD = 100

_sorted = WeakKeyDictionary[Split, Array]()  # Several figures need them.


@dataclass(frozen=True)
class Lengths:
    """In tokens. Each percentile is a length that at least that share of documents stay within."""

    mean: float
    min: int
    p10: int
    p25: int
    p50: int
    p75: int
    p90: int
    p99: int
    max: int
    estimated: bool  # From a sample. The mean is always exact.


def describe_lengths(split: Split) -> Lengths | None:
    if not len(split):
        return None
    lengths = sorted_lengths(split)
    ranks = {f"p{p}": -(-len(lengths) * p // 100) for p in (10, 25, 50, 75, 90, 99)}
    return Lengths(
        mean=split.tokens / len(split),
        min=int(lengths[0]),
        max=int(lengths[-1]),
        estimated=len(lengths) < len(split),
        **{name: int(lengths[rank - 1]) for name, rank in ranks.items()},
    )


def count_longer(split: Split, tokens: int) -> int:
    """The documents with more tokens than this. An estimate, where `Lengths` is one."""
    lengths = sorted_lengths(split)
    return round(int(np.count_nonzero(lengths > tokens)) * len(split) / len(lengths))


def sorted_lengths(split: Split) -> Array:
    if split in _sorted:
        return _sorted[split]
    lengths = np.concatenate(sample_lengths(split, MOST_DOCUMENTS))
    if split.per_document == 2:
        lengths = lengths[::2] + lengths[1::2]
    lengths.sort()
    _sorted[split] = lengths
    return lengths


def sample_lengths(split: Split, most_documents: int) -> list[Array]:
    """The sequence lengths of some documents. If all of them fit, one array for each shard."""
    each = split.per_document
    return [
        split.shard_index(shard)[0][start * each : stop * each].copy()
        for shard, start, stop in _spans(split.first_documents, most_documents)
    ]


def sample_ids(split: Split, most_tokens: int) -> list[Array]:
    return [
        split.shard_tokens(shard)[start:stop].copy()  # A view would keep the shard in a cache.
        for shard, start, stop in _spans(split.first_tokens, most_tokens)
    ]


def _spans(firsts: Array, most: int) -> Iterator[tuple[int, int, int]]:
    """The windows, cut at the borders of shards: each part's shard, and its range there."""
    for start, stop in _windows(int(firsts[-1]), most):
        low, high = firsts.searchsorted(start, side="right") - 1, firsts.searchsorted(stop)
        for shard in range(low, high):
            first, end = firsts[shard : shard + 2].tolist()
            yield shard, max(start, first) - first, min(stop, end) - first


def _windows(total: int, most: int) -> list[tuple[int, int]]:
    """One run from each equal part of `total`, so that a corpus sorted by source is seen whole."""
    if total <= most:
        return [(0, total)]
    count = min(_WINDOWS, most)
    size = most // count
    borders = np.arange(count + 1) * total // count
    # Random offsets, since even spacing could hit the same place in files of equal length.
    starts = np.random.default_rng(0).integers(borders[:-1], borders[1:] - size, endpoint=True)
    return [(start, start + size) for start in starts.tolist()]


@dataclass(frozen=True)
class LayoutCost:
    name: str
    recipe: bool  # Whether it is the layout that the recipe asks for.
    rows: int
    batches_per_epoch: int | None
    tokens: int  # Where rows overlap, a token counts each time.
    padding: int
    padding_rate: float  # Of all positions.
    lost_tokens: int
    lost_rate: float  # Of the split's tokens.
    estimated: bool

    # A layout either gives each document one row, or keeps every token. So even from a sample,
    # either its row count or its loss is exact.
    @property
    def loss_estimated(self) -> bool:
        return self.estimated and self.name in ("document/truncate", "pairs", "pairs/causal")

    @property
    def rows_estimated(self) -> bool:
        return self.estimated and not self.loss_estimated


def compare_layouts(split: Split, seq_len: int, global_batch: int | None) -> list[LayoutCost]:
    if not len(split):
        return []
    recipe = PackSettings.recorded(split.dataset.manifest.pack)
    layouts = _layouts(recipe.changed(seq_len=seq_len), split.per_document)
    if split.masked:  # A conversation is never split, so the others are no choice.
        usable = "best_fit", "document/truncate", layout_name(recipe)
        layouts = [pack for pack in layouts if layout_name(pack) in usable]
    shards = _shards_to_plan(split, seq_len, min(pack.step for pack in layouts))
    costs = []
    for pack in layouts:
        is_chats = split.masked and pack.mode != "concat"  # Earlier releases allowed concat.
        exact = _of_chats(split, pack) if is_chats else _from_manifest(split, pack, recipe)
        stats = exact or _measured(split, pack, shards)
        costs.append(
            LayoutCost(
                name=layout_name(pack),
                recipe=layout_name(pack) == layout_name(recipe),
                rows=stats.rows,
                batches_per_epoch=stats.rows // global_batch if global_batch else None,
                tokens=stats.tokens,
                padding=stats.padding,
                padding_rate=stats.padding / max(1, stats.tokens + stats.padding),
                lost_tokens=stats.lost_tokens,
                lost_rate=stats.lost_tokens / max(1, split.tokens),
                estimated=not exact and _documents(split, shards) < len(split),
            )
        )
    return costs


def layout_name(pack: PackSettings) -> str:
    if pack.mode == "document":
        return f"document/{pack.overflow or 'truncate'}"
    return "pairs/causal" if pack.causal else pack.mode


def _layouts(own: PackSettings, per_document: int) -> list[PackSettings]:
    layouts = [own.changed(mode="concat"), own.changed(mode="best_fit")]
    layouts += [own.changed(mode="document", overflow=o) for o in ("truncate", "split", "window")]
    if per_document == 2:
        layouts.append(own.changed(mode="pairs", causal=False))
    if per_document == 2 and own.seq_len > 1:
        layouts.append(own.changed(mode="pairs", causal=True))
    return [own if layout_name(pack) == layout_name(own) else pack for pack in layouts]


def _of_chats(split: Split, pack: PackSettings) -> PackingStats:
    plans, cuts = split.plan(pack)
    rows, tokens = sum(map(len, plans)), split.tokens - cuts.lost_tokens
    return PackingStats(rows, tokens, rows * pack.seq_len - tokens, cuts.lost_tokens)


def _from_manifest(split: Split, pack: PackSettings, recipe: PackSettings) -> PackingStats | None:
    """The exact figures, where they follow from the manifest's counts."""
    if pack.mode == "concat":
        return concat.measure(split.tokens, pack)
    counts = [shard.rows for shard in split.shards if shard.rows is not None]
    stored = pack == recipe and needs_plan(pack) and len(counts) == len(split.shards)
    if stored and pack.step == pack.seq_len:
        return PackingStats(sum(counts), split.tokens, sum(counts) * pack.seq_len - split.tokens)
    return None


def _shards_to_plan(split: Split, seq_len: int, step: int) -> list[Array]:
    """Every shard's lengths, or a sample regrouped into shards of the usual size."""
    pieces = len(split) + split.tokens // step
    steps = sum(_STEPS_TO_OPEN_A_SHARD + min(shard.documents, seq_len) for shard in split.shards)
    share = min(MOST_PIECES / pieces, MOST_STEPS / steps)
    if share >= 1:
        return sample_lengths(split, len(split))
    sample = np.concatenate(sample_lengths(split, max(1, int(len(split) * share))))
    documents = sample.reshape(-1, split.per_document)
    count = max(1, round(len(split.shards) * share))
    return [shard.ravel() for shard in np.array_split(documents, min(count, len(documents)))]


def _measured(split: Split, pack: PackSettings, shards: list[Array]) -> PackingStats:
    stats = measure(shards, pack, split.per_document)
    # Where documents share rows, the row count scales with tokens; otherwise with documents.
    if pack.mode == "best_fit":
        scale = split.tokens / max(1, stats.tokens)
    else:
        scale = len(split) / _documents(split, shards)
    scaled = PackingStats(*(round(figure * scale) for figure in astuple(stats)))
    return replace(scaled, lost_tokens=min(scaled.lost_tokens, split.tokens))


def _documents(split: Split, shards: list[Array]) -> int:
    return sum(map(len, shards)) // split.per_document
