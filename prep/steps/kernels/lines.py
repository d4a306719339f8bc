"""Finds the long lines of a text, and hashes what each of them says. Caches hold these hashes.

A line says its normalized words, as ngrams.py defines them, and the operators between those words.
So case, accents, spacing and a bullet make no difference, while `a + b` is not `a * b`.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Texts
from prep.dataset.index import LINE
from prep.steps.kernels.characters import byte_at, find_byte, read_char
from prep.steps.kernels.compiling import Kernel, Offsets, Records, Text, compiled, inlined
from prep.steps.kernels.hashing import NEWLINE, Hash
from prep.steps.kernels.ngrams import BREAK, SEED, Folding, fold, folding, mix, scramble

MIN_WORDS = 13
# A script without spaces has each letter as a word. That is near the truth for Han, but kana, Thai
# and the like spell sounds, so their letters count half.
_WORD, _HALF_WORD = 2, 1
_FIRST_HAN = 0x3400

_OPERATORS = "+*/^%=<>\xb1\xd7\xf7" + "".join(map(chr, range(0x2200, 0x2300)))
_MINUS, _ZERO, _NINE = map(ord, "-09")
_OTHER_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)

Flags = NDArray[np.bool_]


@cache
def _operators() -> Flags:
    """By code point. The last stands for all that follow."""
    flags = np.zeros(ord(max(_OPERATORS)) + 2, np.bool_)
    flags[[*map(ord, _OPERATORS)]] = True
    return flags


@inlined
def _is_minus_sign(line: Text, position: int) -> bool:
    """A hyphen is an operator only before a digit."""
    return position + 1 < len(line) and _ZERO <= byte_at(line, position + 1) <= _NINE


@inlined
def _mix_both(first: Hash, second: Hash, code: int) -> tuple[Hash, Hash]:
    """128 bits in two halves, since a corpus may have so many lines that 64 would collide."""
    second = (second + np.uint64(code)) * _OTHER_MULTIPLIER
    return mix(first, code), second ^ second >> np.uint64(29)


@compiled
def _hash_line(line: Text, table: Folding, operators: Flags) -> tuple[Hash, Hash, int]:
    """Its hash, and its length in half words."""
    first, second, length, position = SEED, SEED, 0, 0
    in_word, signs = False, 0  # `signs` stands for the operators since the last word.
    while position < len(line):
        character = byte_at(line, position)
        if character < 0x80:
            start, stop, following = character, character + 1, position + 1
        else:
            character, _, following = read_char(line, position)
            folded = fold(character, table)
            start, stop = folded.start, folded.stop
        for place in range(start, stop):
            code = table.codes[np.uint64(place)]
            if code == BREAK:
                in_word = False
                is_operator = operators[np.uint64(min(character, len(operators) - 1))]
                if length and (
                    is_operator or (character == _MINUS and _is_minus_sign(line, position))
                ):
                    signs = int(np.int64(mix(np.uint64(signs), character)))
                continue
            starts_word = (not in_word) | (code < 0)
            length += starts_word * (_HALF_WORD if -_FIRST_HAN < code < 0 else _WORD)
            first, second = _mix_both(first, second, 2 * code + starts_word + signs)
            in_word, signs = code > 0, 0
        position = following
    return scramble(first), scramble(second), length


@Kernel
def _list_lines(
    values: Text, offsets: Offsets, table: Folding, operators: Flags, lines: Records, count: Offsets
) -> None:
    for document in range(len(offsets) - 1):
        text, start = values[offsets[document] : offsets[document + 1]], 0
        while start < len(text):
            end = min(find_byte(text, start, NEWLINE) + 1, len(text))
            if end - start >= MIN_WORDS:
                first, second, length = _hash_line(text[start:end], table, operators)
                if length >= MIN_WORDS * _WORD:
                    line = lines[count[0]]
                    line.hash[0], line.hash[1] = first, second
                    line.document, line.start, line.end = document, start, end
                    count[0] += 1
            start = end


def long_lines(texts: Texts) -> Records:
    """A `LINE` for each line of `MIN_WORDS` or more, in order."""
    lines, count = np.empty(len(texts.values) // MIN_WORDS, LINE), np.zeros(1, np.int64)
    _list_lines(texts, folding(), _operators(), lines, count)
    return lines[: count[0]].copy()


def compile_kernel() -> None:
    long_lines(Texts.of([]))
