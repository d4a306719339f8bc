"""Turns ids back into bytes with a table, which is many times faster than a tokenizer's library.

The table is made from `tokenizer.json` alone, so the result does not depend on what is installed.
It undoes no normalizer, and knows nothing of an unknown token: text.py checks every result.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Ragged, Texts

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SUBSTITUTES = iter(range(0x100, 0x200))
# The character that stands for each byte in a byte-level vocabulary.
BYTE_ALPHABET = [chr(byte if byte in _PRINTABLE else next(_SUBSTITUTES)) for byte in range(256)]
_TO_LATIN_1 = {ord(character): byte for byte, character in enumerate(BYTE_ALPHABET)}
_BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
_SENTENCEPIECE_SPACE = "\u2581"

_WORD = 8  # Bytes are copied this many at a time.
_STEP = 1 << 15  # Ids at a time: few enough for the arrays to stay in the CPU cache.


class Spellings:
    """The bytes that each id stands for."""

    def __init__(self, definition: bytes, vocab_size: int) -> None:
        # The last entry is empty, and stands for any id that the vocabulary lacks.
        tokens = [b""] * (vocab_size + 1)
        for token_id, spelling in _spelled_tokens(json.loads(definition)):
            if token_id < vocab_size:
                tokens[token_id] = spelling
        table = Texts.of(tokens)
        self._starts, self._lengths = table.offsets[:-1], table.lengths
        self._words = _words_of(np.append(table.values, np.zeros(_WORD, np.uint8)))
        self._first_words = self._words[self._starts]

    def spell(self, sequences: Ragged) -> Texts:
        """The bytes of each row of ids. They need not be valid UTF-8."""
        ids, borders = sequences.values, sequences.offsets
        parts, offsets, size = [np.empty(0, np.uint8)], np.zeros(len(borders), np.int64), 0
        for start in range(0, len(ids), _STEP):
            part, ends = self._spell_ids(ids[start : start + _STEP].astype(np.intp))
            ending = slice(*borders.searchsorted([start, start + _STEP], side="right"))
            offsets[ending] = size + ends[borders[ending] - start - 1]
            parts.append(part)
            size += len(part)
        return Texts(np.concatenate(parts), offsets)

    def _spell_ids(self, ids: NDArray[np.intp]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """Their bytes, and where each id's end.

        Each token is written in whole words, so up to seven bytes spill over its end. They land in
        the first words of the tokens that follow. So the first words are written last, in order.
        """
        lengths = self._lengths.take(ids, mode="clip")
        ends = np.cumsum(lengths)
        starts, text = ends - lengths, np.empty(ends[-1] + _WORD, np.uint8)
        words, done = _words_of(text), _WORD
        longer = np.flatnonzero(lengths > done)
        while len(longer):
            words[starts[longer] + done] = self._words[self._starts[ids[longer]] + done]
            done += _WORD
            longer = longer[lengths[longer] > done]
        words[starts] = self._first_words.take(ids, mode="clip")
        return text[:-_WORD], ends


def _words_of(data: NDArray[np.uint8]) -> NDArray[np.void]:
    """A view in which entry `n` is the word that starts at byte `n`."""
    return np.ndarray(len(data) - _WORD + 1, f"V{_WORD}", data, strides=(1,))


def _spelled_tokens(definition: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
    vocab, spell = definition["model"]["vocab"], _spelling_rule(definition)
    if not isinstance(vocab, dict):
        vocab = {piece: number for number, (piece, _) in enumerate(vocab)}
    yield from ((token_id, spell(token)) for token, token_id in vocab.items())
    for added in definition["added_tokens"]:
        yield added["id"], added["content"].replace(_SENTENCEPIECE_SPACE, " ").encode()


def _spelling_rule(definition: dict[str, Any]) -> Callable[[str], bytes]:
    """How this kind of vocabulary writes a token."""
    model = definition["model"]
    if '"ByteLevel"' in json.dumps([definition["pre_tokenizer"], definition["normalizer"]]):
        return lambda token: token.translate(_TO_LATIN_1).encode("latin-1", "replace")
    if prefix := model.get("continuing_subword_prefix"):  # WordPiece
        return lambda token: f" {token}".removeprefix(f" {prefix}").encode()
    as_bytes = _BYTE_TOKENS if model.get("byte_fallback") else {}
    return lambda token: as_bytes.get(token) or token.replace(_SENTENCEPIECE_SPACE, " ").encode()
