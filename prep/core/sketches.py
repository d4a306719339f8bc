"""A document's sketch, from which its similarity to another is estimated.

Each n-gram falls into one of 256 bins, and a bin keeps four bits of its least hash, or 0 if it is
empty (one permutation hashing: Li, Owen and Zhang, 2012). Two texts agree in a bin as often as
their Jaccard similarity says. Near 0.8 the estimate has a standard deviation of at most 0.03.

A row of the `SKETCH` column is the document's band hashes, and then these 64-bit words.
"""

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Mask

BINS = 256
VALUES = 15  # That a full bin can have.
BIN_WORDS = BINS // 16
# The places after the bins. The first three are hashes.
NGRAMS, OPERATORS, INSTRUCTIONS, THRESHOLD = range(BIN_WORDS, BIN_WORDS + 4)
WORDS = THRESHOLD + 1
SCALE = 1000  # A similarity is stored in thousandths.

Sketches = NDArray[np.uint64]

_LOWEST_BITS = np.uint64(0x1111111111111111)


def similarity(ones: Sketches, others: Sketches) -> NDArray[np.uint64]:
    """Of the sketches row by row, in thousandths."""
    ones, others = ones[..., :BIN_WORDS], others[..., :BIN_WORDS]
    in_one, in_other = _full(ones), _full(others)
    both, either = _count(in_one & in_other), _count(in_one | in_other)
    unequal = _count(in_one & in_other & _full(ones ^ others))
    # Of the bins that hold different n-grams, one in `VALUES` looks equal.
    shared = np.maximum(both - unequal * VALUES / (VALUES - 1), 0)
    return np.asarray(np.rint(SCALE * shared / either), np.uint64)


def are_told_apart(ones: Sketches, others: Sketches) -> Mask:
    """However similar: by their system prompts, or by the operators between the same words."""
    differ = ones[:, NGRAMS:] != others[:, NGRAMS:]
    words, operators, instructions = differ.T[: THRESHOLD - NGRAMS]
    return np.asarray(instructions | (operators & ~words))


def _full(words: Sketches) -> Sketches:
    """A bit for each bin that is not 0."""
    words = words | words >> np.uint64(2)
    return (words | words >> np.uint64(1)) & _LOWEST_BITS


def _count(bits: Sketches) -> NDArray[np.int64]:
    return np.asarray(np.bitwise_count(bits).sum(axis=-1, dtype=np.int64))
