"""The shuffle: a seeded permutation that is computed, never stored. See docs/loading.md.

Checkpoints depend on these numbers, so they are part of the format.
"""

import hashlib

import numpy as np

from prep.packing.layout import Array

_ROUNDS = 8
_FEWEST_BITS = 6  # Halves narrower than three bits shuffle unevenly.
_GOLDEN = 0x9E3779B97F4A7C15


def shuffled(draws: Array, size: int, seed: int, source: int = 0) -> Array:
    """The row of each draw. Every `size` draws are an epoch: all the rows, in a new order."""
    epochs, places = np.divmod(draws.astype(np.uint64), np.uint64(size))
    key = int.from_bytes(hashlib.sha256(f"{seed}/{source}".encode()).digest()[:8], "little")
    keys = _scramble(epochs + np.uint64(key))
    bits = max(_FEWEST_BITS, (size - 1).bit_length())

    # Walking on from any result that is too large permutes just the numbers below `size`.
    rows = _feistel(places, keys, bits)
    outside = np.flatnonzero(rows >= size)
    while len(outside):
        rows[outside] = _feistel(rows[outside], keys[outside], bits)
        outside = outside[rows[outside] >= size]
    return rows.astype(np.int64)


def _feistel(numbers: Array, keys: Array, bits: int) -> Array:
    high_bits, low_bits = bits - bits // 2, bits // 2
    high, low = numbers >> low_bits, numbers & ((1 << low_bits) - 1)
    for turn in range(1, _ROUNDS + 1):
        noise = _scramble(low + keys + (turn * _GOLDEN) % 2**64)
        high, low = low, high ^ (noise >> (64 - high_bits))
        high_bits, low_bits = low_bits, high_bits
    permuted: Array = (high << low_bits) | low
    return permuted


def _scramble(numbers: Array) -> Array:
    """SplitMix64's finalizer."""
    numbers = (numbers ^ (numbers >> 30)) * 0xBF58476D1CE4E5B9
    numbers = (numbers ^ (numbers >> 27)) * 0x94D049BB133111EB
    scrambled: Array = numbers ^ (numbers >> 31)
    return scrambled
