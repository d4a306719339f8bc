"""A dataset's files as arrays: read-only memory maps, made on first use.

Before Python 3.13, `mmap.mmap` (and so `np.memmap`) keeps a descriptor for as long as any view
lives. A shuffled reader touches every shard, and would soon run out, so this calls libc.
"""

import ctypes
import mmap
import os
import weakref
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from prep.core.errors import DataError
from prep.dataset.index import decode_index
from prep.dataset.packing.plan import Plan

# Linux allows a process 65,530 maps by default, so all open datasets share these bounded caches.
_MOST_SHARDS = 12_000

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MAP_FAILED = ctypes.c_void_p(-1).value


class _Mapping:
    """Owns the pages. Every view keeps it alive, through its `base`."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": (size,),
            "typestr": "|u1",
        }
        # Threads may still be reading at exit, when the kernel unmaps the pages anyway.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


def map_file(file: BinaryIO) -> NDArray[np.uint8]:
    size = os.fstat(file.fileno()).st_size
    if size == 0:
        return np.empty(0, np.uint8)
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Mapping(address, size))


def _map(folder: str, name: str) -> NDArray[np.uint8]:
    try:
        with open(Path(folder, name), "rb", buffering=0) as file:
            return map_file(file)
    except OSError as error:
        raise unreadable(folder, name, error.strerror) from error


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
    return map_bytes(folder, ids, size), as_view(map_index(folder, index)[1])[::per_document]


def as_view(offsets: NDArray[np.int64]) -> memoryview:
    """For `bisect`. The offsets are unaligned in the file, so NumPy's search would copy them."""
    return offsets.view(np.uint8).data.cast("q")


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
