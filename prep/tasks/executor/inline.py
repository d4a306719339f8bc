"""What a task is, and running one in this process."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

_Context = TypeVar("_Context")
_Job = TypeVar("_Job")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Progress:
    """How far one task has come."""

    source_bytes: int
    tokens: int
    only_writes_left: bool = False  # The next task may start. No more progress follows.


# A task returns its result. A long one is a generator that yields its progress on the way.
Task: TypeAlias = Callable[[_Context, _Job], Generator[Progress, None, _Result] | _Result]
OnProgress = Callable[[int, Progress], None]


def events(
    task: Task[Any, Any, Any], context: Any, jobs: Iterable[tuple[int, Any]]
) -> Generator[tuple[int, Any], None, None]:
    """Each job's progress and then its result, with the job's position.

    A task's last writes finish in a thread, while the next task starts its work.
    """
    writing: dict[int, Future[Any]] = {}  # At most one.
    stream: Generator[Any, None, None] | None = None  # The task at work.

    def results(wait: bool) -> Iterator[tuple[int, Any]]:
        for position in [n for n, future in writing.items() if wait or future.done()]:
            yield position, writing.pop(position).result()

    with ThreadPoolExecutor(1) as pool:
        try:
            for position, job in jobs:
                for event in (stream := _events_of(task, context, job)):
                    ending = isinstance(event, Progress) and event.only_writes_left
                    yield from results(wait=ending or not isinstance(event, Progress))
                    yield position, event
                    if ending:
                        writing[position] = pool.submit(next, stream)
                        stream = None
                        break
        except (Exception, KeyboardInterrupt):
            yield from results(wait=True)  # That work is done, and worth keeping.
            raise
        finally:
            # Left to the garbage collector, a task could join its threads from inside a thread
            # that is just starting, which deadlocks.
            if stream:
                stream.close()
        yield from results(wait=True)


def _events_of(task: Task[Any, Any, Any], context: Any, job: Any) -> Generator[Any, None, None]:
    outcome = task(context, job)
    yield (yield from outcome) if isinstance(outcome, Generator) else outcome


def run_inline(
    task: Task[Any, Any, Any], context: Any, jobs: Sequence[Any], on_progress: OnProgress
) -> Generator[tuple[int, Any], None, None]:
    with closing(events(task, context, enumerate(jobs))) as stream:
        for position, event in stream:
            if isinstance(event, Progress):
                on_progress(position, event)
            else:
                yield position, event
