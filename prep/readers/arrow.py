"""Arrow IPC, as a file (Feather) or as a stream (what `datasets` saves)."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO

import pyarrow as pa

from prep.errors import DamagedFile
from prep.readers import columns
from prep.readers.detect import Start
from prep.readers.layout import Layout, Survey
from prep.readers.piece import Piece
from prep.readers.records import Records
from prep.settings import SourceSettings

_FILE_MAGIC = b"ARROW1"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def survey(start: Start, settings: SourceSettings, unit_bytes: int) -> Survey:
    file = start.file
    # pyarrow takes a stream that stops between two batches for a whole one.
    start.stream.seek(max(0, file.size - 8))
    if not start.stream.read(8).endswith((_FILE_MAGIC, _END_OF_STREAM)):
        raise DamagedFile(f"{file.shown} is truncated: it lacks the end mark of an Arrow file.")
    with columns.damage_named(file.shown, "Arrow"):
        found = columns.find_fields(_open(start.stream)[0], settings, file.shown)
    return Survey(replace(start.layout, fields=found), (0, file.size))


def read(piece: Piece, layout: Layout, whole_records: bool) -> Iterator[Records]:
    def batches() -> Iterator[Any]:
        for batch in _open(piece.stream)[1]:
            batch.validate()
            piece.bytes_read = piece.stream.tell()
            yield batch

    with columns.damage_named(piece.file.shown, "Arrow"):
        yield from columns.read(batches(), layout, whole_records)


def _open(stream: BinaryIO) -> tuple[Any, Iterator[Any]]:
    """The schema and the record batches."""
    stream.seek(0)
    is_file = stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
    stream.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if is_file:
        reader = pa.ipc.open_file(stream, options=options)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    reader = pa.ipc.open_stream(stream, options=options)

    def to_the_end() -> Iterator[Any]:
        yield from reader
        if stream.read(1):
            raise OSError("data follows its end mark")

    return reader.schema, to_the_end()
