"""MinHash signatures, hashed band by band. Cached hashes depend on every detail here."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Texts
from prep.steps.kernels.characters import SPACE, read_char
from prep.steps.kernels.compiling import Kernel, Offsets, Text, compiled
from prep.steps.kernels.folding import BREAK, Folding, fold
from prep.steps.kernels.hashing import Hash, Hashes
from prep.steps.kernels.ngrams import (
    SEED,
    NgramReader,
    mix,
    new_ngram_reader,
    read_ngrams,
    scramble,
)

Numbers = NDArray[np.uint32]  # One for each hash function. A processor works on 8 or 16 at once.

_LARGEST = np.uint32(0xFFFFFFFF)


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


@compiled
def _sign(text: Text, reader: NgramReader, multipliers: Numbers, signature: Numbers) -> None:
    signature[:] = _LARGEST
    position, count = 0, 0
    while position < len(text):
        ngrams, position = read_ngrams(text, position, reader)
        _lower(signature, ngrams, multipliers)
        count += len(ngrams)
    if not count:
        reader.ngrams[0] = _hash_whole(text, reader.folding)
        _lower(signature, reader.ngrams[:1], multipliers)


@Kernel
def _band_hashes(
    values: Text,
    offsets: Offsets,
    reader: NgramReader,
    multipliers: Numbers,
    signature: Numbers,
    hashes: Hashes,
) -> None:
    documents, bands = hashes.shape
    rows = len(signature) // bands
    for document in range(documents):
        _sign(values[offsets[document] : offsets[document + 1]], reader, multipliers, signature)
        for band in range(bands):
            state = mix(SEED, band)
            for least in signature[band * rows : (band + 1) * rows]:
                state = mix(state, least)
            hashes[document, band] = scramble(state)


def band_hashes(texts: Texts, ngram: int, bands: int, rows: int) -> Hashes:
    # SHAKE gives the same random bytes for good, which NumPy's generators do not promise.
    random = hashlib.shake_128(b"minhash").digest(4 * bands * rows)
    multipliers = np.frombuffer(random, "<u4") | np.uint32(1)
    hashes = np.empty((len(texts), bands), np.uint64)
    _band_hashes(texts, new_ngram_reader(ngram), multipliers, np.empty_like(multipliers), hashes)
    return hashes
