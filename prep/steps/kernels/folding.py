"""What each character stands for once case, accents and punctuation are set aside.

Which characters are letters comes from the pinned table of Unicode 14. Unicode promises never to
change how a character that it has assigned is decomposed or case-folded, so Python's own tables
give the same answers in every version. Cached hashes depend on every detail here.
"""

import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Mask
from prep.steps.kernels.characters import CASED, DECIMAL, KINDS, LETTER
from prep.steps.kernels.compiling import inlined

BREAK = 0  # What a space, a punctuation mark or a symbol stands for.
MAX_FOLDED = 15  # The most characters that one stands for.

# These are ranges of code points, with both ends included. India's vowel signs are no accents.
_ACCENTS = [
    *[(0x300, 0x36F), (0x1AB0, 0x1AFF), (0x1DC0, 0x1DFF), (0x20D0, 0x20FF), (0xFE00, 0xFE2F)],
    (0x483, 0x6FF),  # Cyrillic's, and the optional vowels of Hebrew and Arabic.
]
_INVISIBLE = [(0xAD, 0xAD), (0x200C, 0x200F), (0x202A, 0x202E), (0x2060, 0x206F), (0xFEFF, 0xFEFF)]
_UNSPACED = [
    *[(0xE00, 0xEFF), (0x1000, 0x109F), (0x1780, 0x17FF)],  # Thai and Lao, Burmese, Khmer.
    *[(0x3000, 0x312F), (0x31A0, 0xA4CF), (0xF900, 0xFAFF), (0x20000, 0x3FFFF)],  # Kana, Han, Yi.
]


class Folding(NamedTuple):
    """Code point `c` stands for `codes[starts[c] : starts[c + 1]]`, which may be nothing.

    A letter of a script without spaces is a word by itself, and its code is negative.
    """

    starts: NDArray[np.uint32]
    codes: NDArray[np.int32]
    ascii: NDArray[np.int32]  # A shortcut: each of these stands for one code.


@cache
def folding() -> Folding:
    everything = np.arange(len(KINDS), dtype=np.int32)
    is_alphanumeric = KINDS & (CASED | DECIMAL) != 0
    is_mark = KINDS & (CASED | LETTER) == CASED
    is_unspaced = _is_within(_UNSPACED)
    is_kept = is_alphanumeric & ~(is_mark & (_is_within(_ACCENTS) | is_unspaced))

    # One call folds them all. Each is followed by a newline, which tells where its folding ends.
    alphanumeric = everything[is_alphanumeric]
    lines = np.stack([alphanumeric, np.full_like(alphanumeric, ord("\n"))], axis=1)
    text = unicodedata.normalize("NFKD", lines.astype("<u4").tobytes().decode("utf-32-le"))
    # Turkish has a dotless i, whose capital is the ordinary I.
    text = unicodedata.normalize("NFKD", text.casefold()).replace("\u0131", "i")
    codes = np.frombuffer(text.encode("utf-32-le"), "<i4")
    owners = alphanumeric.repeat(np.diff(np.flatnonzero(codes == ord("\n")), prepend=-1))
    owners, codes = owners[is_kept[codes]], codes[is_kept[codes]]
    codes = np.where(is_unspaced[codes], -codes, codes)

    breaks = everything[~is_alphanumeric & ~_is_within(_INVISIBLE)]
    owners, codes = np.append(owners, breaks), np.append(codes, np.full_like(breaks, BREAK))
    codes = codes[owners.argsort(kind="stable")]
    starts = np.append(0, np.bincount(owners).cumsum()).astype(np.uint32)
    return Folding(starts, codes, codes[:128].copy())


def _is_within(ranges: list[tuple[int, int]]) -> Mask:
    within = np.zeros(len(KINDS), np.bool_)
    for first, last in ranges:
        within[first : last + 1] = True
    return within


@inlined
def fold(code: int, table: Folding) -> slice:
    """The part of `table.codes` that a character stands for."""
    code = min(code, len(table.starts) - 2)  # The last entry stands for all that follow.
    return slice(table.starts[code], table.starts[code + 1])
