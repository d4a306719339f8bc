"""What C4 does to a page: removes lines, looks for marks that drop it, and counts sentences."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Texts
from prep.steps.kernels.characters import (
    DECIMAL,
    NOT_PUNCTUATION,
    QUOTE,
    SPACE,
    TERMINAL,
    char_after,
    char_before,
    count_byte,
    ends_with,
    has_at,
    literal,
    read_char,
    stripped,
)
from prep.steps.kernels.compiling import Kernel, Offsets, Text, compiled, inlined, read_only
from prep.steps.kernels.hashing import NEWLINE, find_newline, read_line
from prep.steps.kernels.words import WordBuffer, new_word_buffer, read_words

# What a line may hold. Of several, the lowest decides.
LOREM_IPSUM, JAVASCRIPT, CURLY_BRACKET, POLICY = 1, 2, 4, 8
_DROPS_PAGE = LOREM_IPSUM | CURLY_BRACKET

_COOKIE_NOTICES = [f"{verb} cookies" for verb in ("use", "uses", "use of")]
_LEGAL_PAGES = ["cookie policy", "privacy policy", "terms of use"]
_MARKS_BY_PHRASE = {
    "lorem ipsum": LOREM_IPSUM,
    "javascript": JAVASCRIPT,
    **dict.fromkeys(_COOKIE_NOTICES + _LEGAL_PAGES, POLICY),
}
_PHRASES = Texts.of(phrase.encode() for phrase in _MARKS_BY_PHRASE)
_PHRASE_BYTES, _PHRASE_OFFSETS = _PHRASES.values, _PHRASES.offsets
_PHRASE_MARKS = tuple(_MARKS_BY_PHRASE.values())
_LOWER_CASE = np.frombuffer(bytes(range(256)).lower(), np.uint8)

_OPEN, _CLOSE, _CURLY = map(ord, "[]{")
_EDIT, _CITATION_NEEDED = literal("[edit]"), literal("[citation needed]")
_ENDS_LINE = tuple(map(ord, ".!?\"'"))
_PERIODS = literal("...")


class Rules(NamedTuple):
    min_words: int
    max_word_chars: int
    remove_citations: bool
    terminal_punctuation: bool
    any_script: bool  # Whether a line may end in the full stop or quotation mark of any script.
    marks: int  # Those to look for.


@inlined
def _trigram(first: int, second: int, third: int) -> int:
    """Three letters in 15 bits, whatever their case."""
    return (first & 31) << 10 | (second & 31) << 5 | third & 31


# One look-up rules out every phrase at nearly every position.
_STARTS_PHRASE = np.zeros(1 << 15, np.bool_)
_STARTS_PHRASE[[_trigram(*phrase[:3]) for phrase in _PHRASES]] = True


@compiled
def _marks_at(line: Text, start: int) -> int:
    for number in range(len(_PHRASE_MARKS)):
        position, letter, end = start, _PHRASE_OFFSETS[number], _PHRASE_OFFSETS[number + 1]
        while position < len(line) and _LOWER_CASE[line[position]] == _PHRASE_BYTES[letter]:
            position, letter = position + 1, letter + 1
            if letter == end:
                return _PHRASE_MARKS[number]
    return 0


@compiled
def _find_marks(line: Text) -> int:
    marks = CURLY_BRACKET if count_byte(line, _CURLY) else 0
    for start in range(len(line) - 2):
        if _STARTS_PHRASE[_trigram(line[start], line[start + 1], line[start + 2])]:
            marks |= _marks_at(line, start)
    return marks


@compiled
def _has_fit_words(line: Text, rules: Rules) -> bool:
    """Here a word is whatever lies between spaces."""
    words = chars = position = 0
    can_hold_long_word = len(line) > rules.max_word_chars
    while position < len(line) and (can_hold_long_word or words < rules.min_words):
        _, kind, position = read_char(line, position)
        chars = 0 if kind & SPACE else chars + 1
        words += chars == 1
        if chars > rules.max_word_chars:
            return False
    return words >= rules.min_words


@compiled
def _after_citation(line: Text, start: int) -> int:
    """The end of the `[12]` or the like whose bracket opens here, or `start` if it is none."""
    if has_at(line, start, _EDIT):
        return start + len(_EDIT)
    if has_at(line, start, _CITATION_NEEDED):
        return start + len(_CITATION_NEEDED)
    code, kind, position = char_after(line, start + 1, len(line))
    while kind & DECIMAL:
        code, kind, position = char_after(line, position, len(line))
    return position if code == _CLOSE else start


@compiled
def _copy(line: Text, out: Text) -> int:
    for position in range(len(line)):
        out[position] = line[position]
    return len(line)


@compiled
def _copy_without_citations(line: Text, out: Text) -> int:
    size = start = 0
    if count_byte(line, _OPEN):
        for position in range(len(line)):
            end = _after_citation(line, position) if line[position] == _OPEN else position
            if end > position:
                size += _copy(line[start:position], out[size:])
                start = end
    return size + _copy(line[start:], out[size:])


@compiled
def _ends_in_punctuation(line: Text, any_script: bool) -> bool:
    ends_well = len(line) > 0 and line[-1] in _ENDS_LINE
    if any_script and char_before(line, 0, len(line))[1] & (TERMINAL | QUOTE):
        ends_well = True
    return ends_well and not ends_with(line, _PERIODS)


@compiled
def _clean_page(text: Text, rules: Rules, out: Text, written: Text) -> tuple[int, int]:
    """The size of the lines kept in `out`, and the mark that drops the page, if any."""
    size = position = 0
    while position < len(text):
        line, position = read_line(text, position)
        line = line[stripped(line)]
        if not _has_fit_words(line, rules):
            continue
        if rules.remove_citations:
            line = written[size : size + _copy_without_citations(line, out[size:])]
        else:
            _copy(line, out[size:])
        if rules.terminal_punctuation and not _ends_in_punctuation(line, rules.any_script):
            continue
        marks = _find_marks(line) & rules.marks
        lowest = marks & -marks
        if lowest & _DROPS_PAGE:
            return 0, lowest
        if not marks:
            out[size + len(line)] = NEWLINE
            size += len(line) + 1
    return _copy(written[stripped(written[:size])], out), 0


@Kernel
def _clean(
    values: Text,
    offsets: Offsets,
    rules: Rules,
    out: Text,
    written: Text,
    out_offsets: Offsets,
    marks: NDArray[np.int64],
) -> None:
    for row in range(len(marks)):
        text, start = values[offsets[row] : offsets[row + 1]], out_offsets[row]
        size, marks[row] = _clean_page(text, rules, out[start:], written[start:])
        out_offsets[row + 1] = start + size


def clean(texts: Texts, rules: Rules) -> tuple[Texts, NDArray[np.int64]]:
    """What is left of each text, and the mark that drops it, or 0."""
    out = np.empty(len(texts.values) + 1, np.uint8)  # The last line gains a newline for a moment.
    offsets, marks = np.zeros(len(texts) + 1, np.int64), np.zeros(len(texts), np.int64)
    # Lines are read back through a read-only view, so that each helper is compiled only once.
    _clean(texts, rules, out, read_only(out), offsets, marks)
    return Texts(out[: offsets[-1]], offsets), marks


# A line is one sentence, and another starts at each word that follows a full stop.

_WORDS_AT_ONCE = 16


@compiled
def _count_in_line(line: Text, enough: int, buffer: WordBuffer) -> int:
    sentences, position, has_ended = 1, 0, False
    while position < len(line) and sentences < enough:
        words, position = read_words(line, position, buffer)
        for word in words:
            if word.chars == 1 and word.kind & TERMINAL:
                has_ended = True
            elif has_ended and word.kind & NOT_PUNCTUATION:  # A closing quote starts nothing.
                sentences, has_ended = sentences + 1, False
    return sentences


@Kernel
def _count_sentences(
    values: Text, offsets: Offsets, enough: int, buffer: WordBuffer, counts: NDArray[np.int64]
) -> None:
    for row in range(len(counts)):
        text, start = values[offsets[row] : offsets[row + 1]], 0
        while start < len(text) and counts[row] < enough:
            end = find_newline(text, start)
            counts[row] += _count_in_line(text[start:end], enough - counts[row], buffer)
            start = end + 1


def count_sentences(texts: Texts, enough: int) -> NDArray[np.int64]:
    """The sentences of each text, counted only until there are enough."""
    counts = np.zeros(len(texts), np.int64)
    _count_sentences(texts, enough, new_word_buffer(_WORDS_AT_ONCE), counts)
    return counts
