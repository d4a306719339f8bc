"""Hashes each run of n normalized words in a text, some thousands at a time.

A word is a run of letters and digits, as `folding` leaves them. So "Café-bar, 2024!" is the three
words cafe, bar and 2024. Cached hashes depend on every detail here.
"""

from typing import NamedTuple

import numpy as np

from prep.steps.kernels.characters import byte_at, read_char
from prep.steps.kernels.compiling import Text, compiled, inlined
from prep.steps.kernels.folding import BREAK, MAX_FOLDED, Folding, fold, folding
from prep.steps.kernels.hashing import Hash, Hashes

WORDS_AT_ONCE = 2048  # Few enough for their hashes to stay in the processor's fastest cache.

# The filters' hashes are never stored and are free to change, so these stand apart from them.
SEED = np.uint64(0x243F6A8885A308D3)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_BASE = np.uint64(0xD1342543DE82EF95)  # An n-gram's hash has its words' hashes as digits.
_SCRAMBLERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


class NgramReader(NamedTuple):
    n: int
    first_weight: Hash  # Of an n-gram's first word.
    folding: Folding
    words: Hashes
    ngrams: Hashes


def new_ngram_reader(n: int) -> NgramReader:
    words = np.empty(n + WORDS_AT_ONCE + 2 * MAX_FOLDED, np.uint64)
    first_weight = np.uint64(pow(int(_BASE), n - 1, 1 << 64))
    return NgramReader(n, first_weight, folding(), words, np.empty_like(words))


@inlined
def mix(state: Hash, value: int) -> Hash:
    return (state ^ np.uint64(value)) * _MULTIPLIER


@inlined
def scramble(value: Hash) -> Hash:
    """Makes each bit depend on all the others. This is the last step of SplitMix64."""
    value = (value ^ value >> np.uint64(30)) * _SCRAMBLERS[0]
    value = (value ^ value >> np.uint64(27)) * _SCRAMBLERS[1]
    return value ^ value >> np.uint64(31)


@compiled
def read_ngrams(text: Text, position: int, reader: NgramReader) -> tuple[Hashes, int]:
    """The next n-grams and where to go on reading, which must begin at 0.

    The last n - 1 words stay in the reader, since the next call's first n-grams begin with them.
    """
    words, overlap = reader.words, reader.n - 1
    count, position = _read_words(text, position, overlap if position else 0, reader)
    if count <= overlap:
        return reader.ngrams[:0], position
    ngrams, last_words, state = reader.ngrams[: count - overlap], words[overlap:], np.uint64(0)
    for number in range(overlap):
        state = state * _BASE + words[number]
    for number in range(len(ngrams)):
        state = state * _BASE + last_words[number]
        ngrams[number] = scramble(state)
        state -= words[number] * reader.first_weight
    for number in range(overlap):
        words[number] = words[len(ngrams) + number]
    return ngrams, position


@inlined
def _read_words(text: Text, position: int, count: int, reader: NgramReader) -> tuple[int, int]:
    """Add words to the `count` that the reader holds. The new count, and where reading stopped."""
    words, word, enough = reader.words, SEED, reader.n + WORDS_AT_ONCE
    while position < len(text) and count < enough:
        byte = byte_at(text, position)
        if byte < 0x80:
            word, count = _add(reader.folding.ascii[byte], word, words, count)
            position += 1
            continue
        character, _, position = read_char(text, position)
        for code in reader.folding.codes[fold(character, reader.folding)]:
            if code < 0:
                word, count = _add(BREAK, word, words, count)
                word, code = mix(word, -code), BREAK
            word, count = _add(code, word, words, count)
    return _add(BREAK, word, words, count)[1], position


@inlined
def _add(code: int, word: Hash, words: Hashes, count: int) -> tuple[Hash, int]:
    """Lengthen the word, or end it. This has no branch, since word ends cannot be predicted."""
    words[np.uint64(count)] = word
    count += (code == BREAK) & (word != SEED)
    return SEED if code == BREAK else mix(word, code), count
