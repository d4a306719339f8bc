"""Where a run of text with no space in it is cut into words.

The published thresholds were tuned on words as spaCy cuts English, so these rules aim at the same
cuts: `(don't` is `(`, `do`, `n't`, `well-known` is three words, and a URL or `Mr.` is one.
Each rule looks at `run[start:end]`.
"""

import string

from prep.steps.kernels.characters import (
    BEFORE_PERIOD,
    CASED,
    CURRENCY,
    DIGIT,
    LEADING,
    LETTER,
    LOWER,
    NOT_ALPHANUMERIC,
    PICTOGRAPH,
    QUOTE,
    TRAILING,
    UPPER,
    byte_at,
    char_after,
    char_before,
    has_at,
    literal,
    read_char,
)
from prep.steps.kernels.compiling import Offsets, Record, Text, compiled, inlined
from prep.steps.kernels.hashing import SEED, hash_text, hash_words, is_among, word_set

# The English forms that the rules know by name.

_APOSTROPHES = "'’"
_POSSESSIVES = [mark + letter for mark in _APOSTROPHES for letter in "sS"]
_SHORT_VERBS = [mark + verb for mark in _APOSTROPHES for verb in ("d", "ll", "m", "re", "ve")]
_PRONOUNS = "i you he she it we they this that these those there who what when where why how"
_AUXILIARIES = "is are was were do does did has have had could should would might must need"
_ONLY_NEGATED = "ca wo sha ai"  # As in "can't".
_STEMS = f"{_PRONOUNS} {_AUXILIARIES} {_ONLY_NEGATED}".split()
_MEASURES = "nm mm cm m km m² in ft yd ha mph km/h m/s mg g kg t lb oz"
_AMOUNTS = "% + K M G T KB MB GB TB kb mb gb"
_TITLES = "Mr Mrs Ms Dr Prof Rev Gen Gov Sen Rep Jr St Mt Ph.D"
_MONTHS = "Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec"
_COMPANIES = "Inc Ltd Corp Co co Bros"
_LATIN = "e.g E.g i.e I.e vs a.m p.m"
_ABBREVIATIONS = [*f"{_TITLES} {_MONTHS} {_COMPANIES} {_LATIN}".split(), *string.ascii_lowercase]
_SMILEYS = [eyes + mouth for eyes in (":", ":-") for mouth in ")(DPp/"]
_SMILEYS += [";)", ";-)", ";D", "=)", "8)", "):", "(:", ":))", "<3"]
_RUN_TOGETHER = """
    can|not gon|na got|ta i|m i|ve i|d you|re that|s ca|nt do|nt wo|nt did|nt does|nt is|nt
"""
_FUSED = [form for pair in _RUN_TOGETHER.split() for form in (pair, pair.capitalize())]

# Endings that are words of their own.
POSSESSIVES = word_set(_POSSESSIVES)
CLITICS = word_set([*_SHORT_VERBS, "n't", "n’t"])  # After one of STEMS, so not in "look'd".
STEMS = word_set([*_STEMS, *map(str.capitalize, _STEMS)])
UNITS = word_set(f"{_MEASURES} {_AMOUNTS}".split())  # After a number.
TIMES_OF_DAY = word_set(["am", "pm", "a.m", "p.m"])  # After one of HOURS.
HOURS = word_set(map(str, range(1, 13)))

# Two words that are written as one, and for each its hash and the length of its first word.
FUSED = word_set(form.replace("|", "") for form in _FUSED)
FUSED_CUTS = tuple((hash_words([form.replace("|", "")])[0], form.index("|")) for form in _FUSED)

# One word, though the rules for punctuation would cut it.
UNBROKEN = word_set(
    [
        *(f"{abbreviation}." for abbreviation in _ABBREVIATIONS),
        *_SMILEYS,
        *_POSSESSIVES,
        *(mark + rest for mark in _APOSTROPHES for rest in ("d", "ll", "re", "em", mark)),
        *("and/or", "w/o"),
    ]
)
LONGEST_FORM = 6  # In bytes, among UNITS, FUSED and UNBROKEN.


# The marks that the rules know by name.

_PERIOD, _HYPHEN, _EM_DASH, _ELLIPSIS = map(ord, ".-—…")
_COMMA, _PLUS, _DOLLAR, _DEGREE = map(ord, ",+$°")
_OPENERS = tuple(map(ord, '(["“„«$#'))
_DASHES = tuple(map(ord, "-–—~"))
_OPERATORS = tuple(map(ord, "+-*^"))
_SEPARATORS = tuple(map(ord, "/:=<>"))


@inlined
def is_plain(word: Record) -> bool:
    """Whether the rules leave this run of letters and digits whole, for sure."""
    may_have_unit = word.kind & DIGIT != 0 and word.kind & CASED != 0
    return not may_have_unit and not is_among(word.hash, FUSED)


@inlined
def opens(text: Text, mark: int) -> bool:
    """Whether the rules cut this mark from a plain word that it leads, for sure."""
    return read_char(text, mark)[0] in _OPENERS


@inlined
def joins(text: Text, mark: int) -> bool:
    """Whether a plain word is followed here by a hyphen and a letter."""
    is_hyphen = mark < len(text) and byte_at(text, mark) == _HYPHEN
    return is_hyphen and char_after(text, mark + 1, len(text))[1] & CASED != 0


@inlined
def comes_off(text: Text, start: int, mark: int) -> bool:
    """Whether the rules cut this mark, at a run's end, from the word at `start`, for sure."""
    code, kind, end = read_char(text, mark)
    is_full_stop = (code == _PERIOD) & (char_before(text, start, mark)[1] & BEFORE_PERIOD != 0)
    is_suffix = is_full_stop | (kind & TRAILING != 0) & (code != _ELLIPSIS)
    return is_suffix and not is_among(hash_text(text, start, end), UNBROKEN)


@inlined
def cut(run: Text, ends: Offsets) -> int:
    """Write where each word ends, and count them. `ends` must be at least as long as the run."""
    start, end, count, suffixes = 0, len(run), 0, 0
    while start < end:  # Punctuation comes off both sides, from the outside in.
        inner_start = _after_prefix(run, start, end)
        inner_end = _before_suffix(run, inner_start, end)
        if inner_start == start and inner_end == end:
            count = _cut_core(run, start, end, ends, count)
            break
        if inner_start > start:
            ends[count] = inner_start
            count += 1
        if inner_end < end:  # These wait at the far end, until the core is cut.
            suffixes += 1
            ends[len(ends) - suffixes] = end
        start, end = inner_start, inner_end
    for number in range(suffixes):
        ends[count + number] = ends[len(ends) - suffixes + number]
    return _join_unbroken(run, ends, count + suffixes)


@inlined
def _after_prefix(run: Text, start: int, end: int) -> int:
    """The end of the punctuation that leads the word, or `start` if there is none."""
    code, kind, second = char_after(run, start, end)
    next_code, next_kind, third = char_after(run, second, end)
    if kind & LEADING or (code == _PLUS and not next_kind & DIGIT):
        return second
    if code == _PERIOD and next_code == _PERIOD:
        return _after_periods(run, start, end)
    if kind & UPPER and next_code == _DOLLAR:  # A$5
        return third
    if kind & next_kind & UPPER and char_after(run, third, end)[0] == _DOLLAR:  # US$5
        return third + 1
    return start


@inlined
def _before_suffix(run: Text, start: int, end: int) -> int:
    """The start of the punctuation, possessive or unit that ends the word, or else `end`."""
    code, kind, last = char_before(run, start, end)
    previous_code, previous_kind, previous = char_before(run, start, last)
    if code == _ELLIPSIS and previous_code == _ELLIPSIS:
        return previous
    if kind & TRAILING or (kind & CURRENCY and previous_kind & DIGIT):
        return last
    if code == _PERIOD:
        return _before_periods(run, start, last)
    if previous_kind & QUOTE and is_among(hash_text(run, previous, end), POSSESSIVES):
        return previous
    return _before_unit(run, start, end)


@compiled
def _after_periods(run: Text, position: int, end: int) -> int:
    while position < end and run[position] == _PERIOD:
        position += 1
    return position


@compiled
def _before_periods(run: Text, start: int, last: int) -> int:
    """Several periods are one word. A single one stays with an initial, as in `J.` or `U.S.`."""
    code, kind, previous = char_before(run, start, last)
    if code == _PERIOD:
        while last > start and run[last - 1] == _PERIOD:
            last -= 1
        return last
    earlier_code, earlier_kind, _ = char_before(run, start, previous)
    if kind & BEFORE_PERIOD or (kind & UPPER and (earlier_kind & UPPER or earlier_code == _DEGREE)):
        return last
    return last + 1


@inlined
def _before_unit(run: Text, start: int, end: int) -> int:
    """`5kg` is a number and a unit."""
    for position in range(end - 1, max(start, end - LONGEST_FORM), -1):
        if ord("0") <= run[position - 1] <= ord("9"):
            return position if is_among(hash_text(run, position, end), UNITS) else end
    return end


@inlined
def _cut_core(run: Text, start: int, end: int, ends: Offsets, before: int) -> int:
    """Add the pieces between the leading and the trailing punctuation to the count before."""
    count, piece, position, has_period = before, start, start, False
    while position < end:
        code, kind, following = read_char(run, position)
        if kind & NOT_ALPHANUMERIC:
            has_period |= code == _PERIOD
            infix_end = _after_infix(run, start, position, end)
            if infix_end > position:
                if position > piece:
                    ends[count] = position
                    count += 1
                ends[count] = piece = following = infix_end
                count += 1
        position = following
    if count == before:
        piece = ends[count] = _end_of_first_word(run, start, end)
        count += 1
    elif has_period and _is_url(run[start:end]):
        count, piece = before, start
    if piece < end:
        ends[count] = end
        count += 1
    return count


@compiled
def _after_infix(run: Text, start: int, position: int, end: int) -> int:
    """The end of the punctuation that parts two words here, or `position` if there is none."""
    _, before, _ = char_before(run, start, position)
    code, kind, following = char_after(run, position, end)
    next_code, after, _ = char_after(run, following, end)
    if code == _PERIOD and next_code == _PERIOD:
        return _after_periods(run, position, end)
    if code in _OPERATORS and before & DIGIT and (after & DIGIT or next_code == _HYPHEN):
        return following
    if code in _DASHES and before & (CASED | DIGIT):
        longest = 3 if code == _HYPHEN else 2 if code == _EM_DASH else 1
        for _ in range(longest - 1):
            if next_code == code:
                following = char_after(run, following, end)[2]
                next_code, after, _ = char_after(run, following, end)
        return following if after & CASED else position
    parts_words = (
        code == _ELLIPSIS
        or kind & PICTOGRAPH != 0
        or (code == _PERIOD and before & (LOWER | QUOTE) != 0 and after & (UPPER | QUOTE) != 0)
        or (code == _COMMA and before & CASED != 0 and after & CASED != 0)
        or (code in _SEPARATORS and before & (CASED | DIGIT) != 0 and after & CASED != 0)
    )
    return following if parts_words else position


@compiled
def _end_of_first_word(run: Text, start: int, end: int) -> int:
    """Where a contraction, or a time such as `5pm`, is cut. Otherwise `end`."""
    word = hash_text(run, start, end) if end - start <= LONGEST_FORM else SEED
    if is_among(word, FUSED):
        for fused, length in FUSED_CUTS:
            if fused == word:
                return start + length
    position = end
    for _ in range(3):
        _, kind, position = char_before(run, start, position)
        if position == start:
            break
        if kind & QUOTE or run[position] == ord("n"):
            is_clitic = is_among(hash_text(run, position, end), CLITICS)
            if is_clitic and is_among(hash_text(run, start, position), STEMS):
                return position
        elif ord("0") <= run[position - 1] <= ord("9") and position - start <= 2:
            is_hour = is_among(hash_text(run, start, position), HOURS)
            if is_hour and is_among(hash_text(run, position, end), TIMES_OF_DAY):
                return position
    return end


@inlined
def _join_unbroken(run: Text, ends: Offsets, count: int) -> int:
    """Undo the cuts inside abbreviations and smileys, the longest first. Returns the new count."""
    start = first = kept = 0
    while first < count:
        last = first
        for other in range(first + 1, count):
            if ends[other] - start > LONGEST_FORM:
                break
            if is_among(hash_text(run, start, ends[other]), UNBROKEN):
                last = other
        start = ends[kept] = ends[last]
        first, kept = last + 1, kept + 1
    return kept


# A web or e-mail address is one word, whatever punctuation it holds.

_AFTER_SCHEME = literal("://")
_COLON, _AT = map(ord, ":@")
_STARTS_PATH = tuple(map(ord, "/?#"))
_INSIDE_LABEL = tuple(map(ord, "-_"))
_INSIDE_SCHEME = tuple(map(ord, "-_+."))
_FIRST_INTERNATIONAL = 0xA1
_LONGEST_LABEL = 63
_PORT_DIGITS = (2, 5)


@compiled
def _is_url(word: Text) -> bool:
    """A host name, perhaps with `scheme://` or `user@` before it and a port or a path after it."""
    if _is_host_and_path(word, _after_scheme(word)):
        return True
    for position in range(1, len(word)):
        if word[position] == _AT and _is_host_and_path(word, position + 1):
            return True
    return False


@compiled
def _after_scheme(word: Text) -> int:
    position = 0
    while position < len(word):
        code, kind, following = read_char(word, position)
        if not (kind & (LETTER | DIGIT) or code in _INSIDE_SCHEME):
            break
        position = following
    has_scheme = position > 0 and has_at(word, position, _AFTER_SCHEME)
    return position + len(_AFTER_SCHEME) if has_scheme else 0


@compiled
def _is_host_and_path(word: Text, position: int) -> bool:
    labels, numbers = 0, 0
    while True:
        position, chars, shared = _read_label(word, position)
        if chars == 0:
            return False
        labels += 1
        numbers += shared & DIGIT != 0
        if position == len(word) or word[position] != _PERIOD:
            break
        position += 1
    is_domain = labels >= 2 and chars >= 2 and shared & LOWER != 0
    is_ip_address = labels == numbers == 4
    position = _after_port(word, position)
    return (is_domain or is_ip_address) and (
        position == len(word) or word[position] in _STARTS_PATH
    )


@compiled
def _read_label(word: Text, position: int) -> tuple[int, int, int]:
    """A part of a host name: its end, its length (0 if invalid), and the flags of all of it."""
    chars, shared, is_complete = 0, -1, False
    while position < len(word):
        code, kind, following = read_char(word, position)
        can_end = kind & (LETTER | DIGIT) != 0 or code >= _FIRST_INTERNATIONAL
        if not (can_end or (chars > 0 and code in _INSIDE_LABEL)):
            break
        position, chars, shared, is_complete = following, chars + 1, shared & kind, can_end
    return position, chars if is_complete and chars <= _LONGEST_LABEL else 0, shared


@compiled
def _after_port(word: Text, position: int) -> int:
    if position == len(word) or word[position] != _COLON:
        return position
    end = position + 1
    while end < len(word) and read_char(word, end)[1] & DIGIT:
        end += 1
    return end if _PORT_DIGITS[0] <= end - position - 1 <= _PORT_DIGITS[1] else position
