"""The histogram of the documents' lengths, on a log scale."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from prep.dataset.packing.layout import Array

_BARS = 44
_MOST_TICKS = 7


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
