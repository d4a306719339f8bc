"""Bounded samples of a split, and the percentiles and histogram of its documents' lengths."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from prep.dataset import Split
from prep.dataset.packing.layout import Array

MOST_DOCUMENTS = 20_000_000
_BARS = 44
_MOST_TICKS = 7

_WINDOWS = 1000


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
    lengths = np.concatenate(sample_lengths(split, MOST_DOCUMENTS))
    if split.per_document == 2:
        lengths = lengths[::2] + lengths[1::2]
    lengths.sort()
    return lengths


@dataclass(frozen=True)
class Bar:
    """Its width and height are shares of the chart's."""

    shortest: int
    longest: int
    share: float  # Of the documents.
    width: float
    height: float


@dataclass(frozen=True)
class Histogram:
    bars: list[Bar]
    ticks: dict[int, float]  # Length -> position on a log axis, from 0 to 1.
    too_long: float  # The share of documents that are longer than a row.


def histogram(lengths: Array, seq_len: int) -> Histogram:
    """`lengths` is sorted. Each bar holds the lengths above one edge and up to the next."""
    low = max(0, int(lengths[0] - 1).bit_length() - 1) if lengths[0] else 0
    high = max(low + 2, int(lengths[-1] - 1).bit_length())
    edges = _edges(low, high, seq_len)
    within = lengths.searchsorted(np.minimum(edges, lengths[-1]).astype(lengths.dtype), "right")
    shares = np.diff(within[1:], prepend=0) / len(lengths)
    widths = np.diff(np.log2(edges)) / (high - low)
    # Short lengths make bars of unequal width, so it is the area that shows the share.
    heights = shares / widths / np.max(shares / widths)
    bars = [
        Bar(edge + 1 if number else min(edge + 1, int(lengths[0])), next_edge, *figures)
        for number, ((edge, next_edge), *figures) in enumerate(
            zip(itertools.pairwise(edges), shares, widths, heights, strict=True)
        )
    ]
    powers = range(low, high + 1, math.ceil((high - low + 1) / _MOST_TICKS))
    return Histogram(
        bars=bars,
        ticks={2**power: (power - low) / (high - low) for power in powers},
        too_long=int(np.count_nonzero(lengths > seq_len)) / len(lengths),
    )


def _edges(low: int, high: int, seq_len: int) -> list[int]:
    """From 2**low to 2**high. The nearest moves onto `seq_len`, so that no bar straddles it."""
    first, *inner, last = sorted(
        {round(edge) for edge in np.logspace(low, high, _BARS + 1, base=2)}
    )
    if first < seq_len < last:
        inner[int(np.argmin(np.abs(np.log(np.divide(inner, seq_len)))))] = seq_len
    return [first, *inner, last]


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
