"""The funnel's chart: a bar for each step, of the text that it got."""

from collections.abc import Sequence
from dataclasses import dataclass

from prep.core.documents import FunnelRow
from prep.core.tables import USABLE


@dataclass(frozen=True)
class FunnelBar:
    step: str
    documents: int  # These three are what is left after it.
    bytes: int
    share: float  # Of the text that was read.
    left: float  # These three are the bar's parts, as shares of the chart's width.
    dropped: float
    cut: float  # From the documents that stay.


def funnel_bars(funnel: Sequence[FunnelRow]) -> list[FunnelBar]:
    bars, before = [], 0
    widest = max([1, *(stage["bytes"] for stage in funnel)])  # A step may add text.
    for stage in funnel:
        left = stage["bytes"]
        dropped = min(before, sum(amount["bytes"] for amount in stage["dropped"].values()))
        parts = (part / widest for part in (left, dropped, max(0, before - dropped - left)))
        share = left / max(1, funnel[0]["bytes"])
        is_reading = stage is funnel[0] and stage["dropped"]
        step = USABLE if is_reading else stage["step"]
        bars.append(FunnelBar(step, stage["documents"], left, share, *parts))
        before = left
    return bars
