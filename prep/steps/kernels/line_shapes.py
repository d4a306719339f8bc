"""Counts what FineWeb's rules ask about."""

import numpy as np

from prep.core.ragged import Texts
from prep.steps.kernels.characters import TERMINAL, char_before, count_byte, count_chars, stripped
from prep.steps.kernels.compiling import Kernel, Offsets, Record, Records, Text, compiled
from prep.steps.kernels.hashing import clear, new_table
from prep.steps.kernels.lines import NEWLINE, find_newline, is_repeat
from prep.steps.kernels.words import WordBuffer, new_word_buffer, read_words

_OF_LINES = ("lines", "punctuated_lines", "short_lines", "repeated_chars")
_COUNTS = np.dtype([(name, np.int64) for name in (*_OF_LINES, "chars", "newlines", "words")])
_WORDS_AT_ONCE = 16


@compiled
def _count_lines(text: Text, short_line_chars: int, table: Records, counts: Record) -> None:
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
def _count(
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
        _count_lines(text, short_line_chars, table[clear(table, counts.newlines + 1)], counts)
        position = 0
        while position < len(text):
            words, position = read_words(text, position, buffer)
            counts.words += len(words)
            if counts.newlines / counts.words <= newlines_per_word:
                break


def count(texts: Texts, short_line_chars: int, newlines_per_word: float) -> Records:
    """The counts by text. Words are counted only until there are enough for the newlines."""
    counts = np.zeros(len(texts), _COUNTS)
    buffer, table = new_word_buffer(_WORDS_AT_ONCE), new_table(texts.lengths.max(initial=0) + 1)
    _count(texts, short_line_chars, float(newlines_per_word), buffer, table, counts)
    return counts
