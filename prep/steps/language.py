"""Keeps the documents that are in some languages, as CLD2 tells them apart."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from prep.core.documents import Documents
from prep.core.errors import UsageError
from prep.steps.builtin import BuiltinStep, ExcerptBytes, Names, Share, excerpts

_UNKNOWN = "un"
_LANGUAGES_FOUND = 3  # In every text. CLD2 fills the list up with "un".
_ISO_CODES = {"iw": "he", "jw": "jv", "zh-Hant": "zh"}  # Where CLD2 has a code of its own.
# CLD2 refuses a text with a control character or a noncharacter.
_PLANE_ENDS = "".join(chr(plane << 16 | last) for plane in range(17) for last in (0xFFFE, 0xFFFF))
_REFUSED = re.compile(f"[\x00-\x1f\x7f-\x9f\ufdd0-\ufdef{_PLANE_ENDS}]")


@dataclass(frozen=True)
class Language(BuiltinStep):
    keep: Names = ("en",)
    min_score: Share = 0.65
    excerpt_bytes: ExcerptBytes = 1024

    name = "language"
    library = "pycld2"
    thread_safe = True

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
        found = list(chain.from_iterable(_detect(excerpts(documents.texts, self.excerpt_bytes))))
        # A row for each document, and a column for each of its languages.
        codes = np.array([_ISO_CODES.get(code, code) for _, code, _, _ in found], str)
        codes = codes.reshape(-1, _LANGUAGES_FOUND)
        percents = np.array([percent for _, _, percent, _ in found]).reshape(codes.shape)
        is_kept = np.isin(codes, self.keep)
        scores = (percents * is_kept).sum(axis=1) / 100
        fails = (scores == 0) | (scores < self.min_score)
        is_unknown, is_other = codes[:, 0] == _UNKNOWN, ~is_kept[:, 0]
        broken = {"unknown": fails & is_unknown, "other": fails & is_other, "low_score": fails}
        return self.drop_broken(documents, broken)


def _detect(texts: Iterable[bytes]) -> Iterator[Sequence[tuple[str, str, int, float]]]:
    """Each text's languages, the main one first: a name, a code, its percentage and a score."""
    import pycld2

    detect = partial(pycld2.detect, isPlainText=True, bestEffort=True)
    for text in texts:
        try:
            yield detect(text)[2]
        except pycld2.error:
            yield detect(_REFUSED.sub(" ", text.decode()))[2]
