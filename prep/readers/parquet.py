"""Parquet. A byte range holds the row groups that start within it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice, pairwise
from typing import Any, BinaryIO

import pyarrow.parquet as pq
from xxhash import xxh3_64_hexdigest

from prep.core.documents import WHOLE_RECORD, Documents
from prep.core.printable import fold
from prep.core.ragged import gather
from prep.readers import arrow, conversations
from prep.readers.detect import FileHead
from prep.readers.ranges import RangeReader, Survey
from prep.readers.records import BATCH_BYTES
from prep.recipe.settings import SourceSettings

_MOST_ROWS = 1024
# Any number of rows may repeat one stored text, so a batch's size cannot be known beforehand.
_WORST_BATCH_BYTES = 128 << 20
_FEW_ROWS, _FEW_BYTES = 2048, 256 << 10


def survey(head: FileHead, settings: SourceSettings, unit_bytes: int) -> Survey:
    file = head.file
    with arrow.as_damaged_file(file.shown, "Parquet"):
        parquet = _open(head.stream)
        rows = _row_by_row(parquet)
        found = arrow.find_fields(parquet.schema_arrow, rows, settings, file.shown)
        schema = parquet.schema_arrow.to_string(show_schema_metadata=False)
        offsets = list(_offsets(parquet.metadata, file.size).values())
    borders = [0]
    for offset in offsets[1:] if file.seekable else ():
        if offset - borders[-1] >= unit_bytes:
            borders.append(offset)
    options = replace(head.options, fields=found, columns=xxh3_64_hexdigest(schema.encode()))
    return Survey(options, (*borders, file.size))


def read(reader: RangeReader, fields: Sequence[str]) -> Iterator[Documents]:
    with arrow.as_damaged_file(reader.file.shown, "Parquet"):
        yield from arrow.read_batches(_batches(reader, fields), reader, fields)


def _batches(reader: RangeReader, fields: Sequence[str]) -> Iterator[Any]:
    parquet = _open(reader.stream)
    wanted = {*fields, *map(".".join, reader.options.fields)}
    folded = set(map(fold, fields))
    for column in parquet.schema if fields else ():  # A field may be spelled in another case.
        paths = accumulate(column.path.split("."), "{}.{}".format)
        wanted.update(path for path in paths if fold(path) in folded)
    if reader.options.messages:
        parent = reader.options.fields[0][:-1]
        wanted |= conversations.BESIDE | {".".join([*parent, n]) for n in conversations.BESIDE}
    names = None if WHOLE_RECORD in wanted else sorted(wanted)
    groups = {
        group: parquet.metadata.row_group(group)
        for group, offset in _offsets(parquet.metadata, reader.file.size).items()
        if reader.start <= offset < reader.end
    }
    total, done = sum(group.num_rows for group in groups.values()), 0
    rows = 4  # In a batch. It follows the sizes seen, as the stored ones say little.
    # Tiny row groups are read together, since each call costs as much as hundreds of short rows.
    for run in gather(groups, _FEW_BYTES, lambda index: groups[index].total_byte_size):
        longest = max(_longest_value(reader.stream, parquet.metadata, n, names) for n in run)
        most = min(max(1, _WORST_BATCH_BYTES // longest), _MOST_ROWS)
        for batch in parquet.iter_batches(min(rows, most), run, names, use_threads=False):
            fitting = BATCH_BYTES * len(batch) // max(1, batch.get_total_buffer_size())
            rows = max(1, min(fitting, 4 * rows, _MOST_ROWS))
            parquet.reader.set_batch_size(min(rows, most))
            done += len(batch)
            reader.bytes_read = (reader.end - reader.start) * min(done, total) // total
            yield batch
    if done != total:
        raise OSError(f"it promises {total} rows and holds {done}")


def _row_by_row(parquet: Any) -> Iterator[Any]:
    if parquet.metadata.num_rows:
        yield from parquet.iter_batches(1, use_threads=False)


def _longest_value(stream: BinaryIO, metadata: Any, index: int, names: list[str] | None) -> int:
    """The most bytes that any number of rows of a row group can each take from a dictionary."""
    group, total = metadata.row_group(index), 1
    for column in map(group.column, range(group.num_columns)):
        path = column.path_in_schema
        wanted = names is None or any(f"{path}.".startswith(f"{name}.") for name in names)
        if not wanted or column.physical_type != "BYTE_ARRAY":
            continue
        if not any("DICTIONARY" in encoding for encoding in column.encodings):
            continue
        # Looking costs a second read of the dictionary, which in a small group is most of it.
        is_small = group.num_rows <= _FEW_ROWS or column.total_uncompressed_size < _FEW_BYTES
        if is_small or any("DELTA" in name for name in column.encodings):
            total += column.total_uncompressed_size
            continue
        parquet = _open(stream, metadata=metadata, read_dictionary=[path])
        for first in islice(parquet.iter_batches(1, [index], [path], use_threads=False), 1):
            total += sum(int(n.max(initial=0)) for _, n in arrow.dictionaries(first.columns))
    return total


def _open(stream: BinaryIO, **options: Any) -> Any:
    # Buffered reads keep memory flat however large a row group is.
    return pq.ParquetFile(
        stream, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True, **options
    )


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
