"""gigatoken: the fast engine. It is never a reference, and runs only once vetted."""

import mmap
import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prep.core.ragged import Ragged, TextList, Texts
from prep.recipe.settings import MB
from prep.tokenization.engines.interface import failing_as

CACHE_BYTES = 256 * MB  # For one thread. Each has a cache of its own.
_MOST_CACHE_BYTES = 2 * CACHE_BYTES


class Refused(Exception):
    """The engine cannot load this tokenizer, or failed on a text."""


class Gigatoken:
    name = "gigatoken"

    def __init__(self, definition: bytes) -> None:
        self._definition = definition
        self._limit = self._calls = 0
        self._call_ended = threading.Condition()
        self._load()

    def encode(self, texts: TextList, threads: int) -> Ragged:
        with self._one_more_call(threads), failing_as(Refused):
            batch = _as_awkward(Texts.of(texts))
            layout = self._backend.encode_batch(batch, parallel=threads > 1).layout
            return Ragged(layout.content.data, layout.offsets.data)

    @contextmanager
    def _one_more_call(self, threads: int) -> Iterator[None]:
        with self._call_ended:
            self._bound_cache(threads)
            self._calls += 1
        try:
            yield
        finally:
            with self._call_ended:
                self._calls -= 1
                self._call_ended.notify_all()

    def _bound_cache(self, threads: int) -> None:
        """Its cache of words grows without bound, and only a new engine starts an empty one."""
        if not self._limit:  # By the first batch, the steps have taken the memory that they need.
            self._limit = resident_bytes() + min(threads * CACHE_BYTES, _MOST_CACHE_BYTES)
        # Another thread's call would keep the old cache alive.
        self._call_ended.wait_for(lambda: not self._calls or resident_bytes() <= self._limit)
        if not self._calls and resident_bytes() > self._limit:
            self._backend: Any = None
            self._load()
            # The limit rises only if something else holds the memory, so that we do not thrash.
            self._limit = max(self._limit, resident_bytes() + CACHE_BYTES // 4)

    def _load(self) -> None:
        with failing_as(Refused):
            import awkward  # noqa: F401  # Not at the first batch, when other threads would wait.
            from gigatoken import Tokenizer

            self._backend = Tokenizer.from_json(self._definition).backend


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
