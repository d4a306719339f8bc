"""The files of evaluation benchmarks: finding them, naming them and reading their items."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from prep.core.errors import DataError
from prep.core.printable import one_line
from prep.readers import field_names
from prep.readers.options import FieldPath
from prep.readers.whole_records import read_records
from prep.recipe.settings import SourceSettings
from prep.sources import SourceFile, local, paths
from prep.sources.folders import FileFilter
from prep.steps.step_file import StepFile

Item = list[tuple[FieldPath, str]]  # A record's strings, each with the keys that lead to it.


def find(entries: Sequence[str]) -> list[tuple[str, StepFile]]:
    """The files that these paths, patterns and URLs give, in order of their names.

    A name is the path below the entry's own folder, so it does not depend on where that lies.
    """
    chooser = FileFilter(SourceSettings(), output=os.devnull)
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
            for records in read_records(copy, fields):
                yield [list(_strings(record, ())) for record in records]
        except DataError as error:
            raise DataError(
                f"Step decontaminate: {error}\nFlags and [source] do not apply to a benchmark. "
                "Correct the file, or save it as JSON Lines in UTF-8."
            ) from error


def _strings(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, bytes):
        with suppress(UnicodeDecodeError):  # Such as an image.
            yield path, value.decode()
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _strings(inner, (*path, key))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _strings(inner, path)


def is_within(path: FieldPath, field: str) -> bool:
    """Whether a string lies in the field, or anywhere inside it."""
    dotted = ".".join(map(field_names.fold, path))
    return f"{dotted}.".startswith(f"{field_names.fold(field)}.")
