"""CSV and TSV. A quoted cell may span lines, so a file is always read from its start."""

import csv
import io
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np

from prep.errors import DamagedFile, UsageError
from prep.readers import fields
from prep.readers.detect import Start
from prep.readers.layout import Layout, Survey
from prep.readers.piece import Piece
from prep.readers.records import BATCH_BYTES, Batch, Records, is_utf8, too_long
from prep.settings import SourceSettings
from prep.sources import suffixes

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # In a file of one column, commas belong to the text.
_TITLE_LINES = 20

csv.field_size_limit(2**31 - 1)  # Our own limit applies instead.


def survey(start: Start, settings: SourceSettings, unit_bytes: int) -> Survey:
    lines = start.head.decode(errors="replace").split("\n")
    if not start.head.strip():
        names = (settings.text_field, settings.target_field)
        layout = replace(start.layout, fields=tuple((name,) for name in names if name is not None))
        return Survey(layout, (0, start.file.size))
    usual = "\t" if suffixes.of(start.file.path) == "tsv" else ","
    delimiters = _checked(settings.delimiter) if settings.delimiter else usual + _DELIMITERS
    number, delimiter, header = _find_header(lines, delimiters, settings.text_field)
    body = lines[number + 1 : -1]
    sample = _cells(next(iter(lines[number + 1 :]), ""), delimiter)
    columns = [((name,), cell) for name, cell in zip_longest(header, sample, fillvalue="") if name]
    layout = replace(
        start.layout,
        fields=fields.resolve(settings, columns, start.file.shown),
        delimiter=delimiter if len(header) > 1 else _NO_DELIMITER,
        quoted=delimiter != "\t" or not _has_bare_quotes(body, len(header)),
        padded=0 < len(header) - 1 == lines[number].count(delimiter + " "),
        header=tuple(header),
        header_line=number,
    )
    notices = []
    if any(line.strip(delimiter + " \r") for line in lines[:number]):
        notices.append(f"the header is on line {number + 1}; what stands above it is not read")
    if not layout.quoted:
        notices.append("cells are not quoted, so quotation marks are kept as text")
    return Survey(layout, (0, start.file.size), tuple(notices))


def read(piece: Piece, layout: Layout, whole_records: bool) -> Iterator[Records]:
    lines = _Lines(piece, layout)
    deque(islice(lines, layout.header_line + 1), maxlen=0)
    quote = '"' if layout.quoted else None
    reader = csv.reader(
        lines,
        delimiter=layout.delimiter,
        quotechar=quote,
        skipinitialspace=layout.padded,
        strict=True,
    )
    header, width = list(layout.header), len(layout.header)
    numbers: list[int] = []
    rows: list[list[str]] = []
    bad: dict[int, str] = {}
    size = 0
    while True:
        number, reason = lines.begin_record(), None
        try:
            row = next(reader)
        except StopIteration:
            break
        except csv.Error as error:
            if lines.exhausted:
                raise DamagedFile(
                    f"{piece.file.shown} is truncated, or the quote on line {number + 1} is never "
                    "closed."
                ) from None
            row, reason = [], f"badly quoted ({str(error).partition(' - ')[0]})"
            lines.give_back_all_but_first()
        else:
            if lines.record_bytes > layout.max_record_bytes:
                row, reason = [], too_long(layout.max_record_bytes)
            elif not any(map(str.strip, row)) or (width > 1 and row == header):
                continue  # An empty row, or the header again where files were joined.
            elif len(row) < width or any(row[width:]):
                row, reason = [], f"the header has {width} cells, and this row {len(row)}"
        if reason:
            bad[len(rows)] = reason
        numbers.append(number)
        rows.append(row or header)
        size += lines.record_bytes + 16 * width
        if size >= BATCH_BYTES:
            yield _records(numbers, rows, bad, layout, lines.count, whole_records)
            numbers, rows, bad, size = [], [], {}, 0
    yield _records(numbers, rows, bad, layout, lines.count, whole_records)


class _Lines:
    """Feeds the parser, and remembers the current record's lines in case it turns out bad."""

    def __init__(self, piece: Piece, layout: Layout) -> None:
        self._source = chain.from_iterable(map(io.BytesIO, piece.blocks(layout)))
        self._limit, self._shown = layout.max_record_bytes, piece.file.shown
        self._given_back: deque[bytes] = deque()
        self._record = bytearray()
        self._first: int | None = None
        self.count = 0
        self.exhausted = False

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._given_back.popleft() if self._given_back else next(self._source, b"")
        if not line:
            self.exhausted = True
            raise StopIteration
        if len(self._record) > self._limit and self._first is not None:
            # Inside a quote there is no telling where the next record starts.
            raise DamagedFile(
                f"{self._shown}: the quoted cell on line {self._first + 1} is never closed, or is "
                f"{too_long(self._limit)}."
            )
        self._record += line
        self.count += 1
        return line.decode(errors="surrogateescape")

    @property
    def record_bytes(self) -> int:
        return len(self._record)

    def begin_record(self) -> int:
        self._record.clear()
        self._first = self.count
        return self.count

    def give_back_all_but_first(self) -> None:
        """A quote that was never closed has swallowed the records after it: read them again."""
        swallowed = io.BytesIO(self._record).readlines()[1:]
        self._given_back.extendleft(reversed(swallowed))
        self.count -= len(swallowed)


def _records(
    numbers: list[int],
    rows: list[list[str]],
    bad: dict[int, str],
    layout: Layout,
    lines_read: int,
    whole_records: bool,
) -> Records:
    batch = Batch(np.array(numbers, dtype=np.int64))
    batch.bad = bad
    for (name,) in layout.fields:
        column = layout.header.index(name) if rows else 0
        texts = [row[column].encode(errors="surrogateescape") for row in rows]
        if is_utf8(b"\n".join(texts)):
            batch.columns.append(texts)
        else:
            batch.add_unchecked(texts)

    def whole_record(index: int) -> dict[str, Any]:
        return dict(zip(layout.header, rows[index], strict=False))

    return batch.finish(lines_read, whole_record if whole_records else None)


def _find_header(lines: list[str], delimiters: str, name: str) -> tuple[int, str, list[str]]:
    """The first line that names the field. Failing that, the likeliest, for the error's sake."""
    candidates = [
        (number, delimiter, _cells(line, delimiter))
        for number, line in enumerate(lines[:_TITLE_LINES])
        for delimiter in delimiters
    ]
    naming = [one for one in candidates if fields.matches(name, ((cell,) for cell in one[2]))]
    if naming:
        return min(naming, key=lambda one: (one[0], -len(one[2])))
    filled = [one for one in candidates if any(one[2])] or candidates
    return next((one for one in filled if sum(map(bool, one[2])) > 1), filled[0])


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "), [])
    return []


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
