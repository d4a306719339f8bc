"""The records of a Python object: a `datasets.Dataset`, a DataFrame, a table or an iterable.

Each becomes a line of JSON, so that it is read exactly as the same record in a file would be. No
library is imported to recognize its objects: if one is given, its library is loaded already.
"""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np

from prep.core.errors import UsageError
from prep.readers.messages import MEDIA

_BATCH_ROWS = 500

Choose = Callable[[tuple[Any, ...]], list[Any]]  # From a record's fields, those that are needed.


def is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_table(value: object) -> bool:
    return hasattr(type(value), "__arrow_c_stream__") or is_instance(value, "pandas", "DataFrame")


def json_lines(data: Any, choose: Choose, text_field: str, are_chats: bool) -> Iterator[bytes]:
    """A line for each record. A bare text is a record with just `text_field`."""
    for number, item in enumerate(_items(data, choose, are_chats), 1):
        record = _as_record(item, text_field)
        # pandas gives NaN for a missing value, and only NaN differs from itself.
        record = {
            name: None if isinstance(value := record[name], float) and value != value else value
            for name in choose(tuple(record))
        }
        try:
            yield _encoded(record)
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(
                f"Row {number:,} of the data cannot be read: {error}. A field may hold text, "
                "numbers, dates, lists and dicts. Convert that one, or leave it out."
            ) from None


def _items(data: Any, choose: Choose, are_chats: bool) -> Iterator[Any]:
    if is_instance(data, "pandas", "DataFrame"):
        return _of_pandas(data, choose)
    if is_instance(data, "pandas", "Series"):
        return (text for text in data.astype(object).where(data.notna(), None))
    if _has_plain_arrow_rows(data):
        # Unlike its `data`, its batches follow any select, shuffle and filter.
        return _of_arrow(data.with_format("arrow").iter(_BATCH_ROWS), choose, are_chats)
    if is_table(data):
        import pyarrow as pa

        chunks = pa.chunked_array(data) if hasattr(data, "__len__") else None
        if chunks is not None and not pa.types.is_struct(chunks.type):  # A single column.
            return (value.as_py() for value in chunks)
        if chunks is not None:
            return _of_arrow(map(pa.table, chunks.chunks), choose, are_chats)
        return _of_arrow(pa.RecordBatchReader.from_stream(data), choose, are_chats)
    return _of_iterable(data, choose, are_chats)


def _has_plain_arrow_rows(data: Any) -> bool:
    """A transform is applied only when the rows are taken as they come."""
    if is_instance(data, "datasets", "Dataset"):
        return bool(data.format["type"] != "custom")
    return is_instance(data, "datasets", "IterableDataset") and bool(data.features)


def _of_iterable(items: Iterable[Any], choose: Choose, are_chats: bool) -> Iterator[Any]:
    for item in items:
        if isinstance(item, dict | str):
            yield item
        elif is_instance(item, "pandas", "Series"):  # A row, as `iterrows` gives it.
            yield item.to_dict()
        elif is_table(item):  # As `read_csv` gives in chunks.
            yield from _items(item, choose, are_chats)
        else:
            yield item


def _of_pandas(frame: Any, choose: Choose) -> Iterator[dict[Any, Any]]:
    """Arrow would refuse a column of mixed types, where one bad record is all that is wrong."""
    names = _distinct(choose(tuple(frame.columns)))
    for start in range(0, len(frame), _BATCH_ROWS):
        batch = frame.iloc[start : start + _BATCH_ROWS][names]
        yield from batch.astype(object).where(batch.notna(), None).to_dict("records")


def _of_arrow(tables: Iterable[Any], choose: Choose, are_chats: bool) -> Iterator[dict[str, Any]]:
    from prep.readers.arrow import as_json  # Late, because pyarrow is slow to load.

    for table in tables:
        table = table.select(_distinct(choose(tuple(table.column_names))))
        kinds = dict(zip(table.column_names, table.schema.types, strict=True))
        for start in range(0, len(table), _BATCH_ROWS):
            for row in table.slice(start, _BATCH_ROWS).to_pylist():
                if are_chats:
                    row = {n: v if n in MEDIA else as_json(v, kinds[n]) for n, v in row.items()}
                yield row


def _distinct(names: list[Any]) -> list[Any]:
    for name in {name for name in names if names.count(name) > 1}:
        raise UsageError(f"The data has several columns called {name!r}. Rename all but one.")
    return names


def _as_record(item: Any, text_field: str) -> Mapping[Any, Any]:
    if isinstance(item, dict | Mapping):
        return item
    if hasattr(item, "_asdict"):
        return dict(item._asdict())
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return dataclasses.asdict(item)
    if isinstance(item, PurePath):  # Its name must not pass for its text.
        raise UsageError(f"The data holds the path {item} among its records. Give one kind.")
    return {text_field: item}


def _plain(value: Any) -> Any:
    """What stands for a value in JSON."""
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="surrogateescape")  # The line gets the same bytes back.
    if type(value).__name__ in ("NAType", "NaTType"):  # The missing values of pandas.
        return None
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, np.datetime64):  # `tolist` gives a number for nanoseconds.
        return value.astype("M8[us]").tolist()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, UUID | PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain).encode


def _encoded(record: dict[Any, Any]) -> bytes:
    try:
        return f"{_encode(record)}\n".encode(errors="surrogateescape")
    except UnicodeEncodeError:  # A lone surrogate, which the reader repairs and counts.
        return f"{json.dumps(record, default=_plain)}\n".encode()
