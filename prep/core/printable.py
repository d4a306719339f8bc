"""Users' text and file names, made safe to show in a terminal, a log or a page."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence

# Controls other than newline and tab, direction overrides, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with control characters written as escapes, such as \\x1b."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(name: str) -> str:
    """`printable`, with line breaks escaped too, so that a name cannot forge a line of a log."""
    if name.isprintable():
        return name
    return printable(name).translate({10: r"\n", 0x2028: r"\u2028", 0x2029: r"\u2029"})


def fold(name: str) -> str:
    """The same for names that differ only in case and in the spaces around them."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def some_of(names: Sequence[str], most: int = 5) -> str:
    more = len(names) - most
    return ", ".join(map(one_line, names[:most])) + (f" and {more:,} more" if more > 0 else "")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to add to an error, or nothing. A dotted name may just be in the wrong table."""
    names, last = list(known), word.rpartition(".")[2]
    misplaced = [name for name in names if name != word and name.rpartition(".")[2] == last]
    close = misplaced or difflib.get_close_matches(word, names, n=1)
    return f" Did you mean {close[0]}?" if close else ""
