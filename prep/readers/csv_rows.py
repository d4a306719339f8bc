"""Cuts the lines of a CSV or TSV file into rows of cells, so that a bad row costs no other.

Writers use quotation marks in three ways. Inside a quoted cell, `double` writes a quote twice, as
RFC 4180 has it, and `backslash` escapes it, as Spark does. With `none`, no cell is quoted.
"""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial

from prep.core.errors import DamagedFile, DataError
from prep.readers.ranges import ReadOptions
from prep.readers.records import too_long

_BOM = codecs.BOM_UTF8

# What may lie between a cell's quotes.
_INSIDE = {"double": r'[^"]*(?:""[^"]*)*', "backslash": r'[^"\\]*(?:(?:\\[\s\S]|"")[^"\\]*)*'}

_ESCAPE = re.compile(r'\\([\\"])')
# Spreadsheets also quote a cell for a comma or a semicolon, whatever the delimiter.
_NEEDLESSLY_QUOTED = re.compile(r'"[^\s",;][^",;\t\r]*(?<!\s)"')
_ADVICE = {
    "backslash": "If a backslash escapes them, as Spark writes, give --quoting backslash.",
    "none": "If they are ordinary text, give --quoting none.",
    "double": "If they wrap cells and are doubled inside them, give --quoting double.",
}

csv.field_size_limit(2**31 - 1)  # Our own limit applies instead.

# A record's first line, its cells or else what is wrong with it, and its bytes.
_Parsed = tuple[int, list[str] | str, bytes]


class OpenQuote(DamagedFile):
    """Inside a quote there is no telling where the next record starts."""


class RowParser:
    """Feeds the `csv` module, and remembers the current record's lines in case it turns out bad.

    Runs of empty rows, and the lines inside a quoted cell, are passed in one step.
    """

    def __init__(self, blocks: Iterable[bytes], options: ReadOptions, shown: str) -> None:
        self._blocks, self._options, self.shown = iter(blocks), options, shown
        self._block, self._at = b"", 0
        delimiter = options.delimiter.encode("ascii", "ignore")
        self._blank = re.compile(rb"[ \t\r\n%s]*" % re.escape(delimiter))
        self._unusual_starts = b" \t\r\n" + delimiter + _BOM[:1]
        self._inside = re.compile(_INSIDE.get(options.quoting or "double", "").encode())
        self._csv_reader = partial(
            csv.reader,
            delimiter=options.delimiter,
            quotechar='"' if options.quoted else None,
            skipinitialspace=options.padded,
            strict=True,
        )
        self.record = bytearray()
        self.count = self.first_line = 0
        while self.count <= options.header_line and self._has_more():
            self._take_through(self._at)

    def rows(self) -> Iterator[_Parsed]:
        """Raises OpenQuote."""
        reader = self._csv_reader(self)
        while self._begin_record():
            if self._options.quoting != "backslash":
                yield from self._ordinary_rows()
                if not self._begin_record():
                    return
            row: list[str] | str
            try:
                row = next(reader)
            except csv.Error as error:
                row = f"badly quoted ({str(error).partition(' - ')[0]})"
                self._give_back_all_but_first()
            yield self.first_line, row, bytes(self.record)

    def _ordinary_rows(self) -> Iterator[_Parsed]:
        """The rows up to the first that needs care, with no Python code for each line."""
        block, lines, before = self._block, io.BytesIO(self._block), self.count
        lines.seek(self._at)
        reader = self._csv_reader(map(bytes.decode, lines))
        with suppress(csv.Error, UnicodeDecodeError):
            for row in reader:
                number, start, end = self.count, self._at, lines.tell()
                if end - start > self._options.max_record_bytes:
                    return
                self.count, self._at = before + reader.line_num, end
                yield number, row, block[start:end]
                if end < len(block) and block[end] in self._unusual_starts:
                    return

    def _begin_record(self) -> bool:
        """Move to the next record, if there is one."""
        self.record.clear()
        while self._at < len(self._block) or self._has_more():
            if self._block[self._at] not in self._unusual_starts or not self._skip_non_record():
                self.first_line = self.count
                return True
        return False

    def __iter__(self) -> "RowParser":
        return self

    def __next__(self) -> str:
        # `csv` asks for more of a record only while a quote is open.
        if self.record:
            opening, data = '"', self._rest_of_cell()
        else:
            opening, data = "", self._take_through(self._at)
        self.record += data
        text = data.decode("utf-8", "surrogateescape")
        if self._options.quoting == "backslash":
            text = _backslashes_to_doubled(opening + text, self._options.delimiter)
            return text.removeprefix(opening)
        return text

    def _give_back_all_but_first(self) -> None:
        """A quote that was never closed has swallowed the records after it: read them again."""
        if swallowed := bytes(self.record.partition(b"\n")[2]):
            if len(swallowed) > self._at:
                self._block, self._at = swallowed + self._block[self._at :], len(swallowed)
            self._at -= len(swallowed)
            self.count = self.first_line + 1

    def _has_more(self) -> bool:
        if self._at == len(self._block):
            self._block, self._at = next(self._blocks, b""), 0
        return bool(self._block)

    def _take_through(self, place: int) -> bytes:
        """Up to the end of the line that holds this place."""
        end = self._block.find(b"\n", place) + 1 or len(self._block)
        text = self._block[self._at : end]
        self.count += text.count(b"\n")
        self._at = end
        return text

    def _end_of(self, pattern: re.Pattern[bytes]) -> int:
        found = pattern.match(self._block, self._at)
        return found.end() if found else self._at

    def _rest_of_cell(self) -> bytes:
        parts, size, limit = list[bytes](), len(self.record), self._options.max_record_bytes
        while size <= limit and self._has_more():
            closing = self._end_of(self._inside)
            # The line that closes the cell is not held against the limit: the row's end is known.
            last = self._block.rfind(b"\n", self._at, closing)
            size += max(0, last + 1 - self._at)
            parts.append(self._take_through(closing))
            if closing < len(self._block) and size <= limit:
                return b"".join(parts)
        quote = f"the quote on line {self.first_line + 1} is never closed"
        problem = f" is truncated, or {quote}"
        if size > limit:
            problem = f": {quote}, or its cell is {too_long(limit)}"
        raise OpenQuote(
            f"{self.shown}{problem}. If quotation marks are ordinary text, give --quoting none."
        )

    def _skip_non_record(self) -> bool:
        """Pass empty rows, or the byte order mark that is left where files were joined."""
        if (last := self._block.rfind(b"\n", self._at, self._end_of(self._blank))) >= 0:
            self._take_through(last)
            return True
        if not self._block.startswith(_BOM, self._at):
            return False
        options = self._options
        end = self._block.find(b"\n", self._at)
        line = self._block[self._at : end].decode(errors="surrogateescape")
        is_header = is_marked_header(line, options.delimiter, options.header)
        if is_header and len(options.header) == 1:
            self._take_through(self._at)
        elif is_header or options.header_line < 0:
            self._at += len(_BOM)
        else:
            return False
        return True


def split_line(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "), [])
    return []


def is_marked_header(line: str, delimiter: str, header: Sequence[str]) -> bool:
    return line.startswith("\ufeff") and set(split_line(line[1:], delimiter)) == set(header)


def _backslashes_to_doubled(text: str, delimiter: str) -> str:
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
    return re.compile(rf' *"{_INSIDE["backslash"]}"?|(?P<bare>[^{re.escape(delimiter)}\r\n]+)')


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
