"""Reading a dataset at a URL: its files are brought into the cache, and mapped there.

A file is fetched whole, and is mapped only once it has passed the manifest's checksum. A read
fetches what it lacks; a `Hold` has threads fetch ahead of need.

On Linux a map keeps its file's lock, so a file stays in the cache for as long as any process holds
a view of it. Holding a file is therefore only keeping a reference to its map.
"""

import contextlib
import hashlib
import io
import itertools
import json
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from prep.core.errors import TryLater
from prep.core.files import lock_file, write_atomically
from prep.core.interrupts import in_background
from prep.dataset.files import checksum_of
from prep.dataset.manifest import Manifest
from prep.dataset.mapping import Files, Mapped, map_file
from prep.store.cache import Cache, DiskFull, NoRoom, translate_cache_errors
from prep.store.checked import Checksum, passes

if TYPE_CHECKING:
    from prep.store.remote import RemoteStore

log = logging.getLogger(__name__)

THREADS = 8
WAIT_FOR_ROOM_S = 30.0  # Other processes let go of files as they move on.
WAIT_FOR_FILE_S = 600.0  # Well within the half hour that ranks wait for one another.
_SLOW_S = 20.0
_POLL_S = 0.02
_MOST_HELD = 30_000  # Linux allows a process 65,530 maps.
_SCAN_AHEAD = 16  # Files.


@dataclass(frozen=True)
class RemoteFile:
    store: "RemoteStore"
    checksum: Checksum

    @cached_property
    def key(self) -> str:
        """Its name in the cache, which every version and copy of it shares."""
        return hashlib.sha256(repr((self.checksum, None)).encode()).hexdigest()[:32]

    @property
    def size(self) -> int | None:
        return self.checksum.size

    def __str__(self) -> str:
        return self.store.shown(self.checksum.name)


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
    """The threads that fill a cache, and the files held there. Datasets may share one.

    Once `stop` is set, a read that would have to wait for a download fails instead.
    """

    def __init__(self, cache: Cache, stop: threading.Event | None = None) -> None:
        self.cache, self._stop = cache, stop or threading.Event()
        self.maps = weakref.WeakValueDictionary[str, Mapped]()
        self._holds = weakref.WeakSet[Hold]()
        self._recent = deque[Mapped](maxlen=4)  # Read on demand: about one shard's files.
        self._unavailable: set[str] = set()  # Damaged, gone or denied: not fetched ahead again.
        self._start_afresh()
        os.register_at_fork(
            after_in_child=partial(_call_if_alive, weakref.WeakMethod(self._start_afresh))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, (self.cache,)

    def _start_afresh(self) -> None:
        """A forked process has none of its parent's threads, and must not keep its windows."""
        self._lock = threading.Lock()
        self._queue = deque[RemoteFile]()
        self._fetching: set[str] = set()
        self._threads = 0
        self._release(everything=True)

    @property
    def spare(self) -> int:
        """The bytes of the cache that no hold has reserved."""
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
        if self._stop.is_set():
            raise stopped
        outcome = in_background(partial(self._fetch_making_room, file), "fetch")
        began, warned = time.monotonic(), False
        while not wait([outcome], _POLL_S).done:
            waited = time.monotonic() - began
            if self._stop.is_set():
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
            download = partial(file.store.download, file.checksum, patient=patient)
            if opened := self.cache.add(file.key, file.size, download):
                return self._map(opened, file)
            patient = False
            time.sleep(_POLL_S)
        return mapped

    def _from_cache(self, file: RemoteFile) -> Mapped | None:
        opened = self.cache.get(file.key, file.size, partial(passes, checksum=file.checksum))
        return self._map(opened, file) if opened else None

    def _map(self, opened: BinaryIO, file: RemoteFile) -> Mapped:
        with opened, translate_cache_errors(self.cache.folder):
            return Mapped(map_file(opened), str(file))


def _call_if_alive(method: weakref.WeakMethod[Callable[[], None]]) -> None:
    if bound := method():
        bound()


class Cached(Files):
    """A version at a URL."""

    store: "RemoteStore"

    def __init__(self, store: "RemoteStore", manifest: Manifest, fetcher: Fetcher) -> None:
        self.store, self.manifest, self.fetcher = store, manifest, fetcher
        self._files: dict[tuple[str, int, str], RemoteFile] = {}
        # By split and kind: the shard that was read last, and the files held after it.
        self._last_read: dict[tuple[str, str], int] = {}
        self._scans: dict[tuple[str, str], Hold] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Cached, (self.store, self.manifest, self.fetcher)

    def get(self, split: str, shard: int, kind: str) -> Mapped:
        fetcher, file = self.fetcher, self._file(split, shard, kind)
        mapped, scan = fetcher.maps.get(file.key), self._scans.get((split, kind))
        scanning = scan is not None and file.key in scan.files
        if mapped and not scanning:
            return mapped
        # Whoever reads one shard after another, as an export does, gets the next ones early.
        follows = self._last_read.get((split, kind)) == shard - 1 and not fetcher.is_held(file)
        self._last_read[split, kind] = shard
        mapped = fetcher.get(file)
        if scanning or follows:
            later = range(shard + 1, len(self.manifest.splits[split].shards))[:_SCAN_AHEAD]
            files = _within(fetcher.spare // 4, self.files(split, later, [kind]))
            self._scans.setdefault((split, kind), Hold(fetcher)).set(files)
            fetcher.remember(mapped)
        return mapped

    @contextlib.contextmanager
    def path(self, split: str, shard: int, kind: str) -> Iterator[str]:
        file, mapped = self._file(split, shard, kind), self.get(split, shard, kind)
        if not (path := self.fetcher.cache.path(file.key)).exists():  # The cache was deleted.
            mapped = self.fetcher.wait_for(file)
        yield str(path)
        del mapped  # Only now may it be evicted.

    def origins(self) -> bytes:
        return self._read(Checksum.by_name(self.manifest.origins))

    def tokenizer_folder(self) -> Path:
        """A copy beside the cache's files. Libraries open it by name, so it is never evicted."""
        tokenizer, cache = self.manifest.tokenizer, self.fetcher.cache
        key = hashlib.sha256(json.dumps(tokenizer.files, sort_keys=True).encode()).hexdigest()[:32]
        folder = cache.folder / "tokenizers" / key
        with translate_cache_errors(cache.folder):
            folder.mkdir(parents=True, exist_ok=True)
            with lock_file(folder.with_suffix(".lock"), wait=True):
                for name, sha256 in tokenizer.files.items():
                    if not (folder / name).exists():
                        data = self._read(Checksum(f"{tokenizer.path}/{name}", sha256))
                        write_atomically(folder / name, data)
        return folder

    def files(self, split: str, shards: Iterable[int], kinds: Sequence[str]) -> list[RemoteFile]:
        return [self._file(split, shard, kind) for shard in shards for kind in kinds]

    def has_mapped(self, split: str, shards: Iterable[int], kinds: Sequence[str]) -> bool:
        return all(file.key in self.fetcher.maps for file in self.files(split, shards, kinds))

    def in_turn(
        self, split: str, shards: Sequence[int], kinds: Sequence[str]
    ) -> Generator[int, None, None]:
        """Yield each shard while its files are held, with those of the next that fit."""
        hold = Hold(self.fetcher)
        try:
            for place, shard in enumerate(shards):
                later = self.files(split, shards[place + 1 : place + 1 + _SCAN_AHEAD], kinds)
                ahead = _within(self.fetcher.spare // 2, later)
                hold.set([*self.files(split, [shard], kinds), *ahead])
                yield shard
        finally:
            hold.set(())

    def _file(self, split: str, shard: int, kind: str) -> RemoteFile:
        if (file := self._files.get((split, shard, kind))) is None:
            entry = self.manifest.splits[split].shards[shard]
            name = entry.file(kind)
            checksum = checksum_of(entry, name, self.sizes(entry).get(name))
            file = self._files[split, shard, kind] = RemoteFile(self.store, checksum)
        return file

    def _read(self, checksum: Checksum) -> bytes:
        self.store.download(checksum, buffer := io.BytesIO())
        return buffer.getvalue()


def _within(size: int, files: Iterable[RemoteFile]) -> Iterator[RemoteFile]:
    """As many of the files as come to `size` bytes."""
    for file in files:
        size -= file.size or 0
        if size < 0:
            return
        yield file
