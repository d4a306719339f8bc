"""The part of a long text that a classifier is shown."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from prep.core.ragged import Texts

MIN_EXCERPT_BYTES = 100
_WINDOWS = 4


def excerpts(texts: Texts, size: int) -> Iterator[bytes]:
    """At most about `size` bytes of each, from the middle of each quarter: its ends are menus."""
    is_long = texts.lengths > size
    quarters, width = texts.lengths[is_long, None] // _WINDOWS, size // _WINDOWS
    starts = texts.offsets[:-1][is_long, None] + np.arange(_WINDOWS) * quarters
    starts = (starts + (quarters - width) // 2).ravel()
    ends = starts + width
    for _ in range(3):  # A window loses any character that one of its ends would cut.
        for borders, inward in (starts, 1), (ends, -1):
            cut = texts.values.take(borders, mode="clip") & 0xC0 == 0x80
            borders += inward * (cut & (borders < len(texts.values)))
    windows = map(texts.values.data.__getitem__, map(slice, starts.tolist(), ends.tolist()))
    for row, long in enumerate(is_long.tolist()):
        yield b" ".join(islice(windows, _WINDOWS)) if long else texts[row]
