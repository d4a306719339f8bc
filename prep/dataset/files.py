"""A dataset's files as arrays, mapped on first use.

Linux allows a process 65,530 maps by default, so all open datasets share these bounded caches.
"""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.dataset.index import decode_index
from prep.dataset.mapping import map_file
from prep.errors import DataError
from prep.packing.plan import Plan

_MOST_SHARDS = 12_000


@lru_cache(_MOST_SHARDS)
def map_bytes(folder: str, name: str, size: int | None = None) -> memoryview:
    data = _map(folder, name).data
    if size is not None:
        check_size(folder, name, len(data), size)
    return data


def map_array(folder: str, name: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    data = map_bytes(folder, name)
    if len(data) % dtype.itemsize:
        raise unreadable(folder, name, "it is cut short")
    return np.frombuffer(data, dtype)


@lru_cache(_MOST_SHARDS)
def map_index(folder: str, name: str) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    return decode_index(_map(folder, name), f"{folder}/{name}")


@lru_cache(_MOST_SHARDS)
def map_views(
    folder: str, ids: str, size: int, index: str, per_document: int
) -> tuple[memoryview, memoryview]:
    # For `bisect`. The offsets are unaligned in the file, so NumPy's search would copy them all.
    offsets = map_index(folder, index)[1].view(np.uint8).data.cast("q")
    return map_bytes(folder, ids, size), offsets[::per_document]


@lru_cache(_MOST_SHARDS)
def map_plan(folder: str, name: str, rows: int) -> Plan:
    return Plan.parse(_map(folder, name), rows, f"{folder}/{name}")


def forget_maps() -> None:
    """Views that are still in use keep their pages."""
    for cache in (map_bytes, map_index, map_views, map_plan):
        cache.cache_clear()


def check_size(folder: str | Path, name: str, size: int, expected: int) -> None:
    if size != expected:
        raise unreadable(folder, name, f"it has {size} bytes, not {expected}")


def unreadable(folder: str | Path, name: str, reason: str | None) -> DataError:
    return DataError(f"Cannot read {folder}/{name}: {reason}. Run the build again to mend it.")


def _map(folder: str, name: str) -> NDArray[np.uint8]:
    try:
        return map_file(Path(folder, name))
    except OSError as error:
        raise unreadable(folder, name, error.strerror) from error
