"""CSV and TSV. A quoted cell may span lines, so a file is always read from its start."""

import csv
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from prep.core.documents import Documents
from prep.core.errors import DataError, UsageError
from prep.core.formats import suffix_of
from prep.core.ragged import Texts
from prep.readers import field_names, quoting, table_header
from prep.readers.csv_rows import OpenQuote, RowParser, is_marked_header
from prep.readers.detect import FileHead
from prep.readers.options import ReadOptions, Survey
from prep.readers.ranges import RangeReader
from prep.readers.records import BATCH_BYTES, BATCH_RECORDS, RawRecords, too_long
from prep.recipe.settings import SourceSettings
from prep.sources import SourceFile

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # In a file of one column, commas belong to the text.
_QUOTE = ord('"')

# A record's first line, its cells or else what is wrong with it, and its size.
_Row = tuple[int, list[str] | str, int]


def survey(head: FileHead, settings: SourceSettings, unit_bytes: int) -> Survey:
    file, lines = head.file, head.text.decode(errors="replace").split("\n")
    if head.text.strip() in (b"", b'""'):  # The latter is an empty table, as pandas saves it.
        return Survey(replace(head.options, fields=field_names.as_given(settings)), (0, file.size))
    suffix = suffix_of(file.path)
    usual = "\t" if suffix == "tsv" or (settings.columns and suffix != "csv") else ","
    delimiters = _checked(settings.delimiter) if settings.delimiter else usual + _DELIMITERS
    table, found = table_header.find(lines, delimiters, settings, file.shown)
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


def _rows(parser: RowParser, options: ReadOptions, check: quoting.QuotingCheck) -> Iterator[_Row]:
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
    return records.finish(
        fields, lambda index: dict(zip(options.header, cells[index], strict=False))
    )


def _quoting_check(file: SourceFile, options: ReadOptions) -> quoting.QuotingCheck:
    # Commas and semicolons have a standard for quoting. Tabs and bars have none.
    delimiter = options.delimiter
    if delimiter == _NO_DELIMITER and suffix_of(file.path) == "tsv":
        delimiter = "\t"
    often_unquoted = delimiter not in (",", ";", _NO_DELIMITER)
    check = quoting.QuotingCheck(file.shown, delimiter, len(options.header), often_unquoted)
    if options.quoting or not options.quoted:
        check.possible.clear()
    return check


def _check_quoting(head: FileHead, options: ReadOptions) -> None:
    """As far as the file's start shows, so that the build stops before any work begins."""
    text = head.text if head.is_whole else head.text[: head.text.rfind(b"\n") + 1]
    if options.quoting or b'"' not in text:
        return

    def is_sound(options: ReadOptions, check: quoting.QuotingCheck) -> bool:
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
            raise quoting.unclear(head.file.shown, line, "backslash", "none")


def _is_padded(lines: list[str], header: table_header.Header) -> bool:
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
