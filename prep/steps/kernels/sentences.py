"""Counts sentences. A line is one, and another starts at each word that follows a full stop."""

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Texts
from prep.steps.kernels.characters import NOT_PUNCTUATION, TERMINAL
from prep.steps.kernels.compiling import Kernel, Offsets, Text, compiled
from prep.steps.kernels.lines import find_newline
from prep.steps.kernels.words import WordBuffer, new_word_buffer, read_words

_WORDS_AT_ONCE = 16


@compiled
def _count_in_line(line: Text, enough: int, buffer: WordBuffer) -> int:
    sentences, position, has_ended = 1, 0, False
    while position < len(line) and sentences < enough:
        words, position = read_words(line, position, buffer)
        for word in words:
            if word.chars == 1 and word.kind & TERMINAL:
                has_ended = True
            elif has_ended and word.kind & NOT_PUNCTUATION:  # A closing quote starts nothing.
                sentences, has_ended = sentences + 1, False
    return sentences


@Kernel
def _count(
    values: Text, offsets: Offsets, enough: int, buffer: WordBuffer, counts: NDArray[np.int64]
) -> None:
    for row in range(len(counts)):
        text, start = values[offsets[row] : offsets[row + 1]], 0
        while start < len(text) and counts[row] < enough:
            end = find_newline(text, start)
            counts[row] += _count_in_line(text[start:end], enough - counts[row], buffer)
            start = end + 1


def count(texts: Texts, enough: int) -> NDArray[np.int64]:
    """The sentences of each text, counted only until there are enough."""
    counts = np.zeros(len(texts), np.int64)
    _count(texts, enough, new_word_buffer(_WORDS_AT_ONCE), counts)
    return counts
