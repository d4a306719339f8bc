"""Reading UTF-8, and the part that each character plays in the rules."""

import re
import string
from pathlib import Path

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from prep.steps.kernels.compiling import Text, compiled, inlined

# A character's kind is a set of these flags.
SPACE = 1 << 0
LINE_BREAK = 1 << 1
LETTER = 1 << 2
LOWER = 1 << 3  # A letter without case, or a combining mark, is both lower and upper.
UPPER = 1 << 4
DIGIT = 1 << 5  # 0 to 9.
DECIMAL = 1 << 6  # A digit of any script.
TERMINAL = 1 << 7  # Ends a sentence.
QUOTE = 1 << 8
CURRENCY = 1 << 9
PICTOGRAPH = 1 << 10
LEADING = 1 << 11  # A word of its own at the start of a word.
TRAILING = 1 << 12  # A word of its own at the end of a word.
BEFORE_PERIOD = 1 << 13  # A period after it is no part of the word.
# A word's kind is the union of its characters', so "all are" has to be asked as "none is not".
NOT_ALPHANUMERIC = 1 << 14
NOT_PUNCTUATION = 1 << 15  # By Unicode's categories.
CONTENT = 1 << 16  # By Gopher's rule: a word with none of these is not counted.

_LINE_BREAKS = "\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029"
CASED = LOWER | UPPER
_DETACHED = LEADING | TRAILING | BEFORE_PERIOD
_ORDINARY = NOT_PUNCTUATION | CONTENT
ASCII_LETTER = _ORDINARY | LETTER | CASED  # For a word of them, whatever their case.
_KINDS_BY_CLASS = {
    "l": _ORDINARY | LETTER | LOWER | BEFORE_PERIOD,
    "u": _ORDINARY | LETTER | UPPER,
    "o": _ORDINARY | LETTER | CASED | BEFORE_PERIOD,
    "m": _ORDINARY | CASED | BEFORE_PERIOD,
    "n": _ORDINARY | DECIMAL,
    "y": _ORDINARY | CURRENCY | LEADING,
    "s": _ORDINARY | PICTOGRAPH | LEADING | TRAILING,
    "q": _DETACHED | QUOTE,
    "t": _DETACHED | TERMINAL,
    "p": _DETACHED,
    "h": 0,
    "x": _ORDINARY,
}


def _all_kinds() -> NDArray[np.int64]:
    """By code point. The last one stands for all that follow."""
    table = Path(__file__).with_name("unicode_classes.txt").read_text()
    runs = re.findall(r"([0-9A-F]+)([a-z])", re.sub(r"#.*", "", table))
    starts = [int(start, 16) for start, _ in runs]
    kinds = np.array([_KINDS_BY_CLASS[name] for _, name in runs], np.int64)
    kinds = kinds.repeat(np.diff(starts, append=starts[-1] + 1))

    def change(characters: str, add: int = 0, remove: int = 0) -> None:
        codes = list(map(ord, characters))
        kinds[codes] = kinds[codes] & ~remove | add

    def between(first: int, last: int) -> str:
        return "".join(map(chr, range(first, last + 1)))

    change(_LINE_BREAKS, add=SPACE | LINE_BREAK)
    change("\t\x1f \xa0\u1680\u202f\u205f\u3000" + between(0x2000, 0x200A), add=SPACE)
    change(between(0, 0x1F) + between(0x7F, 0x9F) + string.punctuation + "´", remove=CONTENT)
    change(string.digits, add=DIGIT | BEFORE_PERIOD)
    kinds[kinds & (CASED | DIGIT) == 0] |= NOT_ALPHANUMERIC
    change("()[]{}", remove=QUOTE)
    change("'\"`´", add=_DETACHED | QUOTE)
    change("<>_", add=_DETACHED)
    change("./\\@%", remove=_DETACHED)
    change("%=–—", add=LEADING)
    change("–—", add=TRAILING)
    change("%+-|²", add=BEFORE_PERIOD)
    # Bullets, daggers and primes stick to a word, and count as one when they stand alone.
    change("•‣⁃†‡‰′″※¶・", add=CONTENT, remove=_DETACHED)
    change("·§‘¿¡", add=CONTENT)  # datatrove counts these as words too.
    return kinds


# numba builds these into the machine code, so the large one has just a byte for each code point.
KINDS = _all_kinds()
_ASCII_KINDS = KINDS[:128].copy()
_DISTINCT_KINDS = np.unique(KINDS)
_KIND_NUMBERS = np.searchsorted(_DISTINCT_KINDS, KINDS).astype(np.uint8)


@inlined
def byte_at(text: Text, position: int) -> int:
    """`text[position]`, without the test for a negative index that numba would add."""
    return int(np.int64(text[np.uint64(position)]))


@inlined
def is_continuation(byte: int) -> bool:
    return byte & 0xC0 == 0x80


@inlined
def read_char(text: Text, position: int) -> tuple[int, int, int]:
    """The code point that starts here, its kind, and where the next one starts."""
    byte = byte_at(text, position)
    if byte < 0x80:
        return byte, _ASCII_KINDS[byte], position + 1
    return _read_long_char(text, position)


@inlined
def _read_long_char(text: Text, position: int) -> tuple[int, int, int]:
    first = byte_at(text, position)
    size = 2 if first < 0xE0 else 3 if first < 0xF0 else 4
    code = (first & 0x7F >> size) << 6 | byte_at(text, position + 1) & 0x3F
    if size > 2:
        code = code << 6 | byte_at(text, position + 2) & 0x3F
    if size > 3:
        code = code << 6 | byte_at(text, position + 3) & 0x3F
    kind = _DISTINCT_KINDS[_KIND_NUMBERS[min(code, len(_KIND_NUMBERS) - 1)]]
    return code, kind, position + size


@inlined
def char_after(text: Text, position: int, end: int) -> tuple[int, int, int]:
    """Like `read_char`. At `end` there is no character: its code is -1, and it has no flags."""
    if position >= end:
        return -1, 0, position
    return read_char(text, position)


@inlined
def char_before(text: Text, start: int, position: int) -> tuple[int, int, int]:
    """The code point that ends here, its kind, and where it starts. There is none at `start`."""
    if position <= start:
        return -1, 0, position
    position -= 1
    while is_continuation(byte_at(text, position)):
        position -= 1
    code, kind, _ = read_char(text, position)
    return code, kind, position


@compiled
def count_chars(text: Text) -> int:
    count = 0
    for position in range(len(text)):
        count += not is_continuation(text[position])
    return count


@compiled
def count_byte(text: Text, byte: int) -> int:
    count = 0
    for position in range(len(text)):
        count += text[position] == byte
    return count


@inlined
def holds(text: Text, wanted: Text) -> bool:
    """For a short `literal`. With no early exit, many positions are compared at once."""
    found = False
    for position in range(len(text) - len(wanted) + 1):
        matches = True
        for offset in range(len(wanted)):
            matches &= byte_at(text, position + offset) == wanted[offset]
        found |= matches
    return found


@inlined
def stripped(text: Text) -> slice:
    """The part of the text between the spaces at its ends."""
    start, end = 0, len(text)
    while char_after(text, start, end)[1] & SPACE:
        start = char_after(text, start, end)[2]
    while char_before(text, start, end)[1] & SPACE:
        end = char_before(text, start, end)[2]
    return slice(start, end)


@inlined
def has_at(text: Text, position: int, wanted: Text) -> bool:
    if position < 0 or position + len(wanted) > len(text):
        return False
    matched = 0
    while matched < len(wanted) and text[position + matched] == wanted[matched]:
        matched += 1
    return matched == len(wanted)


@inlined
def ends_with(text: Text, wanted: Text) -> bool:
    return has_at(text, len(text) - len(wanted), wanted)


def literal(text: str) -> Text:
    """A constant that kernels can compare text with."""
    return np.frombuffer(text.encode(), np.uint8)


# Eight bytes at once, held in one integer with the first byte lowest. A loop over a word's bytes
# ends where the CPU does not expect it to, which costs more than the bytes do. A test here has no
# branch: it flags bytes, by setting their highest bit.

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
