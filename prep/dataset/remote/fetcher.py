"""Brings a store's files into the cache and maps them: at once, or ahead of need in threads.

On Linux a map keeps its file's lock, so a file stays in the cache for as long as any process holds
a view of it. Holding a file is therefore only keeping a reference to its map.
"""

import hashlib
import itertools
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from numpy.typing import NDArray

from prep.core.errors import TryLater
from prep.core.interrupts import in_background
from prep.dataset import mapping
from prep.dataset.checksums import Checksum
from prep.dataset.index import decode_index
from prep.dataset.remote.cache import Cache, DiskFull, NoRoom, translate_cache_errors

if TYPE_CHECKING:
    from prep.sources.stores import RemoteFolder

log = logging.getLogger(__name__)

THREADS = 8
WAIT_FOR_ROOM_S = 30.0  # Other processes let go of files as they move on.
WAIT_FOR_FILE_S = 600.0  # Well within the half hour that ranks wait for one another.
_SLOW_S = 20.0
_POLL_S = 0.02
_MOST_HELD = 30_000  # Linux allows a process 65,530 maps.

# While this is set, a read that would have to wait for a download fails instead.
stop_waiting = threading.Event()


@dataclass(frozen=True)
class RemoteFile:
    store: "RemoteFolder"
    checksum: Checksum
    head: int | None = None  # Set for only the first bytes of the file.

    @cached_property
    def key(self) -> str:
        """Its name in the cache. Versions and copies share a file that has a checksum to pass."""
        parts = (self.checksum, self.head and (self.head, self.store.url.address))
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    @property
    def size(self) -> int | None:
        return self.head or self.checksum.size

    def download(self, patient: bool, to: BinaryIO) -> None:
        if self.head:
            to.write(self.store.read_head(self.checksum.name, self.head, patient))
        else:
            self.store.download(self.checksum, to, patient)

    def check(self, copy: BinaryIO) -> bool:
        """Whether a copy passes the checksum. Only a whole file can."""
        digest = hashlib.sha256(self.checksum.prefix.encode())
        while chunk := copy.read(1 << 20):
            digest.update(chunk)
        return digest.hexdigest().startswith(self.checksum.sha256)

    def __str__(self) -> str:
        return f"{self.store.url}/{self.checksum.name}"


class Mapped:
    """A file's bytes, and the views of them that a reader needs for every row."""

    def __init__(self, array: NDArray[np.uint8], file: RemoteFile) -> None:
        self.array, self.data, self._file = array, array.data, file

    @cached_property
    def index(self) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        return decode_index(self.array, self._file)

    @cached_property
    def offsets(self) -> memoryview:
        return mapping.as_view(self.index[1])


class Hold:
    """Files that a reader will soon need. They are fetched in order, and kept until it moves on.

    One that has `reserved` no room in the cache gives way when a read finds the cache full.
    """

    def __init__(self, fetcher: "Fetcher", reserved: int = 0) -> None:
        self.fetcher, self.reserved = fetcher, reserved
        self.files: dict[str, RemoteFile] = {}
        self.maps: dict[str, Mapped] = {}
        self.process = os.getpid()

    def set(self, files: Iterable[RemoteFile]) -> None:
        wanted = {file.key: file for file in itertools.islice(files, _MOST_HELD)}
        self.fetcher.replace(self, wanted)


class Fetcher:
    """Everything that one process has from one cache. Get it from `fetcher_for`."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.maps = weakref.WeakValueDictionary[str, Mapped]()
        self._holds = weakref.WeakSet[Hold]()
        self._recent = deque[Mapped](maxlen=4)  # Read on demand: about one shard's files.
        self._unavailable: set[str] = set()  # Damaged, gone or denied: not fetched ahead again.
        self.start_afresh()

    def start_afresh(self) -> None:
        """A forked process has none of its parent's threads, and must not keep its windows."""
        self._lock = threading.Lock()
        self._queue = deque[RemoteFile]()
        self._fetching: set[str] = set()
        self._threads = 0
        self._release(everything=True)

    @property
    def spare(self) -> int:
        """The bytes of the cache that this process has not reserved."""
        with self._lock:
            return self.cache.limit - sum(hold.reserved for hold in self._holds)

    def is_held(self, file: RemoteFile) -> bool:
        with self._lock:
            return any(file.key in hold.files for hold in self._holds)

    def get(self, file: RemoteFile) -> Mapped:
        """The file, mapped. This waits for its download."""
        mapped = self.maps.get(file.key) or self._from_cache(file) or self.wait_for(file)
        if not self._share(file, mapped):
            self.remember(mapped)
        return mapped

    def remember(self, mapped: Mapped) -> None:
        """Keep a file that nobody holds until a few others have been read."""
        self._recent.append(mapped)

    def replace(self, hold: Hold, files: dict[str, RemoteFile]) -> None:
        with self._lock:
            self._holds.add(hold)
            hold.maps = {key: mapped for key in files if (mapped := self.maps.get(key))}
            hold.files, hold.process = files, os.getpid()
            # Each reader's most urgent files come first. Those that failed get another try.
            missing = (
                [file for key, file in each.files.items() if key not in each.maps]
                for each in self._holds
            )
            self._queue = deque(filter(None, itertools.chain(*itertools.zip_longest(*missing))))
            while self._threads < min(THREADS, len(self._queue)):
                # Daemons, so that a stalled download never delays an exit.
                threading.Thread(target=self._fetch_queued, name="fetch", daemon=True).start()
                self._threads += 1

    def _fetch_queued(self) -> None:
        for file in self._take_queued():
            try:
                self._share(file, self.maps.get(file.key) or self._fetch(file))
            except (NoRoom, TryLater) as error:  # The read that needs it tries again.
                log.debug("Could not fetch %s ahead: %s", file, error)
            except Exception as error:
                if not self._unavailable:
                    log.warning("A file that will soon be needed cannot be read. %s", error)
                self._unavailable.add(file.key)

    def _take_queued(self) -> Iterator[RemoteFile]:
        while True:
            with self._lock:
                if not self._queue:
                    self._threads -= 1
                    return
                file = self._queue.popleft()
                wanted = any(file.key in hold.files for hold in self._holds)
                if not wanted or file.key in self._fetching or file.key in self._unavailable:
                    continue
                self._fetching.add(file.key)
            yield file
            self._fetching.discard(file.key)

    def _share(self, file: RemoteFile, mapped: Mapped) -> bool:
        """Give a map to every hold that wants it. False if none does."""
        with self._lock:
            holds = [hold for hold in self._holds if file.key in hold.files]
            self.maps[file.key] = mapped
            for hold in holds:
                hold.maps[file.key] = mapped
            return bool(holds)

    def wait_for(self, file: RemoteFile) -> Mapped:
        """Fetch a file now, unless the cache has it."""
        stopped = TryLater(f"Stopped while waiting for {file}.")
        if stop_waiting.is_set():
            raise stopped
        outcome = in_background(partial(self._fetch_making_room, file), "fetch")
        began, warned = time.monotonic(), False
        while not wait([outcome], _POLL_S).done:
            waited = time.monotonic() - began
            if stop_waiting.is_set():
                raise stopped
            if waited > WAIT_FOR_FILE_S:
                raise TryLater(f"{file} has not arrived in {waited:.0f} s: the store is too slow.")
            if waited > _SLOW_S and not warned:
                log.warning("Still waiting for %s.", file)
                warned = True
        return outcome.result()

    def _fetch_making_room(self, file: RemoteFile) -> Mapped:
        if (size := file.size or 0) > self.cache.limit:
            self.cache.require(size, f"Reading {file}")
        deadline = time.monotonic() + WAIT_FOR_ROOM_S
        while True:
            try:
                return self._fetch(file)
            except NoRoom as error:
                late = time.monotonic() > deadline
                # On a full disk we give up everything, since a checkpoint may need the space.
                self._release(everything=late and isinstance(error, DiskFull))
                if late:
                    self.cache.clear()
                    raise
                time.sleep(_POLL_S)

    def _release(self, everything: bool) -> None:
        self._recent.clear()
        with self._lock:
            for hold in self._holds:
                if everything or not hold.reserved:
                    hold.files, hold.maps = {}, {}

    def _fetch(self, file: RemoteFile) -> Mapped:
        # Another thread or process may be downloading it. If that one fails we take over, but
        # briefly: were every rank to wait out a dead store in turn, stopping would take minutes.
        patient = True
        while not (mapped := self._from_cache(file)):
            if opened := self.cache.add(file.key, file.size, partial(file.download, patient)):
                return self._map(opened, file)
            patient = False
            time.sleep(_POLL_S)
        return mapped

    def _from_cache(self, file: RemoteFile) -> Mapped | None:
        opened = self.cache.get(file.key, file.size, file.check)
        return self._map(opened, file) if opened else None

    def _map(self, opened: BinaryIO, file: RemoteFile) -> Mapped:
        with opened, translate_cache_errors(self.cache.folder):
            return Mapped(mapping.map_file(opened), file)


_fetchers = weakref.WeakValueDictionary[Cache, Fetcher]()


def fetcher_for(cache: Cache) -> Fetcher:
    return _fetchers.setdefault(cache, Fetcher(cache))


def _after_fork() -> None:
    for fetcher in _fetchers.values():
        fetcher.start_afresh()


os.register_at_fork(after_in_child=_after_fork)
