"""CSV and TSV. A quoted cell may span lines, so a file is always read from its start.

The survey finds the delimiter and the header by looking for the text field's name in the first
lines. `csv.Sniffer` goes by how often a character occurs, so it would cut prose at its commas.
"""

import csv
import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, zip_longest
from typing import NamedTuple

import numpy as np

from prep.core.documents import UNTYPED, Documents
from prep.core.errors import DataError, UsageError
from prep.core.formats import suffix_of
from prep.core.printable import fold
from prep.core.ragged import Texts
from prep.readers import conversations, field_names
from prep.readers.csv_rows import (
    OpenQuote,
    QuotingCheck,
    RowParser,
    is_marked_header,
    split_line,
    unclear,
)
from prep.readers.detect import FileHead
from prep.readers.field_names import FieldPath
from prep.readers.ranges import RangeReader, ReadOptions, Survey
from prep.readers.records import BATCH_BYTES, BATCH_RECORDS, RawRecords, Record, too_long
from prep.recipe.settings import SourceSettings
from prep.sources import SourceFile

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # In a file of one column, commas belong to the text.
_QUOTE = ord('"')
_TITLE_LINES = 20
_SAMPLE_ROWS = 100
# A number, a sentence or a run of words: likelier a value than a column's name.
_VALUE = re.compile(r"[-+.\d]+$|.*[.!?\u3002]$|(\S+\s+){4}|.{40}", re.S)

# A record's first line, its cells or else what is wrong with it, and its size.
_Row = tuple[int, list[str] | str, int]


class _Header(NamedTuple):
    line: int  # -1 if the names are the user's, and the file has no line for them.
    delimiter: str
    names: list[str]


def survey(head: FileHead, settings: SourceSettings, unit_bytes: int) -> Survey:
    file, lines = head.file, head.text.decode(errors="replace").split("\n")
    if head.text.strip() in (b"", b'""'):  # The latter is an empty table, as pandas saves it.
        return Survey(replace(head.options, fields=field_names.as_given(settings)), (0, file.size))
    suffix = suffix_of(file.path)
    usual = "\t" if suffix == "tsv" or (settings.columns and suffix != "csv") else ","
    delimiters = _checked(settings.delimiter) if settings.delimiter else usual + _DELIMITERS
    table, found = _find_header(lines, delimiters, settings, file.shown)
    number, delimiter, header = table
    body = lines[number + 1 : -1]
    unquoted = not settings.quoting and delimiter == "\t" and _has_bare_quotes(body, len(header))
    options = replace(
        head.options,
        fields=found,
        delimiter=delimiter if len(header) > 1 else _NO_DELIMITER,
        quoted=not unquoted and settings.quoting != "none",
        quoting=settings.quoting,
        padded=_is_padded(lines, table),
        header=tuple(header),
        header_line=number,
        joined=any(is_marked_header(line, delimiter, header) for line in lines[number + 1 :]),
    )
    _check_quoting(head, options)
    notices = []
    if any(line.strip(delimiter + " \r") for line in lines[: max(0, number)]):
        notices.append(f"the header is on line {number + 1}; what stands above it is not read")
    if unquoted:
        notices.append("cells are not quoted, so quotation marks are kept as text")
    return Survey(options, (0, file.size), tuple(notices))


def read(reader: RangeReader, fields: Sequence[str]) -> Iterator[Documents]:
    options, width = reader.options, len(reader.options.header)
    parser = RowParser(reader.blocks(), options, reader.file.shown)
    check = _quoting_check(reader.file, options)
    rows: list[_Row] = []
    size = 0
    try:
        for row in _rows(parser, options, check):
            rows.append(row)
            size += row[2] + 16 * width
            if size >= BATCH_BYTES or len(rows) == BATCH_RECORDS:
                check.raise_if_unclear()
                reader.lines_read = parser.count
                yield _documents(rows, options, fields)
                rows, size = [], 0
    except OpenQuote:
        check.raise_if_unclear()
        raise
    check.raise_if_unclear()
    reader.lines_read = parser.count
    yield _documents(rows, options, fields)


def _rows(parser: RowParser, options: ReadOptions, check: QuotingCheck) -> Iterator[_Row]:
    """The table's records, each held against its header."""
    header, width = list(options.header), len(options.header)
    names = set(header) if len(set(header)) > 1 else set()
    try:
        for number, row, raw in parser.rows():
            if not isinstance(row, str):
                if len(raw) > options.max_record_bytes:
                    yield number, too_long(options.max_record_bytes), len(raw)
                    continue
                if not any(map(str.strip, row)) or (width > 1 and row == header):
                    continue  # An empty row, or the header again where files were joined.
                if len(row) != width and (len(row) < width or any(row[width:])):
                    row = f"the table has {width} columns, and this row {len(row)}"
                elif row[0] in names and names == set(row):
                    raise DataError(
                        f"{parser.shown}, line {number + 1} is a header with the columns in "
                        "another order. Keep the tables in separate files."
                    )
            if check.possible and _QUOTE in raw:
                check.see(number, raw, None if isinstance(row, str) else row)
            elif "none" in check.possible and not (isinstance(row, str) or options.padded):
                check.see_unquoted(raw)
            yield number, row, len(raw)
    except OpenQuote:
        check.see(parser.first_line, bytes(parser.record), None)
        raise


def _documents(rows: list[_Row], options: ReadOptions, fields: Sequence[str]) -> Documents:
    records = RawRecords(np.array([number for number, _, _ in rows], dtype=np.int64))
    cells: list[Sequence[str]] = [row for _, row, _ in rows]
    records.bad = {index: row for index, row in enumerate(cells) if isinstance(row, str)}
    for index in records.bad:
        cells[index] = options.header
    for (name,) in options.fields:
        column = options.header.index(name) if rows else 0
        records.add_unchecked(
            Texts.of([row[column].encode("utf-8", "surrogateescape") for row in cells])
        )

    def record_at(index: int) -> Record:
        return dict(zip(options.header, cells[index], strict=False))

    def pick(index: int) -> conversations.Picked:
        record = record_at(index)
        false = [n for n in conversations.VERDICT_FIELDS if record.get(n, "").lower() == "false"]
        return [record[name] for (name,) in options.fields], record | dict.fromkeys(false, False)

    documents: Documents
    if options.messages:
        documents = conversations.finish(records, options, pick, fields, record_at)
    else:
        documents = records.finish(fields, record_at)
    if UNTYPED in fields:
        documents.fields[UNTYPED][:] = options.delimiter
    return documents


def _quoting_check(file: SourceFile, options: ReadOptions) -> QuotingCheck:
    # Commas and semicolons have a standard for quoting. Tabs and bars have none.
    delimiter = options.delimiter
    if delimiter == _NO_DELIMITER and suffix_of(file.path) == "tsv":
        delimiter = "\t"
    often_unquoted = delimiter not in (",", ";", _NO_DELIMITER)
    check = QuotingCheck(file.shown, delimiter, len(options.header), often_unquoted)
    if options.quoting or not options.quoted:
        check.possible.clear()
    return check


def _check_quoting(head: FileHead, options: ReadOptions) -> None:
    """As far as the file's start shows, so that the build stops before any work begins."""
    text = head.text if head.is_whole else head.text[: head.text.rfind(b"\n") + 1]
    if options.quoting or b'"' not in text:
        return

    def is_sound(options: ReadOptions, check: QuotingCheck) -> bool:
        sound = True
        with suppress(OpenQuote):  # The cell may go on past the head.
            for _, row, _ in _rows(RowParser([text], options, head.file.shown), options, check):
                sound &= not isinstance(row, str)
        return sound

    if options.quoted:
        is_sound(options, check := _quoting_check(head.file, options))
        check.raise_if_unclear()
    elif (escape := text.find(b'\\"')) >= 0:
        escaped = replace(options, quoted=True, quoting="backslash")
        if is_sound(escaped, _quoting_check(head.file, escaped)):
            line = text.count(b"\n", 0, escape)
            raise unclear(head.file.shown, line, "backslash", "none")


def _is_padded(lines: list[str], header: _Header) -> bool:
    """Whether a space follows each delimiter in the header or, with none, in the first rows."""
    number, delimiter, names = header
    if number >= 0:
        return 0 < len(names) - 1 == lines[number].count(delimiter + " ")
    text = "\n".join(lines[:20])
    return len(names) > 1 and text.count(delimiter) == text.count(delimiter + " ")


def _has_bare_quotes(lines: list[str], width: int) -> bool:
    """Whether these tab-separated lines make sense only if quotation marks are ordinary text."""
    if any(line.count("\t") != width - 1 for line in lines if line.strip()):
        return False
    try:
        deque(csv.reader(lines, delimiter="\t", strict=True), maxlen=0)
    except csv.Error as error:
        return "end of data" not in str(error)
    return False


def _checked(delimiter: str) -> str:
    delimiter = {"\\t": "\t", "tab": "\t"}.get(delimiter, delimiter)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise UsageError(f"--delimiter is {delimiter!r}; give one character, or the word tab.")
    return delimiter


def _find_header(
    lines: list[str], delimiters: str, settings: SourceSettings, shown: str
) -> tuple[_Header, tuple[FieldPath, ...]]:
    """The header, and the fields in use."""
    candidates = [
        _Header(number, delimiter, split_line(line, delimiter))
        for number, line in enumerate(lines[:_TITLE_LINES])
        for delimiter in delimiters
    ]
    naming = [
        one
        for one in candidates
        if field_names.matches(settings.fields[0][1], ((name,) for name in one.names))
    ]
    named = min(naming, key=lambda one: (one.line, -len(one.names)), default=None)
    if settings.columns:
        header = _given_header(settings.column_names, candidates, lines, delimiters, shown)
    elif named:
        header = next((one for one in candidates if _is_header_of(one, named, lines)), named)
    else:  # The likeliest, for the error's sake.
        filled = [one for one in candidates if any(one.names)] or candidates
        header = next((one for one in filled if sum(map(bool, one.names)) > 1), filled[0])

    rows = [row for _, row in _first_rows(lines, header.line + 1, header.delimiter)]

    def advise(flag: str) -> str:
        if settings.columns:
            return f"Use that name in --columns, or name another with {flag}."
        if flag != "--text-field":
            return field_names.suggest(flag, _records(header.names, rows), settings)
        suggestion = _for_header(header.names, rows, settings)
        if named and not any(map(_VALUE.match, named.names)):
            suggestion += (
                f" If line {named.line + 1} is the header, give {_columns_flag(named.names)}."
            )
        return suggestion

    paths = [(name,) for name in header.names if name]
    found = field_names.resolve(settings, paths, shown, advise)
    if not settings.columns and _is_category(found[0][0], header.names, rows):
        raise DataError(
            f'{shown} seems to have no header, only a row with a cell that says "{found[0][0]}". '
            f"Try {_invented_columns(header.names, rows, settings)}. If line {header.line + 1} is "
            f"the header, give {_columns_flag(header.names)}."
        )
    return header, found


def _first_rows(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The first rows that are not empty, each with the number of the line after it."""
    parser = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=delimiter != " ")
    with suppress(csv.Error):
        yield from islice(((start + parser.line_num, r) for r in parser if any(r)), _SAMPLE_ROWS)


def _is_header_of(first: _Header, later: _Header, lines: list[str]) -> bool:
    """Whether a table that starts at `first` takes in `later`, which may then be mere data."""
    # pandas leaves the first name empty. A spreadsheet pads a title with empty cells.
    if first.line >= later.line or not (first.names and all(first.names[1:] or first.names)):
        return False
    if len(first.names) == 1:  # A name, at least one row, and then a row that says "text".
        between = lines[first.line + 1 : later.line]
        return (
            len(later.names) == 1 and first.names[0].isidentifier() and any(map(str.strip, between))
        )
    spaced = first.delimiter + " "
    if spaced in lines[first.line] and spaced not in lines[later.line]:
        return False  # A title with a comma in it.
    above, _, below = (
        any(split_line(line, first.delimiter))
        for line in [*lines, ""][later.line - 1 : later.line + 2]
    )
    for end, row in _first_rows(lines, first.line, first.delimiter):
        if len(row) != len(first.names):
            break
        if end > later.line:
            # An empty row sets a title apart from the header, unless it lies inside a cell.
            return above or not below or row != later.names
    return False


def _given_header(
    names: list[str], candidates: list[_Header], lines: list[str], delimiters: str, shown: str
) -> _Header:
    """If the file has the user's names on a line of its own after all, that is its header."""
    for one in candidates if len(names) > 1 else candidates[:1]:
        if list(map(fold, one.names)) == list(map(fold, names)):
            return one
    if len(names) == 1:
        return _Header(-1, delimiters[0], names)

    def fitting(delimiter: str) -> int:
        rows = (row for _, row in _first_rows(lines, 0, delimiter))
        return sum(len(row) >= len(names) and not any(row[len(names) :]) for row in rows)

    if not fitting(delimiter := max(delimiters, key=fitting)):
        raise DataError(
            f"{shown}: --columns names {len(names)} columns, but none of the first rows has that "
            "many cells. Name every column, and check --delimiter."
        )
    return _Header(-1, delimiter, names)


def _is_category(name: str, names: list[str], rows: list[list[str]]) -> bool:
    """Whether a would-be header holds values, and the column `name` labels for another's prose."""
    records = _records(names, rows)
    prose = {key for record in records for key, cell in record.items() if " " in cell}
    recurs = any(record.get(name) == name for record in records)
    is_sentence = any(_VALUE.match(key) for key in prose)
    return name not in prose and (is_sentence or (recurs and any(map(_VALUE.match, names))))


def _for_header(names: list[str], rows: list[list[str]], settings: SourceSettings) -> str:
    """What to do about a first row that lacks the text field. It may be no header at all."""
    columns, records = _invented_columns(names, rows, settings), _records(names, rows)
    recurs = any(name == cell for record in records for name, cell in record.items())
    if recurs or any(map(_VALUE.match, names)):
        return (
            f"The table seems to have no header. Try {columns}. If that row is its header, "
            "name one of its cells with --text-field."
        )
    suggestion = field_names.suggest("--text-field", records, settings)
    return f"{suggestion} If the table has no header, give {columns}."


def _invented_columns(names: list[str], rows: list[list[str]], settings: SourceSettings) -> str:
    """With the text field's name for the column that holds the most."""
    sizes = [sum(map(len, column)) for column in zip_longest(names, *rows, fillvalue="")]
    longest = max(range(len(names)), key=sizes.__getitem__, default=0)
    numbers = range(len(names))
    return _columns_flag(
        [settings.text_field if n == longest else f"column{n + 1}" for n in numbers]
    )


def _columns_flag(names: list[str]) -> str:
    if any("," in name for name in names):
        return field_names.as_typed(
            "--set", f"source.columns={json.dumps(names, ensure_ascii=False)}"
        )
    return field_names.as_typed("--columns", ",".join(names))


def _records(names: list[str], rows: list[list[str]]) -> list[dict[str, str]]:
    others = (row for row in rows if row != names)
    return [{name: cell for name, cell in zip(names, row, strict=False) if name} for row in others]
