"""When Ray starts, and that no result is lost when tasks overlap, fail or lose their worker."""

import os
import signal
import threading
from itertools import chain
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.core.errors import ShardmillError, TryLater
from prep.store import open_store
from prep.tasks.cache import Cache, CachedTasks, Job
from prep.tasks.executor import Executor, LastWrites, Progress, needs_ray, on_ray
from prep.tasks.executor.on_ray import take_jobs

MB = 1_000_000


def results(task, context, jobs):
    return Executor("inline", 1, None).map(task, context, jobs)


@pytest.mark.parametrize(
    ("kind", "has_cluster", "workers", "sizes", "slow", "expected"),
    [
        ("auto", False, 2, [250 * MB] * 2, False, True),
        ("auto", False, 64, [250 * MB, 249 * MB], False, False),
        ("auto", False, 2, [25 * MB] * 2, True, True),
        ("auto", False, 2, [25 * MB, 24 * MB], True, False),
        ("auto", False, 1, [900 * MB] * 2, True, False),
        ("auto", False, 2, [900 * MB], True, False),
        ("auto", True, 1, [1], False, True),
        ("ray", False, 1, [1], False, True),
        ("ray", True, 2, [], True, False),
        ("inline", True, 2, [900 * MB] * 2, True, False),
    ],
)
def test_ray_starts_where_the_docs_say(kind, has_cluster, workers, sizes, slow, expected):
    assert needs_ray(kind, has_cluster, workers, sizes, slow) == expected


def test_the_next_task_starts_while_one_waits_for_its_writes():
    def task(started, job):
        started[job].set()
        return LastWrites(lambda: job == 2 or started[job + 1].wait(60))

    started = [threading.Event() for _ in range(3)]
    assert list(results(task, started, range(3))) == [(0, True), (1, True), (2, True)]


@pytest.mark.parametrize("error", [TryLater("down"), KeyboardInterrupt()])
def test_a_task_that_fails_does_not_cost_the_one_before(error):
    def task(second_started, job):
        if job == "second":
            second_started.set()
            raise error
        return LastWrites(lambda: second_started.wait(60) and job)

    outcomes = results(task, threading.Event(), ["first", "second"])
    assert next(outcomes) == (0, "first")
    with pytest.raises(type(error)):
        next(outcomes)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_of_the_last_writes_is_raised_and_every_task_ends_its_own(failing):
    second_started, ended = threading.Event(), []

    def task(_, job):
        def finish():
            second_started.wait(60)
            ended.append(job)
            if job == failing:
                raise OSError("full")

        if job:
            second_started.set()
        return LastWrites(finish)

    with pytest.raises(OSError, match="full"):
        list(results(task, None, range(2)))
    assert ended == [0, 1]


@pytest.mark.slow
@given(count=st.integers(0, 500), limit=st.integers(1, 20))
def test_tasks_hold_every_job_once_and_keep_the_largest_apart(count, limit):
    waiting, tasks = list(range(count)), []
    while waiting:
        tasks.append(take_jobs(waiting, limit))
    assert sorted(chain.from_iterable(tasks)) == list(range(count))
    assert [task[0] for task in tasks[:limit]] == list(range(min(limit, count)))
    assert all(len(task) == 1 for task in tasks[-limit:])


def test_tasks_shrink_as_soon_as_the_cluster_grows():
    waiting = list(range(240))
    assert len(take_jobs(waiting, 2)) == 8
    assert [len(take_jobs(waiting, 200)) for _ in range(232)] == [1] * 232


@pytest.mark.slow
def test_a_lost_worker_repeats_only_the_unfinished_jobs_of_its_task(tmp_path):
    def task(folder, job):
        with (folder / str(job)).open("a") as starts:
            starts.write("x")
            starts.flush()
            if job == "always" or (job == 2 and starts.tell() == 1):
                os.kill(os.getpid(), signal.SIGKILL)
        return LastWrites(lambda: job)

    with Executor("ray", 1, None) as executor:
        executor.expect([1], open_store(str(tmp_path)))
        assert sorted(executor.map(task, tmp_path, range(12))) == [(n, n) for n in range(12)]
        assert [(tmp_path / str(n)).read_text() for n in range(2, 12)] == ["xx"] + ["x"] * 9
        with pytest.raises(ShardmillError, match="lost 4 times"):
            list(executor.map(task, tmp_path, ["before", "always", *range(12)]))


@pytest.mark.slow
def test_a_task_whose_worker_fails_to_start_is_sent_again(tmp_path, monkeypatch):
    broken, causes = tmp_path / "broken", []
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        f"if 'ray_internals.py' in str(sys.orig_argv) and os.path.exists('{broken}'):\n"
        "    os._exit(1)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("RAY_worker_register_timeout_seconds", "8")
    monkeypatch.setenv("RAY_pop_worker_max_retries", "0")

    def task(_, job):
        if job == "crash":  # So that Ray has to start another worker.
            broken.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return job

    def mend(_, cause):
        causes.append(cause)
        if cause == "RaySystemError":
            broken.unlink(missing_ok=True)

    with Executor("ray", 1, None) as executor:
        executor.expect([1], open_store(str(tmp_path)))
        with monkeypatch.context() as patch, pytest.raises(ShardmillError):
            patch.setattr(on_ray, "_ATTEMPTS", 1)
            list(executor.map(task, None, ["crash"]))
        monkeypatch.setattr(on_ray.log, "warning", mend)
        assert list(executor.map(task, None, ["a"])) == [(0, "a")]
    assert causes[0] == "RaySystemError"


@pytest.mark.slow
def test_jobs_that_were_left_running_give_nothing_to_the_next_caller(tmp_path):
    """A build leaves its tasks like this when a file changes, and then plans afresh."""
    with Executor("ray", 2, None) as executor:
        executor.expect([1, 1], open_store(str(tmp_path)))
        next(executor.map(lambda _, job: job, None, "abcd"))
        assert sorted(executor.map(lambda _, job: job, None, "WXYZ")) == list(enumerate("WXYZ"))


@pytest.mark.slow
def test_a_task_that_reports_its_failure_is_not_cancelled_as_it_ends(tmp_path, monkeypatch):
    """Ray 2.56 aborts the driver now and then when a cancel meets the end of its task."""

    def task(_, job):
        if job == "fails":
            raise ShardmillError("bad input")
        threading.Event().wait()

    with Executor("ray", 2, None) as executor:
        executor.expect([1, 1], open_store(str(tmp_path)))
        cancel = Mock(wraps=on_ray.ray.cancel)
        monkeypatch.setattr(on_ray.ray, "cancel", cancel)
        with pytest.raises(ShardmillError, match="bad input"):
            executor.results(task, None, ["never ends", "fails"])
    assert cancel.call_count == 1


@pytest.mark.parametrize("failing", ["the driver", "the last writes"])
def test_a_task_that_a_failure_cuts_short_is_closed_at_once(tmp_path, failing):
    """Left to the garbage collector, it may join its threads inside a new one, and deadlock."""
    closed, second_started = [], threading.Event()

    def finish():
        second_started.wait(60)
        if failing == "the last writes":
            raise OSError

    def task(_, job):
        try:
            while job.input == "second":
                second_started.set()
                yield Progress(1, 1)
            return LastWrites(finish)
        finally:
            closed.append(job.input)

    cache = Cache(open_store(str(tmp_path)))
    cache.commit = Mock(side_effect=OSError)
    with pytest.raises(OSError) as caught:
        tasks = CachedTasks(cache, Executor("inline", 1, None), None)
        tasks.run(task, None, [Job("first", "1", 2), Job("second", "2", 1)])
    assert caught.traceback  # It keeps the frames alive, as a caller's log would.
    assert closed == ["first", "second"]


@pytest.mark.parametrize(("workers", "expected"), [(1, []), (2, [10]), (4, [30, 20, 10])])
def test_the_jobs_that_may_outlast_another_worker_are_told_so(tmp_path, workers, expected):
    told = []

    def task(_, job):
        told.extend([job.work] * job.among_last)

    executor = Executor("inline", workers, None)
    tasks = CachedTasks(Cache(open_store(str(tmp_path))), executor, None)
    tasks.run(task, None, [Job(None, None, work) for work in (20, 50, 10, 40, 30)])
    assert told == expected
