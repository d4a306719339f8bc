"""Lets one task work on several batches at once."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

Batch = TypeVar("Batch")
Result = TypeVar("Result")


class Threads(ExitStack):
    """Closing this ends every thread that `map` started, once its batch is done."""

    def map(
        self, work: Callable[[Batch], Result], batches: Iterator[Batch], count: int
    ) -> Iterator[Result]:
        """The built-in `map`, with `count` threads that do the work and one that reads for them.

        Results and errors come in the order of the batches. Neither a batch nor a result is None.
        """
        reading, working = self._pool(1), self._pool(count)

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

    def _pool(self, count: int) -> ThreadPoolExecutor:
        pool = ThreadPoolExecutor(count)
        self.callback(pool.shutdown, cancel_futures=True)
        return pool
