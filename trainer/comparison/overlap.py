"""Finds held-out items that are in a training split: whole, lightly edited or inside other text.

Both sides are reduced to their letters: ASCII is put in lower case, and loses its spaces and
punctuation. The training side is spelled straight from its ids, so any tokenizer and any kind of
document will do. It is hashed in windows that start at every eighth byte, and the held-out side in
windows that start at every byte, so any shared passage a little longer than a window is found.

    An item of          is seen if the training split has
    128 letters or more half of it, in passages of 64 letters; or 1,000 letters of it in a row
    31 to 127 letters   all of it, in a row
    any length          a document with exactly its text

The cost is one pass over the split's ids, and about 30 bytes of memory for each held-out letter.
"""

import string
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from prep.core.ragged import Mask, Ragged, Texts
from prep.dataset import Dataset
from prep.dataset.spelling import Spellings
from trainer.evaluation.items import Item

_WORD = 8  # Bytes.
_LONG_WINDOW, _SHORT_WINDOW = 8 * _WORD, 3 * _WORD
_LONG, _SHORT = 2 * _LONG_WINDOW, _SHORT_WINDOW + _WORD - 1  # The fewest letters of each kind.
_LONG_PASSAGE = 1000
_CHUNK_TOKENS, _CHUNK_OVERLAP = 1 << 18, 1 << 10
_SIEVE_BITS = 24
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_LOWER_CASE = bytes(range(256)).lower()
_NOT_LETTERS = bytes(set(range(128)) - set((string.ascii_letters + string.digits).encode()))

Hashes = NDArray[np.uint64]


def seen_in_training(items: Sequence[Item], dataset: Dataset) -> Mask:
    texts = [_searched_letters(item) for item in items]
    long = _LongTexts([text if len(text) >= _LONG else b"" for text in texts])
    short = _ShortTexts([text if _SHORT <= len(text) < _LONG else b"" for text in texts])
    for chunk in _training_letters(dataset):
        long.search(chunk)
        short.search(chunk)
    return long.seen() | short.seen | _exact_copies(items, dataset)


def _letters(text: bytes) -> bytes:
    return text.translate(_LOWER_CASE, _NOT_LETTERS)


def _searched_letters(item: Item) -> bytes:
    """A question is known by its own words, since a page may set its choices out in any way."""
    question = _letters(item.prompt.encode())
    return question if len(question) >= _SHORT else question + _letters(item.text.encode())


def _training_letters(dataset: Dataset) -> Iterator[bytes]:
    info, split = dataset.tokenizer, dataset["train"]
    spellings = Spellings((dataset.tokenizer_path / "tokenizer.json").read_bytes(), info.vocab_size)
    for shard in range(len(split.shards)):
        tokens = split.shard_tokens(shard)
        for start in range(0, len(tokens), _CHUNK_TOKENS):
            ids = tokens[start : start + _CHUNK_TOKENS + _CHUNK_OVERLAP]
            # Without the markers, a held-out document is found even if it was cut into several.
            for marker in {info.bos_id, info.eos_id} - {None}:
                ids = ids[ids != marker]
            yield _letters(spellings.spell(Ragged(ids, np.array([0, len(ids)])))[0])


def _exact_copies(items: Sequence[Item], dataset: Dataset) -> Mask:
    digests = (xxhash.xxh3_128_digest((item.prompt + item.text).encode()) for item in items)
    hashes = np.frombuffer(b"".join(digests), "<u8")[::2]
    split, seen = dataset["train"], np.zeros(len(items), bool)
    for shard in range(len(split.shards)):
        seen |= np.isin(hashes, split.shard_docs(shard)["hash"][:, 0])
    return seen


def _hash_aligned(text: bytes, window: int) -> Hashes:
    """Of the windows that start at every eighth byte."""
    words = np.frombuffer(text, "<u8", len(text) // _WORD)
    hashes = np.zeros(max(0, len(words) - window // _WORD + 1), np.uint64)
    for number in range(window // _WORD):
        hashes ^= hashes >> np.uint64(32)
        hashes += words[number : number + len(hashes)]
        hashes *= _MULTIPLIER
    return hashes


def _hash_all(text: bytes, window: int) -> Hashes:
    """Of the windows that start at every byte."""
    hashes = np.zeros(max(0, len(text) - window + 1), np.uint64)
    for shift in range(_WORD):
        hashes[shift::_WORD] = _hash_aligned(text[shift:], window)
    return hashes


class _HashSet:
    """Sorted hashes, behind a table of their first bits that turns most look-ups away."""

    def __init__(self, hashes: Hashes) -> None:
        self.hashes = np.sort(hashes)
        self._sieve = np.zeros(1 << _SIEVE_BITS, bool)
        self._sieve[self._first_bits(self.hashes)] = True

    def find(self, hashes: Hashes) -> NDArray[np.intp]:
        """The indices of those that are in the set."""
        maybe = np.flatnonzero(self._sieve[self._first_bits(hashes)])
        nearest = self.hashes.take(self.hashes.searchsorted(hashes[maybe]), mode="clip")
        found: NDArray[np.intp] = maybe[nearest == hashes[maybe]]
        return found

    @staticmethod
    def _first_bits(hashes: Hashes) -> NDArray[Any]:
        return (hashes >> np.uint64(64 - _SIEVE_BITS)).view(np.int64)


class _LongTexts:
    def __init__(self, texts: list[bytes]) -> None:
        self._texts = Texts.of(texts)
        self._windows = _hash_all(self._texts.values.tobytes(), _LONG_WINDOW)
        self._wanted = _HashSet(self._windows)
        self._found = np.zeros(len(self._wanted.hashes), bool)

    def search(self, chunk: bytes) -> None:
        hashes = _hash_aligned(chunk, _LONG_WINDOW)
        self._found[self._wanted.hashes.searchsorted(hashes[self._wanted.find(hashes)])] = True

    def seen(self) -> Mask:
        starts = _HashSet(self._wanted.hashes[self._found]).find(self._windows)
        covered = np.zeros_like(self._texts.values)
        for shift in range(_LONG_WINDOW):
            covered[starts + shift] = 1
        passage = b"\1" * _LONG_PASSAGE
        return np.array(
            [
                bool(flags) and (2 * flags.count(1) >= len(flags) or passage in flags)
                for flags in Texts(covered, self._texts.offsets)
            ]
        )


class _ShortTexts:
    def __init__(self, texts: list[bytes]) -> None:
        self.seen = np.zeros(len(texts), bool)
        self._texts = texts
        # Wherever a text lies, one of eight neighbouring windows is aligned. Those in its middle
        # are taken, since many questions begin alike.
        self._places: dict[int, list[tuple[int, int]]] = {}
        for row, text in enumerate(texts):
            if text:
                first = (len(text) - _SHORT) // 2
                hashes = _hash_all(text[first : first + _SHORT], _SHORT_WINDOW)
                for offset, value in enumerate(hashes.tolist(), first):
                    self._places.setdefault(value, []).append((row, offset))
        self._wanted = _HashSet(np.array(list(self._places), np.uint64))

    def search(self, chunk: bytes) -> None:
        hashes = _hash_aligned(chunk, _SHORT_WINDOW)
        for word in self._wanted.find(hashes).tolist():
            for row, offset in self._places[int(hashes[word])]:
                if (start := word * _WORD - offset) >= 0:
                    self.seen[row] |= chunk.startswith(self._texts[row], start)
