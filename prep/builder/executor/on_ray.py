"""Runs tasks on Ray, a bounded number at a time. Only their small results come back."""

import contextlib
import logging
import logging.handlers
import queue
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray import exceptions

from prep.builder.executor.inline import OnProgress, Progress, Task, events
from prep.errors import ShardmillError

log = logging.getLogger(__name__)

_ATTEMPTS = 4
_TICK_SECONDS = 0.25
_PROGRESS_SECONDS = 1
_LOST = (
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
)


@dataclass(frozen=True)
class _Raised:
    error: Exception


# Ray's own retry would expect a generator to yield the same events again, so we retry ourselves.
@ray.remote(num_cpus=1, max_retries=0)
def _on_worker(task: Task[Any, Any, Any], context: Any, job: Any) -> Iterator[Any]:
    due = time.monotonic() + _PROGRESS_SECONDS
    warnings: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    logging.getLogger("prep").handlers = [logging.handlers.QueueHandler(warnings)]
    try:
        for event in events(task, context, job):
            while not warnings.empty():
                yield warnings.get()
            if not isinstance(event, Progress) or time.monotonic() >= due:
                due = time.monotonic() + _PROGRESS_SECONDS
                yield event
    except (ShardmillError, OSError) as error:
        yield _Raised(error)  # Raising would wrap its message in a traceback.


class RayRunner:
    def __init__(self, most: int | None, check_signals: Callable[[], None]) -> None:
        self._most, self._check_signals = most, check_signals
        self._running: dict[Any, int] = {}

    @property
    def workers(self) -> int:
        return self._most or max(1, int(ray.cluster_resources().get("CPU", 0)))

    def __call__(
        self, task: Task[Any, Any, Any], context: Any, jobs: Sequence[Any], on_progress: OnProgress
    ) -> Iterator[tuple[int, Any]]:
        shared = ray.put(context)
        waiting, losses = deque(range(len(jobs))), Counter[int]()
        room, sized = 0, -1.0
        while waiting or self._running:
            self._check_signals()
            if not room or time.monotonic() - sized > 10:  # A cluster may grow or shrink.
                # Queued tasks keep the workers busy, and show an autoscaler that there is demand.
                room, sized = self._most or 2 * self.workers, time.monotonic()
            while waiting and len(self._running) < room:
                position = waiting.popleft()
                self._running[_on_worker.remote(task, shared, jobs[position])] = position
            ready: list[Any] = ray.wait(list(self._running), timeout=_TICK_SECONDS)[0]
            for stream in ready:
                position = self._running[stream]
                try:
                    event = ray.get(next(stream))
                except _LOST as error:
                    del self._running[stream]
                    losses[position] += 1
                    _report_loss(error, losses[position])
                    waiting.appendleft(position)
                    continue
                if isinstance(event, Progress):
                    on_progress(position, event)
                elif isinstance(event, logging.LogRecord):
                    log.log(event.levelno, "%s", event.getMessage())
                elif isinstance(event, _Raised):
                    raise event.error
                else:
                    del self._running[stream]
                    yield position, event

    def __enter__(self) -> "RayRunner":
        return self

    def __exit__(self, *_: object) -> None:
        for stream in self._running:
            with contextlib.suppress(exceptions.RayError):
                ray.cancel(stream, force=True)


def _report_loss(error: Exception, count: int) -> None:
    cause = type(error).__name__
    if count >= _ATTEMPTS:
        raise ShardmillError(
            f"A worker was lost {count} times on the same task ({cause}). If memory is short, "
            "lower --workers or --max-record-mb. Finished units are kept."
        ) from error
    log.warning("A worker was lost (%s). Running its task again.", cause)
