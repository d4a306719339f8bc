"""Normalized words and their n-grams, in plain Python."""

import re
import unicodedata
from functools import cache

from hypothesis import strategies as st

from tests.support.plain_words import unicode_class

_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u312f\u31a0-\ua4cf\uf900-\ufaff"
    "\U00020000-\U0003ffff]"
)
_ACCENT = re.compile("[\u0300-\u06ff\u1ab0-\u1aff\u1dc0-\u1dff\u20d0-\u20ff\ufe00-\ufe2f]")
_INVISIBLE = re.compile("[\xad\u200c-\u200f\u202a-\u202e\u2060-\u206f\ufeff]")

_WORDS = "the The THE cat café CAFE\u0301 straße ﬁn ΟΔΟΣ οδός 12 １２ 한국 हिन्दी ที่นี่ が 中 文 ﷺ"
_PIECES = [*_WORDS.split(), *"  \n\t,.'’-_+€😀\xad\u200d\u0301\0\U000e0100\U0010ffff"]
any_text = st.lists(st.sampled_from(_PIECES) | st.characters(codec="utf-8"), max_size=40).map(
    "".join
)


@cache
def folded(character):
    """A space if it parts words, and with spaces around each letter that is a word by itself."""
    if unicode_class(character) not in "luomn":
        return "" if _INVISIBLE.match(character) else " "
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    return "".join(
        f" {part} " if _UNSPACED.match(part) else part
        for part in parts.replace("ı", "i")
        if unicode_class(part) in "luon"
        or (unicode_class(part) == "m" and not _ACCENT.match(part) and not _UNSPACED.match(part))
    )


def normalized_words(text):
    return "".join(map(folded, text)).split()


def ngrams_of(text, n):
    words = normalized_words(text)
    return [tuple(words[first : first + n]) for first in range(len(words) - n + 1)]


def jaccard(one, other):
    one, other = set(ngrams_of(one, 5)), set(ngrams_of(other, 5))
    return len(one & other) / len(one | other)
