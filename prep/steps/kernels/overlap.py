"""Finds the texts that share an n-gram with any of some groups of texts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Ragged, Texts
from prep.steps.kernels.compiling import Kernel, Offsets, Text, compiled, inlined
from prep.steps.kernels.hashing import Hashes
from prep.steps.kernels.ngrams import NgramReader, new_ngram_reader, read_ngrams

_NGRAMS_PER_BLOCK = 4  # At most. The filter then passes about one in a hundred of the others.
_ONE, _LAST_BIT = np.uint64(1), np.uint64(63)

_Hashed = Any  # One hash from a kernel, or an array of them from Python.


class NgramIndex(NamedTuple):
    n: int
    ngrams: Hashes  # Sorted.
    groups: NDArray[np.int32]  # For each n-gram, the first group that has it, counting from 1.
    # A Bloom filter in blocks of 64 bits. One look at it spares nearly every search of `ngrams`.
    blocks: NDArray[np.uint64]


@inlined
def _block(ngram: _Hashed, blocks: NDArray[np.uint64]) -> _Hashed:
    return ngram >> np.uint64(12) & np.uint64(len(blocks) - 1)


@inlined
def _bits(ngram: _Hashed) -> _Hashed:
    return _ONE << (ngram & _LAST_BIT) | _ONE << (ngram >> np.uint64(6) & _LAST_BIT)


@Kernel
def _list_ngrams(
    values: Text, offsets: Offsets, reader: NgramReader, found: Hashes, ends: Offsets
) -> None:
    count = 0
    for row in range(len(offsets) - 1):
        text, position = values[offsets[row] : offsets[row + 1]], 0
        while position < len(text):
            ngrams, position = read_ngrams(text, position, reader)
            for ngram in ngrams:
                found[count] = ngram
                count += 1
        ends[row + 1] = count


def list_ngrams(texts: Texts, n: int) -> Ragged:
    """A row of hashes for each text."""
    found = np.empty(len(texts.values), np.uint64)  # No text has more words than bytes.
    ends = np.zeros(len(texts) + 1, np.int64)
    _list_ngrams(texts, new_ngram_reader(n), found, ends)
    return Ragged(found[: ends[-1]].copy(), ends)


def new_index(n: int, groups: Sequence[Hashes]) -> NgramIndex:
    ngrams, firsts = np.unique(np.concatenate(groups), return_index=True)
    numbers = np.arange(1, len(groups) + 1, dtype=np.int32).repeat(list(map(len, groups)))
    blocks = np.zeros(1 << (len(ngrams) // _NGRAMS_PER_BLOCK).bit_length(), np.uint64)
    np.bitwise_or.at(blocks, _block(ngrams, blocks), _bits(ngrams))
    return NgramIndex(n, ngrams, numbers[firsts], blocks)


@compiled
def _first_match(text: Text, reader: NgramReader, index: NgramIndex) -> int:
    position = 0
    while position < len(text):
        ngrams, position = read_ngrams(text, position, reader)
        for ngram in ngrams:
            if index.blocks[_block(ngram, index.blocks)] & _bits(ngram) == _bits(ngram):
                place = np.searchsorted(index.ngrams, ngram)
                if place < len(index.ngrams) and index.ngrams[place] == ngram:
                    return int(index.groups[place])
    return 0


@Kernel
def _match(
    values: Text, offsets: Offsets, reader: NgramReader, index: NgramIndex, groups: Offsets
) -> None:
    for row in range(len(groups)):
        groups[row] = _first_match(values[offsets[row] : offsets[row + 1]], reader, index)


def match(texts: Texts, index: NgramIndex) -> NDArray[np.int64]:
    """For each text, the group of the first n-gram that it shares, or 0."""
    groups = np.empty(len(texts), np.int64)
    _match(texts, new_ngram_reader(index.n), index, groups)
    return groups
