"""Hashes of words and lines, and a table that counts them, which finds the lines that repeat.

Equal hashes are taken as equal text.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.steps.kernels.characters import (
    BLOCK,
    LINE_BREAK,
    block_at,
    bytes_before,
    find_byte,
    first_bytes,
    flag_below,
    flag_equal,
    literal,
    read_char,
)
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


# Lines.

NEWLINE = ord("\n")
_RETURN, _SPACE = map(ord, "\r ")
_NEXT_LINE, _LINE_SEPARATOR = literal("\x85"), literal("\u2028")


@inlined
def find_newline(text: Text, position: int) -> int:
    return find_byte(text, position, NEWLINE)


@inlined
def _find_possible_break(text: Text, position: int) -> int:
    """The first byte from here on that may start a line break, or the end of the text."""
    while True:  # The zeros after the text end this.
        block = block_at(text, position)
        flags = flag_below(block, _SPACE)
        flags |= flag_equal(block, _NEXT_LINE[0]) | flag_equal(block, _LINE_SEPARATOR[0])
        if flags != 0:
            return position + bytes_before(flags)
        position += BLOCK


@compiled
def read_line(text: Text, start: int) -> tuple[Text, int]:
    """The line that starts here, and where the next does. Breaks are those of `str.splitlines`."""
    position = _find_possible_break(text, start)
    while position < len(text):
        code, kind, following = read_char(text, position)
        if kind & LINE_BREAK:
            if code == _RETURN and following < len(text) and text[following] == NEWLINE:
                following += 1
            return text[start:position], following
        position = _find_possible_break(text, following)
    return text[start:], position


@compiled
def is_repeat(line: Text, table: Records) -> bool:
    """Whether the table has been shown this line before."""
    return bool(table[add(table, hash_text(line, 0, len(line)))].count > 1)
