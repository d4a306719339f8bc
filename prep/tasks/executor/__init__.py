"""Where tasks run. Tasks know nothing of it, and only this package imports Ray."""

import os
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING, Literal, TypeVar

from prep.core import interrupts
from prep.core.cpus import usable_cpus
from prep.core.errors import UsageError
from prep.sources import SourceFile
from prep.store import Store
from prep.tasks.executor.inline import OnProgress, Task, run_inline

if TYPE_CHECKING:
    from prep.tasks.executor.on_ray import RayRunner

ExecutorKind = Literal["auto", "ray", "inline"]
Context = TypeVar("Context")
Job = TypeVar("Job")
Result = TypeVar("Result")

# About the text that one process tokenizes while Ray starts.
_WORTH_RAY = 250_000_000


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
        self._ray: RayRunner | None = None
        self.workers = workers or usable_cpus()

    @property
    def name(self) -> str:
        return "ray" if self._ray else "inline"

    def for_one_dataset(self) -> AbstractContextManager[object]:
        """Stops Ray at its end, unless a mix has more sources to build."""
        return nullcontext() if self._mix else self

    def expect(self, work: list[int], store: Store, inputs: Sequence[SourceFile] = ()) -> None:
        """Start Ray if these tasks, each measured as bytes of text to tokenize, call for it."""
        worth_it = min(len(work), self.workers) > 1 and sum(work) >= _WORTH_RAY
        wanted = self._kind == "ray" or (self._kind == "auto" and (self._address or worth_it))
        if work and wanted and not self._ray:
            # A later source may have more tasks than this one.
            cpus = self.workers if self._mix else min(self.workers, len(work))
            self._ray = self._connect(self._max_workers or cpus, self._mix or store)
        if self._ray:
            self._ray.inputs = inputs
            if self._address:
                self.workers = self._max_workers or max(1, self._ray.cpus())

    def threads(self, share: float) -> int:
        """The threads for a task that is this share of all the work."""
        if not self._ray:
            return self.workers
        return 1 if self._address else max(1, round(share * self.workers))

    def map(
        self,
        task: Task[Context, Job, Result],
        context: Context,
        jobs: Sequence[Job],
        on_progress: OnProgress = lambda *_: None,
    ) -> Generator[tuple[int, Result], None, None]:
        """Each job's position and result, as they finish."""
        return (self._ray or run_inline)(task, context, jobs, on_progress)

    def results(
        self, task: Callable[[Context, Job], Result], context: Context, jobs: Sequence[Job]
    ) -> list[Result]:
        """In the order of the jobs."""
        finished = dict(self.map(task, context, jobs))
        return [finished[position] for position in range(len(jobs))]

    def _connect(self, cpus: int, store: Store) -> "RayRunner":
        from prep.tasks.executor import connect

        check_signals = self.enter_context(interrupts.deferred())
        callers_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        if not callers_ray and self._address:
            connect.join_cluster(self, self._address)
        elif not callers_ray:
            connect.start_private_ray(self, cpus)
        from prep.tasks.executor.on_ray import RayRunner

        shared_output = store if callers_ray or self._address else None
        return self.enter_context(RayRunner(self._max_workers, check_signals, shared_output))
