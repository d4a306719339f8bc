"""A faster `Decoder`, for a build that decodes all of its text twice and loads numba anyway."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numba.core.unsafe.bytes import memcpy_region
from numpy.typing import NDArray

from prep.core.ragged import Ragged, Texts
from prep.dataset.spelling import Spellings
from prep.dataset.text import Decoder
from prep.steps.kernels.compiling import Kernel, Offsets, Text, inlined

_BLOCK = 16  # Bytes that are copied at once. Both buffers have this many to spare.

Ids = NDArray[np.uint32]


class Vocabulary(NamedTuple):
    """The last entry is empty, and stands for any id that it lacks."""

    values: Text
    offsets: NDArray[np.uint32]


@inlined
def _span(token: int, vocabulary: Vocabulary) -> tuple[int, int]:
    """Where its bytes start, and how many they are."""
    entry = np.uint64(min(token, len(vocabulary.offsets) - 2))
    start, end = vocabulary.offsets[entry], vocabulary.offsets[entry + np.uint64(1)]
    return int(np.int64(start)), int(np.int64(end)) - int(np.int64(start))


@Kernel
def _measure(ids: Ids, rows: Offsets, vocabulary: Vocabulary, offsets: Offsets) -> None:
    size = 0
    for row in range(len(rows) - 1):
        for token in ids[rows[row] : rows[row + 1]]:
            size += _span(token, vocabulary)[1]
        offsets[row + 1] = size


@Kernel
def _spell(ids: Ids, _: Offsets, vocabulary: Vocabulary, text: Text) -> None:
    """In whole blocks, so most tokens take one round. The next token overwrites what spills."""
    size, target, source = 0, text.ctypes.data, vocabulary.values.ctypes.data
    for token in ids:
        (start, length), done = _span(token, vocabulary), 0
        while done < length:
            memcpy_region(target, size + done, source, start + done, _BLOCK, 1)
            done += _BLOCK
        size += length


@lru_cache(maxsize=2)
def _vocabulary(definition: bytes, size: int) -> Vocabulary:
    each = Ragged(np.arange(size + 1), np.arange(size + 2))
    tokens = Spellings(definition, size).spell(each)
    values = np.append(tokens.values, np.zeros(_BLOCK, np.uint8))
    return Vocabulary(values, tokens.offsets.astype(np.uint32))


@dataclass(frozen=True)
class CompiledDecoder(Decoder):
    def spell(self, ids: Ragged) -> Texts:
        vocabulary = _vocabulary(self.definition, self.info.vocab_size)
        rows, offsets = Texts(ids.values.astype(np.uint32), ids.offsets), np.zeros_like(ids.offsets)
        _measure(rows, vocabulary, offsets)
        text = np.empty(offsets[-1] + _BLOCK, np.uint8)
        _spell(rows, vocabulary, text)
        return Texts(text[:-_BLOCK], offsets)


def compiled_decoder(decoder: Decoder) -> CompiledDecoder:
    """This also compiles, so that a driver's workers need not."""
    fast = CompiledDecoder(decoder.info, decoder.dtype, decoder.definition)
    fast.spell(Texts.of([]))
    return fast
