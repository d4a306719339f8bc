"""What every store behind a network shares: retrying, resuming, and reading ahead.

A kind of store supplies `_stat` and `_fetch`, which make one attempt each, and raise `Transient`
for a failure that may pass. The rest is built on those:

    read       a small file, fetched again from its start after a failure
    stream     a range, resumed from the byte reached
    download   a whole file that passes its checksum
    open       a seekable file that reads ahead
"""

import io
import logging
import queue
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import BinaryIO, TypeVar, cast

import tenacity
from fsspec.spec import AbstractBufferedFile

from prep.core.errors import DataError, TryLater
from prep.core.interrupts import with_deadline
from prep.core.printable import one_line
from prep.store.base import FileInfo, Store
from prep.store.checked import Checksum, Mismatch, checked

log = logging.getLogger(__name__)

T = TypeVar("T")
Chunks = Generator[bytes, None, None]

FIRST_WAIT_S = 0.5
DEADLINE_S = 20.0
_LONGEST_WAIT_S = 300  # The Hub's rate limits last five minutes.
# A server that never answered is given up on in seconds; one that was working gets a minute.
FEW_ATTEMPTS, MANY_ATTEMPTS = 5, 8
_THROTTLED_ATTEMPTS, _MOST_DOUBLINGS = 16, 7  # About ten minutes.
_HASTY_ATTEMPTS = 3  # At a file that another reader has just failed to get.
_DOWNLOADS = 3  # Of a file that fails its checksum.

CHUNK_BYTES = 1 << 20
_FIRST_REQUEST_BYTES = 256 << 10
_AHEAD_CHUNKS = 8
_SKIP_BYTES = 4 << 20  # Reading through a gap this small may beat a new request.


class Transient(Exception):
    """A failure that a retry may cure. Its message holds no URL, so it is safe to show."""

    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class Throttled(Transient):
    """From a server that is known to turn clients away for minutes at a time."""


class Refused(DataError):
    """An answer that a retry will not change, as to a request without the right credentials."""


def retried(action: Callable[[], T], shown: str, attempts: int) -> T:
    """Try with doubling waits, or longer ones if the server asks, and then raise TryLater."""

    def is_last(state: tenacity.RetryCallState) -> bool:
        throttled = state.outcome and isinstance(state.outcome.exception(), Throttled)
        return state.attempt_number >= (_THROTTLED_ATTEMPTS if throttled else attempts)

    def wait(state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, Transient)
        backoff: float = FIRST_WAIT_S * 2 ** min(state.attempt_number - 1, _MOST_DOUBLINGS)
        seconds = min(max(backoff, error.retry_after), _LONGEST_WAIT_S)
        if seconds > 2 and not is_last(state):
            log.info("%s: %s; trying again in %.0f s.", shown, error, seconds)
        return seconds

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Transient),
        stop=is_last,
        wait=wait,
        reraise=True,
    )
    try:
        return retrying(action)
    except Transient as error:
        raise TryLater(f"Cannot reach {shown}: {error}.") from None


def retried_briefly(action: Callable[[], T], shown: str) -> T:
    """For the small requests at the start of a command, which should fail within seconds.

    The deadline covers the attempts and not the waits, since a rate limit can last minutes.
    """
    seconds_left = DEADLINE_S

    def attempt() -> T:
        nonlocal seconds_left
        started = time.monotonic()
        try:
            return with_deadline(seconds_left, action)
        except TimeoutError:
            raise TryLater(f"Cannot reach {shown}: no usable answer in {DEADLINE_S:g} s.") from None
        finally:
            seconds_left -= time.monotonic() - started

    return retried(attempt, shown, FEW_ATTEMPTS)


class RemoteStore(Store):
    @abstractmethod
    def _stat(self, name: str) -> FileInfo:
        """One attempt. Raises FileNotFoundError. The size is -1 if the server does not say."""

    @abstractmethod
    def _fetch(self, name: str, start: int, end: int | None, known: FileInfo | None) -> Chunks:
        """One attempt at a range, which the file may end before. With no end, `start` is 0.

        Raises FileNotFoundError. If it can tell that the file is no longer the `known` one, it
        raises TryLater.
        """

    def shown(self, name: str) -> str:
        return one_line(super().shown(name))

    def stat(self, name: str) -> FileInfo | None:
        with suppress(FileNotFoundError):
            return retried(partial(self._stat, name), self.shown(name), FEW_ATTEMPTS)
        return None

    def is_unchanged(self, name: str, known: FileInfo) -> bool:
        """Without a `known` signature, only the size can tell."""
        with suppress(FileNotFoundError, Refused):
            now = retried(partial(self._stat, name), self.shown(name), MANY_ATTEMPTS)
            return now.size in (-1, known.size) and known.signature in (None, now.signature)
        return False

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._whole(name, FEW_ATTEMPTS)
        return None

    def open(self, name: str) -> BinaryIO:
        if (info := self.stat(name)) is None:
            raise self.missing(name)
        return io.BufferedReader(cast(io.RawIOBase, self.open_known(name, info, info.size)))

    def open_known(self, name: str, known: FileInfo, end: int) -> BinaryIO:
        """A file that was listed earlier. It is read ahead, though not beyond `end`."""
        return cast(BinaryIO, _RemoteFile(self, name, known, end))

    def stream(
        self,
        name: str,
        start: int,
        end: int,
        known: FileInfo | None = None,
        attempts: int = MANY_ATTEMPTS,
    ) -> Chunks:
        """A range, resumed after failures. Each chunk that arrives resets the count of attempts.

        It may stop short, unless the file is `known` to be long enough.
        """
        response: Chunks | None = None

        def next_chunk() -> bytes:
            nonlocal response
            response = response or self._fetch(name, start, end, known)
            try:
                if not (chunk := next(response, b"")) and known:
                    raise Transient("the connection was dropped")
                return chunk
            except Transient:
                response = None
                raise

        try:
            while start < end and (chunk := retried(next_chunk, self.shown(name), attempts)):
                yield chunk[: end - start]
                start += len(chunk)
        finally:
            if response is not None:
                response.close()

    def download(self, checksum: Checksum, to: BinaryIO, patient: bool = True) -> None:
        """Write a file of a dataset. If this returns, all of `to` has passed the checksum."""
        name, size = checksum.name, checksum.size
        attempts = MANY_ATTEMPTS if patient else _HASTY_ATTEMPTS
        for _ in range(_DOWNLOADS):
            to.seek(0)
            try:
                if size is None:
                    to.writelines(checked([self._whole(name, attempts)], checksum))
                else:
                    to.writelines(checked(self.stream(name, 0, size, None, attempts), checksum))
            except Mismatch:
                continue
            except FileNotFoundError:
                raise DataError(
                    f"{self.shown(name)} is gone. `prep gc` may have removed version "
                    f"{self.location.version}, or the upload was not whole. Put that version back, "
                    "or use the current one."
                ) from None
            to.truncate()
            return
        raise DataError(
            f"{self.shown(name)} failed its checksum in {_DOWNLOADS} downloads, so the store's "
            "copy is damaged. Run `prep verify`, then build or upload the dataset again."
        )

    def _whole(self, name: str, attempts: int) -> bytes:
        return retried(
            lambda: b"".join(self._fetch(name, 0, None, None)), self.shown(name), attempts
        )


class _RemoteFile(AbstractBufferedFile):  # type: ignore[misc]
    """Requests start small and grow while reading goes on in order.

    So a look at a header costs little, and a whole file takes a handful of requests. fsspec's own
    read-ahead caches fetch whole blocks, so they cannot resume from the byte reached.
    """

    def __init__(self, store: RemoteStore, name: str, known: FileInfo, end: int) -> None:
        self._store, self._name, self._known, self._end = store, name, known, end
        self._chunks: Chunks | None = None
        self._chunk, self._chunk_start = b"", 0
        self._range_start = self._range_end = 0  # The range that `_chunks` covers.
        super().__init__(None, store.shown(name), size=known.size, cache_type="none")

    def _fetch_range(self, start: int, stop: int) -> bytes:
        parts = []
        stop = min(stop, self._known.size)
        while start < stop:
            offset = start - self._chunk_start
            if 0 <= offset < len(self._chunk):
                parts.append(self._chunk[offset : stop - self._chunk_start])
                start += len(parts[-1])
            else:
                self._advance(start, stop)
        return b"".join(parts)

    def close(self) -> None:
        if self._chunks is not None:
            self._chunks.close()
        super().close()

    def _advance(self, start: int, stop: int) -> None:
        reached = self._chunk_start + len(self._chunk)
        gap = start - reached
        near = gap <= min(reached - self._range_start, _SKIP_BYTES) or not self._known.seekable
        if self._chunks is None or not (reached <= start < self._range_end and near):
            if self._chunks is not None:
                self._chunks.close()
            reached = self._range_start = start
            self._range_end = self._end if stop <= self._end else self._known.size
            self._chunks = self._download(reached, stop, self._range_end)
        chunks, self._chunks = self._chunks, None  # A generator that raises cannot be resumed.
        self._chunk, self._chunk_start = next(chunks), reached
        self._chunks = chunks

    def _download(self, start: int, wanted: int, end: int) -> Chunks:
        if not self._known.seekable:
            yield from self._stream(start, end)
            return
        middle = min(end, max(wanted, start + _FIRST_REQUEST_BYTES))
        yield from self._stream(start, middle)
        yield from _prefetched(self._growing_requests(middle, end))

    def _growing_requests(self, start: int, end: int) -> Chunks:
        size = 2 * CHUNK_BYTES
        while start < end:
            yield from self._stream(start, min(end, start + size))
            start, size = start + size, size * 8

    def _stream(self, start: int, end: int) -> Chunks:
        try:
            yield from self._store.stream(self._name, start, end, self._known)
        except FileNotFoundError:  # A parser would take an OSError for damage.
            raise DataError(f"{self.path} was removed while it was being read.") from None


def _prefetched(chunks: Chunks) -> Iterator[bytes]:
    arrived: queue.Queue[bytes | Exception | None] = queue.Queue(_AHEAD_CHUNKS)
    abandoned = threading.Event()

    def download() -> None:
        try:
            with closing(chunks):
                for chunk in chunks:
                    arrived.put(chunk)
                    if abandoned.is_set():
                        return
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=download, name="download", daemon=True).start()
    try:
        while (item := arrived.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        abandoned.set()
        while not arrived.empty():  # Frees the thread if it is waiting for room.
            arrived.get_nowait()
