"""gigatoken: the fast engine. It is never a reference, and runs only once vetted."""

import mmap
import resource
import sys
from pathlib import Path
from typing import Any

import numpy as np

from prep.settings import MB
from prep.tokenization.engines.interface import Encoded, failing_as, lengths_of

CACHE_BYTES = 256 * MB
# Past this on average, a call for each text beats a batch, which comes wrapped by `awkward`.
_LONG_TEXT_BYTES = 500


class Refused(Exception):
    """The engine cannot load this tokenizer, or failed on a text."""


class Gigatoken:
    name = "gigatoken"

    def __init__(self, definition: bytes) -> None:
        self._definition = definition
        self._limit = 0
        self._load(allowance=CACHE_BYTES)

    def encode(self, texts: list[bytes], threads: int) -> Encoded:
        # Its cache of words grows without bound, and only a new engine starts an empty one.
        if resident_bytes() > self._limit:
            del self._backend
            self._load(allowance=CACHE_BYTES // 4)
        with failing_as(Refused):
            if threads == 1 and sum(map(len, texts)) > _LONG_TEXT_BYTES * len(texts):
                rows = list(map(self._backend.encode, texts))
                return np.concatenate(rows, dtype=self._dtype, casting="unsafe"), lengths_of(rows)
            layout = self._backend.encode_batch(texts, parallel=threads > 1).layout
            return layout.content.data, np.diff(layout.offsets.data)

    def _load(self, allowance: int) -> None:
        with failing_as(Refused):
            from gigatoken import Tokenizer

            self._backend: Any = Tokenizer.from_json(self._definition).backend
            self._dtype = np.uint16 if self._backend.vocab_size <= 1 << 16 else np.uint32
        # The limit rises only if something else holds the memory, so that we do not thrash.
        self._limit = max(self._limit, resident_bytes() + allowance)


def resident_bytes() -> int:
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # The peak; macOS counts bytes.
