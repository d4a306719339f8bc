"""Stopping work early: on Ctrl-C or SIGTERM, which become one exception, or at a deadline."""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.exit_code = 128 + number


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise `Interrupted` as soon as a signal comes."""

    def stop(number: int) -> None:
        raise Interrupted(number)

    with _handling(stop):
        yield


@contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Hold signals until the yielded function is called, or until the end.

    Ray turns an exception raised inside its calls into something else.
    """
    received: list[int] = []

    def check() -> None:
        if received:
            raise Interrupted(received[0])

    try:
        with _handling(received.append):
            yield check
    finally:
        check()  # Replaces any error from workers that got the same signal.


@contextmanager
def thread_pool(threads: int, name: str = "") -> Iterator[ThreadPoolExecutor]:
    """A pool that drops its waiting work at the end, so that a signal or an error stops it soon."""
    pool = ThreadPoolExecutor(threads, name)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def with_deadline(seconds: float, action: Callable[[], T]) -> T:
    """`action()`, or TimeoutError. Unlike a socket's timeout, it also covers a DNS lookup."""
    return in_background(action).result(seconds)


def in_background(action: Callable[[], T], name: str | None = None) -> Future[T]:
    """Start `action` in a daemon thread. Python would wait at exit for a pool's thread."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome


@contextmanager
def _handling(handler: Callable[[int], None]) -> Iterator[None]:
    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
    before = {n: signal.signal(n, lambda number, _: handler(number)) for n in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)
