"""Encoding batches of documents: with the fast engine where it is trusted, else the reference."""

import logging
import re
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, islice

import numpy as np

from prep.core.errors import ShardmillError
from prep.core.ragged import Ragged, TextList, Texts, gather
from prep.tokenization.engines import Engine, Reference, load_reference
from prep.tokenization.fast import Refused, SuspectFinder, load_fast
from prep.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)

REFERENCE_PART_BYTES = 500_000
FAST_PART_BYTES = 4_000_000
_EXCERPTS = 3  # Cross-checked in every batch.
CALL_BYTES = 2_000_000  # Of the parts of long texts.
_CONTEXT_BYTES = 256
_TRIES = 16
_WORD_END = re.compile(r"(?<=\S)(?:[ \n,]|。|，)(?=\S)".encode())


class EnginesDisagree(ShardmillError):
    """The fast engine gave wrong ids, so nothing that it made for this tokenizer can be trusted."""


class Encoder:
    """Several threads may share one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._finder = SuspectFinder(tokenizer.suspects or ())
        self._fast: Engine | None = None
        with ThreadPoolExecutor(1) as pool:  # Each engine takes a fifth of a second to load.
            fast = None if tokenizer.suspects is None else pool.submit(load_fast, tokenizer)
            self._reference = load_reference(tokenizer.library, tokenizer.files)
            with suppress(Refused):  # This machine may lack what the driver's has.
                self._fast = fast.result() if fast else None

    @property
    def engine(self) -> str:
        return (self._fast or self._reference).name

    def batch_bytes(self, threads: int) -> int:
        """The least text worth a call.

        One to the fast engine has a fixed cost, and gives each of its threads a MB at a time.
        Any more only takes memory, which the kernel must clear for every batch.
        """
        if not self._fast:
            return 1_000_000
        return (6 if threads == 1 else min(threads, 16)) * 1_000_000

    def encode(self, texts: TextList, threads: int = 1) -> Ragged:
        """A row of ids for each text, without markers. Raises EnginesDisagree."""
        texts = Texts.of(texts)
        if (fast := self._fast) and len(texts):
            encode = partial(self._encode_fast, fast, threads=threads)
            try:
                return encode_in_parts(encode, texts, self._reference, FAST_PART_BYTES)
            except Refused as reason:
                names = fast.name, self._reference.name
                log.warning("%s failed on a batch, so %s takes over.\n%s", *names, reason)
                self._fast = None
        return self._encode_by_reference(texts, threads)

    def _encode_by_reference(self, texts: Texts, threads: int) -> Ragged:
        encode = partial(self._reference.encode, threads=threads)
        return encode_in_parts(encode, texts, self._reference, REFERENCE_PART_BYTES)

    def _encode_fast(self, fast: Engine, texts: Texts, threads: int) -> Ragged:
        suspects = np.array(self._finder.find(texts), np.intp)
        trusted = texts.replace(suspects, Texts.of([b""] * len(suspects)))
        # The sample rides at the end of the batch, so that it meets the engine in the same state.
        sample = _sample(trusted, excerpt_bytes=1024 if self._reference.quick else 160)
        ids = fast.encode(Texts.concatenate([trusted, Texts.of(sample)]), threads)
        expected = self._reference.encode(sample, 1).astype(ids.values.dtype)
        if any(ids[len(texts) + n] != expected[n] for n in range(len(sample))):
            raise EnginesDisagree(f"{fast.name} gave other ids than {self._reference.name}")
        ids = Ragged(ids.values[: ids.offsets[len(texts)]], ids.offsets[: len(texts) + 1])
        if len(suspects):
            redone = self._encode_by_reference(Texts.of(texts[n] for n in suspects), threads)
            return ids.replace(suspects, redone)
        return ids


def _sample(texts: Texts, excerpt_bytes: int) -> list[bytes]:
    """Excerpts from across the batch, at places that depend only on the batch."""
    seed = zlib.crc32(texts[0][:64] + texts[len(texts) - 1][-64:], len(texts))
    sample = []
    for turn in range(min(_EXCERPTS, len(texts))):
        text = texts[(seed + turn * len(texts) // min(_EXCERPTS, len(texts))) % len(texts)]
        start = seed % max(1, len(text) - excerpt_bytes)
        sample.append(whole_characters(text[start : start + excerpt_bytes]))
    return sample


_encoders: dict[object, Encoder] = {}


def encoder(tokenizer: Tokenizer) -> Encoder:
    """The last one is kept, since engines take a while to load and tens of MB to warm up."""
    key = (tokenizer.fingerprint, tokenizer.suspects)
    if (found := _encoders.get(key)) is None:
        _encoders.clear()
        found = _encoders[key] = Encoder(tokenizer)
    return found


def encode_in_parts(
    encode: Callable[[Texts], Ragged], texts: Texts, reference: Reference, part_bytes: int
) -> Ragged:
    """Cuts up texts longer than `part_bytes`: an engine can take 200 bytes for each byte."""
    if not reference.local or texts.lengths.max(initial=0) <= part_bytes:
        return encode(texts)
    cut = [list(_parts(reference, text, part_bytes)) for text in texts]
    calls = gather(chain.from_iterable(cut), CALL_BYTES, len)
    ids = Ragged.concatenate([encode(Texts.of(call)).astype(np.int32) for call in calls])
    return Ragged(ids.values, ids.offsets[np.cumsum([0, *map(len, cut)])])


def whole_characters(data: bytes) -> bytes:
    """A slice of UTF-8, less any character that an end of the slice cuts."""
    return data.decode(errors="ignore").encode()


def _parts(reference: Reference, text: bytes, part_bytes: int) -> Iterator[bytes]:
    start = 0
    for near in range(part_bytes, len(text), part_bytes):
        if border := _safe_border(reference, text, near, near + part_bytes // 2):
            end, next_start = border
            yield text[start:end]
            start = next_start
    yield text[start:]


def _safe_border(
    reference: Reference, text: bytes, start: int, stop: int
) -> tuple[int, int] | None:
    """Where one part may end and the next begin, shown by encoding the place both ways."""
    for match in islice(_WORD_END.finditer(text, start, stop), _TRIES):
        end = match.start()
        left = whole_characters(text[max(0, end - _CONTEXT_BYTES) : end])
        right = whole_characters(text[end : end + _CONTEXT_BYTES])
        together = reference.encode([left + right], 1).values
        # A tokenizer that puts a space before every text must not be given a second one.
        for skipped in (0, 1) if right.startswith(b" ") else (0,):
            if np.array_equal(reference.encode([left, right[skipped:]], 1).values, together):
                return end, end + skipped
    return None
