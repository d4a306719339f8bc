"""A histogram of a score or of a rule's values, with its limits and what they drop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Mask
from prep.report.tables import number

_BARS = 32
_MOST_TICKS = 6


class Limit(NamedTuple):
    value: float
    equal_is_above: bool  # Whether the value itself shares the fate of those above it, as with >=.


@dataclass(frozen=True)
class Bar:
    label: str
    share: float  # Of the documents.
    kept: float  # The heights of its two parts, as shares of the chart's.
    dropped: float


@dataclass(frozen=True)
class CutChart:
    bars: list[Bar]  # Of equal width. The first and the last also hold the outliers beyond them.
    ticks: list[tuple[str, float]]  # Each label, and its position from 0 to 1.
    limits: list[tuple[str, float]]
    is_log: bool
    documents: int
    dropped: int


def cut_chart(values: NDArray[Any], dropped: Mask, limits: Sequence[Limit]) -> CutChart:
    """There is at least one value, and all are finite."""
    values = values.astype(np.float64)
    low, median, high = np.quantile(values, [0.01, 0.5, 0.99], method="inverted_cdf").tolist()
    marks = [limit.value for limit in limits]
    # However few are dropped, the range reaches into them.
    reach = [*marks, float(np.median(values[dropped]))] if dropped.any() else marks
    low, high = min([low, *reach]), max([high, *reach])
    # On a linear scale, most word counts or probabilities would share the first few bars.
    is_log = low >= 0 and 0 < median < high / 8 and median > 2 * low and 0 not in marks
    if is_log:
        low = max(low, min([np.quantile(values[values > 0], 0.01), *marks]) / 2)
    is_whole = not is_log and bool((values == values.round()).all())

    def scaled(value: Any) -> Any:
        return np.log10(np.maximum(value, low / 10)) if is_log else value

    def border(limit: Limit) -> float:
        if not is_whole:
            return float(scaled(limit.value))
        if limit.equal_is_above:
            return math.ceil(limit.value) - 0.5
        return math.floor(limit.value) + 0.5

    # The bars start from the first limit, so that none straddles it.
    anchor = limits[0] if limits else Limit(low, equal_is_above=True)
    start, step = border(anchor), float(scaled(high) - scaled(low)) / _BARS or 1
    step = math.ceil(step) if is_whole else step
    first, last = (math.floor((scaled(end) - start) / step) for end in (low, high))
    first, last = (min(first, -1), max(last, 0)) if limits else (first, last)
    edges = start + step * np.arange(first, last + 2)
    places = edges[1:-1].searchsorted(scaled(values), "right" if anchor.equal_is_above else "left")
    kept, lost = (
        np.bincount(places[part], minlength=len(edges) - 1) for part in (~dropped, dropped)
    )
    tallest = (kept + lost).max()
    bars = [
        Bar(_range_of(values[places == n]), (a + b) / len(values), a / tallest, b / tallest)
        for n, (a, b) in enumerate(zip(kept.tolist(), lost.tolist(), strict=True))
    ]

    def position(on_scale: float) -> float:
        return float((on_scale - edges[0]) / (step * len(bars)))

    ticks = _log_ticks(edges[0], edges[-1]) if is_log else _ticks(low, high, is_whole)
    return CutChart(
        bars=bars,
        ticks=[(number(tick), position(scaled(tick))) for tick in ticks],
        limits=[(number(limit.value), position(border(limit))) for limit in limits],
        is_log=is_log,
        documents=len(values),
        dropped=int(dropped.sum()),
    )


def _range_of(values: NDArray[Any]) -> str:
    ends = (values.min(), values.max()) if len(values) else ()
    return " to ".join(dict.fromkeys(map(number, ends))) or "none"


def _ticks(low: float, high: float, is_whole: bool) -> list[float]:
    """At multiples of 1, 2 or 5 times a power of ten."""
    if low == high:
        return [low]
    least = max((high - low) / (_MOST_TICKS - 1), is_whole)
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * n for n in (1, 2, 5, 10, 20) if power * n >= least)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    """Between two powers of ten: at whole powers, and at 3 times those if there is room."""
    powers = range(math.floor(low), math.floor(high) + 1)
    factors = (1, 3) if high - low < 3 else (1,)
    ticks = [f * 10.0**p for p in powers for f in factors if low <= p + math.log10(f) <= high]
    return ticks[:: len(ticks) // (_MOST_TICKS + 1) + 1]
