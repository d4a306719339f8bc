"""The word rules in plain Python: regular expressions, over a letter for each character's class."""

import bisect
import re
import string
from functools import cache
from pathlib import Path

from prep.steps.kernels import word_rules as english
from prep.steps.kernels.hashing import hash_words

_TABLE = Path(english.__file__).with_name("unicode_classes.txt").read_text()
_RUNS = [run for line in _TABLE.splitlines() if line[0] != "#" for run in line.split()]
_STARTS = [int(run[:-1], 16) for run in _RUNS]
_BULLETS = "•‣⁃†‡‰′″※¶・"


def unicode_class(character):
    return _RUNS[bisect.bisect(_STARTS, ord(character)) - 1][-1]


def is_letter(character):
    return unicode_class(character) in "luo"


def is_punctuation(character):
    return unicode_class(character) in "qtph"


def is_content(character):
    is_control = character < " " or "\x7f" <= character <= "\x9f"
    is_mark = is_control or is_punctuation(character) or character in string.punctuation + "´"
    return character in _BULLETS + "·§‘¿¡" or not is_mark


@cache
def _shape(character):
    """The class, but for the characters that some rule names. P is any other punctuation."""
    if character in ".,+-–—~…$°%=*^/:<>|²":
        return character
    if character in "'\"`´":
        return "q"
    if character in string.digits:
        return "0"
    if character in _BULLETS + "\\@":
        return "x"
    if character in "()[]{}_":
        return "P"
    return {"t": "P", "p": "P", "m": "o"}.get(unicode_class(character), unicode_class(character))


_EDGE = "Pq,:<>*…"
_PREFIX = re.compile(rf"[{_EDGE}s°y$%=–—]|\+(?!0)|\.\.+|[uo]{{1,2}}\$")
_SUFFIX = re.compile(
    rf"(……|[{_EDGE}s°–—]|(?<=0)[y$]|\.\.+|(?<=[{_EDGE}lo0%+|²-])\.|(?<=[uo°]u)\.)\Z"
)
_INFIX = re.compile(
    r"\.\.+|[…s°]|(?<=0)[-+*^](?=[0-])|(?<=[loq])\.(?=[uoq])|(?<=[luo]),(?=[luo])"
    r"|(?<=[luo0])(-{1,3}|—{1,2}|[–~/:=<>])(?=[luo])"
)


@cache
def _hash(word):
    return hash_words([word])[0]


def _is_url(word):
    def is_label(label):
        inner = [c.isascii() and c.isalnum() for c in label]
        inner = [ok or c >= "\xa1" for ok, c in zip(inner, label, strict=True)]
        fits = all(ok or c in "-_" for ok, c in zip(inner, label, strict=True))
        return 0 < len(label) <= 63 and fits and inner[0] and inner[-1]

    def is_host_and_path(rest):
        labels = re.sub(r":[0-9]{2,5}\Z", "", re.split("[/?#]", rest)[0]).split(".")
        last = labels[-1]
        is_domain = len(labels) > 1 and len(last) > 1 and all(_shape(c) in "lo" for c in last)
        is_address = len(labels) == 4 and all(re.fullmatch("[0-9]+", label) for label in labels)
        return (is_domain or is_address) and all(map(is_label, labels))

    scheme, found, rest = word.partition("://")
    has_scheme = scheme and found and all(is_letter(c) or c in "0123456789-_+." for c in scheme)
    after_users = [word[at + 1 :] for at in range(1, len(word)) if word[at] == "@"]
    return any(map(is_host_and_path, [rest if has_scheme else word, *after_users]))


def _suffix_length(word, shape):
    if found := _SUFFIX.search(shape):
        return len(found[0])
    if _hash(word[-2:]) in english.POSSESSIVES:
        return 2
    unit = re.search(r"(?<=[0-9])[^0-9]+\Z", word)
    return len(unit[0]) if unit and _hash(unit[0]) in english.UNITS else 0


def _cut_core(word, shape):
    if edges := [edge for infix in _INFIX.finditer(shape) for edge in infix.span()]:
        cuts = [] if _is_url(word) else edges
        return [word[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    cuts = [length for fused, length in english.FUSED_CUTS if fused == _hash(word)]
    for cut in range(max(len(word) - 3, 1), len(word)):
        is_time = _hash(word[:cut]) in english.HOURS and _hash(word[cut:]) in english.TIMES_OF_DAY
        is_clitic = _hash(word[:cut]) in english.STEMS and _hash(word[cut:]) in english.CLITICS
        cuts += [cut] if is_time or is_clitic else []
    return [word[: cuts[0]], word[cuts[0] :]] if cuts else [word]


def _cut(run):
    shape, leading, trailing = "".join(map(_shape, run)), [], []
    while run:
        start = len(found[0]) if (found := _PREFIX.match(shape)) else 0
        end = len(run) - _suffix_length(run[start:], shape[start:])
        if (start, end) == (0, len(run)):
            break
        leading, trailing = [*leading, run[:start]], [run[end:], *trailing]
        run, shape = run[start:end], shape[start:end]
    pieces = list(filter(None, [*leading, *_cut_core(run, shape), *trailing]))
    while pieces:
        whole = [n for n in range(2, 7) if _hash("".join(pieces[:n])) in english.UNBROKEN]
        count = max(whole, default=1)
        yield "".join(pieces[:count])
        pieces = pieces[count:]


def words_of(text):
    return [word for run in text.split() for word in _cut(run)]
