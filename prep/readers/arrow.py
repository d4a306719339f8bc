"""Arrow record batches: from a Feather file, a stream as `datasets` saves it, or Parquet."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import islice, pairwise
from operator import itemgetter
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.core.documents import WHOLE_RECORD, Documents
from prep.core.errors import DamagedFile, DataError
from prep.core.printable import fold
from prep.core.ragged import Texts, gather
from prep.readers import conversations, field_names
from prep.readers.detect import FileHead
from prep.readers.field_names import FieldPath
from prep.readers.messages import MEDIA, parsed
from prep.readers.ranges import RangeReader, ReadOptions, Survey
from prep.readers.records import BATCH_BYTES, NOT_UTF8, BadValue, RawRecords, Record, too_long
from prep.recipe.settings import SourceSettings

_SAMPLE_ROWS = 20
_UNREADABLE = object()
_FILE_MAGIC = b"ARROW1"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

_STRINGS = {
    pa.string(): pa.binary(),
    pa.large_string(): pa.large_binary(),
    pa.string_view(): pa.binary_view(),
}
_VIEWS = (pa.string_view(), pa.binary_view())
_TEXT_TYPES = {*_STRINGS, *_STRINGS.values(), pa.null()}


def survey(head: FileHead, settings: SourceSettings, unit_bytes: int) -> Survey:
    file = head.file
    # pyarrow takes a stream that stops between two batches for a whole one.
    head.stream.seek(max(0, file.size - 8))
    if not head.stream.read(8).endswith((_FILE_MAGIC, _END_OF_STREAM)):
        raise DamagedFile(f"{file.shown} is truncated: it lacks the end mark of an Arrow file.")
    with as_damaged_file(file.shown, "Arrow"):
        found = find_fields(*_open(head.stream), settings, file.shown)
    return Survey(replace(head.options, fields=found), (0, file.size))


def read(reader: RangeReader, fields: Sequence[str]) -> Iterator[Documents]:
    def batches() -> Iterator[Any]:
        for batch in _open(reader.stream)[1]:
            batch.validate()
            reader.bytes_read = reader.stream.tell()
            yield batch

    with as_damaged_file(reader.file.shown, "Arrow"):
        yield from read_batches(batches(), reader, fields)


def _open(stream: BinaryIO) -> tuple[Any, Iterator[Any]]:
    """The schema and the record batches."""
    stream.seek(0)
    is_file = stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
    stream.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if is_file:
        ipc = pa.ipc.open_file(stream, options=options)
        return ipc.schema, map(ipc.get_batch, range(ipc.num_record_batches))
    ipc = pa.ipc.open_stream(stream, options=options)

    def to_the_end() -> Iterator[Any]:
        yield from ipc
        if stream.read(1):
            raise OSError("data follows its end mark")

    return ipc.schema, to_the_end()


@contextmanager
def as_damaged_file(shown: str, format: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:  # Not a DamagedFile, or a sound file might be skipped.
        raise DataError(f"{shown} is corrupt, or has a batch too large for memory.") from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:  # The disk failed, which may pass.
            raise DataError(f"{shown} cannot be read: {error.strerror}.") from None
        detail = " ".join(str(error).split()).rstrip(".")
        raise DamagedFile(f"{shown} is truncated or corrupt as {format} ({detail}).") from None


def find_fields(
    schema: Any, batches: Iterable[Any], settings: SourceSettings, shown: str
) -> tuple[FieldPath, ...]:
    """`batches` are read only if the schema lacks a field."""
    leaves = list(_leaves(schema))
    if settings.prompt_field:  # A prompt or an answer may be a single message.
        leaves += [((each.name,), each.type) for each in schema if pa.types.is_struct(each.type)]

    @cache
    def first_rows() -> list[Record]:
        rows = (batch.slice(n, 1) for batch in batches for n in range(len(batch)))
        return [_rows(row, [WHOLE_RECORD])[0] for row in islice(rows, _SAMPLE_ROWS)]

    def advise(flag: str) -> str:
        return field_names.suggest(flag, first_rows(), settings)

    try:
        found = field_names.resolve(settings, [path for path, _ in leaves], shown, advise)
        for (flag, _), path in zip(settings.fields, found, strict=False):
            kind, wanted = dict(leaves)[path], "messages" if settings.messages_field else "text"
            # Any kind of value may be an answer, so each record is judged by its own.
            fits = settings.prompt_field or (settings.messages_field and _may_be_list(kind))
            if kind not in _TEXT_TYPES and not fits:
                problem = f'field "{".".join(path)}" holds {kind}, not {wanted}'
                raise DataError(f"{shown}: {problem}. {advise(flag)}")
    except DataError:
        if first_rows():
            raise
        return field_names.as_given(settings)  # A writer with no rows cannot tell their types.
    return found


def read_batches(
    batches: Iterable[Any], reader: RangeReader, fields: Sequence[str]
) -> Iterator[Documents]:
    for group in _regrouped(batches, {path[0] for path in reader.options.fields}):
        records = reader.next_records(sum(map(len, group)))
        rows = _rows(pa.Table.from_batches(group), fields) if fields else []
        if reader.options.messages:
            pick = _conversation_picker(pa.Table.from_batches(group), reader.options)
            yield conversations.finish(records, reader.options, pick, fields, rows.__getitem__)
            continue
        for path in reader.options.fields:
            _add_column([_binary(part, path) for part in group], reader.options, records)
        yield records.finish(fields, rows.__getitem__)


def _may_be_list(kind: Any) -> bool:
    return hasattr(kind, "value_field") or isinstance(kind, pa.JsonType)


def _conversation_picker(table: Any, options: ReadOptions) -> Callable[[int], conversations.Picked]:
    columns, others = [], dict[str, Any]()
    for first, *inner in options.fields:
        columns.append(table[first])
        for name in inner:
            siblings = dict(zip(columns[-1].type.names, columns[-1].flatten(), strict=True))
            columns[-1], others = siblings[name], siblings if len(columns) == 1 else others
    others = others | dict(zip(table.column_names, table.columns, strict=True))
    named, beside = len(columns), [name for name in others if name in conversations.BESIDE]
    columns += [others[name] for name in beside]
    cells = [(_values(column, _UNREADABLE), column.type) for column in columns]
    may_be_long = sum(column.nbytes for column in columns) > options.max_record_bytes

    def pick(row: int) -> conversations.Picked:
        if any(values[row] is _UNREADABLE for values, _ in cells):
            raise BadValue(NOT_UTF8)
        sizes = (column.slice(row, 1).nbytes for column in columns[:named])
        if may_be_long and sum(sizes) > options.max_record_bytes:
            raise BadValue(too_long(options.max_record_bytes))
        return [as_json(values[row], kind) for values, kind in cells[:named]], {
            name: values[row] if name in MEDIA else as_json(values[row], kind)
            for name, (values, kind) in zip(beside, cells[named:], strict=True)
        }

    return pick


def as_json(value: Any, kind: Any) -> Any:
    """The value as its JSON had it, before a table gave each object the keys of all the others."""
    if isinstance(value, str):
        return parsed(value, "") if isinstance(kind, pa.JsonType) else value
    if isinstance(value, list | dict):
        kind = getattr(kind, "storage_type", kind)
        if isinstance(kind, pa.MapType):
            return {
                str(k): as_json(v, kind.item_type) for k, v in dict(value).items() if v is not None
            }
        if isinstance(value, list):
            item_kind = kind.value_type
            return [as_json(item, item_kind) for item in value]
        return {
            key: as_json(item, kind.field(key).type)
            for key, item in value.items()
            if item is not None or key in ("content", "value")
        }
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadValue(NOT_UTF8) from None
    return value if isinstance(value, int | float | None) else str(value)


def _leaves(parent: Iterable[Any], above: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    for field in parent:
        path, kind = (*above, field.name), field.type
        if pa.types.is_struct(kind):
            yield from _leaves(kind, path)
        else:
            yield path, kind.value_type if pa.types.is_dictionary(kind) else kind


def _regrouped(batches: Iterable[Any], names: set[str]) -> Iterator[list[Any]]:
    """Lists of record batches, each list of about BATCH_BYTES with these columns decoded."""
    pieces = (piece for batch in filter(len, batches) for piece in _pieces(batch, names))
    for group in gather(pieces, BATCH_BYTES * 3 // 4, itemgetter(1)):
        yield [batch for batch, _ in group]


def _pieces(batch: Any, names: set[str]) -> Iterator[tuple[Any, int]]:
    """The batch in slices of about BATCH_BYTES at most, each with its size."""
    stored = batch.get_total_buffer_size() + 16 * len(batch)
    shared = list(_shared_bytes([batch[n] for n, x in enumerate(batch.schema.names) if x in names]))
    if not shared and stored <= BATCH_BYTES:
        yield batch, stored
        return
    sizes = sum(shared, np.full(len(batch), stored // len(batch)))
    cuts = (np.flatnonzero(np.diff(sizes.cumsum() // BATCH_BYTES)) + 1).tolist()
    for start, stop in pairwise([0, *cuts, len(batch)]):
        yield batch.slice(start, stop - start), int(sizes[start:stop].sum())


def _shared_bytes(columns: list[Any]) -> Iterator[NDArray[Any]]:
    """Each row's length, for each column whose rows may share one stored text."""
    for column, lengths in dictionaries(columns):
        yield pa.array(lengths).take(column.indices).fill_null(0).to_numpy()
    for column in _leaf_arrays(columns):
        if column.type in _VIEWS:
            views = np.frombuffer(column.buffers()[1], np.uint32, 4 * (column.offset + len(column)))
            yield views[4 * column.offset :: 4]  # Each starts with its length.


def dictionaries(columns: Iterable[Any]) -> Iterator[tuple[Any, NDArray[np.int64]]]:
    """Each column that is a dictionary of texts, and the lengths of those."""
    for column in _leaf_arrays(columns):
        if pa.types.is_dictionary(column.type) and column.type.value_type in _TEXT_TYPES:
            yield column, Texts.from_arrow(_checked_binary(column.dictionary)).lengths


def _leaf_arrays(columns: Iterable[Any]) -> Iterator[Any]:
    for column in columns:
        yield from _leaf_arrays(column.flatten()) if pa.types.is_struct(column.type) else [column]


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


def _add_column(chunks: list[Any], options: ReadOptions, records: RawRecords) -> None:
    column = chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    texts = Texts.from_arrow(column)
    if column.null_count:
        records.null.update(np.flatnonzero(column.is_null()).tolist())
    records.reject_long(texts.lengths, options.max_record_bytes)
    as_text = pa.string() if column.type == pa.binary() else pa.large_string()
    try:
        column.view(as_text).validate(full=True)
    except pa.ArrowInvalid:
        records.add_unchecked(Texts.of(text or b"" for text in column.to_pylist()))
    else:
        records.columns.append(texts)


def _rows(table: Any, fields: Sequence[str]) -> list[Record]:
    wanted = {fold(part) for name in fields for part in (name, name.partition(".")[0])}
    columns = {
        name: _values(column)
        for name, column in zip(table.column_names, table.columns, strict=True)
        if fold(name) in wanted or WHOLE_RECORD in wanted
    }
    return [{name: values[row] for name, values in columns.items()} for row in range(len(table))]


def _values(column: Any, otherwise: object = None) -> list[Any]:
    """A value that Python cannot hold becomes `otherwise`, so as not to cost its neighbours."""
    try:
        column.validate(full=True)
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        if len(column) == 1:
            return [otherwise]
        half = len(column) // 2
        return _values(column[:half], otherwise) + _values(column[half:], otherwise)
