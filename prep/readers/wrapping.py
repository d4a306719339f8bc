"""Tells text whose lines were broken to fit a page from text with a document on each line."""

import re
from itertools import pairwise

_FEWEST_BREAKS = 3
_PAGE_CHARS = 100  # Verse, plays and licences are no wider.
_NARROWEST_CHARS, _WIDEST_CHARS = 20, 200
_ENDS_SENTENCE = re.compile(r"""[.!?…。！？।؟]["'”’»)\]」』_*\s]*$""")
_HOLDS_SENTENCE_END = re.compile(r"""[.!?।؟]["'”’)]?\s+\S|[。！？].""")


def is_wrapped(text: str) -> bool | None:
    """None if it could be either."""
    lines = [line.rstrip() for line in text.strip().split("\n")]
    breaks = [(line, after) for line, after in pairwise(lines) if line and after]
    widths = sorted(len(line) for line in lines if line)
    if len(breaks) < max(_FEWEST_BREAKS, len(widths) / 3):
        return False
    width = widths[len(widths) * 9 // 10]
    run_on = [(line, after) for line, after in breaks if not _ENDS_SENTENCE.search(line)]
    if not _NARROWEST_CHARS <= width <= _WIDEST_CHARS:
        return False
    runs_on, paragraphs = len(run_on) >= len(breaks) / 4, len(widths) - len(breaks)
    if width <= _PAGE_CHARS and paragraphs > max(1, len(widths) / 20):
        return runs_on or None  # Blank lines may also part documents that have a sentence a line.
    # A wrapped line ends where the next word would not fit.
    full = sum(len(line) + 1 + len(after.split()[0]) >= width for line, after in run_on)
    if not runs_on or full < len(run_on) * 2 / 3:
        return False
    # Passages of a fixed length are as full, but each starts a sentence or has no punctuation.
    continued = sum(not after.lstrip()[0].isupper() for _, after in run_on)
    punctuated = sum(bool(_HOLDS_SENTENCE_END.search(line)) for line, _ in breaks)
    if continued > len(run_on) / 2 and punctuated > len(breaks) / 10:
        return True
    return None if width <= _PAGE_CHARS else False
