"""Finding the texts that hold a suspect code point, without decoding any."""

from itertools import compress, count
from operator import not_

import numpy as np
from numpy.typing import NDArray

from prep.tokenization.engines.interface import lengths_of
from prep.tokenization.tokenizer import Ranges

_STEP = 1 << 18  # Bytes at a time: small enough for the arrays to stay in the CPU cache.


class SuspectFinder:
    """Knows a character by its first three bytes.

    That is exact up to U+FFFF. Above, a suspect casts doubt on its whole block of 64.
    """

    def __init__(self, suspects: Ranges) -> None:
        self._table = np.zeros(1 << 18, bool)
        for first, stop in suspects:
            if first < 0x800:  # Two bytes, followed by anything.
                self._table[first << 6 : min(stop, 0x800) << 6] = True
            # The lead bytes E0 and F0 give keys that start at 0x20000 and 0x30000.
            if stop > 0x800 and first < 0x10000:
                self._table[0x20000 + max(first, 0x800) : 0x20000 + min(stop, 0x10000)] = True
            if stop > 0x10000:
                blocks = max(first, 0x10000) >> 6, (stop + 63) >> 6
                self._table[0x30000 + blocks[0] : 0x30000 + blocks[1]] = True
        # Most accented, Greek and Cyrillic text then needs no look-up at all.
        self._lowest_lead = 0xC0 + (int(self._table.argmax()) >> 12)

    def find(self, texts: list[bytes]) -> list[int]:
        """The indices of the texts that hold a suspect, in order. ASCII is never suspect."""
        indices = list(compress(count(), map(not_, map(bytes.isascii, texts))))
        candidates = list(map(texts.__getitem__, indices))
        data = np.frombuffer(b"".join([*candidates, b"\0"]), np.uint8)
        hits = np.concatenate(
            [start + self._hits(data, start) for start in range(0, len(data), _STEP)]
        )
        if not len(hits):
            return []
        owners = np.searchsorted(np.cumsum(lengths_of(candidates)), hits, side="right")
        return [indices[owner] for owner in np.unique(owners)]

    def _hits(self, data: NDArray[np.uint8], start: int) -> NDArray[np.intp]:
        data = data[start:]
        leads = np.flatnonzero(data[:_STEP] >= self._lowest_lead)
        keys = np.zeros(len(leads), np.int32)
        for offset in range(3):
            keys <<= 6
            keys |= data[offset:].take(leads) & 0x3F
        return leads[self._table.take(keys)]
