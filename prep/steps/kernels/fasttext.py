"""fastText's features of a text, found as the library finds them, and the mean of their weights.

A text is cut into words at ASCII white space and NUL, and ends with the word `</s>`. Each word of
the vocabulary is a feature. So is each run of up to `ngrams` words, known or not, by the bucket
that its hash falls in. Feature `n` is row `n` of the model's matrix: first words, then buckets.

Words are taken a block at a time, so that the look-ups, which miss the CPU's cache, overlap.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Ragged, Texts
from prep.steps.kernels.characters import literal
from prep.steps.kernels.compiling import Kernel, Offsets, Text, compiled, inlined, read_only

Hash = np.uint64
Hashes = NDArray[np.uint64]
Features = NDArray[np.uint32]

# The low half of a word's hash is the library's, 32-bit FNV-1a. The high half is ours, and makes
# the hash long enough to stand for the word in the vocabulary.
_SEED = np.uint64(0x243F6A88_811C9DC5)
_PRIME = np.uint64(0x9E3779B9_01000193)
_NGRAM_FACTOR = np.uint64(116049371)
_SCRAMBLE, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)
_IS_SEPARATOR = np.isin(np.arange(256), list(b" \t\n\v\f\r\0"))
_BLOCK_WORDS = 512

# A slot of the vocabulary holds part of a word's hash, and in its low bits the word's row plus 1.
_ROW_BITS = np.uint64(25)  # The library allows 30 million words.
_ROW_MASK = (np.uint64(1) << _ROW_BITS) - np.uint64(1)
_UNKNOWN = -1


@inlined
def _next_hash(state: Hash, byte: Any) -> Hash:
    """The library takes bytes as signed, which gives some short words one hash, as "(y" and "և".

    The sign stops at the low half, so that the high half tells those apart.
    """
    return (state ^ np.uint64(np.int64(np.int8(byte)) & 0xFFFFFFFF)) * _PRIME


@inlined
def _hash_word(word: Text) -> Hash:
    state = _SEED
    for position in range(len(word)):
        state = _next_hash(state, word[position])
    return state


with np.errstate(over="ignore"):
    _END_OF_TEXT = _hash_word(literal("</s>"))
    _LABEL_PREFIX = _hash_word(literal("__label__"))


class Vocabulary(NamedTuple):
    """All that decides a text's features."""

    slots: Hashes  # A hash table of the words, and then the labels.
    words: int
    ngrams: int  # The most words in a run. With 1 there are no buckets.
    buckets: int


def slot_count(entries: int) -> int:
    return entries * 3 // 2 + 1


def add_entries(slots: Hashes, entries: Texts, first_row: int) -> None:
    """`slots` starts as zeros."""
    _add_entries(entries, slots, first_row)


def mean_weights(
    texts: Texts, vocabulary: Vocabulary, weights: NDArray[np.float32]
) -> NDArray[np.float64]:
    """For each text, the mean of its features' rows of `weights`. NaN if it has no feature."""
    assert len(weights) >= vocabulary.words + vocabulary.buckets
    means = np.zeros((len(texts), weights.shape[1]))
    hashes = np.empty(_BLOCK_WORDS + vocabulary.ngrams, np.uint64)
    features = np.empty(len(hashes) * vocabulary.ngrams, np.uint32)
    _mean_weights(texts, *_unpacked(vocabulary), read_only(weights), hashes, features, means)
    return means


def features_of(texts: Texts, vocabulary: Vocabulary) -> Ragged:
    """Each text's features, with repeats. This takes many times the memory of the texts."""
    most_words = texts.lengths // 2 + 3
    hashes = np.empty(most_words.max(initial=0), np.uint64)
    features = np.empty(most_words.sum() * vocabulary.ngrams, np.uint32)
    ends = np.zeros(len(texts) + 1, np.int64)
    _features_of(texts, *_unpacked(vocabulary), hashes, features, ends)
    return Ragged(features[: ends[-1]], ends)


def _unpacked(vocabulary: Vocabulary) -> tuple[Hashes, tuple[int, int, int]]:
    return read_only(vocabulary.slots), vocabulary[1:]


@inlined
def _find_slot(slots: Hashes, word: Hash) -> tuple[Hash, Hash]:
    """The word's slot, or else the free one where it belongs; and the bits that mark it there."""
    word = (word ^ word >> _HALF) * _SCRAMBLE
    place, mark = (word >> _HALF) * np.uint64(len(slots)) >> _HALF, word << _ROW_BITS
    while slots[place] and slots[place] & ~_ROW_MASK != mark:
        place += np.uint64(1)
        if place == len(slots):
            place = np.uint64(0)
    return place, mark


@Kernel
def _add_entries(values: Text, offsets: Offsets, slots: Hashes, first_row: int) -> None:
    for entry in range(len(offsets) - 1):
        place, mark = _find_slot(slots, _hash_word(values[offsets[entry] : offsets[entry + 1]]))
        slots[place] = mark | np.uint64(first_row + entry + 1)


@compiled
def _read_words(text: Text, position: int, hashes: Hashes, count: int) -> tuple[int, int]:
    """Hash the words from `position` on into `hashes[count:]`, until it is full or the text ends.

    Returns the new position and count. No branch depends on where a word ends, because the CPU
    would guess most of them wrong.
    """
    state = _SEED
    while position < len(text) and count < len(hashes) - 2:
        byte = text[np.uint64(position)]
        hashes[np.uint64(count)] = state
        count += _IS_SEPARATOR[byte] & (state != _SEED)
        state = _SEED if _IS_SEPARATOR[byte] else _next_hash(state, byte)
        position += 1
        if state == _LABEL_PREFIX:  # The library skips such a word.
            while position < len(text) and not _IS_SEPARATOR[text[position]]:
                position += 1
            state = _SEED
    if position == len(text):
        hashes[count] = state
        count += int(state != _SEED)
        hashes[count] = _END_OF_TEXT
        count += 1
    return position, count


@compiled
def _word_features(
    slots: Hashes, words: int, hashes: Hashes, first: int, count: int, features: Features
) -> tuple[int, int]:
    """Write the known words of `hashes[first:count]` to `features`.

    It takes labels out of `hashes`, and stops after `</s>`, even one that the text spells out.
    Returns the number of features, and the new count.
    """
    found, kept = 0, first
    for index in range(first, count):
        word = hashes[np.uint64(index)]
        row = int(np.int64(slots[_find_slot(slots, word)[0]] & _ROW_MASK)) - 1
        if row < words:
            features[np.uint64(found)] = row
            found += row != _UNKNOWN
            hashes[np.uint64(kept)] = word
            kept += 1
        if word == _END_OF_TEXT:
            break
    return found, kept


@inlined
def _widened(word: Hash) -> Hash:
    """The library's hash of a word, with its sign extended."""
    return np.uint64(np.int64(np.int32(word)))


@compiled
def _block_features(
    slots: Hashes, shape: Any, hashes: Hashes, first: int, count: int, features: Features
) -> tuple[int, int]:
    """As `_word_features`, with the n-grams that end at those words."""
    words, ngrams, buckets = shape
    found, count = _word_features(slots, words, hashes, first, count, features)
    for size in range(2, ngrams + 1):
        for start in range(max(first - size + 1, 0), count - size + 1):
            ngram = _widened(hashes[np.uint64(start)])
            for index in range(start + 1, start + size):
                ngram = ngram * _NGRAM_FACTOR + _widened(hashes[np.uint64(index)])
            features[np.uint64(found)] = np.uint64(words) + ngram % np.uint64(buckets)
            found += 1
    return found, count


@Kernel
def _mean_weights(
    values: Text,
    offsets: Offsets,
    slots: Hashes,
    shape: Any,
    weights: NDArray[np.float32],
    hashes: Hashes,
    features: Features,
    means: NDArray[np.float64],
) -> None:
    for row in range(len(means)):
        text = values[offsets[row] : offsets[row + 1]]
        position = carried = total = 0
        while True:
            position, count = _read_words(text, position, hashes, carried)
            found, count = _block_features(slots, shape, hashes, carried, count, features)
            total += found
            for column in range(weights.shape[1]):
                weight = 0.0
                for feature in features[:found]:
                    weight += weights[feature, column]
                means[row, column] += weight
            if position == len(text) or (count and hashes[count - 1] == _END_OF_TEXT):
                break
            carried = min(count, shape[1] - 1)  # The words that an n-gram may yet start at.
            for index in range(carried):
                hashes[index] = hashes[count - carried + index]
        for column in range(weights.shape[1]):
            means[row, column] /= total


@Kernel
def _features_of(
    values: Text,
    offsets: Offsets,
    slots: Hashes,
    shape: Any,
    hashes: Hashes,
    features: Features,
    ends: Offsets,
) -> None:
    for row in range(len(offsets) - 1):
        _, count = _read_words(values[offsets[row] : offsets[row + 1]], 0, hashes, 0)
        found, _ = _block_features(slots, shape, hashes, 0, count, features[ends[row] :])
        ends[row + 1] = ends[row] + found
