"""Finding a table's header and delimiter from its first lines.

`csv.Sniffer` goes by how often a character occurs, so it would cut prose at its commas.
"""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from typing import NamedTuple

from prep.core.errors import DataError
from prep.readers import advice, field_names
from prep.readers.options import FieldPath
from prep.recipe.settings import SourceSettings

_TITLE_LINES = 20
_SAMPLE_ROWS = 100
# A number, a sentence or a run of words: likelier a value than a column's name.
_VALUE = re.compile(r"[-+.\d]+$|.*[.!?\u3002]$|(\S+\s+){4}|.{40}", re.S)


class Header(NamedTuple):
    line: int  # -1 if the names are the user's, and the file has no line for them.
    delimiter: str
    names: list[str]


def find(
    lines: list[str], delimiters: str, settings: SourceSettings, shown: str
) -> tuple[Header, tuple[FieldPath, ...]]:
    """The header, and the fields in use."""
    candidates = [
        Header(number, delimiter, cells(line, delimiter))
        for number, line in enumerate(lines[:_TITLE_LINES])
        for delimiter in delimiters
    ]
    naming = [
        one
        for one in candidates
        if field_names.matches(settings.text_field, ((name,) for name in one.names))
    ]
    named = min(naming, key=lambda one: (one.line, -len(one.names)), default=None)
    if settings.columns:
        header = _given(settings.column_names, candidates, lines, delimiters, shown)
    elif named:
        header = next((one for one in candidates if _is_header_of(one, named, lines)), named)
    else:  # The likeliest, for the error's sake.
        filled = [one for one in candidates if any(one.names)] or candidates
        header = next((one for one in filled if sum(map(bool, one.names)) > 1), filled[0])

    rows = [row for _, row in _rows(lines, header.line + 1, header.delimiter)]

    def advise(flag: str) -> str:
        if settings.columns:
            return f"Use that name in --columns, or name another with {flag}."
        if flag != "--text-field":
            return advice.for_field(flag, _records(header.names, rows), settings)
        suggestion = _for_header(header.names, rows, settings)
        if named and not any(map(_VALUE.match, named.names)):
            suggestion += f" If line {named.line + 1} is the header, give {_columns(named.names)}."
        return suggestion

    paths = [(name,) for name in header.names if name]
    found = field_names.resolve(settings, paths, shown, advise)
    if not settings.columns and _is_category(found[0][0], header.names, rows):
        raise DataError(
            f'{shown} seems to have no header, only a row with a cell that says "{found[0][0]}". '
            f"Try {_invented_columns(header.names, rows, settings)}. If line {header.line + 1} is "
            f"the header, give {_columns(header.names)}."
        )
    return header, found


def cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "), [])
    return []


def _rows(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The first rows that are not empty, each with the number of the line after it."""
    parser = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=delimiter != " ")
    with suppress(csv.Error):
        yield from islice(((start + parser.line_num, r) for r in parser if any(r)), _SAMPLE_ROWS)


def _is_header_of(first: Header, later: Header, lines: list[str]) -> bool:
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
        any(cells(line, first.delimiter)) for line in [*lines, ""][later.line - 1 : later.line + 2]
    )
    for end, row in _rows(lines, first.line, first.delimiter):
        if len(row) != len(first.names):
            break
        if end > later.line:
            # An empty row sets a title apart from the header, unless it lies inside a cell.
            return above or not below or row != later.names
    return False


def _given(
    names: list[str], candidates: list[Header], lines: list[str], delimiters: str, shown: str
) -> Header:
    """If the file has the user's names on a line of its own after all, that is its header."""
    for one in candidates if len(names) > 1 else candidates[:1]:
        if list(map(field_names.fold, one.names)) == list(map(field_names.fold, names)):
            return one
    if len(names) == 1:
        return Header(-1, delimiters[0], names)

    def fitting(delimiter: str) -> int:
        rows = (row for _, row in _rows(lines, 0, delimiter))
        return sum(len(row) >= len(names) and not any(row[len(names) :]) for row in rows)

    if not fitting(delimiter := max(delimiters, key=fitting)):
        raise DataError(
            f"{shown}: --columns names {len(names)} columns, but none of the first rows has that "
            "many cells. Name every column, and check --delimiter."
        )
    return Header(-1, delimiter, names)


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
    suggestion = advice.for_field("--text-field", records, settings)
    over_numbers = any(cell.isdigit() for record in records[:1] for cell in record.values())
    if over_numbers or any(map(advice.is_usual_name, names)):
        return suggestion
    return f"{suggestion} If the table has no header, give {columns}."


def _invented_columns(names: list[str], rows: list[list[str]], settings: SourceSettings) -> str:
    """With the text field's name for the column that holds the most."""
    sizes = [sum(map(len, column)) for column in zip_longest(names, *rows, fillvalue="")]
    longest = max(range(len(names)), key=sizes.__getitem__, default=0)
    numbers = range(len(names))
    return _columns([settings.text_field if n == longest else f"column{n + 1}" for n in numbers])


def _columns(names: list[str]) -> str:
    if any("," in name for name in names):
        return advice.flag("--set", f"source.columns={json.dumps(names, ensure_ascii=False)}")
    return advice.flag("--columns", ",".join(names))


def _records(names: list[str], rows: list[list[str]]) -> list[dict[str, str]]:
    others = (row for row in rows if row != names)
    return [{name: cell for name, cell in zip(names, row, strict=False) if name} for row in others]
