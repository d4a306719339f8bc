"""Feeding a reference long texts in parts, since some take 200 bytes of memory for each byte."""

import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise

import numpy as np

from prep.tokenization.engines.interface import Encoded, Reference, lengths_of

PART_BYTES = 500_000
CALL_BYTES = 2_000_000
_CONTEXT_BYTES = 256
_TRIES = 16

_WORD_END = re.compile(r"(?<=\S)(?:[ \n,]|。|，)(?=\S)".encode())


def encode_in_parts(reference: Reference, texts: list[bytes], threads: int) -> Encoded:
    parts, firsts = texts, None
    if reference.local and max(map(len, texts), default=0) > PART_BYTES:
        cut = [list(_parts(reference, text)) for text in texts]
        parts, firsts = list(chain.from_iterable(cut)), np.cumsum([0, *map(len, cut[:-1])])
    calls = np.cumsum(lengths_of(parts)) // (CALL_BYTES * min(threads, 2))
    borders = [0, *(np.flatnonzero(np.diff(calls)) + 1), len(parts)]
    results = (reference.encode(parts[start:stop], threads) for start, stop in pairwise(borders))
    ids, counts = zip(*((ids.astype(np.int32, copy=False), n) for ids, n in results), strict=True)
    lengths = np.concatenate(counts)
    return np.concatenate(ids), lengths if firsts is None else np.add.reduceat(lengths, firsts)


def whole_characters(data: bytes) -> bytes:
    """A slice of UTF-8, less any character that an end of the slice cuts."""
    return data.decode(errors="ignore").encode()


def _parts(reference: Reference, text: bytes) -> Iterator[bytes]:
    start = 0
    for near in range(PART_BYTES, len(text), PART_BYTES):
        if border := _safe_border(reference, text, near):
            end, next_start = border
            yield text[start:end]
            start = next_start
    yield text[start:]


def _safe_border(reference: Reference, text: bytes, near: int) -> tuple[int, int] | None:
    """Where one part may end and the next begin, shown by encoding the place both ways."""
    for match in islice(_WORD_END.finditer(text, near, near + PART_BYTES // 2), _TRIES):
        end = match.start()
        left = whole_characters(text[max(0, end - _CONTEXT_BYTES) : end])
        right = whole_characters(text[end : end + _CONTEXT_BYTES])
        together, _ = reference.encode([left + right], 1)
        # A tokenizer that puts a space before every text must not be given a second one.
        for skipped in (0, 1) if right.startswith(b" ") else (0,):
            apart, _ = reference.encode([left, right[skipped:]], 1)
            if np.array_equal(apart, together):
                return end, end + skipped
    return None
