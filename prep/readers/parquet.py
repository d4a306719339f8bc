"""Parquet. A piece is the run of row groups that start within its byte range."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, BinaryIO

import pyarrow.parquet as pq
from xxhash import xxh3_64_hexdigest

from prep.readers import columns
from prep.readers.detect import Start
from prep.readers.layout import Layout, Survey
from prep.readers.piece import Piece
from prep.readers.records import BATCH_BYTES, Records
from prep.settings import SourceSettings

# A dictionary-encoded column may be far larger in memory than its stored size suggests.
_MOST_ROWS = 1024


def survey(start: Start, settings: SourceSettings, unit_bytes: int) -> Survey:
    file = start.file
    with columns.damage_named(file.shown, "Parquet"):
        parquet = _open(start.stream)
        found = columns.find_fields(parquet.schema_arrow, settings, file.shown)
        schema = parquet.schema_arrow.to_string(show_schema_metadata=False)
        offsets = list(_offsets(parquet.metadata, file.size).values())
    borders = [0]
    for offset in offsets[1:] if file.seekable else ():
        if offset - borders[-1] >= unit_bytes:
            borders.append(offset)
    layout = replace(start.layout, fields=found, columns=xxh3_64_hexdigest(schema.encode()))
    return Survey(layout, (*borders, file.size))


def read(piece: Piece, layout: Layout, whole_records: bool) -> Iterator[Records]:
    with columns.damage_named(piece.file.shown, "Parquet"):
        yield from columns.read(_batches(piece, layout, whole_records), layout, whole_records)


def rows_in(piece: Piece) -> int:
    with columns.damage_named(piece.file.shown, "Parquet"):
        metadata = _open(piece.stream).metadata
        return sum(metadata.row_group(group).num_rows for group in _groups(metadata, piece))


def _batches(piece: Piece, layout: Layout, whole_records: bool) -> Iterator[Any]:
    parquet = _open(piece.stream)
    names = None if whole_records else sorted({".".join(path) for path in layout.fields})
    groups = {
        group: parquet.metadata.row_group(group) for group in _groups(parquet.metadata, piece)
    }
    total, done = sum(group.num_rows for group in groups.values()), 0
    for index, group in groups.items():
        rows = BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
        for batch in parquet.iter_batches(
            min(max(1, rows), _MOST_ROWS), [index], names, use_threads=False
        ):
            done += len(batch)
            piece.bytes_read = (piece.end - piece.start) * min(done, total) // total
            yield batch
    if done != total:
        raise OSError(f"it promises {total} rows and holds {done}")


def _open(stream: BinaryIO) -> Any:
    # Buffered reads keep memory flat however large a row group is.
    return pq.ParquetFile(
        stream, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True
    )


def _groups(metadata: Any, piece: Piece) -> list[int]:
    offsets = _offsets(metadata, piece.file.size)
    return [group for group, offset in offsets.items() if piece.start <= offset < piece.end]


def _offsets(metadata: Any, size: int) -> dict[int, int]:
    """Where each row group with rows starts. All zero unless they lie in order."""
    offsets, rows = {}, 0
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        if group.num_rows:
            column = group.column(0)
            offsets[index] = column.dictionary_page_offset or column.data_page_offset
            rows += group.num_rows
    if rows < metadata.num_rows:
        raise OSError(f"it promises {metadata.num_rows} rows and holds {rows}")
    in_order = all(one < other for one, other in pairwise([0, *offsets.values(), size]))
    return offsets if in_order else dict.fromkeys(offsets, 0)
