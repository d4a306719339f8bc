"""What a task is, and running one in this process."""

from collections.abc import Callable, Generator, Iterator, Sequence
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


# A task returns its result. A long one is a generator that yields its progress on the way.
Task: TypeAlias = Callable[[_Context, _Job], Generator[Progress, None, _Result] | _Result]
OnProgress = Callable[[int, Progress], None]
Runner = Callable[[Task[Any, Any, Any], Any, Sequence[Any], OnProgress], Iterator[tuple[int, Any]]]


def events(task: Task[Any, Any, Any], context: Any, job: Any) -> Iterator[Any]:
    """A task's progress, and then its result."""
    outcome = task(context, job)
    yield (yield from outcome) if isinstance(outcome, Generator) else outcome


def run_inline(
    task: Task[Any, Any, Any], context: Any, jobs: Sequence[Any], on_progress: OnProgress
) -> Iterator[tuple[int, Any]]:
    for position, job in enumerate(jobs):
        for event in events(task, context, job):
            if isinstance(event, Progress):
                on_progress(position, event)
            else:
                yield position, event
