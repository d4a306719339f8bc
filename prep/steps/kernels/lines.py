"""Finding lines, and the lines that repeat."""

from prep.steps.kernels.blocks import (
    BLOCK,
    block_at,
    bytes_before,
    find_byte,
    flag_below,
    flag_equal,
)
from prep.steps.kernels.characters import LINE_BREAK, literal, read_char
from prep.steps.kernels.compiling import Records, Text, compiled, inlined
from prep.steps.kernels.hashing import add, hash_text

NEWLINE = ord("\n")
_RETURN, _SPACE = map(ord, "\r ")
_NEXT_LINE, _LINE_SEPARATOR = literal("\x85"), literal("\u2028")


@inlined
def find_newline(text: Text, position: int) -> int:
    return find_byte(text, position, NEWLINE)


@inlined
def _find_possible_break(text: Text, position: int) -> int:
    """The first byte from here on that may start a line break, or the end of the text."""
    while True:  # The zeros after the text end this.
        block = block_at(text, position)
        flags = flag_below(block, _SPACE)
        flags |= flag_equal(block, _NEXT_LINE[0]) | flag_equal(block, _LINE_SEPARATOR[0])
        if flags != 0:
            return position + bytes_before(flags)
        position += BLOCK


@compiled
def read_line(text: Text, start: int) -> tuple[Text, int]:
    """The line that starts here, and where the next does. Breaks are those of `str.splitlines`."""
    position = _find_possible_break(text, start)
    while position < len(text):
        code, kind, following = read_char(text, position)
        if kind & LINE_BREAK:
            if code == _RETURN and following < len(text) and text[following] == NEWLINE:
                following += 1
            return text[start:position], following
        position = _find_possible_break(text, following)
    return text[start:], position


@compiled
def is_repeat(line: Text, table: Records) -> bool:
    """Whether the table has been shown this line before."""
    return bool(table[add(table, hash_text(line, 0, len(line)))].count > 1)
