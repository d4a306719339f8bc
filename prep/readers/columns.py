"""Arrow record batches to records: the part that Parquet and Arrow files share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from prep.errors import DamagedFile, DataError
from prep.readers import fields
from prep.readers.layout import FieldPath, Layout
from prep.readers.records import BATCH_BYTES, Batch, Records
from prep.settings import SourceSettings

_STRINGS = {
    pa.string(): pa.binary(),
    pa.large_string(): pa.large_binary(),
    pa.string_view(): pa.binary_view(),
}
_TEXT_TYPES = {*_STRINGS, *_STRINGS.values(), pa.null()}


@contextmanager
def damage_named(shown: str, format: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:  # Not a DamagedFile, or a sound file might be skipped.
        raise DataError(f"{shown} is corrupt, or has a batch too large for memory.") from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:  # The disk failed, which may pass.
            raise DataError(f"{shown} cannot be read: {error.strerror}.") from None
        detail = " ".join(str(error).split()).rstrip(".")
        raise DamagedFile(f"{shown} is truncated or corrupt as {format} ({detail}).") from None


def find_fields(schema: Any, settings: SourceSettings, shown: str) -> tuple[FieldPath, ...]:
    leaves = list(_leaves(schema))
    # With no values at hand, any text column will do as the suggestion.
    samples = [(path, "" if kind in _TEXT_TYPES else None) for path, kind in leaves]
    found = fields.resolve(settings, samples, shown)
    for path, kind in leaves:
        if path in found and kind not in _TEXT_TYPES:
            texts = fields.listed(path for path, sample in samples if sample is not None)
            raise DataError(
                f'{shown}: field "{".".join(path)}" holds {kind}, not text. '
                f"Name another with --text-field (text fields: {texts})."
            )
    return found


def read(batches: Iterable[Any], layout: Layout, whole_records: bool) -> Iterator[Records]:
    row = 0
    for group in _regrouped(batches):
        count = sum(map(len, group))
        batch = Batch.starting_at(row, count)
        for path in layout.fields:
            _add_column(pa.chunked_array([_binary(part, path) for part in group]), layout, batch)
        row += count
        table = pa.Table.from_batches(group) if whole_records else None
        yield batch.finish(row, None if table is None else _rows(table).__getitem__)


def _leaves(parent: Iterable[Any], above: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    for field in parent:
        path, kind = (*above, field.name), field.type
        if pa.types.is_struct(kind):
            yield from _leaves(kind, path)
        else:
            yield path, kind.value_type if pa.types.is_dictionary(kind) else kind


def _regrouped(batches: Iterable[Any]) -> Iterator[list[Any]]:
    """Lists of record batches, each list of about BATCH_BYTES."""
    group, size = [], 0
    for batch in filter(len, batches):
        row_bytes = batch.get_total_buffer_size() // len(batch) + 16
        step = max(1, BATCH_BYTES // row_bytes)
        for start in range(0, len(batch), step):
            group.append(batch.slice(start, step))
            size += len(group[-1]) * row_bytes
            if size >= BATCH_BYTES * 3 // 4:
                yield group
                group, size = [], 0
    if group:
        yield group


def _binary(batch: Any, path: FieldPath) -> Any:
    column = batch.column(path[0])
    for name in path[1:]:
        # Unlike `field`, `flatten` passes the parent's nulls down.
        column = column.flatten()[column.type.get_field_index(name)]
    if pa.types.is_dictionary(column.type):
        return _checked_binary(column.dictionary).cast(pa.large_binary()).take(column.indices)
    return _checked_binary(column)


def _checked_binary(array: Any) -> Any:
    array = array.view(_STRINGS.get(array.type, array.type))
    array.validate(full=True)  # Offsets from a corrupt file must not be followed.
    return (
        array if array.type in (pa.binary(), pa.large_binary()) else array.cast(pa.large_binary())
    )


def _add_column(column: Any, layout: Layout, batch: Batch) -> None:
    texts = column.to_pylist()
    if column.null_count:
        for index in np.flatnonzero([text is None for text in texts]).tolist():
            batch.null.add(index)
            texts[index] = b""
    if column.get_total_buffer_size() > layout.max_record_bytes:
        batch.reject_long(texts, layout.max_record_bytes)
    as_text = pa.string() if column.type == pa.binary() else pa.large_string()
    try:
        for chunk in column.chunks:
            chunk.view(as_text).validate(full=True)
    except pa.ArrowInvalid:
        batch.add_unchecked(texts)
    else:
        batch.columns.append(texts)


def _rows(table: Any) -> list[dict[str, Any]]:
    columns = [_values(column) for column in table.columns]
    return [dict(zip(table.column_names, row, strict=True)) for row in zip(*columns, strict=True)]


def _values(column: Any) -> list[Any]:
    """A value that Python cannot hold becomes None, so that it does not cost its neighbours."""
    try:
        column.validate(full=True)
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        if len(column) == 1:
            return [None]
        half = len(column) // 2
        return _values(column[:half]) + _values(column[half:])
