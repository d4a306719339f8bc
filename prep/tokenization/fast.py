"""The fast engine, gigatoken, and the tokenizers and texts for which it may stand in.

It is never a reference, and runs only once vetted. A kind of tokenizer is refused where a
difference could hide from the checks in `vetting`.
"""

import mmap
import resource
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Ragged, TextList, Texts
from prep.recipe.settings import MB
from prep.tokenization import definition as definitions
from prep.tokenization.definition import Definition, dump, ordinary_added_tokens, steps
from prep.tokenization.engines import Engine, SentencePiece, failing_as
from prep.tokenization.tokenizer import DEFINITION, MODEL, Ranges, Tokenizer

_STEP = 1 << 18  # Bytes at a time: small enough for the arrays to stay in the CPU cache.
CACHE_BYTES = 256 * MB  # For one thread. Each has a cache of its own.
_MOST_CACHE_BYTES = 2 * CACHE_BYTES


class Refused(Exception):
    """The engine cannot load this tokenizer, or failed on a text."""


def load_fast(tokenizer: Tokenizer) -> Engine:
    """Raises Refused."""
    definition = definitions.outline(tokenizer.files[DEFINITION])
    if tokenizer.library == "sentencepiece":
        return _for_sentencepiece(definition, tokenizer.files[MODEL])
    return Gigatoken(_for_text(definition))


def check_kind(tokenizer: Tokenizer) -> None:
    """Raises Refused."""
    definition = definitions.outline(tokenizer.files[DEFINITION])
    model = definition["model"]
    _require(tokenizer.library != "bytes", "bytes need no engine")
    _require(model["type"] == "BPE", "the model is not BPE")
    if tokenizer.library == "sentencepiece":
        _check_sentencepiece(tokenizer.files[MODEL])
        return
    _require(
        not (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")),
        "the model marks the parts of words",
    )
    _require(all(map(_is_plain, steps(definition["normalizer"]))), "of its normalizer")
    _check_added_tokens(definition)


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Refused(otherwise)


def _is_plain(normalizer: dict[str, Any]) -> bool:
    return normalizer["type"] in ("NFC", "Prepend") or normalizer.get("pattern") == {"String": " "}


def _check_added_tokens(definition: Definition) -> None:
    ordinary = ordinary_added_tokens(definition)
    _require(
        not any(token[flag] for token in ordinary for flag in ("lstrip", "rstrip", "single_word")),
        "an added token depends on the text around it",
    )
    _require(
        len({token["normalized"] for token in ordinary}) < 2,
        "added tokens are matched in two passes",
    )
    # The reference finds a special token before it decides to leave it alone, and so misses an
    # ordinary one that overlaps it. The fast engine is not told of special tokens at all.
    special = [token["content"] for token in definition["added_tokens"] if token["special"]]
    _require(
        not any(_hides(first, token["content"]) for token in ordinary for first in special),
        "an added token overlaps a special one",
    )


def _hides(first: str, second: str) -> bool:
    return second in first or any(second.startswith(first[cut:]) for cut in range(1, len(first)))


def _check_sentencepiece(data: bytes) -> None:
    from prep.tokenization.conversion import Piece, parse

    model = parse(data)
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == Piece.NORMAL}
    _require(all(piece.type != Piece.UNUSED for piece in model.pieces), "some pieces are disabled")
    _require(set("".join(scores)) <= scores.keys(), "a piece holds a character that has no id")
    # SentencePiece breaks a tie by position and a list of merges by rank. The two agree only on
    # runs of one character, which the vetting tries at every length.
    merged = {piece: score for piece, score in scores.items() if len(piece) > 1}
    counts = Counter(merged.values())
    tied = [piece for piece, score in merged.items() if counts[score] > 1]
    _require(all(len(set(piece)) == 1 for piece in tied), "pieces have equal scores")


def _for_text(definition: Definition) -> bytes:
    """gigatoken would match special tokens in text, so it is not told of them."""
    added = ordinary_added_tokens(definition)
    return dump(definition | {"added_tokens": added, "post_processor": None})


def _for_sentencepiece(definition: Definition, data: bytes) -> Engine:
    from prep.tokenization.conversion import Piece, parse

    model = parse(data)
    definition["added_tokens"] = [
        definitions.added_token(piece.piece, index, special=False)
        for index, piece in enumerate(model.pieces)
        if piece.type == Piece.USER_DEFINED
    ]
    if normalizes := _normalizes(model):
        definition["normalizer"] = None
    engine: Engine
    if model.trainer_spec.byte_fallback:
        engine = Gigatoken(_for_text(definition))
    else:
        engine = _WithoutByteFallback(definition)
    return _Normalized(SentencePiece(data), engine) if normalizes else engine


def _normalizes(model: Any) -> bool:
    """Only sentencepiece itself applies these rules exactly, and it finds symbols afterwards."""
    spec = model.normalizer_spec
    if spec.precompiled_charsmap or spec.remove_extra_whitespaces:
        return True
    return any(piece.type == piece.USER_DEFINED for piece in model.pieces)


class _Normalized:
    def __init__(self, normalizer: SentencePiece, engine: Engine) -> None:
        self._normalizer = normalizer
        self._engine = engine
        self.name = engine.name

    def encode(self, texts: TextList, threads: int) -> Ragged:
        return self._engine.encode(self._normalizer.normalize(texts), threads)


class _WithoutByteFallback:
    """gigatoken insists on byte tokens: lend it some, and read each run of them as unknown."""

    def __init__(self, definition: Definition) -> None:
        definition = definitions.parse(dump(definition))
        model = definition["model"]
        self._unknown: int = model["vocab"][model["unk_token"]]
        self._first_byte = len(model["vocab"])
        model["vocab"] |= {f"<0x{byte:02X}>": self._first_byte + byte for byte in range(256)}
        model["byte_fallback"] = True
        self._engine = Gigatoken(_for_text(definition))
        self.name = self._engine.name

    def encode(self, texts: TextList, threads: int) -> Ragged:
        encoded = self._engine.encode(texts, threads)
        ids, lent = encoded.values, np.flatnonzero(encoded.values >= self._first_byte)
        owners = encoded.offsets.searchsorted(lent, side="right") - 1
        repeats = 1 + np.flatnonzero((np.diff(lent) == 1) & (np.diff(owners) == 0))
        ids[lent] = self._unknown
        dropped = np.bincount(owners[repeats], minlength=len(texts))
        return Ragged.from_lengths(np.delete(ids, lent[repeats]), encoded.lengths - dropped)


class SuspectFinder:
    """Knows a character by its first three bytes.

    That is exact up to U+FFFF. Above, a suspect casts doubt on its whole block of 64.
    """

    def __init__(self, suspects: Ranges) -> None:
        self._table = np.zeros(1 << 18, bool)
        for first, stop in suspects:
            if first < 0x800:  # Two bytes, followed by anything.
                self._table[first << 6 : min(stop, 0x800) << 6] = True
            # The lead bytes E0 and F0 give keys that start at 0x20000 and 0x30000.
            if stop > 0x800 and first < 0x10000:
                self._table[0x20000 + max(first, 0x800) : 0x20000 + min(stop, 0x10000)] = True
            if stop > 0x10000:
                blocks = max(first, 0x10000) >> 6, (stop + 63) >> 6
                self._table[0x30000 + blocks[0] : 0x30000 + blocks[1]] = True
        # Most accented, Greek and Cyrillic text then needs no look-up at all.
        self._lowest_lead = 0xC0 + (int(self._table.argmax()) >> 12)

    def find(self, texts: TextList) -> list[int]:
        """The indices of the texts that hold a suspect, in order. ASCII is never suspect."""
        texts, owners = Texts.of(texts), set[int]()
        for start in range(0, len(texts.values), _STEP):
            if texts.values[start : start + _STEP].max() >= self._lowest_lead:
                hits = start + self._hits(texts.values[start:])
                owners.update((texts.offsets.searchsorted(hits, side="right") - 1).tolist())
        return sorted(owners)

    def _hits(self, data: NDArray[np.uint8]) -> NDArray[np.intp]:
        leads = np.flatnonzero(data[:_STEP] >= self._lowest_lead)
        keys = np.zeros(len(leads), np.int32)
        for offset in range(3):
            keys <<= 6
            keys |= data.take(leads + offset, mode="clip") & 0x3F
        return leads[self._table.take(keys)]


class Gigatoken:
    name = "gigatoken"

    def __init__(self, definition: bytes) -> None:
        self._definition = definition
        self._limit = self._calls = 0
        self._call_ended = threading.Condition()
        self._load()

    def encode(self, texts: TextList, threads: int) -> Ragged:
        with self._one_more_call(threads), failing_as(Refused):
            batch = _as_awkward(Texts.of(texts))
            layout = self._backend.encode_batch(batch, parallel=threads > 1).layout
            return Ragged(layout.content.data, layout.offsets.data)

    @contextmanager
    def _one_more_call(self, threads: int) -> Iterator[None]:
        with self._call_ended:
            self._bound_cache(threads)
            self._calls += 1
        try:
            yield
        finally:
            with self._call_ended:
                self._calls -= 1
                self._call_ended.notify_all()

    def _bound_cache(self, threads: int) -> None:
        """Its cache of words grows without bound, and only a new engine starts an empty one."""
        if not self._limit:  # By the first batch, the steps have taken the memory that they need.
            self._limit = resident_bytes() + min(threads * CACHE_BYTES, _MOST_CACHE_BYTES)
        # Another thread's call would keep the old cache alive.
        self._call_ended.wait_for(lambda: not self._calls or resident_bytes() <= self._limit)
        if not self._calls and resident_bytes() > self._limit:
            self._backend: Any = None
            self._load()
            # The limit rises only if something else holds the memory, so that we do not thrash.
            self._limit = max(self._limit, resident_bytes() + CACHE_BYTES // 4)

    def _load(self) -> None:
        with failing_as(Refused):
            import awkward  # noqa: F401  # Not at the first batch, when other threads would wait.
            from gigatoken import Tokenizer

            self._backend = Tokenizer.from_json(self._definition).backend


def _as_awkward(texts: Texts) -> Any:
    """The one form in which gigatoken takes a batch's buffers as they are."""
    import awkward as ak

    values = ak.contents.NumpyArray(texts.values, parameters={"__array__": "byte"})
    offsets, kind = ak.index.Index64(texts.offsets), {"__array__": "bytestring"}
    return ak.Array(ak.contents.ListOffsetArray(offsets, values, parameters=kind))


def resident_bytes() -> int:
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # The peak; macOS counts bytes.
