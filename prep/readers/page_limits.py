"""Finds the pages that would cost too much to parse, by looking at their tags.

An HTML parser's work grows with the square of a few things, and it cannot be interrupted. A timer
would also make the result depend on the machine. So each of those things is estimated first, in
linear time. A page at a limit takes a few seconds or a few hundred megabytes.
"""

import re
from collections import Counter
from collections.abc import Iterator

_MOST_CHARS = 20_000_000
_MOST_TAGS = 500_000
_MOST_REOPENED = 1_000_000
_MOST_OPTIONS = 10_000  # In one <select>.
_MOST_ATTRIBUTES = 10_000  # In one tag.
_MOST_STEPS = 2_000_000_000  # A page's depth, times what is visited at each level.
_MOST_DEPTH = 1000

_SAME_TAGS_REOPENED = 3  # The standard's limit, for tags that have the same attributes too.
_FORMATTING = "b|big|code|em|font|i|s|small|strike|strong|tt|u"
_WITHOUT_TAGS = r"!(?=--).*?(?:--!?>|\Z)|" + "|".join(
    rf"{name}(?=[\s>])[^<]*+(?:<(?!/{name})[^<]*+)*+" for name in ("script", "style", "textarea")
)
_MISNESTING = re.compile(
    rf"<(?:{_WITHOUT_TAGS}|(/?)({_FORMATTING}|table|td|th)(?=[\s/>])[^<>]*+)", re.I | re.S | re.A
)
_TAG_NAME = re.compile(r"<(/?[a-zA-Z][^\s/<>]*+)")
_NEED_NO_END_TAG = frozenset(
    """a area base br col dd dt embed hr img input li link meta option p param source tbody td th
    thead tr track wbr""".split()  # noqa: SIM905
)
_LONG_TAG = re.compile(rf"<[a-zA-Z][^<>]{{{2 * _MOST_ATTRIBUTES},}}+")
_ATTRIBUTE = re.compile(r"""[^\s/="']++(?:\s*+=\s*+(?:"[^"]*+"?|'[^']*+'?|\S*+))?""")


def is_too_costly(html: str) -> bool:
    tags = html.count("<")
    if len(html) > _MOST_CHARS or tags > _MOST_TAGS:
        return True
    if any(len(_ATTRIBUTE.findall(tag)) > _MOST_ATTRIBUTES for tag in _long_tags(html)):
        return True
    if tags > _MOST_OPTIONS:  # Few pages have enough tags to break these two limits.
        names = " ".join(_TAG_NAME.findall(html)).lower()
        if _option_pairs(names) > _MOST_OPTIONS**2 or _unclosed(names) * tags > _MOST_STEPS:
            return True
    return (tags // 2) ** 2 > _MOST_REOPENED and _reopens_too_many(html)


def depth_limit(html: str) -> int:
    """The extractor goes through all the text inside an element, once for each level."""
    return min(_MOST_DEPTH, _MOST_STEPS // max(len(html), 1))


def _long_tags(html: str) -> Iterator[str]:
    """Such a tag is the last to start in its stretch of the page, so few need a look."""
    for start in range(0, len(html), _MOST_ATTRIBUTES):
        last = html.rfind("<", start, start + _MOST_ATTRIBUTES)
        if last >= 0 and (found := _LONG_TAG.match(html, last)):
            yield found[0]


def _option_pairs(names: str) -> int:
    """With each option, the parser goes through the earlier ones of its <select>."""
    return sum(part.count(" option") ** 2 for part in names.split(" /select "))


def _unclosed(names: str) -> int:
    """With each tag, the parser may go through all the elements that are open."""
    counts = Counter(names.split())
    opened = (name for name in counts if name[0] != "/" and name not in _NEED_NO_END_TAG)
    return sum(max(0, counts[name] - counts[f"/{name}"]) for name in opened)


def _reopens_too_many(html: str) -> bool:
    """Each new paragraph gets a copy of every <font>, <b> or the like that was left open.

    A table's cell starts with none, and closes its own.
    """
    unclosed: list[tuple[str, str]] = []
    outside_tables: list[list[tuple[str, str]]] = []
    reopened = position = 0
    for found in _MISNESTING.finditer(html):
        if unclosed:
            reopened += len(unclosed) * html.count("<", position, found.end())
            if reopened > _MOST_REOPENED:
                return True
        position, is_end, name = found.end(), found[1], (found[2] or "").lower()
        if name == "table":
            if not is_end:
                outside_tables.append(unclosed[:])
            elif outside_tables:
                unclosed = outside_tables.pop()
        elif name in ("td", "th"):
            if outside_tables:
                unclosed = []
        elif is_end:
            for index in reversed(range(len(unclosed))):
                if unclosed[index][0] == name:
                    del unclosed[index]
                    break
        elif name:
            is_partial = found[0].count('"') % 2 or found[0].count("'") % 2  # A value holds < or >.
            if is_partial or unclosed.count((name, found[0])) < _SAME_TAGS_REOPENED:
                unclosed.append((name, found[0]))
    return reopened + len(unclosed) * html.count("<", position) > _MOST_REOPENED
