"""Quotation marks in CSV and TSV, which writers use in three ways.

Inside a quoted cell, `double` writes a quote twice, as RFC 4180 has it, and `backslash` escapes it,
as Spark does. With `none`, no cell is quoted.
"""

import re
from functools import cache

from prep.core.errors import DataError

# What may lie between a cell's quotes.
INSIDE = {"double": r'[^"]*(?:""[^"]*)*', "backslash": r'[^"\\]*(?:(?:\\[\s\S]|"")[^"\\]*)*'}

_ESCAPE = re.compile(r'\\([\\"])')
# Spreadsheets also quote a cell for a comma or a semicolon, whatever the delimiter.
_NEEDLESSLY_QUOTED = re.compile(r'"[^\s",;][^",;\t\r]*(?<!\s)"')
_ADVICE = {
    "backslash": "If a backslash escapes them, as Spark writes, give --quoting backslash.",
    "none": "If they are ordinary text, give --quoting none.",
    "double": "If they wrap cells and are doubled inside them, give --quoting double.",
}


def backslashes_to_doubled(text: str, delimiter: str) -> str:
    """`text` starts at a cell, and may end inside one.

    The `csv` module's own `escapechar` would drop every backslash, where Spark leaves a cell that
    needs no quotes as it is.
    """

    def convert(cell: re.Match[str]) -> str:
        bare = cell["bare"]
        if bare and '\\"' not in bare:
            return bare
        body = _ESCAPE.sub(lambda escape: escape[1].replace('"', '""'), cell[0])
        return f'"{body}"' if bare else body

    return _cell_pattern(delimiter).sub(convert, text) if "\\" in text else text


@cache
def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    return re.compile(rf' *"{INSIDE["backslash"]}"?|(?P<bare>[^{re.escape(delimiter)}\r\n]+)')


class QuotingCheck:
    """Watches a file that is read as `double` by default, for rows that suggest another way.

    One such row among proof of `double` is merely a bad record. Without proof, the user must say.
    """

    def __init__(self, shown: str, delimiter: str, width: int, often_unquoted: bool) -> None:
        self._shown, self._delimiter, self._width = shown, delimiter, width
        self.possible = {"backslash", "none"} if often_unquoted else {"backslash"}
        self._suggested: dict[str, int] = {}  # The first line that suggests each.
        self._has_standard = width > 1 and not often_unquoted
        self._has_bare_quote = False
        self._unwrapped: int | None = None  # The first line with a cell that lost its quotes.
        self._quoted_needlessly: int | None = None
        self._has_bare_prose = self._has_bare_comma = False

    def see_unquoted(self, record: bytes) -> None:
        self._has_bare_prose = self._has_bare_prose or b" " in record
        self._has_bare_comma = self._has_bare_comma or b", " in record

    def see(self, line: int, record: bytes, row: list[str] | None) -> None:
        """`record` has a quotation mark in it, and `row` is its cells if it is sound."""
        if row and "none" not in self.possible and '"' not in "".join(row):
            return
        text = record.decode(errors="surrogateescape")
        if row is None:
            if '\\"' in text:
                self._suggested.setdefault("backslash", line)
            elif self._is_rows(text.partition("\n")[0]):
                self._suggested.setdefault("none", line)
            return
        has_escape = '\\"' in text
        for cell in (cell for cell in row if '"' in cell):
            if '"{}"'.format(cell.replace('"', '""')) in text:
                if not has_escape:
                    self.possible.clear()
                continue
            self._has_bare_quote = True
            # Where no standard asks for quotes, this could be code or JSON inside a text.
            if self._has_standard and cell.count('"') == cell.count('\\"'):
                self._suggested.setdefault("backslash", line)
        if "none" not in self.possible:
            return
        if not self._is_rows(text):
            self.possible.remove("none")
        elif "\n" in text.rstrip("\n"):
            self._suggested.setdefault("none", line)
        elif text.count('"') > "".join(row).count('"'):
            if self._unwrapped is None:
                self._unwrapped = line
            cells = text.rstrip("\r\n").split(self._delimiter)
            if self._quoted_needlessly is None and any(map(_NEEDLESSLY_QUOTED.fullmatch, cells)):
                self._quoted_needlessly = line

    def raise_if_unclear(self) -> None:
        # A writer that quotes leaves no quotation mark bare, and wraps either every text or only
        # those that need it.
        if (self._has_bare_quote or self._has_bare_comma) and self._unwrapped is not None:
            self._suggested.setdefault("none", self._unwrapped)
        if self._has_bare_prose and self._quoted_needlessly is not None:
            self._suggested.setdefault("none", self._quoted_needlessly)
        for way in sorted(self.possible & self._suggested.keys()):
            raise unclear(self._shown, self._suggested[way], way, "double")

    def _is_rows(self, text: str) -> bool:
        """Whether its lines are whole rows if quotes are ignored, allowing for a few bad ones."""
        lines = text.rstrip("\r\n").split("\n")
        filled = list(filter(str.strip, lines))
        whole = sum(line.count(self._delimiter) == self._width - 1 for line in filled)
        # With one column, only a blank line shows that a cell has several lines.
        return whole >= 0.9 * len(filled if self._width > 1 else lines)


def unclear(shown: str, line: int, *ways: str) -> DataError:
    return DataError(
        f"{shown}, line {line + 1}: the quotation marks can be read in two ways. "
        + " ".join(_ADVICE[way] for way in ways)
    )
