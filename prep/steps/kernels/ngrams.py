"""Hashes each run of n normalized words in a text, to find benchmark items and near duplicates.

A word is a run of letters and digits once case and accents are set aside. So "Café-bar, 2024!" is
the three words cafe, bar and 2024. Cached hashes depend on every detail here.

Which characters are letters comes from the pinned table of Unicode 14. Unicode promises never to
change how a character that it has assigned is decomposed or case-folded, so Python's own tables
give the same answers in every version.
"""

import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Mask, Ragged, Texts
from prep.steps.kernels.characters import CASED, DECIMAL, KINDS, LETTER, byte_at, read_char
from prep.steps.kernels.compiling import Kernel, Offsets, Text, compiled, inlined
from prep.steps.kernels.hashing import Hash, Hashes

# Folding: what each character stands for.

BREAK = 0  # What a space, a punctuation mark or a symbol stands for.
MAX_FOLDED = 15  # The most characters that one stands for.

# These are ranges of code points, with both ends included. India's vowel signs are no accents.
_ACCENTS = [
    *[(0x300, 0x36F), (0x1AB0, 0x1AFF), (0x1DC0, 0x1DFF), (0x20D0, 0x20FF), (0xFE00, 0xFE2F)],
    (0x483, 0x6FF),  # Cyrillic's, and the optional vowels of Hebrew and Arabic.
]
_INVISIBLE = [(0xAD, 0xAD), (0x200C, 0x200F), (0x202A, 0x202E), (0x2060, 0x206F), (0xFEFF, 0xFEFF)]
_UNSPACED = [
    *[(0xE00, 0xEFF), (0x1000, 0x109F), (0x1780, 0x17FF)],  # Thai and Lao, Burmese, Khmer.
    *[(0x3000, 0x312F), (0x31A0, 0xA4CF), (0xF900, 0xFAFF), (0x20000, 0x3FFFF)],  # Kana, Han, Yi.
]


class Folding(NamedTuple):
    """Code point `c` stands for `codes[starts[c] : starts[c + 1]]`, which may be nothing.

    A letter of a script without spaces is a word by itself, and its code is negative.
    """

    starts: NDArray[np.uint32]
    codes: NDArray[np.int32]
    ascii: NDArray[np.int32]  # A shortcut: each of these stands for one code.


@cache
def folding() -> Folding:
    everything = np.arange(len(KINDS), dtype=np.int32)
    is_alphanumeric = KINDS & (CASED | DECIMAL) != 0
    is_mark = KINDS & (CASED | LETTER) == CASED
    is_unspaced = _is_within(_UNSPACED)
    is_kept = is_alphanumeric & ~(is_mark & (_is_within(_ACCENTS) | is_unspaced))

    # One call folds them all. Each is followed by a newline, which tells where its folding ends.
    alphanumeric = everything[is_alphanumeric]
    lines = np.stack([alphanumeric, np.full_like(alphanumeric, ord("\n"))], axis=1)
    text = unicodedata.normalize("NFKD", lines.astype("<u4").tobytes().decode("utf-32-le"))
    # Turkish has a dotless i, whose capital is the ordinary I.
    text = unicodedata.normalize("NFKD", text.casefold()).replace("\u0131", "i")
    codes = np.frombuffer(text.encode("utf-32-le"), "<i4")
    owners = alphanumeric.repeat(np.diff(np.flatnonzero(codes == ord("\n")), prepend=-1))
    owners, codes = owners[is_kept[codes]], codes[is_kept[codes]]
    codes = np.where(is_unspaced[codes], -codes, codes)

    breaks = everything[~is_alphanumeric & ~_is_within(_INVISIBLE)]
    owners, codes = np.append(owners, breaks), np.append(codes, np.full_like(breaks, BREAK))
    codes = codes[owners.argsort(kind="stable")]
    starts = np.append(0, np.bincount(owners).cumsum()).astype(np.uint32)
    return Folding(starts, codes, codes[:128].copy())


def _is_within(ranges: list[tuple[int, int]]) -> Mask:
    within = np.zeros(len(KINDS), np.bool_)
    for first, last in ranges:
        within[first : last + 1] = True
    return within


@inlined
def fold(code: int, table: Folding) -> slice:
    """The part of `table.codes` that a character stands for."""
    code = min(code, len(table.starts) - 2)  # The last entry stands for all that follow.
    return slice(table.starts[code], table.starts[code + 1])


# A text's n-grams, some thousands at a time.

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
            word, count = add_to_word(reader.folding.ascii[byte], word, words, count)
            position += 1
            continue
        character, _, position = read_char(text, position)
        for code in reader.folding.codes[fold(character, reader.folding)]:
            if code < 0:
                word, count = add_to_word(BREAK, word, words, count)
                word, code = mix(word, -code), BREAK
            word, count = add_to_word(code, word, words, count)
    return add_to_word(BREAK, word, words, count)[1], position


@inlined
def add_to_word(code: int, word: Hash, words: Hashes, count: int) -> tuple[Hash, int]:
    """Lengthen the word, or end it. This has no branch, since word ends cannot be predicted."""
    words[np.uint64(count)] = word
    count += (code == BREAK) & (word != SEED)
    return SEED if code == BREAK else mix(word, code), count


# Decontamination: the texts that share an n-gram with any of some groups of texts.

_NGRAMS_PER_BLOCK = 4  # At most. The filter then passes about one in a hundred of the others.
_ONE, _LAST_BIT = np.uint64(1), np.uint64(63)

_Hashed = Any  # One hash from a kernel, or an array of them from Python.


class NgramIndex(NamedTuple):
    n: int
    ngrams: Hashes  # Sorted.
    groups: NDArray[np.int32]  # For each n-gram, the first group that has it, counting from 1.
    # A Bloom filter in blocks of 64 bits. One look at it spares nearly every search of `ngrams`.
    blocks: NDArray[np.uint64]


@inlined
def _block(ngram: _Hashed, blocks: NDArray[np.uint64]) -> _Hashed:
    return ngram >> np.uint64(12) & np.uint64(len(blocks) - 1)


@inlined
def _bits(ngram: _Hashed) -> _Hashed:
    return _ONE << (ngram & _LAST_BIT) | _ONE << (ngram >> np.uint64(6) & _LAST_BIT)


@Kernel
def _list_ngrams(
    values: Text, offsets: Offsets, reader: NgramReader, found: Hashes, ends: Offsets
) -> None:
    count = 0
    for row in range(len(offsets) - 1):
        text, position = values[offsets[row] : offsets[row + 1]], 0
        while position < len(text):
            ngrams, position = read_ngrams(text, position, reader)
            for ngram in ngrams:
                found[count] = ngram
                count += 1
        ends[row + 1] = count


def list_ngrams(texts: Texts, n: int) -> Ragged:
    """A row of hashes for each text."""
    found = np.empty(len(texts.values), np.uint64)  # No text has more words than bytes.
    ends = np.zeros(len(texts) + 1, np.int64)
    _list_ngrams(texts, new_ngram_reader(n), found, ends)
    return Ragged(found[: ends[-1]].copy(), ends)


def new_index(n: int, groups: Sequence[Hashes]) -> NgramIndex:
    ngrams, firsts = np.unique(np.concatenate(groups), return_index=True)
    numbers = np.arange(1, len(groups) + 1, dtype=np.int32).repeat(list(map(len, groups)))
    blocks = np.zeros(1 << (len(ngrams) // _NGRAMS_PER_BLOCK).bit_length(), np.uint64)
    np.bitwise_or.at(blocks, _block(ngrams, blocks), _bits(ngrams))
    return NgramIndex(n, ngrams, numbers[firsts], blocks)


@compiled
def _first_match(text: Text, reader: NgramReader, index: NgramIndex) -> int:
    position = 0
    while position < len(text):
        ngrams, position = read_ngrams(text, position, reader)
        for ngram in ngrams:
            if index.blocks[_block(ngram, index.blocks)] & _bits(ngram) == _bits(ngram):
                place = np.searchsorted(index.ngrams, ngram)
                if place < len(index.ngrams) and index.ngrams[place] == ngram:
                    return int(index.groups[place])
    return 0


@Kernel
def _match(
    values: Text, offsets: Offsets, reader: NgramReader, index: NgramIndex, groups: Offsets
) -> None:
    for row in range(len(groups)):
        groups[row] = _first_match(values[offsets[row] : offsets[row + 1]], reader, index)


def match(texts: Texts, index: NgramIndex) -> NDArray[np.int64]:
    """For each text, the group of the first n-gram that it shares, or 0."""
    groups = np.empty(len(texts), np.int64)
    _match(texts, new_ngram_reader(index.n), index, groups)
    return groups
