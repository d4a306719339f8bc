"""Seeded permutations that are computed for each number, and never stored.

Checkpoints depend on these numbers, so they are part of the format. See docs/loading.md.
"""

import hashlib

import numpy as np

from prep.dataset.packing.layout import Array

_ROUNDS = 8
_FEWEST_BITS = 6  # Halves narrower than three bits shuffle unevenly.
_GOLDEN = 0x9E3779B97F4A7C15


def shuffled(draws: Array, size: int, seed: int, dataset: int = 0) -> Array:
    """The row of each draw. Every `size` draws are an epoch: all the rows, in a new order."""
    epochs, places = np.divmod(draws.astype(np.uint64), np.uint64(size))
    return permuted(places, size, epoch_keys(epochs, seed, dataset))


def epoch_keys(epochs: Array, seed: int, dataset: int) -> Array:
    key = int.from_bytes(hashlib.sha256(f"{seed}/{dataset}".encode()).digest()[:8], "little")
    return _scramble(epochs.astype(np.uint64) + np.uint64(key))


def derived_keys(key: Array, numbers: Array) -> Array:
    """A key for each number, unrelated to `key` and to one another."""
    return _scramble(key + numbers.astype(np.uint64) * np.uint64(_GOLDEN))


def permuted(places: Array, sizes: Array | int, keys: Array) -> Array:
    """Where each place goes in the permutation of `range(size)` that its key chooses."""
    bit_lengths = np.frexp(sizes - 1)[1]
    bits = np.maximum(bit_lengths, _FEWEST_BITS).astype(np.uint64)
    sizes, keys = (np.broadcast_to(each, places.shape) for each in (sizes, keys))

    # Cycle walking: permuting again until a result is in range permutes the numbers below `size`.
    results = _feistel(places.astype(np.uint64), keys, bits)
    outside = np.flatnonzero(results >= sizes)
    while len(outside):
        their_bits = bits[outside] if bits.size > 1 else bits  # One for all is much quicker.
        results[outside] = _feistel(results[outside], keys[outside], their_bits)
        outside = outside[results[outside] >= sizes[outside]]
    return results.astype(np.int64)


def _feistel(numbers: Array, keys: Array, bits: Array) -> Array:
    high_bits, low_bits = bits - bits // 2, bits // 2
    high, low = numbers >> low_bits, numbers & ((1 << low_bits) - 1)
    for round_ in range(1, _ROUNDS + 1):
        noise = _scramble(low + keys + (round_ * _GOLDEN) % 2**64)
        high, low = low, high ^ (noise >> (64 - high_bits))
        high_bits, low_bits = low_bits, high_bits
    results: Array = (high << low_bits) | low
    return results


def _scramble(numbers: Array) -> Array:
    """SplitMix64's finalizer."""
    numbers = (numbers ^ (numbers >> 30)) * 0xBF58476D1CE4E5B9
    numbers = (numbers ^ (numbers >> 27)) * 0x94D049BB133111EB
    scrambled: Array = numbers ^ (numbers >> 31)
    return scrambled
