"""One Ray actor for each GPU, for as long as there are jobs.

Plain tasks would not do. Ray gives each to any idle worker, with any free GPU, so a worker's loaded
model would end up on a GPU that is now another's.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import ray


@ray.remote(num_cpus=0, num_gpus=1)
class _GpuWorker:
    def answer(self) -> None:
        pass

    def run(self, function: Callable[..., Iterator[Any]], *arguments: Any) -> Iterator[Any]:
        yield from function(*arguments)


class GpuWorkers:
    def __init__(self) -> None:
        self._busy: dict[Any, Any] = {}  # By the stream of its results.
        self._idle: list[Any] = []
        self._answers: list[Any] = []

    def submit(self, function: Callable[..., Iterator[Any]], *arguments: Any) -> Any:
        if not self._idle:
            self._idle.append(_GpuWorker.remote())  # type: ignore[attr-defined]
            self._answers.append(self._idle[0].answer.remote())
        actor = self._idle.pop()
        stream = actor.run.remote(function, *arguments)
        self._busy[stream] = actor
        return stream

    def has_started(self) -> bool:
        """Whether any has been given its GPU."""
        return bool(self._answers and ray.wait(self._answers, timeout=0)[0])

    def finished(self, stream: Any, is_lost: bool = False) -> None:
        if actor := self._busy.pop(stream, None):
            if is_lost:
                _stop(actor)
            else:
                self._idle.append(actor)

    def stop_idle(self) -> None:
        """On a shared cluster, another of our actors may be waiting for that very GPU."""
        while self._idle:
            _stop(self._idle.pop())

    def stop(self) -> list[Any]:
        """Returns the streams that this has ended."""
        streams = list(self._busy)
        for stream in streams:
            self.finished(stream)
        self.stop_idle()
        self._answers.clear()
        return streams


def _stop(actor: Any) -> None:
    with contextlib.suppress(ray.exceptions.RayError):
        ray.kill(actor)
