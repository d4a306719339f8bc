"""Recognizes a web or e-mail address, which is one word whatever punctuation it holds."""

from prep.steps.kernels.characters import DIGIT, LETTER, LOWER, has_at, literal, read_char
from prep.steps.kernels.compiling import Text, compiled

_AFTER_SCHEME = literal("://")
_PERIOD, _COLON, _AT = map(ord, ".:@")
_STARTS_PATH = tuple(map(ord, "/?#"))
_INSIDE_LABEL = tuple(map(ord, "-_"))
_INSIDE_SCHEME = tuple(map(ord, "-_+."))
_FIRST_INTERNATIONAL = 0xA1
_LONGEST_LABEL = 63
_PORT_DIGITS = (2, 5)


@compiled
def is_url(word: Text) -> bool:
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
