"""Looks at eight bytes at once, held in one integer with the first byte lowest.

A loop over a word's bytes ends where the CPU does not expect it to, which costs more than the
bytes do. A test here has no branch: it flags bytes, by setting their highest bit.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from prep.steps.kernels.characters import byte_at
from prep.steps.kernels.compiling import Text, inlined

Block = np.uint64

BLOCK = 8
_ONES = np.uint64(0x0101010101010101)
_FLAGS, _LOW_BITS, _CASE_BITS = _ONES * 0x80, _ONES * 0x7F, _ONES * 0x20
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(BLOCK + 1)], np.uint64)


@inlined
def block_at(text: Text, position: int) -> Block:
    """The bytes from here on, with zeros after the end of the text."""
    block = np.uint64(0)
    if position + BLOCK <= len(text):
        for offset in range(BLOCK):  # The compiler makes one load of this.
            block |= np.uint64(byte_at(text, position + offset) << 8 * offset)
    else:
        for offset in range(len(text) - position):
            block |= np.uint64(byte_at(text, position + offset) << 8 * offset)
    return block


@inlined
def first_bytes(block: Block, count: int) -> Block:
    """With zeros in place of the other bytes. `count` may be below 0 or above 8."""
    return np.uint64(block & _FIRST_BYTES[np.uint64(min(max(count, 0), BLOCK))])


@inlined
def flag_below(block: Block, limit: int) -> Block:
    """For a limit of up to 128. The sum sets the high bit of each byte that reaches the limit."""
    return ~((block & _LOW_BITS) + _ONES * np.uint64(0x80 - limit) | block) & _FLAGS


@inlined
def flag_equal(block: Block, byte: int) -> Block:
    return flag_below(block ^ _ONES * np.uint64(byte), 1)


@inlined
def flag_all_but_ascii_letters(block: Block) -> Block:
    lower = block | _CASE_BITS
    return flag_below(lower, ord("a")) | flag_below(lower, ord("z") + 1) ^ _FLAGS


@inlined
def bytes_before(flags: Block) -> int:
    """How many bytes precede the first that is flagged, or 8 if none is."""
    return int(np.int64(trailing_zeros(flags)) >> 3)


@inlined
def find_byte(text: Text, position: int, byte: int) -> int:
    """The first from here on, or the end of the text. The byte must not be zero."""
    while position < len(text):
        flags = flag_equal(block_at(text, position), byte)
        if flags != 0:
            return position + bytes_before(flags)
        position += BLOCK
    return len(text)
