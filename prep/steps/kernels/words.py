"""Reads a text's words into a buffer, some at a time."""

from typing import NamedTuple

import numpy as np

from prep.steps.kernels.characters import (
    ASCII_LETTER,
    BLOCK,
    NOT_ALPHANUMERIC,
    SPACE,
    block_at,
    bytes_before,
    flag_all_but_ascii_letters,
    read_char,
)
from prep.steps.kernels.compiling import Offsets, Record, Records, Text, compiled, inlined
from prep.steps.kernels.hashing import hash_text
from prep.steps.kernels.word_rules import comes_off, cut, is_plain, joins, opens

# A run of more bytes than this, with no space, is not cut. That bounds what one adds to a buffer.
MAX_RUN = 1 << 16
_MOST_IN_SIMPLE_RUN = 16

_WORD = np.dtype([("hash", np.uint64), ("chars", np.int32), ("kind", np.int32)], align=True)


class WordBuffer(NamedTuple):
    wanted: int  # Reading stops at the first space after so many words.
    words: Records
    ends: Offsets  # Scratch, for `cut`.


def new_word_buffer(wanted: int) -> WordBuffer:
    return WordBuffer(wanted, np.empty(wanted + MAX_RUN, _WORD), np.empty(MAX_RUN, np.int64))


@compiled
def read_words(text: Text, position: int, buffer: WordBuffer) -> tuple[Records, int]:
    """The next words from here on, and where to go on reading."""
    words, count = buffer.words, 0
    while position < len(text) and count < buffer.wanted:
        start, word = position, words[np.uint64(count)]
        position = _read_word(text, start, len(text), NOT_ALPHANUMERIC, word)
        _, kind, following = _char_or_space(text, position)
        if kind & SPACE and is_plain(word):
            count, position = count + (position > start), following
            continue
        added, end = _read_simple_run(text, start, position, words[count:])
        if not added:
            end = _find_space(text, position)
            added = _read_any_run(text[start:], end - start, buffer.ends, words[count:])
        count, position = count + added, _char_or_space(text, end)[2]
    return words[:count], position


@inlined
def _read_simple_run(text: Text, start: int, position: int, words: Records) -> tuple[int, int]:
    """Most runs with punctuation are like `(well-known),` and need no `cut`, which is slow.

    The letters and digits up to `position` are in `words[0]`. Returns the count of words, which is
    0 for another sort of run, and their end.
    """
    count, piece = 0, start
    if position == start:
        position = piece = _read_mark(text, start, words[0])
        if _char_or_space(text, position)[1] & SPACE:
            return 1, position
        if not opens(text, start):
            return 0, start
        position, count = _read_word(text, piece, len(text), NOT_ALPHANUMERIC, words[1]), 1
    while position > piece and is_plain(words[count]) and count < _MOST_IN_SIMPLE_RUN:
        count += 1
        if joins(text, position):
            piece = _read_mark(text, position, words[count])
            count += 1
            position = _read_word(text, piece, len(text), NOT_ALPHANUMERIC, words[count])
            continue
        while not _char_or_space(text, position)[1] & SPACE:
            if count >= _MOST_IN_SIMPLE_RUN or not comes_off(text, piece, position):
                return 0, start
            piece, position = position, _read_mark(text, position, words[count])
            count += 1
        return count if position - start <= MAX_RUN else 0, position
    return 0, start


@inlined
def _find_space(text: Text, position: int) -> int:
    while True:
        _, kind, following = _char_or_space(text, position)
        if kind & SPACE:
            return position
        position = following


@inlined
def _read_mark(text: Text, start: int, word: Record) -> int:
    _, kind, end = read_char(text, start)
    word.hash, word.chars, word.kind = hash_text(text, start, end), 1, kind
    return end


@inlined
def _char_or_space(text: Text, position: int) -> tuple[int, int, int]:
    return read_char(text, position) if position < len(text) else (ord(" "), SPACE, position)


@inlined
def _read_word(text: Text, start: int, end: int, stop: int, word: Record) -> int:
    """Describe the text up to `end` or the flag `stop`, and return where that is."""
    chars = min(_ascii_letters(text, start), end - start)
    position, kinds = start + chars, ASCII_LETTER if chars else 0
    while position < end:
        _, kind, following = read_char(text, position)
        if kind & stop:
            break
        position, chars, kinds = following, chars + 1, kinds | kind
    word.hash, word.chars, word.kind = hash_text(text, start, position), chars, kinds
    return position


@inlined
def _ascii_letters(text: Text, start: int) -> int:
    """How many in a row start here, up to 16."""
    first = bytes_before(flag_all_but_ascii_letters(block_at(text, start)))
    second = bytes_before(flag_all_but_ascii_letters(block_at(text, start + BLOCK)))
    return first + second * (first == BLOCK)


@compiled
def _read_any_run(text: Text, size: int, ends: Offsets, words: Records) -> int:
    ends[0] = size
    count = cut(text[:size], ends) if size <= MAX_RUN else 1
    start = 0
    for number in range(count):
        start = _read_word(text, start, ends[number], SPACE, words[number])
    return count
