"""`clean.dedup_paragraphs` in plain Python."""

import re
from collections import Counter

from tests.support.plain_ngrams import folded, normalized_words

_OPERATOR = re.compile(r"[+*/^%=<>±×÷\u2200-\u22ff]|-(?=[0-9])")
_SPELLS_A_SOUND = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u312f\u31a0-\u33ff]")


def lines_of(text):
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def is_long(line):
    return sum(0.5 if _SPELLS_A_SOUND.match(word) else 1 for word in normalized_words(line)) >= 13


def said(line):
    """Its words, and the operators between them."""
    parts = [line[n] if _OPERATOR.match(line, n) else folded(line[n]) for n in range(len(line))]
    parts = _OPERATOR_OR_WORD.findall("".join(parts))
    words = [n for n, part in enumerate(parts) if not _OPERATOR.match(f"{part}0")]
    return tuple(parts[words[0] : words[-1] + 1])


_OPERATOR_OR_WORD = re.compile(r"[-+*/^%=<>±×÷\u2200-\u22ff]|[^-+*/^%=<>±×÷\u2200-\u22ff ]+")


def cut(texts, seen=None):
    """What is left of each text, or None. `seen` counts the long lines, and gains these."""
    seen, left = Counter() if seen is None else seen, []
    for text in texts:
        kept = ""
        for line in lines_of(text):
            if is_long(line):
                seen[said(line)] += 1
            kept += "" if is_long(line) and seen[said(line)] > 1 else line
        left.append(kept if kept.strip() and 5 * len(kept.encode()) >= len(text.encode()) else None)
    return left


def published(val, train, dedup=True, seen=None, earlier=()):
    """Both splits after exact deduplication, the cut, and the same deduplication again."""

    def without_copies(val, train):
        if not dedup:
            return val, [text for text in train if text not in val]
        val = [text for text in dict.fromkeys(val) if text not in earlier]
        return val, [text for text in dict.fromkeys(train) if text not in (*val, *earlier)]

    seen = Counter() if seen is None else seen
    return without_copies(*([*filter(None, cut(s, seen))] for s in without_copies(val, train)))
