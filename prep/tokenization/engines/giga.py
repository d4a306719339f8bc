"""gigatoken: the fast engine. It is never a reference, and runs only once vetted."""

import mmap
import resource
import sys
from pathlib import Path
from typing import Any

from prep.ragged import Ragged, TextList, Texts
from prep.settings import MB
from prep.tokenization.engines.interface import failing_as

CACHE_BYTES = 256 * MB


class Refused(Exception):
    """The engine cannot load this tokenizer, or failed on a text."""


class Gigatoken:
    name = "gigatoken"

    def __init__(self, definition: bytes) -> None:
        self._definition = definition
        self._limit = 0
        self._load()

    def encode(self, texts: TextList, threads: int) -> Ragged:
        self._bound_cache()
        with failing_as(Refused):
            batch = _as_awkward(Texts.of(texts))
            layout = self._backend.encode_batch(batch, parallel=threads > 1).layout
            return Ragged(layout.content.data, layout.offsets.data)

    def _bound_cache(self) -> None:
        """Its cache of words grows without bound, and only a new engine starts an empty one."""
        if not self._limit:  # By the first batch, the steps have taken the memory that they need.
            self._limit = resident_bytes() + CACHE_BYTES
        elif resident_bytes() > self._limit:
            del self._backend
            self._load()
            # The limit rises only if something else holds the memory, so that we do not thrash.
            self._limit = max(self._limit, resident_bytes() + CACHE_BYTES // 4)

    def _load(self) -> None:
        with failing_as(Refused):
            from gigatoken import Tokenizer

            self._backend: Any = Tokenizer.from_json(self._definition).backend


def _as_awkward(texts: Texts) -> Any:
    """The one form in which gigatoken takes a batch's buffers as they are."""
    import awkward as ak

    values = ak.contents.NumpyArray(texts.values, parameters={"__array__": "byte"})
    offsets, kind = ak.index.Index64(texts.offsets), {"__array__": "bytestring"}
    return ak.Array(ak.contents.ListOffsetArray(offsets, values, parameters=kind))


def resident_bytes() -> int:
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # The peak; macOS counts bytes.
