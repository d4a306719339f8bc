import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import pytest

from prep.builder.unit_task import Threads


def test_results_keep_their_order_when_a_later_batch_finishes_first():
    second_done = threading.Event()

    def work(n):
        assert n or second_done.wait(60)
        second_done.set()
        return n * n

    with closing(Threads()) as threads:
        assert list(threads.map(work, iter(range(6)), 2)) == [0, 1, 4, 9, 16, 25]


@pytest.mark.parametrize("failing", ["reading", "working"])
def test_an_error_comes_after_every_earlier_result(failing):
    def check(stage, n):
        if stage == failing and n == 3:
            raise ValueError(stage)
        return n

    seen = []
    with closing(Threads()) as threads, pytest.raises(ValueError, match=failing):
        batches = (check("reading", n) for n in range(10))
        seen.extend(threads.map(lambda n: check("working", n), batches, 2))
    assert seen == [0, 1, 2]


def test_it_reads_only_a_little_ahead_and_leaves_no_thread_when_closed_early():
    before, endless = set(threading.enumerate()), count()
    with closing(Threads()) as threads:
        results = threads.map(str, threads.map(abs, endless, 4), 2)
        assert next(results) == "0"
    assert set(threading.enumerate()) <= before
    assert next(endless) <= 1 + (2 + 1) + (4 + 1)


def test_closing_waits_for_the_batch_being_read_and_starts_no_other(monkeypatch):
    """Reading includes a user's function, which may take many seconds for each batch."""
    reading, joining, started = threading.Event(), threading.Event(), []
    shutdown = ThreadPoolExecutor.shutdown

    def noting(pool, wait=True, **options):
        if wait:
            joining.set()
        shutdown(pool, wait, **options)

    def batches():
        for n in count():
            started.append(n)
            if n == 1:
                reading.set()
                joining.wait(60)
            yield n

    monkeypatch.setattr(ThreadPoolExecutor, "shutdown", noting)
    with closing(Threads()) as threads:
        assert next(threads.map(str, batches(), 2)) == "0"
        assert reading.wait(60)
    assert started == [0, 1]
