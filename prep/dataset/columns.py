"""The columns that a user sees: kept fields, scores, `copies`, and `tokens`."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from prep.core.columns import COPIES, INTERNAL, TOKENS, Column, Numbers, Strings, decode, dtype_of
from prep.core.errors import DataError
from prep.core.ragged import Texts
from prep.dataset.files import read_checked
from prep.dataset.index import decode_index
from prep.dataset.manifest import RecordCounts, Shard
from prep.store import Store

HOW_TO_COUNT_COPIES = (
    f"Duplicates were dropped, but not counted in a column. To get `{COPIES}`, build the dataset "
    "again with --set shard.keep_text=true."
)


def column_types(shards: Iterable[Shard]) -> dict[str, str]:
    """By name, in order, and `tokens` last. All the shards of a version have the same columns."""
    first = next(iter(shards), None)
    files = sorted((first.columns or {}).items()) if first else []
    return {name: type_of(file) for name, file in files if name not in INTERNAL} | {TOKENS: "int64"}


def lacks_copies(records: RecordCounts, columns: Collection[str]) -> bool:
    """Whether a dataset lost duplicates uncounted, as one with no other column does."""
    return COPIES not in columns and any(map(records.dropped.get, ["duplicate", "near_duplicate"]))


def type_of(file: str) -> str:
    return PurePosixPath(file).suffix[1:]


def read_column(store: Store, shard: Shard, name: str) -> Column:
    """One shard's part of a column, checked. `tokens` counts the markers too."""
    if name == TOKENS:
        lengths = decode_index(read_checked(store, shard, shard.idx), shard.idx)[0]
        return Numbers(lengths.reshape(shard.documents, -1).sum(axis=1, dtype=np.int64))
    file = (shard.columns or {})[name]
    return decode_column(type_of(file), read_checked(store, shard, file), shard.documents, file)


def decode_column(type: str, data: bytes | memoryview, rows: int, where: str) -> Column:
    with contextlib.suppress(ValueError):
        column = decode(type, data, np.broadcast_to(np.int64(0), rows))  # Only masks need lengths.
        values = column.values
        if not isinstance(values, Texts) or values.offsets[-1] == len(values.values):
            return column
    raise DataError(f"{where} is not a whole column. Run `prep verify`, then build again.")


def as_table(types: Mapping[str, str], parts: Callable[[str], Iterable[Column]]) -> Any:
    """A pyarrow table of these columns. `parts(name)` gives the pieces of one."""
    import pyarrow as pa  # Late, since training needs only NumPy.

    def chunked(name: str) -> Any:
        chunks = [part.to_arrow() for part in parts(name)]
        return pa.chunked_array(chunks or [empty(types[name]).to_arrow()])

    return pa.table({name: chunked(name) for name in types})


def empty(type: str) -> Column:
    return Strings.of([]) if type == "text" else Numbers(np.empty(0, dtype_of(type)))
