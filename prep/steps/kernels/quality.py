"""Counts the words and lines that the quality rules of Gopher and of FineWeb ask about."""

from functools import cache

import numpy as np

from prep.core.ragged import Mask, Texts
from prep.steps.kernels.characters import (
    CONTENT,
    LETTER,
    TERMINAL,
    char_after,
    char_before,
    count_byte,
    count_chars,
    ends_with,
    find_byte,
    has_at,
    holds,
    literal,
    stripped,
)
from prep.steps.kernels.compiling import Kernel, Offsets, Record, Records, Text, compiled, inlined
from prep.steps.kernels.hashing import (
    NEWLINE,
    Hashes,
    clear,
    find_newline,
    hash_words,
    is_repeat,
    new_table,
    read_line,
)
from prep.steps.kernels.words import WordBuffer, new_word_buffer, read_words

# Gopher.

_OF_WORDS = ("words", "content_words", "content_chars", "alphabetic_words", "stop_words")
_OF_LINES = ("lines", "bullet_lines", "ellipsis_lines")
_GOPHER_COUNTS = np.dtype(
    [(name, np.int64) for name in (*_OF_WORDS, *_OF_LINES, "hashes", "ellipses")]
)

_HASH = ord("#")
_BULLETS = tuple(map(ord, "•-"))
_PERIODS, _ELLIPSIS = literal("..."), literal("…")
_GOPHER_WORDS_AT_ONCE = 64


@compiled
def _count_words(words: Records, counts: Record) -> None:
    counts.words += len(words)
    for word in words:
        has_content = word.kind & CONTENT != 0
        counts.content_words += has_content
        counts.content_chars += has_content * word.chars
        counts.alphabetic_words += word.kind & LETTER != 0


@compiled
def _count_new_stop_words(words: Records, stop_words: Hashes, met: Mask) -> int:
    count = 0
    for word in words:
        for number in range(len(stop_words)):
            if stop_words[number] == word.hash and not met[number]:
                met[number] = True
                count += 1
    return count


@inlined
def _occurrences(text: Text, wanted: Text) -> int:
    """Like `str.count`, for a short `literal` that most texts lack."""
    count, position = 0, 0 if holds(text, wanted) else len(text)
    while position < len(text):
        position = find_byte(text, position, wanted[0])
        found = has_at(text, position, wanted)
        count += found
        position += len(wanted) if found else 1
    return count


@compiled
def _count_bullets_and_ellipses(text: Text, counts: Record) -> None:
    position = 0
    while position < len(text):
        line, position = read_line(text, position)
        line = line[stripped(line)]
        counts.lines += 1
        counts.bullet_lines += char_after(line, 0, len(line))[0] in _BULLETS
        counts.ellipsis_lines += ends_with(line, _PERIODS) or ends_with(line, _ELLIPSIS)


@Kernel
def _count_gopher(
    values: Text,
    offsets: Offsets,
    buffer: WordBuffer,
    stop_words: Hashes,
    enough_stop_words: int,
    met: Mask,
    all_counts: Records,
) -> None:
    for row in range(len(all_counts)):
        text, counts = values[offsets[row] : offsets[row + 1]], all_counts[row]
        for number in range(len(met)):
            met[number] = False
        position = 0
        while position < len(text):
            words, position = read_words(text, position, buffer)
            _count_words(words, counts)
            if counts.stop_words < enough_stop_words:
                counts.stop_words += _count_new_stop_words(words, stop_words, met)
        counts.hashes = count_byte(text, _HASH)
        counts.ellipses = _occurrences(text, _PERIODS) + _occurrences(text, _ELLIPSIS)
        _count_bullets_and_ellipses(text, counts)


@cache
def _hashes_of(stop_words: tuple[str, ...]) -> Hashes:
    return hash_words(set(stop_words))


def gopher_counts(texts: Texts, stop_words: tuple[str, ...], enough_stop_words: int) -> Records:
    """The counts by text. Different stop words are counted only until there are enough."""
    counts, hashes = np.zeros(len(texts), _GOPHER_COUNTS), _hashes_of(stop_words)
    met = np.empty(len(hashes), np.bool_)
    _count_gopher(
        texts, new_word_buffer(_GOPHER_WORDS_AT_ONCE), hashes, enough_stop_words, met, counts
    )
    return counts


# FineWeb.

_SHAPES = ("lines", "punctuated_lines", "short_lines", "repeated_chars")
_FINEWEB_COUNTS = np.dtype([(name, np.int64) for name in (*_SHAPES, "chars", "newlines", "words")])
_FINEWEB_WORDS_AT_ONCE = 16


@compiled
def _count_line_shapes(text: Text, short_line_chars: int, table: Records, counts: Record) -> None:
    """Blank lines do not count, and the others are taken with the spaces around them."""
    start = 0
    while start < len(text):
        line = text[start : find_newline(text, start)]
        start += len(line) + 1
        if len(line[stripped(line)]):
            chars = count_chars(line)
            counts.lines += 1
            counts.punctuated_lines += char_before(line, 0, len(line))[1] & TERMINAL != 0
            counts.short_lines += chars <= short_line_chars
            counts.repeated_chars += chars * is_repeat(line, table)


@Kernel
def _count_fineweb(
    values: Text,
    offsets: Offsets,
    short_line_chars: int,
    newlines_per_word: float,
    buffer: WordBuffer,
    table: Records,
    all_counts: Records,
) -> None:
    for row in range(len(all_counts)):
        text, counts = values[offsets[row] : offsets[row + 1]], all_counts[row]
        counts.newlines = count_byte(text, NEWLINE)
        counts.chars = count_chars(text) - counts.newlines
        _count_line_shapes(text, short_line_chars, table[clear(table, counts.newlines + 1)], counts)
        position = 0
        while position < len(text):
            words, position = read_words(text, position, buffer)
            counts.words += len(words)
            if counts.newlines / counts.words <= newlines_per_word:
                break


def fineweb_counts(texts: Texts, short_line_chars: int, newlines_per_word: float) -> Records:
    """The counts by text. Words are counted only until there are enough for the newlines."""
    counts = np.zeros(len(texts), _FINEWEB_COUNTS)
    buffer, table = (
        new_word_buffer(_FINEWEB_WORDS_AT_ONCE),
        new_table(texts.lengths.max(initial=0) + 1),
    )
    _count_fineweb(texts, short_line_chars, float(newlines_per_word), buffer, table, counts)
    return counts
