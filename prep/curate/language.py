"""Keeps the documents that are in some languages, as CLD2 tells them apart."""

import re
from dataclasses import dataclass

import numpy as np

from prep.curate.builtin import BuiltinStep
from prep.curate.excerpt import MIN_EXCERPT_BYTES, excerpt
from prep.documents import Documents
from prep.errors import UsageError

_UNKNOWN = "un"
_ISO_CODES = {"iw": "he", "jw": "jv", "zh-Hant": "zh"}  # Where CLD2 has a code of its own.
# CLD2 refuses a text with a control character or a noncharacter.
_PLANE_ENDS = "".join(chr(plane << 16 | last) for plane in range(17) for last in (0xFFFE, 0xFFFF))
_REFUSED = re.compile(f"[\x00-\x1f\x7f-\x9f\ufdd0-\ufdef{_PLANE_ENDS}]")


@dataclass(frozen=True)
class Language(BuiltinStep):
    keep: tuple[str, ...] = ("en",)
    min_score: float = 0.65
    excerpt_bytes: int = 1024

    FROZEN_FIELDS = "keep min_score excerpt_bytes"
    name = "language"
    library = "pycld2"
    shares = ("min_score",)
    cost = 3
    thread_safe = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(bool(self.keep), "keep", "name a language")
        enough = self.excerpt_bytes >= MIN_EXCERPT_BYTES
        self.require(enough, "excerpt_bytes", f"be {MIN_EXCERPT_BYTES} or more")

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
        found = [_detect(excerpt(text, self.excerpt_bytes)) for text in documents.texts]
        percents = [sum(share for code, share in one if code in self.keep) for one in found]
        scores = np.array(percents, np.float64) / 100
        fails = (scores == 0) | (scores < self.min_score)
        is_unknown = np.array([one[0][0] == _UNKNOWN for one in found], bool)
        is_other = np.array([one[0][0] not in self.keep for one in found], bool)
        broken = {"unknown": fails & is_unknown, "other": fails & is_other, "low_score": fails}
        return self.drop_broken(documents, broken)


def _detect(text: str) -> list[tuple[str, int]]:
    """Three languages, the main one first, and the percentage of the text that is in each."""
    import pycld2

    try:
        _, _, details = pycld2.detect(text, isPlainText=True, bestEffort=True)
    except pycld2.error:
        _, _, details = pycld2.detect(_REFUSED.sub(" ", text), isPlainText=True, bestEffort=True)
    return [(_ISO_CODES.get(code, code), percent) for _, code, percent, _ in details]
