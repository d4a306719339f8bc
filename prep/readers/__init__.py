"""Bytes to records, with one module for each file format.

`survey` looks at a file's start, and cuts the file into pieces that can be read apart.
`read` streams the records of one piece.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Protocol, cast

from prep.readers.detect import Start, examine
from prep.readers.layout import Format, Layout, Survey
from prep.readers.piece import Piece
from prep.readers.records import BadRecord, Batch, Records
from prep.settings import SourceSettings
from prep.sources import SourceFile, open_file, suffixes

__all__ = ["BadRecord", "Layout", "Records", "Survey", "lines_before", "read", "survey"]

_MODULES: dict[Format, str] = {
    "jsonl": "jsonl",
    "json": "json_items",
    "parquet": "parquet",
    "arrow": "arrow",
    "csv": "delimited",
    "text": "text",
}


class _Reader(Protocol):
    def survey(self, start: Start, settings: SourceSettings, unit_bytes: int) -> Survey: ...

    def read(self, piece: Piece, layout: Layout, whole_records: bool) -> Iterator[Records]: ...


def survey(file: SourceFile, settings: SourceSettings, unit_bytes: int) -> Survey:
    with open_file(file) as stream:
        start = examine(file, stream, settings)
        found = _reader(start.layout.format).survey(start, settings, unit_bytes)
    format = found.layout.format
    if format != "text" and not settings.format and suffixes.of(file.path) in suffixes.LINES:
        notice = f"read as {format}, going by its content (see --format)"
        return replace(found, notices=(notice, *found.notices))
    return found


def read(
    file: SourceFile, layout: Layout, start: int, end: int, *, whole_records: bool = False
) -> Iterator[Records]:
    """The records between two borders. The last batch carries the piece's totals."""
    with open_file(file, end) as stream:
        piece = Piece(file, stream, start, end)
        lines_read, bytes_read = 0, None
        for records in _reader(layout.format).read(piece, layout, whole_records):
            lines_read, bytes_read = records.lines_read, piece.bytes_read
            yield replace(records, bytes_read=bytes_read)
    if bytes_read != end - start:
        last = Batch.starting_at(0, 0)
        last.columns = [[] for _ in layout.fields]
        fields: list[dict[str, object]] | None = [] if whole_records else None
        yield replace(last.finish(lines_read), fields=fields, bytes_read=end - start)


def lines_before(file: SourceFile, layout: Layout, start: int) -> int:
    """How many lines or rows lie before a border."""
    if start == 0:
        return 0
    with open_file(file, start) as stream:
        piece = Piece(file, stream, 0, start)
        if layout.format == "parquet":
            from prep.readers.parquet import rows_in

            return rows_in(piece)
        return sum(chunk.count(b"\n") for chunk in piece.chunks(layout))


@cache
def _reader(format: Format) -> _Reader:
    # Imported on demand, because pyarrow is slow to load.
    return cast(_Reader, import_module(f"{__name__}.{_MODULES[format]}"))
