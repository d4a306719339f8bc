"""Sends jobs to Ray, a bounded number at a time. Only their small results come back."""

import contextlib
import functools
import logging
import math
import socket
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle, exceptions

from prep.core.errors import ShardmillError
from prep.sources import SourceFile
from prep.store import Store
from prep.tasks.executor import Progress, Task, worker
from prep.tasks.executor.gpu_workers import GpuWorkers

log = logging.getLogger(__name__)

_ATTEMPTS = 4
_MAX_JOBS_PER_TASK = 8
_TASKS_FOR_AN_EMPTY_CLUSTER = 1000
_INPUTS_CHECKED = 8
_TICK_SECONDS = 0.25
_RESIZE_SECONDS = 1
_PATIENCE_SECONDS = 30  # For a cluster whose CPUs are all taken by other jobs.
# How Ray reports a worker that failed to start, or whose environment could not be set up.
_NOT_STARTED = (exceptions.RaySystemError, exceptions.RuntimeEnvSetupError)
_LOST = (
    exceptions.WorkerCrashedError,
    exceptions.RayActorError,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
    *_NOT_STARTED,
)
_pickled: Callable[[object], bytes] = cloudpickle.dumps
_Requirements = tuple[dict[str, str], bytes]  # The driver's versions, and its pickled paths.


def _run_jobs(
    search_last: str, requirements: _Requirements | None, task: bytes, jobs: bytes
) -> Iterator[tuple[int | None, Any]]:
    """Sent by value, with its work pickled, since the node may lack this version of shardmill."""
    # Ray puts the driver's folder first, where a stray `prep.py` would hide the real package.
    sys.path.sort(key=lambda entry: entry == search_last)
    advice = "Install the same version on every node."

    def refusal(problem: str) -> tuple[None, str]:
        node = ray.get_runtime_context().get_node_id()
        return None, f"The Ray node {socket.gethostname()} ({node[:8]}) {problem}"

    try:
        from prep.tasks.executor import worker
        from prep.tasks.executor.worker import check_access, check_versions, run
    except ImportError as error:
        yield refusal(f"cannot import shardmill ({error}). {advice}")
        return
    worker.may_use_gpu = bool(ray.get_gpu_ids())
    if not requirements:
        yield from run(task, jobs)
        return
    versions, paths = requirements
    if not (problem := check_versions(versions) or check_access(paths)):
        try:
            with contextlib.closing(run(task, jobs)) as stream:
                for event in stream:
                    # The task may have imported another library that decides its result.
                    if problem := check_versions(versions):
                        break
                    yield event
        except ModuleNotFoundError as error:
            problem = f"cannot import {error.name}. {advice}"
    if problem:
        yield refusal(problem)


_run_jobs.__qualname__ = "shardmill_task"  # A function that its name does not find goes by value.
# Ray's own retry would expect a generator to yield the same events again, so we retry ourselves.
_ray_task = ray.remote(num_cpus=1, max_retries=0)(_run_jobs)


class RayRunner(contextlib.ExitStack):
    """With `output`, each worker checks its node before its first job, however late it joins."""

    def __init__(
        self, max_tasks: int | None, check_signals: Callable[[], None], output: Store | None
    ) -> None:
        super().__init__()
        self._max_tasks, self._check_signals, self._output = max_tasks, check_signals, output
        self.inputs: Sequence[SourceFile] = ()  # What the next jobs will read.
        self._running: dict[Any, list[int]] = {}  # The unfinished jobs of each Ray task.
        self._gpu_workers = GpuWorkers()
        self._test_file = f"tmp/{uuid.uuid4().hex}.part"
        self._first_event_due = time.monotonic() + _PATIENCE_SECONDS
        self._warned = False
        if output:
            output.put(self._test_file, b"")
            self.callback(output.delete, [self._test_file])
        self.callback(self._cancel)

    @staticmethod
    def count(resource: str) -> int:
        """Of "CPU" or "GPU", busy or not."""
        return int(ray.cluster_resources().get(resource, 0))

    def events(
        self, task: Task[Any, Any, Any], context: Any, jobs: Sequence[Any], prefers_gpu: bool
    ) -> Generator[tuple[int, Any], None, None]:
        """The jobs' progress and results, each with its job's position."""
        self._cancel()  # Results that an earlier caller walked away from must not pass as ours.
        folder = "" if worker.PACKAGE.parent == Path.cwd() else str(Path.cwd())
        shared = folder, self._requirements(), ray.put(_pickled((task, context)))
        waiting, losses, resize_at = list(range(len(jobs))), Counter[int](), 0.0
        retries: list[int] = []
        resource = "GPU" if prefers_gpu and self.count("GPU") else "CPU"
        on_gpu = functools.partial(self._gpu_workers.submit, _run_jobs)
        submit: Callable[..., Any] = on_gpu if resource == "GPU" else _ray_task.remote
        if resource == "GPU":
            self._first_event_due = time.monotonic() + _PATIENCE_SECONDS
        while waiting or retries or self._running:
            self._check_signals()
            if time.monotonic() >= resize_at:
                limit, resize_at = self._task_limit(resource), time.monotonic() + _RESIZE_SECONDS
            while (waiting or retries) and len(self._running) < limit:
                # A job whose worker was lost goes alone, to find out whether it was the cause.
                positions = [retries.pop(0)] if retries else take_jobs(waiting, limit)
                taken = _pickled([(n, jobs[n]) for n in positions])
                self._running[submit(*shared, taken)] = positions
            self._gpu_workers.stop_idle()
            ready: list[Any] = ray.wait(list(self._running), timeout=_TICK_SECONDS)[0]
            for stream in ready:
                try:
                    position, event = ray.get(next(stream))
                except _LOST as error:
                    lost = self._running.pop(stream)
                    self._gpu_workers.finished(stream, is_lost=True)
                    losses.update(lost)
                    _report_loss(error, max(losses[n] for n in lost))
                    retries[:0] = lost
                    continue
                self._first_event_due = math.inf
                if position is None:
                    # This task is ending. A cancel at that moment can abort the driver (Ray 2.56).
                    del self._running[stream]
                    raise ShardmillError(event) if isinstance(event, str) else event
                if isinstance(event, Progress):
                    yield position, event
                elif isinstance(event, logging.LogRecord):
                    log.log(event.levelno, "%s", event.getMessage())
                else:
                    self._running[stream].remove(position)
                    if not self._running[stream]:
                        del self._running[stream]
                        self._gpu_workers.finished(stream)
                    yield position, event
        self._gpu_workers.stop()

    def _requirements(self) -> _Requirements | None:
        if not self._output:
            return None
        sample = self.inputs[:: len(self.inputs) // _INPUTS_CHECKED + 1]
        paths = self._output.url, self._test_file, sample
        return worker.installed_versions(), _pickled(paths)

    def _task_limit(self, resource: str) -> int:
        """Queued tasks keep the workers busy, and are the demand that an autoscaler sees."""
        count, overdue = self.count(resource), time.monotonic() > self._first_event_due
        starved = not count or (overdue and ray.available_resources().get(resource, 0) < 1)
        if resource == "GPU" and count and self._gpu_workers.has_started():
            starved = False  # It is we who hold them, and the model is still loading.
        if starved and self._output and not self._warned:
            log.warning(
                "The Ray cluster has no free %s to run on (%d in all), so the build waits. "
                "Add a worker node, unless an autoscaler will.",
                resource,
                count,
            )
        self._warned = starved
        if resource == "GPU":
            return min(max(count, 1), self._max_tasks or _TASKS_FOR_AN_EMPTY_CLUSTER)
        return self._max_tasks or 2 * count or _TASKS_FOR_AN_EMPTY_CLUSTER

    def _cancel(self) -> None:
        for stream in self._gpu_workers.stop():
            self._running.pop(stream, None)
        while self._running:
            stream, _ = self._running.popitem()
            with contextlib.suppress(exceptions.RayError):
                ray.cancel(stream, force=True)


def take_jobs(waiting: list[int], task_limit: int) -> list[int]:
    """Remove and return the jobs of the next task, whose worker overlaps one with another.

    The largest jobs come first, so a task takes every nth. Tasks get fewer jobs as the queue
    empties, so that the workers finish together.
    """
    count = min(max(len(waiting) // (2 * task_limit), 1), _MAX_JOBS_PER_TASK)
    every_nth = slice(0, count * task_limit, task_limit)
    taken = waiting[every_nth]
    del waiting[every_nth]
    return taken


def _report_loss(error: Exception, count: int) -> None:
    cause = type(error).__name__
    if count >= _ATTEMPTS:
        advice = "If memory is short, lower --workers or --max-record-mb."
        if isinstance(error, _NOT_STARTED):
            advice = f"Mend what Ray reports, or use --executor inline.\n{error}"
        raise ShardmillError(
            f"A worker was lost {count} times on the same task ({cause}). "
            f"Finished units are kept. {advice}"
        ) from error
    log.warning("A worker was lost (%s). Running its task again.", cause)
