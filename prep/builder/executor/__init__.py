"""Where tasks run. Tasks know nothing of it, and only this package imports Ray."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Literal, TypeVar

from prep.builder.executor.inline import OnProgress, Runner, Task, run_inline
from prep.cpus import usable_cpus
from prep.errors import UsageError
from prep.sources import SourceFile
from prep.storage import Storage

ExecutorKind = Literal["auto", "ray", "inline"]
Context = TypeVar("Context")
Job = TypeVar("Job")
Result = TypeVar("Result")

# About the text that one process tokenizes while Ray starts.
_WORTH_RAY = 250_000_000


class Executor(ExitStack):
    """Runs tasks in this process until some work calls for Ray, and on Ray from then on."""

    def __init__(self, kind: ExecutorKind, workers: int | None, address: str | None) -> None:
        super().__init__()
        if kind not in ("auto", "ray", "inline"):
            raise UsageError(f"The executor is auto, ray or inline, not {kind!r}.")
        if kind == "inline" and address:
            raise UsageError("--address joins a Ray cluster; it cannot go with --executor inline.")
        if workers is not None and workers < 1:
            raise UsageError("The number of workers must be 1 or more.")
        address = address or os.environ.get("RAY_ADDRESS") or None
        self._address = None if address == "local" else address
        self._kind, self._most = kind, workers
        self._run: Runner = run_inline
        self.workers = workers or usable_cpus()
        self.name = "inline"

    def expect(self, work: list[int], storage: Storage, inputs: Sequence[SourceFile] = ()) -> None:
        """Start Ray if these tasks, each measured as bytes of text to tokenize, call for it."""
        if self.name == "ray" or self._kind == "inline" or not work:
            return
        repaid = min(len(work), self.workers) > 1 and sum(work) >= _WORTH_RAY
        if self._address or self._kind == "ray" or repaid:
            from prep.builder.executor.connect import connect

            cpus = self._most or min(self.workers, len(work))
            runner = self.enter_context(connect(self._address, cpus, self._most, storage, inputs))
            self._run, self.name = runner, "ray"
            if self._address:
                self.workers = runner.workers

    def threads(self, share: float) -> int:
        """The threads for a task that is this share of all the work."""
        if self.name == "inline":
            return self.workers
        return 1 if self._address else max(1, round(share * self.workers))

    def map(
        self,
        task: Task[Context, Job, Result],
        context: Context,
        jobs: Sequence[Job],
        on_progress: OnProgress = lambda *_: None,
    ) -> Iterator[tuple[int, Result]]:
        """Each job's position and result, as they finish."""
        results: Iterator[tuple[int, Any]] = self._run(task, context, jobs, on_progress)
        return results
