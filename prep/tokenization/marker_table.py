"""A tokenizer's special tokens, and where a text spells them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import xxhash
from numpy.typing import NDArray

from prep.core.ragged import Mask, Texts
from prep.tokenization.definition import Definition

Place = tuple[int, bytes]  # A marker, after the offset in its text at which it starts.
Places = dict[int, list[Place]]  # By row, for the rows that have any.

_STEP = 1 << 19  # Bytes at a time: small enough for the arrays to stay in the CPU cache.
_SIEVED_BYTES = 4
_FEW_PAIRS = 4  # Looking for more takes longer than it saves.
_BRACKETED = re.compile(r"<.+>|\[.+\]")


@dataclass(frozen=True)
class MarkerTable:
    ids: Mapping[bytes, int] = field(default_factory=dict)
    strips_left: tuple[bytes, ...] = ()  # The markers that swallow the white space before them.
    strips_right: tuple[bytes, ...] = ()
    all_tokens: bool = False  # Whether those in the corpus's own text are tokens too.
    # Whether only the configuration asked for BOS. Then a text that starts with one gets no second.
    bos_is_implied: bool = False

    @classmethod
    def of(cls, definition: Definition, named: Mapping[str, int]) -> "MarkerTable":
        """`named` has the tokens that the recipe or the configuration gives a role."""
        added = definition["added_tokens"]
        special = {token["content"].encode(): token for token in added if token["special"]}
        ids = {text: token["id"] for text, token in special.items()}
        if definition["model"]["type"] == "BPE":
            # No merge leads to a marker that only the vocabulary has. An EOS like "." is no marker.
            ids |= {text.encode(): named[text] for text in named if _BRACKETED.fullmatch(text)}
        return cls(
            dict(sorted(ids.items())),
            strips_left=tuple(text for text, token in special.items() if token.get("lstrip")),
            strips_right=tuple(text for text, token in special.items() if token.get("rstrip")),
        )

    @cached_property
    def digest(self) -> str:
        """Stored with a cached unit, whose ids may depend on all this."""
        tokens = [*self.ids.items()], self.strips_left, self.strips_right
        return xxhash.xxh3_64_hexdigest(
            repr((tokens, self.all_tokens, self.bos_is_implied)).encode()
        )

    def find(self, texts: Texts) -> Places:
        """The leftmost and longest, as `tokenizers` matches them."""
        starts, data = self._candidates(texts.values), texts.values.data
        rows = texts.offsets.searchsorted(starts, side="right") - 1
        columns = starts, rows, texts.offsets[rows], texts.offsets[rows + 1]
        found, reached = Places(), 0
        for start, row, first, end in zip(*(each.tolist() for each in columns), strict=True):
            head = bytes(data[start : min(end, start + self._lengths[0])])
            for length in self._lengths if start >= reached else ():
                if (marker := head[:length]) in self.ids:
                    found.setdefault(row, []).append((start - first, marker))
                    reached = start + len(marker)
                    break
        return found

    def find_in(self, text: bytes) -> list[Place]:
        return self.find(Texts.of([text])).get(0, [])

    def _candidates(self, values: NDArray[np.uint8]) -> NDArray[np.intp]:
        """Where the first bytes fit. Every build runs this over all its text."""
        found = [np.empty(0, np.intp)]
        for start in range(0, len(values), _STEP):
            if self._may_hold(values[start : start + _STEP + 2]):
                block = values[start : start + _STEP]
                found += (start + np.flatnonzero(block == first) for first in self._first_bytes)
        starts = np.concatenate(found)
        for offset, allowed in enumerate(self._next_bytes, 1):
            starts = starts[allowed.take(values.take(starts + offset, mode="clip"))]
        return np.sort(starts)

    def _may_hold(self, block: NDArray[np.uint8]) -> bool:
        """One of a marker's first two pairs of bytes lies at an even offset, and pairs are rare."""
        if not 0 < len(self._pairs) <= _FEW_PAIRS or self._lengths[-1] < 3:
            return bool(self.ids)
        words = block[: len(block) & ~1].view("<u2")
        return any((words == pair).any() for pair in self._pairs)

    @cached_property
    def _pairs(self) -> set[int]:
        return {int.from_bytes(marker[n : n + 2], "little") for marker in self.ids for n in (0, 1)}

    @cached_property
    def _first_bytes(self) -> set[int]:
        return {marker[0] for marker in self.ids}

    @cached_property
    def _next_bytes(self) -> list[Mask]:
        sieved = range(1, min([_SIEVED_BYTES, *self._lengths]))
        return [np.isin(np.arange(256), [marker[n] for marker in self.ids]) for n in sieved]

    @cached_property
    def _lengths(self) -> list[int]:
        return sorted(set(map(len, self.ids)), reverse=True)


def between(text: bytes, places: Iterable[Place]) -> list[bytes]:
    """The text before each marker, and after the last."""
    pieces, end = [], 0
    for start, marker in places:
        pieces.append(text[end:start])
        end = start + len(marker)
    return [*pieces, text[end:]]
