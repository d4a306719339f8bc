"""Finds the long lines of a text, and hashes what each of them says. Caches hold these hashes.

A line says its normalized words, as ngrams.py defines them, and the operators between those words.
So case, accents, spacing and a bullet make no difference, while `a + b` is not `a * b`.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Texts
from prep.dataset.index import LINE
from prep.steps.kernels.characters import byte_at, find_byte, read_char
from prep.steps.kernels.compiling import Kernel, Offsets, Records, Text, compiled, inlined
from prep.steps.kernels.hashing import NEWLINE, Hash, Hashes
from prep.steps.kernels.ngrams import (
    BREAK,
    MAX_FOLDED,
    SEED,
    WORDS_AT_ONCE,
    Folding,
    add_to_word,
    fold,
    folding,
    mix,
    scramble,
)

MIN_WORDS = 13
# A script without spaces has each letter as a word. That is near the truth for Han, but kana, Thai
# and the like spell sounds, so their letters count half.
_FIRST_HAN = 0x3400

_OPERATORS = "+*/^%=<>\xb1\xd7\xf7" + "".join(map(chr, range(0x2200, 0x2300)))
_MINUS, _ZERO, _NINE = map(ord, "-09")
_SPECIAL = -1
_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)

Flags = NDArray[np.bool_]


class LineReader(NamedTuple):
    folding: Folding
    operators: Flags  # By code point. The last stands for all that follow.
    plain: NDArray[np.int32]  # By byte: the code of ASCII that is no operator, and else `_SPECIAL`.
    words: Hashes  # Scratch.


@cache
def _tables() -> tuple[Folding, Flags, NDArray[np.int32]]:
    operators, plain = (
        np.zeros(ord(max(_OPERATORS)) + 2, np.bool_),
        np.full(256, _SPECIAL, np.int32),
    )
    operators[[*map(ord, _OPERATORS)]] = True
    plain[:128] = np.where(operators[:128], _SPECIAL, folding().ascii)
    plain[_MINUS] = _SPECIAL
    return folding(), operators, plain


@inlined
def _is_operator(character: int, line: Text, following: int, reader: LineReader) -> bool:
    if character == _MINUS:  # Only before a digit, since it is also the hyphen.
        return following < len(line) and _ZERO <= byte_at(line, following) <= _NINE
    return bool(reader.operators[np.uint64(min(character, len(reader.operators) - 1))])


@compiled
def _hash_line(line: Text, reader: LineReader) -> tuple[Hash, Hash, int]:
    """Its hash in two halves, since 64 bits would collide in a large corpus, and its half words."""
    words, word, position = reader.words, SEED, 0
    first, second, count, done, halves = SEED, SEED, 0, 0, 0
    # Operators are added up with their places, and count only once a word has followed them.
    signs, pending, pending_at = np.uint64(0), np.uint64(0), 0
    while position < len(line):
        while position < len(line) and count < WORDS_AT_ONCE:
            code = reader.plain[np.uint64(byte_at(line, position))]
            if code != _SPECIAL:
                word, count = add_to_word(code, word, words, count)
                position += 1
                continue
            character, _, position = read_char(line, position)
            for code in reader.folding.codes[fold(character, reader.folding)]:
                if code < 0:
                    word, count = add_to_word(BREAK, word, words, count)
                    halves += code > -_FIRST_HAN
                    word, code = mix(word, -code), BREAK
                word, count = add_to_word(code, word, words, count)
            if _is_operator(character, line, position, reader) and done + count:
                if pending_at != done + count:
                    signs, pending, pending_at = signs + pending, np.uint64(0), done + count
                pending = scramble(mix(mix(pending, character), pending_at))
        if position == len(line):
            count = add_to_word(BREAK, word, words, count)[1]
        for each in words[:count]:
            first, second = scramble(first ^ each), scramble(second * _MULTIPLIER + each)
        count, done = 0, done + count
    signs += pending if pending_at < done else np.uint64(0)
    return first ^ signs, second + signs, 2 * done - halves


@Kernel
def _list_lines(
    values: Text, offsets: Offsets, reader: LineReader, lines: Records, count: Offsets
) -> None:
    for document in range(len(offsets) - 1):
        text, start = values[offsets[document] : offsets[document + 1]], 0
        while start < len(text):
            end = min(find_byte(text, start, NEWLINE) + 1, len(text))
            if end - start >= MIN_WORDS:
                first, second, length = _hash_line(text[start:end], reader)
                if length >= 2 * MIN_WORDS:
                    line = lines[count[0]]
                    line.hash[0], line.hash[1] = first, second
                    line.document, line.start, line.end = document, start, end
                    count[0] += 1
            start = end


def long_lines(texts: Texts) -> Records:
    """A `LINE` for each line of `MIN_WORDS` or more, in order."""
    lines, count = np.empty(len(texts.values) // MIN_WORDS, LINE), np.zeros(1, np.int64)
    words = np.empty(WORDS_AT_ONCE + 2 * MAX_FOLDED + 1, np.uint64)
    _list_lines(texts, LineReader(*_tables(), words), lines, count)
    return lines[: count[0]].copy()


def compile_kernel() -> None:
    long_lines(Texts.of([]))
