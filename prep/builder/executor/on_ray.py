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
_LONGEST_RUN = 8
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
def _on_worker(task: Task[Any, Any, Any], context: Any, jobs: dict[int, Any]) -> Iterator[Any]:
    due = time.monotonic() + _PROGRESS_SECONDS
    warnings: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    logging.getLogger("prep").handlers = [logging.handlers.QueueHandler(warnings)]
    try:
        for position, event in events(task, context, jobs.items()):
            while not warnings.empty():
                yield position, warnings.get()
            if not isinstance(event, Progress) or time.monotonic() >= due:
                due = time.monotonic() + _PROGRESS_SECONDS
                yield position, event
    except (ShardmillError, OSError) as error:
        yield None, _Raised(error)  # Raising would wrap its message in a traceback.


class RayRunner:
    def __init__(self, most: int | None, check_signals: Callable[[], None]) -> None:
        self._most, self._check_signals = most, check_signals
        self._running: dict[Any, list[int]] = {}  # The unfinished jobs of each Ray task.

    @property
    def workers(self) -> int:
        return self._most or max(1, int(ray.cluster_resources().get("CPU", 0)))

    def __call__(
        self, task: Task[Any, Any, Any], context: Any, jobs: Sequence[Any], on_progress: OnProgress
    ) -> Iterator[tuple[int, Any]]:
        self._cancel()  # Results that an earlier caller walked away from must not pass as ours.
        shared = ray.put(context)
        room, sized = self._room(), time.monotonic()
        waiting, losses = deque(_runs(len(jobs), room)), Counter[int]()
        while waiting or self._running:
            self._check_signals()
            if time.monotonic() - sized > 10:  # A cluster may grow or shrink.
                room, sized = self._room(), time.monotonic()
            while waiting and len(self._running) < room:
                run = waiting.popleft()
                self._running[_on_worker.remote(task, shared, {n: jobs[n] for n in run})] = run
            ready: list[Any] = ray.wait(list(self._running), timeout=_TICK_SECONDS)[0]
            for stream in ready:
                try:
                    position, event = ray.get(next(stream))
                except _LOST as error:
                    run = self._running.pop(stream)
                    losses.update(run)
                    _report_loss(error, max(losses[n] for n in run))
                    waiting.extendleft([n] for n in reversed(run))  # Apart, to single out a cause.
                    continue
                if isinstance(event, Progress):
                    on_progress(position, event)
                elif isinstance(event, logging.LogRecord):
                    log.log(event.levelno, "%s", event.getMessage())
                elif isinstance(event, _Raised):
                    raise event.error
                else:
                    self._running[stream].remove(position)
                    if not self._running[stream]:
                        del self._running[stream]
                    yield position, event

    def _room(self) -> int:
        # Queued tasks keep the workers busy, and show an autoscaler that there is demand.
        return self._most or 2 * self.workers

    def __enter__(self) -> "RayRunner":
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()

    def _cancel(self) -> None:
        while self._running:
            stream, _ = self._running.popitem()
            with contextlib.suppress(exceptions.RayError):
                ray.cancel(stream, force=True)


def _runs(count: int, room: int) -> Iterator[list[int]]:
    """The positions of the jobs that go to a worker together, so that it can overlap them.

    They are dealt like cards, since the largest come first, and in ever shorter runs, so that the
    workers end together.
    """
    start = 0
    while start < count:
        length = min(max((count - start) // (2 * room), 1), _LONGEST_RUN)
        dealt = range(start, min(start + length * room, count))
        yield from (list(dealt[first::room]) for first in range(min(room, len(dealt))))
        start = dealt.stop


def _report_loss(error: Exception, count: int) -> None:
    cause = type(error).__name__
    if count >= _ATTEMPTS:
        raise ShardmillError(
            f"A worker was lost {count} times on the same task ({cause}). If memory is short, "
            "lower --workers or --max-record-mb. Finished units are kept."
        ) from error
    log.warning("A worker was lost (%s). Running its task again.", cause)
