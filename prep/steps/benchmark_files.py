"""The files of evaluation benchmarks: finding them, naming them and reading their items.

Unlike a corpus, a benchmark is read whatever its fields are called, and a bad record is an error.
"""

import csv
import io
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from prep import readers
from prep.core.documents import WHOLE_RECORD
from prep.core.errors import DataError
from prep.core.formats import FORMATS, suffix_of
from prep.core.printable import fold, one_line
from prep.readers import field_names
from prep.readers.detect import FileHead, examine
from prep.readers.field_names import NO_TEXT, FieldPath
from prep.readers.ranges import ReadOptions
from prep.recipe.settings import SourceSettings
from prep.sources import SourceFile, local, open_file, paths
from prep.sources.folders import FileFilter
from prep.steps.step_file import StepFile

Item = list[tuple[FieldPath, str]]  # A record's strings, each with the keys that lead to it.

_LONGEST_NAME_WORDS = 4


def find(entries: Sequence[str]) -> list[tuple[str, StepFile]]:
    """The files that these paths, patterns and URLs give, in order of their names.

    A name is the path below the entry's own folder, so it does not depend on where that lies.
    """
    chooser = FileFilter(SourceSettings(), output=os.devnull, for_benchmarks=True)
    files = {file.url: file for entry in entries for file in paths.list_split([entry], chooser)}
    namesakes = defaultdict(list)
    for file in files.values():
        namesakes[file.path].append(file)
    named = [
        # The full path is what a remembered hash is filed under.
        (one_line(name), StepFile.of("benchmark", replace(file, path=_location(file))))
        for group in namesakes.values()
        for name, file in zip(_distinct_names(group), group, strict=True)
    ]
    return sorted(named, key=lambda pair: (pair[0], pair[1].sha256))


def _location(file: SourceFile) -> str:
    return file.shown if file.remote else local.escape_name(file.url)


def _distinct_names(files: list[SourceFile]) -> list[str]:
    """Files with the same name get as many of their folders as it takes to tell them apart."""
    names = [file.path for file in files]
    locations = [_location(file).split("/") for file in files]
    for depth in range(names[0].count("/") + 2, max(map(len, locations)) + 1):
        if len(set(names)) < len(names):
            names = ["/".join(parts[-depth:]) for parts in locations]
    return names


def read_items(file: StepFile, fields: Sequence[str]) -> Iterator[list[Item]]:
    """In batches, with all their strings. `fields` only help to find a table's header."""
    with file.on_disk() as path:
        copy = replace(local.describe(str(path)), path=file.source.path, shown=file.source.shown)
        try:
            for records in _read_records(copy, fields):
                yield [list(_strings(record)) for record in records]
        except DataError as error:
            raise DataError(
                f"Step decontaminate: {error}\nFlags and [source] do not apply to a benchmark. "
                "Correct the file, or save it as JSON Lines in UTF-8."
            ) from error


def _strings(record: Any) -> Iterator[tuple[FieldPath, str]]:
    for place, value in field_names.walk(record):
        if isinstance(value, str | bytes):
            with suppress(UnicodeDecodeError):  # Such as an image.
                text = value if isinstance(value, str) else value.decode()
                yield tuple(key for key in place if key is not None), text


def is_within(path: FieldPath, field: str) -> bool:
    """Whether a string lies in the field, or anywhere inside it."""
    dotted = ".".join(map(fold, path))
    return f"{dotted}.".startswith(f"{fold(field)}.")


def _read_records(file: SourceFile, likely_names: Sequence[str]) -> Iterator[list[Any]]:
    """In batches. A record is a dict, or in a format with no fields its text, if not blank."""
    with open_file(file) as stream:
        head = examine(file, stream, SourceSettings())
    if head.options.format == "csv":
        yield from _read_table(head, likely_names)
        return
    for records in _read(file, _survey(file, NO_TEXT)):
        found = (record.get(NO_TEXT, record) for record in records)
        yield [one for one in found if not isinstance(one, str) or one.strip()]


def _survey(file: SourceFile, text_field: str, columns: tuple[str, ...] = ()) -> ReadOptions:
    settings = SourceSettings(text_field=text_field, columns=columns)
    return readers.survey(file, settings, unit_bytes=file.size + 1).options


def _read(file: SourceFile, options: ReadOptions) -> Iterator[Any]:
    with readers.open_range(file, options, 0, file.size) as reader:
        for documents in readers.read(reader, [WHOLE_RECORD]):
            for bad in readers.bad_records(documents):
                shown, position = file.shown, FORMATS[options.format].position
                if reader.members:
                    name, position = reader.members[bad.file]
                    shown += f"/{one_line(name)}"
                raise DataError(f"{shown}, {position} {bad.line + 1}: {bad.reason}.")
            yield documents.fields[WHOLE_RECORD]


def _read_table(head: FileHead, likely_names: Sequence[str]) -> Iterator[list[Any]]:
    """The first row may be no header, so it is a record too unless it plainly is one."""
    options, names = _table_options(head, likely_names)
    columns = _numbered(names)  # Two columns may have one name.
    options = replace(options, header=columns, fields=tuple((column,) for column in columns))
    is_header = all(name.isascii() and len(name.split()) <= _LONGEST_NAME_WORDS for name in names)
    for records in _read(head.file, options):
        rows = (list(record.values()) for record in records)
        yield [_by_name(names, row) for row in rows if not (is_header and row == names)]


def _table_options(head: FileHead, likely_names: Sequence[str]) -> tuple[ReadOptions, list[str]]:
    """With the cells of the row that has one of the names, or else of the first row."""
    for name in likely_names:
        with suppress(DataError):
            options = _survey(head.file, name)
            return options, list(options.header)
    text = head.text.decode(errors="replace").lstrip("\r\n")
    first_rows = (
        next(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), [""])
        for delimiter in ("\t" if suffix_of(head.file.path) == "tsv" else ",;\t")
    )
    names = max(first_rows, key=len)
    return _survey(head.file, _numbered(names)[0], _numbered(names)), names


def _numbered(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"column {number + 1}" for number in range(len(names)))


def _by_name(names: Sequence[str], row: Sequence[str]) -> dict[str, list[str]]:
    record = defaultdict(list)
    for name, cell in zip(names, row, strict=True):
        record[name].append(cell)
    return record
