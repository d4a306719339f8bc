"""Keeps the documents that are in some languages, as CLD2 tells them apart."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from prep.core import keys
from prep.core.documents import FOUND_LANGUAGE, Documents
from prep.core.errors import UsageError
from prep.core.ragged import Texts
from prep.steps.builtin import BuiltinStep, ExcerptBytes, Names, Share, excerpts
from prep.steps.step import Measure

ENGLISH = "en"

_UNKNOWN = "un"
_WINDOW_BYTES, _LEAST_EXCERPT_BYTES, _MOST_EXCERPT_BYTES = 256, 1024, 64 << 10
_DOUBT_BELOW, _DOUBT_ABOVE = 0.45, 0.1  # Around `min_score`. Losing a text is the worse mistake.
_LANGUAGES_FOUND = 3  # In every text. CLD2 fills the list up with "un".
_ISO_CODES = {"iw": "he", "jw": "jv", "zh-Hant": "zh"}  # Where CLD2 has a code of its own.
# CLD2 refuses a text with a control character or a noncharacter.
_PLANE_ENDS = "".join(chr(plane << 16 | last) for plane in range(17) for last in (0xFFFE, 0xFFFF))
_REFUSED = re.compile(f"[\x00-\x1f\x7f-\x9f\ufdd0-\ufdef{_PLANE_ENDS}]")

# A text's languages, the main one first: a name, a code, its percentage and a score.
_Found = Sequence[tuple[str, str, int, float]]


@dataclass(frozen=True)
class Language(BuiltinStep):
    keep: Names = ("en",)
    min_score: Share = 0.65
    excerpt_bytes: ExcerptBytes | None = None  # Unset: it grows with the text.

    name = "language"
    replayable = True
    library = "pycld2"
    thread_safe = True

    def key(self) -> dict[str, object]:
        """The filters after it once took every document for English."""
        return super().key() if set(self.keep) == {ENGLISH} else keys.corrected(super().key())

    def prepare(self) -> None:
        import pycld2

        codes = {code for name, code in pycld2.LANGUAGES if name in pycld2.DETECTED_LANGUAGES}
        known = sorted({_ISO_CODES.get(code, code) for code in codes})
        for code in self.keep:
            if code not in known:
                raise UsageError(
                    f"Step language: keep holds {code!r}, which is none of: {' '.join(known)}."
                )

    def apply(self, documents: Documents) -> Documents:
        codes, percents = self._languages(documents.texts)
        is_kept = np.isin(codes, self.keep)
        scores = (percents * is_kept).sum(axis=1) / 100
        fails = (scores == 0) | (scores < self.min_score)
        is_unknown, is_other = codes[:, 0] == _UNKNOWN, ~is_kept[:, 0]
        broken = {"unknown": fails & is_unknown, "other": fails & is_other, "low_score": fails}
        main = codes[np.arange(len(codes)), is_kept.argmax(axis=1)].astype(object)
        documents = replace(documents, fields={**documents.fields, FOUND_LANGUAGE: main})
        return self.drop_broken(documents, broken)

    def measure(self, documents: Documents) -> dict[str, Measure]:
        codes, percents = self._languages(documents.texts)
        scores = (percents * np.isin(codes, self.keep)).sum(axis=1) / 100
        return {"language.low_score": Measure("min_score", scores, self.min_score)}

    def bytes_by_language(self, texts: Texts) -> Counter[str]:
        """Each text counts for its main language, if that is known."""
        sizes, codes = Counter[str](), self._languages(texts)[0][:, 0]
        for code, size in zip(codes.tolist(), texts.lengths.tolist(), strict=True):
            sizes[code] += size * (code != _UNKNOWN)
        return +sizes

    def _languages(self, texts: Texts) -> tuple[NDArray[np.str_], NDArray[np.int64]]:
        """Codes and percentages: a row for each text, and a column for each of its languages."""
        if self.excerpt_bytes:
            each = map(_detect, excerpts(texts, self.excerpt_bytes))
        else:
            each = map(self._detect_closely, texts.buffers())
        found = list(chain.from_iterable(each))
        codes = np.array([_ISO_CODES.get(code, code) for _, code, _, _ in found], str)
        codes = codes.reshape(-1, _LANGUAGES_FOUND)
        return codes, np.array([percent for _, _, percent, _ in found]).reshape(codes.shape)

    def _detect_closely(self, text: bytes | memoryview) -> _Found:
        """By a tenth of a long text, or by all of it if that leaves the verdict in doubt."""
        size = min(max(len(text) // 10, _LEAST_EXCERPT_BYTES), _MOST_EXCERPT_BYTES)
        found = _detect(_spread_excerpt(text, size))
        kept = sum(share for _, code, share, _ in found if _ISO_CODES.get(code, code) in self.keep)
        in_doubt = kept and -_DOUBT_BELOW < kept / 100 - self.min_score < _DOUBT_ABOVE
        if in_doubt and size < min(len(text), _MOST_EXCERPT_BYTES):
            return _detect(_spread_excerpt(text, _MOST_EXCERPT_BYTES))
        return found


def _spread_excerpt(text: bytes | memoryview, size: int) -> bytes:
    """About so many bytes, in windows at equal distances."""
    if len(text) <= size:
        return bytes(text)
    stride = len(text) // (windows := size // _WINDOW_BYTES)
    starts = range((stride - _WINDOW_BYTES) // 2, stride * windows, stride)
    joined = b" ".join([text[start : start + _WINDOW_BYTES] for start in starts])
    return joined.decode(errors="ignore").encode()


def _detect(text: bytes) -> _Found:
    import pycld2

    found: _Found
    try:
        found = pycld2.detect(text, isPlainText=True, bestEffort=True)[2]
    except pycld2.error:
        found = pycld2.detect(_REFUSED.sub(" ", text.decode()), isPlainText=True, bestEffort=True)[
            2
        ]
    return found
