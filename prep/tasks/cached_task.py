"""The one way in which work gets done: look its key up, run it if it is missing, commit it."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from prep.dataset.index import ShardFormat
from prep.sources import SourceFile
from prep.tasks.cache import Cache, TaskResult
from prep.tasks.executor import Executor
from prep.tasks.executor.inline import Progress, Task

Input = TypeVar("Input")


@dataclass(slots=True)
class Job(Generic[Input]):
    """One call of a task."""

    input: Input
    key: str | None  # None if only the task can tell, as for a file that was never hashed.
    work: float  # As long as it takes to tokenize this many bytes.
    threads: int = 1
    among_last: bool = False  # Other workers may run out of jobs, and leave their cores idle.
    product: TaskResult | None = None
    digests: dict[str, str] = field(default_factory=dict)  # To commit along with the product.

    def result(self) -> TaskResult:
        assert self.product, "the job has not run"
        return self.product


@dataclass(frozen=True)
class CachedTasks:
    cache: Cache
    executor: Executor
    shard_format: ShardFormat

    def missing(self, jobs: Sequence[Job[Input]]) -> list[Job[Input]]:
        """Give each job the product that the cache has for it, and return those with none."""
        for job in jobs:
            job.product = self.cache.find(job.key, self.shard_format) if job.key else None
        return [job for job in jobs if job.product is None]

    def run(
        self,
        task: Task[Any, Job[Input], Any],
        context: object,
        jobs: Sequence[Job[Input]],
        accept: Callable[[Job[Input], Any], TaskResult | None] = lambda _, product: product,
        on_progress: Callable[[Job[Input], Progress], None] = lambda *_: None,
        sources: Sequence[SourceFile] = (),
    ) -> None:
        """Give every job its product, from the cache or else from `task(context, job)`.

        `accept` turns the task's result into the product, and sets a key that is still unknown.
        Where it returns None, the job stays without a product.
        """
        # The largest go first, so that no worker is left alone with one at the end.
        missing = sorted(self.missing(jobs), key=lambda job: -job.work)
        self.executor.expect([int(job.work) for job in missing], self.cache.store, sources)
        total = max(1, sum(job.work for job in missing))
        for number, job in enumerate(missing, 1):
            job.threads = self.executor.threads(job.work / total)
            job.among_last = len(missing) - number < self.executor.workers - 1
        results = self.executor.map(
            task, context, missing, lambda n, now: on_progress(missing[n], now)
        )
        with closing(results):
            for position, result in results:
                job = missing[position]
                job.product = accept(job, result)
                if job.key and job.product:
                    self.cache.commit(job.key, job.product, job.digests)
