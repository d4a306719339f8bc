"""The documents that the page quotes, and how a quote looks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from prep.core.documents import Origin
from prep.core.ragged import Mask
from prep.report.tables import number

QUOTES_A_SIDE = 2
_CHARS = 600


@dataclass(frozen=True)
class Quote:
    label: str
    origin: Origin
    text: str
    omitted: int  # Characters.

    @classmethod
    def of(cls, label: str, origin: Origin, text: str) -> Self:
        text = text.strip()
        return cls(label, origin, text[:_CHARS], max(0, len(text) - _CHARS))


@dataclass(frozen=True)
class Side:
    title: str
    quotes: Sequence[Quote]
    dropped: bool | None = False  # None if it may hold both kinds.


def beside(value: float, limit: float) -> str:
    """A value, with enough digits to tell it from the limit."""
    return f"{value:.9g}" if value != limit and number(value) == number(limit) else number(value)


def nearest(values: NDArray[Any], among: Mask, target: float) -> list[int]:
    """The rows to quote from one side of a limit."""
    rows = np.flatnonzero(among)
    order = np.argsort(np.abs(values[rows] - target), kind="stable")
    return [int(row) for row in rows[order[:QUOTES_A_SIDE]]]
