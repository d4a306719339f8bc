"""The nesting of JSON text, found without parsing it and without recursion."""

import numpy as np
from numpy.typing import NDArray

MAX_DEPTH = 500  # Well inside Python's recursion limit, which the parsers run into.

_MARKS = bytes(byte in b'"[]{},' for byte in range(256))
_STEPS = np.zeros(256, dtype=np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


class Scanner:
    """Follows a stream that may be cut anywhere."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = False
        self._escaping = False

    def scan(self, chunk: bytes) -> tuple[NDArray[np.intp], NDArray[np.int8], NDArray[np.int64]]:
        """For each bracket and comma: its place, its step (1, -1 or 0) and the depth after it."""
        if chunk:
            chunk = b"_" + chunk[1:] if self._escaping else chunk
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            self._escaping = chunk.endswith(b"\\")
        places = np.flatnonzero(np.frombuffer(chunk.translate(_MARKS), dtype=bool))
        marks = np.frombuffer(chunk, dtype=np.uint8)[places]
        quotes = marks == ord('"')
        quoted = np.logical_xor.accumulate(quotes) ^ self.in_string
        structural = ~(quotes | quoted)
        steps = _STEPS[marks[structural]]
        depths = self.depth + np.cumsum(steps, dtype=np.int64)
        self.in_string = bool(quoted[-1]) if len(quoted) else self.in_string
        self.depth = int(depths[-1]) if len(depths) else self.depth
        return places[structural], steps, depths


def openings(data: bytes) -> int:
    # "[" and "{" differ in one bit. This is several times as fast as `bytes.count`.
    return int(np.count_nonzero(np.frombuffer(data, dtype=np.uint8) | 0x20 == ord("{")))


def too_deep(value: bytes) -> bool:
    if len(value) <= MAX_DEPTH or openings(value) <= MAX_DEPTH:
        return False
    scanner, step = Scanner(), 1 << 18
    return any(
        scanner.scan(value[start : start + step])[2].max(initial=0) > MAX_DEPTH
        for start in range(0, len(value), step)
    )
