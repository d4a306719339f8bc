"""Where a reader's files come from, as read-only memory maps that are made on first use.

`Files` is all that `Dataset` knows of that. `Folder` maps them where they lie, and `Cached`, in
fetcher.py, downloads them first.
"""

import contextlib
import ctypes
import mmap
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from prep.core.columns import Column
from prep.core.errors import DataError
from prep.dataset.columns import decode_column
from prep.dataset.index import DOCS, decode_index
from prep.dataset.manifest import MANIFEST, Manifest, Shard
from prep.dataset.packing.plan import Plan
from prep.dataset.versions import lock_version
from prep.store import Disk, Store

# Linux allows a process 65,530 maps by default, so all open folders share this many.
_MOST_MAPS = 30_000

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
    """Before Python 3.13, `mmap.mmap` and `np.memmap` keep a descriptor while any view lives.

    A shuffled reader touches every shard, and would soon run out, so this calls libc.
    """
    size = os.fstat(file.fileno()).st_size
    if size == 0:
        return np.empty(0, np.uint8)
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Mapping(address, size))


class Mapped:
    """A file's bytes, and the views of them that a reader needs for every row."""

    def __init__(self, array: NDArray[np.uint8], where: str) -> None:
        self.array, self.data, self._where = array, array.data, where
        self._plan: Plan | None = None
        self._column: Column | None = None

    @cached_property
    def index(self) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        return decode_index(self.array, self._where)

    @cached_property
    def offsets(self) -> memoryview:
        """For `bisect`. They are unaligned in the file, so NumPy's search would copy them."""
        return self.index[1].view(np.uint8).data.cast("q")

    @property
    def docs(self) -> NDArray[Any]:
        return self.array.view(DOCS)

    def plan(self, rows: int) -> Plan:
        if self._plan is None:
            self._plan = Plan.parse(self.array, rows, self._where)
        return self._plan

    def column(self, type: str, rows: int) -> Column:
        if self._column is None:
            self._column = decode_column(type, self.data, rows, self._where)
        return self._column


class Files(ABC):
    """The files of one version. A `kind` is one of a shard's, by its key in the manifest."""

    store: Store
    manifest: Manifest

    @abstractmethod
    def get(self, split: str, shard: int, kind: str) -> Mapped: ...

    @abstractmethod
    def path(self, split: str, shard: int, kind: str) -> contextlib.AbstractContextManager[str]:
        """Where the file is on this machine, until the block ends."""

    @abstractmethod
    def origins(self) -> bytes: ...

    @abstractmethod
    def tokenizer_folder(self) -> Path: ...

    def close(self) -> None:  # noqa: B027
        """Give up what was held for a `Dataset`, which is now gone."""

    def sizes(self, shard: Shard) -> dict[str, int]:
        """By name, for those of its files whose size the manifest gives."""
        return shard.sizes(self.manifest.dtype, 1 + self.manifest.pairs)


class Folder(Files):
    """A version on a disk. `prep gc` leaves it alone until it is closed."""

    store: Disk

    def __init__(self, store: Disk) -> None:
        self.store, version = store, store.location.version
        self.manifest, self._lock = lock_version(store.root, version, MANIFEST, Manifest.parse)
        try:
            self._check_sizes()
        except DataError:
            self.close()
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        version = self.manifest.version if self._lock else None  # Else there is no `versions/`.
        return Folder, (Disk(self.store.location.at(version)),)

    @lru_cache(_MOST_MAPS)  # noqa: B019 (`close` empties it)
    def get(self, split: str, shard: int, kind: str) -> Mapped:
        entry = self.manifest.splits[split].shards[shard]
        name = entry.file(kind)
        return self._map(name, self.sizes(entry).get(name))

    @contextlib.contextmanager
    def path(self, split: str, shard: int, kind: str) -> Iterator[str]:
        yield self.store.shown(self.manifest.splits[split].shards[shard].file(kind))

    def origins(self) -> bytes:
        return self._map(self.manifest.origins).array.tobytes()

    def tokenizer_folder(self) -> Path:
        return self.store.root / self.manifest.tokenizer.path

    def close(self) -> None:
        if self._lock:
            self._lock.close()
        forget_maps()  # A map holds a deleted file's disk space.

    def _map(self, name: str, size: int | None = None) -> Mapped:
        try:
            with open(self.store.shown(name), "rb", buffering=0) as file:
                array = map_file(file)
        except OSError as error:
            raise self._unreadable(name, error.strerror) from error
        self._check_size(name, len(array), size)
        return Mapped(array, self.store.shown(name))

    def _check_sizes(self) -> None:
        for shard in self.manifest.shards():
            expected = self.sizes(shard)
            for name in shard.bin, shard.idx:
                try:
                    size = os.stat(self.store.shown(name)).st_size
                except OSError as error:
                    raise self._unreadable(name, error.strerror) from error
                self._check_size(name, size, expected[name])

    def _check_size(self, name: str, size: int, expected: int | None) -> None:
        if expected not in (None, size):
            raise self._unreadable(name, f"it has {size} bytes, not {expected}")

    def _unreadable(self, name: str, reason: str | None) -> DataError:
        where = self.store.shown(name)
        return DataError(f"Cannot read {where}: {reason}. Run the build again to mend it.")


def forget_maps() -> None:
    """Unmap the files of every folder. Views that are still in use keep their pages."""
    Folder.get.cache_clear()
