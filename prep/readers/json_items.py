"""JSON that is not line by line: an array's items, or indented objects one after another."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from prep.errors import DamagedFile
from prep.readers import json_values
from prep.readers.brackets import Scanner
from prep.readers.detect import Start
from prep.readers.layout import Layout, Survey
from prep.readers.piece import Piece, Unfinished
from prep.readers.records import Records
from prep.settings import SourceSettings


def survey(start: Start, settings: SourceSettings, unit_bytes: int) -> Survey:
    layout = replace(start.layout, array=start.head.lstrip().startswith(b"["))
    items = chain.from_iterable(_items(start.piece(), layout))
    found = json_values.find_fields(items, layout, settings, start.file.shown)
    return Survey(replace(layout, fields=found), (0, start.file.size))


def read(piece: Piece, layout: Layout, whole_records: bool) -> Iterator[Records]:
    count = 0
    for items in _items(piece, layout):
        records = json_values.decode(items, count, layout, whole_records)
        for bad in records.bad:
            # One stray quote can join any number of items, so they could not be counted.
            if bad.reason.startswith(json_values.NOT_JSON):
                raise DamagedFile(f"{piece.file.shown}, item {bad.line + 1}: {bad.reason}.")
        yield records
        count += len(items)


def _items(piece: Piece, layout: Layout) -> Iterator[list[bytes]]:
    scanner, unfinished = Scanner(), Unfinished(layout, piece.file.shown)
    for chunk in piece.chunks(layout):
        places, steps, depths = scanner.scan(chunk)
        if layout.array:  # Between the array's own brackets and commas.
            ends = places[(depths == 0) | ((depths == 1) & (steps >= 0))]
            starts = ends + 1
        else:
            starts = ends = places[(depths == 0) & (steps < 0)] + 1
        spans = map(slice, [0, *starts.tolist()], [*ends.tolist(), len(chunk)])
        parts = list(map(chunk.__getitem__, spans))
        unfinished.add(parts[0])
        if len(parts) > 1:
            parts[0] = unfinished.take()
            unfinished.add(parts.pop())
            yield list(filter(bytes.strip, parts))
    if scanner.depth or scanner.in_string:
        raise DamagedFile(f"{piece.file.shown} is truncated, or its JSON has an unmatched mark.")
    if rest := unfinished.take().strip():
        yield [rest]
