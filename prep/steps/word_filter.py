"""What the four filters share: each judges a document by the ways of its language.

A `language` step before them says what that is. Without one, every document is taken for English.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.core.documents import FOUND_LANGUAGE, Documents
from prep.core.ragged import Mask, Texts
from prep.steps.builtin import CompiledStep
from prep.steps.language import ENGLISH
from prep.steps.step import Measure

# The rules in order, and the texts if the step rewrites them. A rule with no limit is a mask of the
# texts that break it.
Judgement = tuple[dict[str, Measure | Mask], Texts | None]

_WITHOUT_FULL_STOPS = ("bo", "dz", "km", "lo", "th")  # Or none that Unicode calls one.
_WITHOUT_SPACES = (*_WITHOUT_FULL_STOPS, "ja", "my", "zh")
_LETTERS_PER_CHAR = {"ja": 2, "ko": 2, "zh": 3}  # It takes about so many to say as much in English.

# The kernels take this control character for a space, and it can be told from the text's own.
_WORD_BREAK = 0x1F
# The code points of scripts without spaces, and the mean length of a word in each.
_WORD_CHARS = [
    *[(0xE00, 0x109F, 4), (0x1780, 0x17FF, 4)],  # Thai, Lao, Tibetan and Burmese; Khmer.
    *[(0x3040, 0x31FF, 2), (0x3400, 0x9FFF, 2), (0xF900, 0xFAFF, 2), (0x20000, 0x3FFFF, 2)],
]
_PUNCTUATION = [(0x104A, 0x104B), (0x3001, 0x3003), (0x3008, 0x301F), (0xFF01, 0xFF0F)]
_PUNCTUATION += [(0xFF1A, 0xFF1F), (0xFF61, 0xFF64)]
_MULTIPLIERS = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)


@dataclass(frozen=True)
class Writing:
    """How a language is written."""

    code: str

    @property
    def is_english(self) -> bool:
        return self.code == ENGLISH

    @property
    def has_spaces(self) -> bool:
        return self.code not in _WITHOUT_SPACES

    @property
    def has_full_stops(self) -> bool:
        return self.code not in _WITHOUT_FULL_STOPS

    @property
    def letters_per_char(self) -> int:
        return _LETTERS_PER_CHAR.get(self.code, 1)

    def in_words(self, texts: Texts) -> Texts:
        """With a break between any two words."""
        return texts if self.has_spaces else Texts.of(map(_with_word_breaks, texts))

    def restored(self, texts: Texts) -> Texts:
        """Undoes `in_words`."""
        mark = bytes([_WORD_BREAK])
        return texts if self.has_spaces else Texts.of(text.replace(mark, b"") for text in texts)


class WordFilter(CompiledStep):
    replayable = True

    @abstractmethod
    def judge(self, texts: Texts, writing: Writing, in_full: bool = False) -> Judgement:
        """The texts are all in one language. The rules' names must not depend on which.

        Unless `in_full`, counting may stop as soon as a text is known to pass.
        """

    def rule(self, setting: str, values: NDArray[Any], applies: bool = True) -> Measure:
        values = values if applies else np.full(len(values), np.nan)
        return Measure(setting, values, getattr(self, setting))

    def measure(self, documents: Documents) -> dict[str, Measure]:
        codes = documents.fields.get(FOUND_LANGUAGE, np.full(len(documents), ENGLISH))
        measures: dict[str, Measure] = {}
        for code in sorted(set(codes)):
            rows = codes == code
            rules, _ = self.judge(documents.texts.select(rows), Writing(code), in_full=True)
            for name, rule in rules.items():
                if isinstance(rule, Measure):
                    blank = rule._replace(values=np.full(len(documents), np.nan))
                    measures.setdefault(f"{self.name}.{name}", blank).values[rows] = rule.values
        return measures

    def apply(self, documents: Documents) -> Documents:
        texts, codes = documents.texts, documents.fields.get(FOUND_LANGUAGE)
        found = [] if codes is None else sorted(set(codes))
        if codes is None or len(found) < 2:
            return self.drop_broken(documents, *self._broken(texts, Writing(*found or [ENGLISH])))
        broken: dict[str, Mask] = {}
        for code in found:
            rows = codes == code
            its_broken, rewritten = self._broken(documents.texts.select(rows), Writing(code))
            for rule, which in its_broken.items():
                broken.setdefault(rule, np.zeros(len(texts), bool))[rows] = which
            texts = texts if rewritten is None else texts.replace(np.flatnonzero(rows), rewritten)
        return self.drop_broken(documents, broken, texts if self.rewrites else None)

    def _broken(self, texts: Texts, writing: Writing) -> tuple[dict[str, Mask], Texts | None]:
        rules, rewritten = self.judge(texts, writing)
        return {n: r.broken if isinstance(r, Measure) else r for n, r in rules.items()}, rewritten


def with_plain_line_ends(texts: Texts) -> Texts:
    """Each CRLF as one line feed."""
    if not (texts.values == ord("\r")).any():
        return texts
    return Texts.of(text.replace(b"\r\n", b"\n") for text in texts)


def _with_word_breaks(text: bytes) -> bytes:
    """Cuts a script without spaces into pieces that are on average as long as its words.

    The rules only count words and look for repeats, so they need no dictionary. A hash of the two
    characters beside a place decides whether to cut there, so a phrase is cut alike each time.
    """
    codes = np.frombuffer(text.decode().encode("utf-32-le"), "<u4")
    lengths = _word_lengths().take(codes, mode="clip")
    left, right = lengths[:-1], lengths[1:]
    draws = (codes[:-1] * _MULTIPLIERS[0] + codes[1:]) * _MULTIPLIERS[1] >> 16
    cuts = (left != right) | ((left > 0) & (draws % np.maximum(left, 1) == 0))
    cuts &= (codes[:-1] > ord(" ")) & (codes[1:] > ord(" "))
    return (
        np.insert(codes, np.flatnonzero(cuts) + 1, _WORD_BREAK)
        .tobytes()
        .decode("utf-32-le")
        .encode()
    )


@cache
def _word_lengths() -> NDArray[np.uint8]:
    """By code point: 0 in a script with spaces, and 1 for a mark that is a word of its own."""
    lengths = np.zeros(0x40001, np.uint8)
    for first, last, length in _WORD_CHARS + [(*marks, 1) for marks in _PUNCTUATION]:
        lengths[first : last + 1] = length
    return lengths
