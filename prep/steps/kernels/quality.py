"""Counts what Gopher's quality rules ask about."""

import numpy as np

from prep.core.ragged import Mask, Texts
from prep.steps.kernels.blocks import find_byte
from prep.steps.kernels.characters import (
    CONTENT,
    LETTER,
    char_after,
    count_byte,
    ends_with,
    has_at,
    holds,
    literal,
    stripped,
)
from prep.steps.kernels.compiling import Kernel, Offsets, Record, Records, Text, compiled, inlined
from prep.steps.kernels.hashing import Hashes, hash_words
from prep.steps.kernels.lines import read_line
from prep.steps.kernels.words import WordBuffer, new_word_buffer, read_words

_OF_WORDS = ("words", "content_words", "content_chars", "alphabetic_words", "stop_words")
_OF_LINES = ("lines", "bullet_lines", "ellipsis_lines")
_COUNTS = np.dtype([(name, np.int64) for name in (*_OF_WORDS, *_OF_LINES, "hashes", "ellipses")])

_HASH = ord("#")
_BULLETS = tuple(map(ord, "•-"))
_PERIODS, _ELLIPSIS = literal("..."), literal("…")
_WORDS_AT_ONCE = 64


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
def _count_lines(text: Text, counts: Record) -> None:
    position = 0
    while position < len(text):
        line, position = read_line(text, position)
        line = line[stripped(line)]
        counts.lines += 1
        counts.bullet_lines += char_after(line, 0, len(line))[0] in _BULLETS
        counts.ellipsis_lines += ends_with(line, _PERIODS) or ends_with(line, _ELLIPSIS)


@Kernel
def _count(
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
        _count_lines(text, counts)


def count(texts: Texts, stop_words: tuple[str, ...], enough_stop_words: int) -> Records:
    """The counts by text. Different stop words are counted only until there are enough."""
    counts, hashes = np.zeros(len(texts), _COUNTS), hash_words(set(stop_words))
    met = np.empty(len(hashes), np.bool_)
    _count(texts, new_word_buffer(_WORDS_AT_ONCE), hashes, enough_stop_words, met, counts)
    return counts
