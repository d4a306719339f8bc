"""A text's MinHash bands, and its sketch as core/sketches.py describes it. Caches hold both."""

import hashlib
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Texts
from prep.core.sketches import BIN_WORDS, BINS, NGRAMS, OPERATORS, VALUES, WORDS
from prep.steps.kernels.characters import SPACE, byte_at, read_char
from prep.steps.kernels.compiling import Kernel, Offsets, Text, compiled, inlined
from prep.steps.kernels.hashing import Hash, Hashes
from prep.steps.kernels.ngrams import (
    BREAK,
    SEED,
    Folding,
    NgramReader,
    fold,
    mix,
    new_ngram_reader,
    read_ngrams,
    scramble,
)

Numbers = NDArray[np.uint32]  # One for each hash function. A processor works on 8 or 16 at once.

_LARGEST = np.uint32(0xFFFFFFFF)
_EMPTY = np.uint64(2**64 - 1)  # A bin with no n-gram.


@compiled
def _lower(signature: Numbers, ngrams: Hashes, multipliers: Numbers) -> None:
    """Lower each number to the least that its hash function gives for any of the n-grams."""
    for function in range(len(signature)):
        least, multiplier = signature[function], multipliers[function]
        for number in range(len(ngrams)):
            low, high = np.uint32(ngrams[number]), np.uint32(ngrams[number] >> np.uint64(32))
            least = min(least, np.uint32(low * multiplier + high))
        signature[function] = least


@compiled
def _hash_whole(text: Text, table: Folding) -> Hash:
    """For a text with no n-gram. Punctuation and symbols count here: they may be all it has."""
    state, position = SEED, 0
    while position < len(text):
        character, kind, position = read_char(text, position)
        if not kind & SPACE:
            for code in table.codes[fold(character, table)]:
                state = mix(state, character if code == BREAK else abs(code))
    return scramble(state)


@inlined
def _put_in_bin(ngram: Hash, bins: Hashes) -> None:
    number = ngram >> np.uint64(56)
    bins[number] = min(bins[number], ngram)


@compiled
def _pack(bins: Hashes, sketch: Hashes) -> None:
    sketch[:BIN_WORDS] = 0
    for place in range(BINS // BIN_WORDS):
        for word in range(BIN_WORDS):
            least = bins[place * BIN_WORDS + word]
            value = ((least & np.uint64(0xFFFF)) * np.uint64(VALUES) >> np.uint64(16)) + np.uint64(
                1
            )
            sketch[word] |= (np.uint64(0) if least == _EMPTY else value) << np.uint64(4 * place)


# Operators. Words leave them out, so "7 + 2" and "7 - 2" have the same n-grams.

_ALWAYS, _UNLESS_HYPHEN, _BESIDE_DIGIT = 1, 2, 3
_OPERAND_CHARS = 8


class Signs(NamedTuple):
    kinds: NDArray[np.uint8]  # By code point: when it is an operator. The last stands for the rest.
    first_bytes: NDArray[np.bool_]  # Those that an operator's UTF-8 can begin with.


@cache
def _signs() -> Signs:
    kinds = np.zeros(0x10000, np.uint8)
    kinds[0x2200:0x2300] = _ALWAYS  # Unicode's block of mathematical operators.
    kinds[[*map(ord, "+*/^%=<>\xb1\xd7\xf7\uff0b\uff0a\uff0f\uff1d\uff1c\uff1e\uff0d")]] = _ALWAYS
    kinds[ord("-")] = _UNLESS_HYPHEN
    kinds[[*map(ord, "()!&|\xb7\u2013")]] = _BESIDE_DIGIT
    first_bytes = np.zeros(256, np.bool_)
    first_bytes[[chr(code).encode()[0] for code in np.flatnonzero(kinds)]] = True
    return Signs(kinds, first_bytes)


@inlined
def _is_digit(byte: int) -> bool:
    return 0x30 <= byte <= 0x39


@compiled
def _operand(text: Text, start: int, end: int, table: Folding) -> tuple[Hash, int]:
    """A hash of the end of the last word before `end`, as far as it is ASCII, and its last code."""
    state, last, count = SEED, BREAK, 0
    while end > start and count < _OPERAND_CHARS and byte_at(text, end - 1) < 0x80:
        end -= 1
        code = table.ascii[byte_at(text, end)]
        if code != BREAK:
            state, count = mix(state, code), count + 1
            if count == 1:
                last = code
        elif count:
            break
    return state, last


@inlined
def _is_operator(text: Text, start: int, end: int, kind: int, table: Folding) -> bool:
    """For a sign that follows no number."""
    if kind == _BESIDE_DIGIT:
        return end < len(text) and _is_digit(byte_at(text, end))
    if kind == _UNLESS_HYPHEN and start:
        before = byte_at(text, start - 1)
        return bool(before < 0x80 and table.ascii[before] == BREAK)
    return True


@compiled
def _hash_operators(text: Text, table: Folding, signs: Signs, bins: Hashes) -> Hash:
    """All of them, each with its place. One that follows a number also counts as an n-gram."""
    state, previous, after = SEED, SEED, 0
    for position in range(len(text)):
        if not signs.first_bytes[byte_at(text, position)]:
            continue
        character, _, end = read_char(text, position)
        kind = signs.kinds[min(character, len(signs.kinds) - 1)]
        if not kind:
            continue
        operand, last = _operand(text, after, position, table)
        after = end
        if not (_is_digit(last) or _is_operator(text, position, end, kind, table)):
            continue
        operand = scramble(mix(operand, character))
        if _is_digit(last) and kind != _BESIDE_DIGIT:
            _put_in_bin(scramble(operand + (previous >> np.uint64(1))), bins)
        state, previous = scramble(state + operand), operand
    return state


@compiled
def _sign(
    text: Text, reader: NgramReader, multipliers: Numbers, signature: Numbers, bins: Hashes
) -> Hash:
    """Returns the sum of the n-grams."""
    signature[:], bins[:] = _LARGEST, _EMPTY
    position, count, total = 0, 0, np.uint64(0)
    while position < len(text) or not count:
        ngrams, position = read_ngrams(text, position, reader)
        if position == len(text) and not count + len(ngrams):
            ngrams = reader.ngrams[:1]
            ngrams[0] = _hash_whole(text, reader.folding)
        _lower(signature, ngrams, multipliers)
        for ngram in ngrams:
            _put_in_bin(ngram, bins)
            total += ngram
        count += len(ngrams)
    return total


@Kernel
def _sign_all(
    values: Text,
    offsets: Offsets,
    reader: NgramReader,
    signs: Signs,
    multipliers: Numbers,
    signature: Numbers,
    bins: Hashes,
    bands: int,
    hashes: Hashes,
) -> None:
    rows = len(signature) // bands
    for document in range(len(hashes)):
        text = values[offsets[document] : offsets[document + 1]]
        total = _sign(text, reader, multipliers, signature, bins)
        for band in range(bands):
            state = mix(SEED, band)
            for least in signature[band * rows : (band + 1) * rows]:
                state = mix(state, least)
            hashes[document, band] = scramble(state)
        sketch = hashes[document, bands:]
        if len(sketch):
            sketch[NGRAMS] = total
            sketch[OPERATORS] = _hash_operators(text, reader.folding, signs, bins)
            _pack(bins, sketch)


def sign(texts: Texts, ngram: int, bands: int, rows: int, sketched: bool) -> Hashes:
    """A row for each text: its bands, and if asked for, the part of its sketch that it decides."""
    # SHAKE gives the same random bytes for good, which NumPy's generators do not promise.
    random = hashlib.shake_128(b"minhash").digest(4 * bands * rows)
    multipliers = np.frombuffer(random, "<u4") | np.uint32(1)
    scratch = np.empty_like(multipliers), np.empty(BINS, np.uint64)
    hashes = np.zeros((len(texts), bands + WORDS * sketched), np.uint64)
    _sign_all(texts, new_ngram_reader(ngram), _signs(), multipliers, *scratch, bands, hashes)
    return hashes
