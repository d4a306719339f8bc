"""Lets one task work on several batches at once."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Batch = TypeVar("Batch")
Result = TypeVar("Result")


class Threads:
    def __init__(self) -> None:
        self._pools: list[ThreadPoolExecutor] = []

    def close(self) -> None:
        """Starts no more batches, and waits for those in hand."""
        for wait in (False, True):
            for pool in self._pools:
                pool.shutdown(wait, cancel_futures=True)

    def map(
        self, work: Callable[[Batch], Result], batches: Iterator[Batch], count: int
    ) -> Iterator[Result]:
        """The built-in `map`, with `count` threads that do the work and one that reads for them.

        Results and errors come in the order of the batches. Neither a batch nor a result is None.
        """
        reading, working = ThreadPoolExecutor(1), ThreadPoolExecutor(count)
        self._pools += reading, working

        def work_on(coming: Future[Batch | None]) -> Result | None:
            return None if (batch := coming.result()) is None else work(batch)

        def start() -> Future[Result | None]:
            return working.submit(work_on, reading.submit(lambda: next(batches, None)))

        def results() -> Iterator[Result]:
            pending = deque(start() for _ in range(count + 1))
            while (result := pending.popleft().result()) is not None:
                pending.append(start())
                yield result

        return results()
