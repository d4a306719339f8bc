"""Hashes of words and lines, and a table that counts them. Equal hashes are taken as equal text."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.steps.kernels.blocks import BLOCK, block_at, first_bytes
from prep.steps.kernels.characters import literal
from prep.steps.kernels.compiling import Records, Text, compiled, inlined, read_only

Hash = np.uint64
Hashes = NDArray[np.uint64]

SEED = np.uint64(0x243F6A8885A308D3)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF, _HIGH_BITS = np.uint64(32), np.uint64(40)

# How many lines or n-grams of one document a table has room for. This bounds a worker's memory.
MAX_ENTRIES = 1 << 21
# Chance alone never fills so many slots in a row. The limit keeps time linear when something does.
_MAX_PROBES = 128
_SLOT = np.dtype([("hash", np.uint64), ("count", np.int32), ("visited", np.int32)], align=True)


@inlined
def mix(state: Hash, value: Any) -> Hash:
    """A product's high bits depend on all of its factors' bits, and its low bits on few."""
    product = np.uint64(value) * _MULTIPLIER
    return (state ^ product ^ product >> _HALF) * _MULTIPLIER


@inlined
def hash_text(text: Text, position: int, end: int) -> Hash:
    """Of `text[position:end]`. Two blocks at a time, so that nearly every word takes one round."""
    state = SEED * np.uint64(end - position + 1)
    while position < end:
        for _ in range(2):
            state = mix(state, first_bytes(block_at(text, position), end - position))
            position += BLOCK
    return state


def hash_words(words: Iterable[str]) -> Hashes:
    """For Python: the hashes that kernels give these words."""
    with np.errstate(over="ignore"):
        hashes = [hash_text(text, 0, len(text)) for text in map(literal, words)]
    return read_only(np.array(hashes, np.uint64))


@inlined
def _place(word: Any, size: int) -> Any:
    """A number below `size`, without a division."""
    return (word >> _HALF) * np.uint64(size) >> _HALF


def word_set(words: Iterable[str]) -> Hashes:
    """For Python: a table of a few words, just large enough for each to get a slot of its own."""
    hashes = hash_words(set(words))
    size = len(hashes)
    while len(set(_place(hashes, size).tolist())) < len(hashes):
        size += 1
    table = np.zeros(size, np.uint64)
    table[_place(hashes, size)] = hashes
    return table


@inlined
def is_among(word: Hash, words: Hashes) -> bool:
    """Whether a `word_set` holds the word."""
    return bool(words[_place(word, len(words))] == word)


@compiled
def _slots_for(entries: int) -> int:
    slots = 2
    while slots < 4 * entries and slots < 2 * MAX_ENTRIES:
        slots *= 2
    return slots


def new_table(entries: int) -> Records:
    return np.empty(_slots_for(entries), _SLOT)


@compiled
def clear(table: Records, entries: int) -> slice:
    """Empty a part of the table that has room for so many entries, and return that part."""
    slots = _slots_for(entries)
    for number in range(slots):
        table[number].hash = table[number].count = table[number].visited = 0
    return slice(0, slots)


@inlined
def add(table: Records, key: Hash) -> int:
    """Count the key once more, and return its slot. A crowded table forgets another key."""
    slot = key >> _HIGH_BITS & np.uint64(len(table) - 1)
    for _ in range(_MAX_PROBES):
        if (table[slot].count == 0) | (table[slot].hash == key):
            break
        slot = (slot + np.uint64(1)) & np.uint64(len(table) - 1)
    table[slot].count = table[slot].count * (table[slot].hash == key) + 1
    table[slot].hash = key
    return slot  # type: ignore[return-value]
