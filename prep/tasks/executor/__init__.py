"""What a task is, and where it runs: in this process, on a private Ray, or on a cluster.

A task is a function of a shared context and one job, and returns its result. A long one is a
generator that yields `Progress` on the way. Tasks know nothing of where they run, and only this
package imports Ray. `needs_ray` holds the whole rule for when it starts.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar

from prep.core import interrupts
from prep.core.cpus import usable_cpus
from prep.core.errors import UsageError
from prep.sources import SourceFile
from prep.store import Store

if TYPE_CHECKING:
    from prep.tasks.executor.on_ray import RayRunner

ExecutorKind = Literal["auto", "ray", "inline"]
Context = TypeVar("Context")
Input = TypeVar("Input")
Result = TypeVar("Result")

# With less input than this, one process is done before Ray has made up for its start.
RAY_FROM_BYTES = 500_000_000
_MODEL_SLOWDOWN = 100  # On a CPU, a neural network takes more than this times a slow task's time.


@dataclass(frozen=True)
class Progress:
    """How far one task has come. It is only shown, and any of it may be left out."""

    source_bytes: int
    count: int  # Of what it makes: tokens, or scores.


class Checkpoint(Progress):
    """Progress that hands in finished work, and so is never left out."""


@dataclass(frozen=True)
class LastWrites(Generic[Result]):
    """What a task returns when it only has to wait for the disk, so that the next one can start.

    `finish` gives the result. It is called exactly once, on another thread.
    """

    finish: Callable[[], Result]


Task: TypeAlias = Callable[
    [Context, Input], Generator[Progress, None, Result | LastWrites[Result]] | Result
]
OnProgress = Callable[[int, Progress], None]  # Takes the job's position.


def needs_ray(
    kind: ExecutorKind, has_cluster: bool, workers: int, sizes: Sequence[int], slow: bool
) -> bool:
    """Ray starts when several workers can share 500 MB of input, or 50 MB if the task is slow.

    A slow task runs Python code on every document, so threads would only take turns at it.
    `sizes` are the jobs' inputs. The user's choice of an executor or a cluster comes first.
    """
    if not sizes or kind == "inline":
        return False
    if kind == "ray" or has_cluster:
        return True
    least = RAY_FROM_BYTES / 10 if slow else RAY_FROM_BYTES
    return workers > 1 and len(sizes) > 1 and sum(sizes) >= least


class Executor(ExitStack):
    """Runs tasks in this process until some work calls for Ray, and on Ray from then on.

    With `mix`, the builds of all the sources in that folder share it.
    """

    def __init__(
        self,
        kind: ExecutorKind,
        workers: int | None,
        address: str | None,
        mix: Store | None = None,
    ) -> None:
        super().__init__()
        if kind not in ("auto", "ray", "inline"):
            raise UsageError(f"The executor is auto, ray or inline, not {kind!r}.")
        if kind == "inline" and address:
            raise UsageError("--address joins a Ray cluster; it cannot go with --executor inline.")
        if workers is not None and workers < 1:
            raise UsageError("The number of workers must be 1 or more.")
        address = address or os.environ.get("RAY_ADDRESS") or None
        self._address = None if address == "local" else address
        self._kind, self._max_workers = kind, workers
        self._mix = mix
        # Whether later work, such as another source's, may have more jobs than what starts Ray.
        self.expects_more_jobs = bool(mix)
        self._ray: RayRunner | None = None
        self._connection = ExitStack()
        self._private: tuple[int, int] | None = None  # The CPUs and GPUs of a Ray that we started.
        self.workers = workers or usable_cpus()

    @property
    def name(self) -> str:
        return "ray" if self._ray else "inline"

    def for_one_dataset(self) -> AbstractContextManager[object]:
        """Stops Ray at its end, unless a mix has more sources to build."""
        return nullcontext() if self._mix else self

    def expect(
        self,
        sizes: Sequence[int],
        store: Store,
        inputs: Sequence[SourceFile] = (),
        slow: bool = False,
        gpus: int | None = None,
    ) -> None:
        """Get ready for jobs that each read so many bytes, of `inputs` or else of the store.

        Jobs that run a neural network give `gpus`: how many of this machine's they could use.
        """
        has_cluster, workers = bool(self._address), gpus or self.workers
        most = self.workers if self.expects_more_jobs else len(sizes)
        cpus = self._max_workers or min(self.workers, most)
        work = [size * _MODEL_SLOWDOWN for size in sizes] if gpus == 0 else sizes
        if self._private and sizes and gpus is not None:
            started_cpus, started_gpus = self._private
            if gpus > started_gpus if gpus else cpus > started_cpus:  # It cannot grow.
                self._connection.close()
                self._ray = self._private = None
        if not self._ray and needs_ray(self._kind, has_cluster, workers, work, slow):
            self._ray = self._connect(cpus, gpus or 0, self._mix or store)
        if self._ray:
            self._ray.inputs = inputs
            if has_cluster:
                self.workers = self._max_workers or max(1, self._ray.count("CPU"))

    def threads(self, share: float) -> int:
        """The threads for a task that is this share of all the work."""
        if not self._ray:
            return self.workers
        return 1 if self._address else max(1, round(share * self.workers))

    def map(
        self,
        task: Task[Context, Input, Result],
        context: Context,
        jobs: Sequence[Input],
        on_progress: OnProgress = lambda *_: None,
        prefers_gpu: bool = False,
    ) -> Generator[tuple[int, Result], None, None]:
        """Each job's position and result, as they finish.

        With `prefers_gpu`, if Ray has any GPU, each has one worker and no other worker takes part.
        """
        if self._ray:
            stream = self._ray.events(task, context, jobs, prefers_gpu)
        else:
            stream = events(task, context, enumerate(jobs))
        with closing(stream):
            for position, event in stream:
                if isinstance(event, Progress):
                    on_progress(position, event)
                else:
                    yield position, event

    def results(
        self, task: Callable[[Context, Input], Result], context: Context, jobs: Sequence[Input]
    ) -> list[Result]:
        """In the order of the jobs."""
        finished = dict(self.map(task, context, jobs))
        return [finished[position] for position in range(len(jobs))]

    def _connect(self, cpus: int, gpus: int, store: Store) -> "RayRunner":
        from prep.tasks.executor import connect

        stack = self._connection = self.enter_context(ExitStack())
        check_signals = stack.enter_context(interrupts.deferred())
        callers_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        if not callers_ray and self._address:
            connect.join_cluster(stack, self._address)
        elif not callers_ray:
            connect.start_private_ray(stack, cpus, gpus)
            self._private = cpus, gpus
        from prep.tasks.executor.on_ray import RayRunner

        shared_output = store if callers_ray or self._address else None
        return stack.enter_context(RayRunner(self._max_workers, check_signals, shared_output))


def events(
    task: Task[Any, Any, Any], context: Any, jobs: Iterable[tuple[int, Any]]
) -> Generator[tuple[int, Any], None, None]:
    """Run jobs in this process. Yields each one's progress and then its result, by position."""
    writing: deque[tuple[int, Future[Any]]] = deque()

    def written(may_remain: int) -> Iterator[tuple[int, Any]]:
        while writing and (len(writing) > may_remain or writing[0][1].done()):
            position, future = writing.popleft()
            yield position, future.result()

    with ThreadPoolExecutor(1) as pool:
        try:
            for position, job in jobs:
                # Left to the garbage collector, a task could join its threads from inside a thread
                # that is just starting, which deadlocks.
                with closing(_events_of(task, context, job)) as stream:
                    for event in stream:
                        if isinstance(event, LastWrites):
                            writing.append((position, pool.submit(event.finish)))
                            yield from written(may_remain=1)
                        else:
                            yield from written(may_remain=isinstance(event, Progress))
                            yield position, event
        except (Exception, KeyboardInterrupt):
            yield from written(may_remain=0)  # That work is done, and worth keeping.
            raise
        yield from written(may_remain=0)


def _events_of(task: Task[Any, Any, Any], context: Any, job: Any) -> Generator[Any, None, None]:
    outcome = task(context, job)
    yield (yield from outcome) if isinstance(outcome, Generator) else outcome
