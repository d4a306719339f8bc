"""Measures how much of a text repeats: paragraphs, lines and n-grams of words."""

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Texts
from prep.steps.kernels.characters import count_byte, count_chars, holds, literal, stripped
from prep.steps.kernels.compiling import Kernel, Offsets, Records, Text, compiled, inlined
from prep.steps.kernels.hashing import (
    MAX_ENTRIES,
    NEWLINE,
    SEED,
    add,
    clear,
    find_newline,
    is_repeat,
    mix,
    new_table,
)
from prep.steps.kernels.words import WordBuffer, new_word_buffer, read_words

Shares = NDArray[np.float64]

# A text's shares start with four for paragraphs and lines. Two for each n follow, from n = 2 up.
PARAGRAPHS, LINES, NGRAMS = 0, 2, 4

_BLANK_LINE = literal("\n\n")
_NGRAM = np.dtype([("hash", np.uint64), ("first_word", np.uint32), ("slot", np.uint32)], align=True)


@compiled
def _repeated_pieces(text: Text, newlines: int, table: Records) -> tuple[float, int]:
    """Cut at so many newlines or more. The share of the pieces that repeat, and their length."""
    table = table[clear(table, count_byte(text, NEWLINE) + 1)]
    pieces = repeats = repeated_chars = start = position = 0
    while True:
        position = end = find_newline(text, position)
        while position < len(text) and text[position] == NEWLINE:
            position += 1
        if position - end < newlines and end < len(text):
            continue
        pieces += 1
        if is_repeat(text[start:end], table):
            repeats += 1
            repeated_chars += count_chars(text[start:end])
        if end == len(text):
            return repeats / pieces, repeated_chars
        start = position


@compiled
def _chars(words: Records, first: int, n: int) -> int:
    total = 0
    for number in range(first, first + n):
        total += words[number].chars
    return total


@compiled
def _extend(ngrams: Records, n: int, words: Records, table: Records) -> int:
    """Lengthen each (n-1)-gram by a word. Move those that repeat to the front, and count them."""
    if len(ngrams) and ngrams[-1].first_word + n > len(words):
        ngrams = ngrams[:-1]
    table = table[clear(table, len(ngrams))]
    # In a loop of their own, the hashes are ready when the table's branches need them.
    for ngram in ngrams:
        ngram.hash = mix(ngram.hash, words[np.uint64(ngram.first_word + n - 1)].hash)
    for ngram in ngrams:
        ngram.slot = add(table, ngram.hash)
    kept = 0
    for ngram in ngrams:
        repeats = table[ngram.slot].count > 1
        ngrams[np.uint64(kept)] = ngram
        kept += repeats
    return kept


@compiled
def _top_chars(repeating: Records, n: int, words: Records, table: Records) -> int:
    """The commonest n-gram's count times its length, spaces included. A tie goes to the first."""
    count, first = 1, 0
    for ngram in repeating:
        if table[ngram.slot].count > count:
            count, first = table[ngram.slot].count, np.int64(ngram.first_word)  # type: ignore[assignment]
    return count * (_chars(words, first, n) + n - 1)


@compiled
def _repeated_chars(repeating: Records, n: int, words: Records, table: Records) -> int:
    """The length, without spaces, of the n-grams met before. The scan jumps past each of those."""
    total = resume = 0
    for ngram in repeating:
        if ngram.first_word < resume:
            continue
        if table[ngram.slot].visited:
            total += _chars(words, np.int64(ngram.first_word), n)  # type: ignore[arg-type]
            resume = ngram.first_word + n
        table[ngram.slot].visited = True
    return total


@compiled
def _measure_ngrams(
    words: Records, chars: int, ngrams: Records, table: Records, limits: Shares, shares: Shares
) -> None:
    # Only where an (n-1)-gram repeats can an n-gram repeat, so each round has less to look at.
    ngrams = ngrams[: len(words)]
    for number in range(len(words)):
        ngrams[number].hash, ngrams[number].first_word = mix(SEED, words[number].hash), number
    for n in range(2, min(len(shares) // 2 + 1, len(words)) + 1):
        ngrams = ngrams[: _extend(ngrams, n, words, table)]
        top, repeated = 2 * n - 4, 2 * n - 3
        if limits[top] < np.inf:
            shares[top] = _top_chars(ngrams, n, words, table) / chars
        if limits[repeated] < np.inf:
            shares[repeated] = _repeated_chars(ngrams, n, words, table) / chars
        if _exceeds(shares, limits):
            return


@inlined
def _exceeds(shares: Shares, limits: Shares) -> bool:
    exceeds = False
    for number in range(len(shares)):
        exceeds |= shares[number] > limits[number]
    return exceeds


@Kernel
def _measure(
    values: Text,
    offsets: Offsets,
    buffer: WordBuffer,
    ngrams: Records,
    table: Records,
    limits: Shares,
    all_shares: Shares,
) -> None:
    for row in range(len(all_shares)):
        text, shares = values[offsets[row] : offsets[row + 1]], all_shares[row]
        chars = count_chars(text)
        if holds(text, _BLANK_LINE):
            shares[PARAGRAPHS], repeated_chars = _repeated_pieces(text[stripped(text)], 2, table)
            shares[PARAGRAPHS + 1] = repeated_chars / chars
        shares[LINES], repeated_chars = _repeated_pieces(text, 1, table)
        shares[LINES + 1] = repeated_chars / chars
        if not _exceeds(shares, limits):
            words, end = read_words(text, 0, buffer)
            chars -= count_chars(text[end:])
            _measure_ngrams(words, chars, ngrams, table, limits[NGRAMS:], shares[NGRAMS:])


def measure(texts: Texts, limits: Shares) -> Shares:
    """For each text, a share for each finite limit. Measuring stops soon after one is exceeded.

    N-grams are sought among a text's first MAX_ENTRIES words.
    """
    entries = min(int(texts.lengths.max(initial=0)) + 1, MAX_ENTRIES)
    buffer, shares = new_word_buffer(entries), np.zeros((len(texts), len(limits)))
    _measure(texts, buffer, np.empty(len(buffer.words), _NGRAM), new_table(entries), limits, shares)
    return shares
