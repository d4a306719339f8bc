"""Real processes, signals and disks. After each fault, `update.rerun()` checks the promises."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.commands import run_prep, spawn_prep
from tests.support.corpus import published, write_jsonl
from tests.support.faults import alive, small_disk, wait_for

pytestmark = pytest.mark.slow

ON_RAY = ("--executor", "ray", "--workers", 2)

_DIE_AT = """
import itertools, os, sys
from prep.cli import main
steps, last = itertools.count(), int(sys.argv[1])
def watch(event, args):
    if event in ("os.rename", "os.remove") and next(steps) == last:
        os.kill(os.getpid(), 9)
sys.addaudithook(watch)
code = main(sys.argv[2:])
print(next(steps))
sys.exit(code)
"""


@pytest.fixture
def short_tmp():
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as folder:
        Path(folder).rename(short := Path(folder[:-2]))
        yield short
        short.rename(folder)


def units_finished(update):
    """Each finished unit adds a file to the cache, beside the one from the first build."""
    return len(list(update.out.glob("cache/*.cache"))) - 1


def test_kill_9_between_any_two_writes(update, tmp_path):
    before = shutil.copytree(update.out, tmp_path / "before")
    command = ["build", *map(str, update.args), *update.trap.args, "--keep", "1", "--quiet"]

    def die_at(step):
        shutil.rmtree(update.out)
        shutil.copytree(before, update.out)
        script = [sys.executable, "-c", _DIE_AT, str(step)]
        return subprocess.run([*script, *command], stdout=subprocess.PIPE)

    steps = int(die_at(-1).stdout)
    redone, outcomes = [], set()
    # Publishing and gc come last, and get a closer look.
    for step in [*range(0, steps - 12, 7), *range(steps - 12, steps + 1)]:
        outcomes.add((die_at(step).returncode, published(update.out) == update.new))
        redone.append(update.rerun())
        assert not list(update.out.glob("tmp/*"))
    assert outcomes == {(-9, False), (-9, True), (0, True)}
    assert redone == sorted(redone, reverse=True)
    assert len(set(redone)) > 5, "finished units are kept"


def test_kill_9_of_a_ray_driver_and_a_rerun_at_once(update, short_tmp):
    env = os.environ | {"TMPDIR": str(short_tmp)}
    with update.trap.holding(*update.args, *ON_RAY, env=env) as (driver, _):
        wait_for(lambda: units_finished(update) == update.units - 3)
        family = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
        driver.wait()
        update.trap.release()  # The orphaned task writes on, beside the rerun.
        assert update.rerun() == 1
    wait_for(lambda: not alive(family))
    assert published(update.out) == update.new

    assert list(short_tmp.iterdir()), "the killed build could not tidy up"
    other = ("--out", update.out.with_name("other"), "--tokenizer", "bytes", *ON_RAY)
    assert spawn_prep("build", update.source, *other, env=env).returncode == 0
    assert not list(short_tmp.iterdir()), "so the next one does"


def test_a_killed_worker_costs_only_its_task(update):
    with update.trap.holding(*update.args, *ON_RAY) as (driver, worker):
        worker.kill()
        update.trap.release()
        _, errors = driver.communicate()
    assert (driver.returncode, "A worker was lost" in errors) == (0, True)
    assert update.rerun() == 0


@pytest.mark.parametrize(
    ("number", "executor"),
    [(signal.SIGTERM, "ray"), (signal.SIGINT, "ray"), (signal.SIGTERM, "inline")],
)
def test_a_signal_stops_the_build_and_leaves_nothing_behind(update, short_tmp, number, executor):
    options = {"env": os.environ | {"TMPDIR": str(short_tmp)}, "start_new_session": True}
    with update.trap.holding(*update.args, "--executor", executor, **options) as (driver, _):
        wait_for(lambda: units_finished(update) == update.units - 3)
        family = psutil.Process(driver.pid).children(recursive=True)
        os.killpg(driver.pid, number)  # As a terminal does, and `timeout`.
        if executor == "inline":
            update.trap.release()  # A thread cannot be stopped from outside.
        _, errors = driver.communicate()
        assert not alive(family)
    assert driver.returncode == 128 + number
    assert [line for line in errors.splitlines() if not re.search(r"\d ?[kM]B", line)] == [
        f"error: Stopped by {number.name}."
    ]
    assert not list(short_tmp.iterdir())
    assert published(update.out) == update.old
    assert update.rerun() == 1


def test_a_second_build_is_told_to_try_later(update):
    with update.trap.holding(*update.args) as (first, _):
        assert run_prep("build", *update.args).returncode == 75
        assert run_prep("gc", update.out, "--keep", 1).returncode == 75
        update.trap.release()
        first.communicate()
    assert first.returncode == 0
    assert update.rerun() == 0


@pytest.mark.parametrize("executor", ["inline", "ray"])
def test_a_full_disk(tmp_path, update_at, executor):
    with small_disk(tmp_path / "disk") as (disk, remount):
        update = update_at(disk / "out")
        remount(f"size={shutil.disk_usage(disk).used + 120_000}")
        done = spawn_prep("build", *update.args, *update.trap.args, "--executor", executor)
        assert (done.returncode, "Traceback" in done.stderr) == (1, False)
        assert "No space left on device. Free some space" in done.stderr
        assert published(update.out) == update.old
        remount("size=64m")
        assert 0 < update.rerun() < update.units - 2


def test_a_read_only_output(tmp_path, update_at):
    with small_disk(tmp_path / "disk") as (disk, remount):
        update = update_at(disk / "out")
        remount("ro")
        done = spawn_prep("build", *update.args)
        assert (done.returncode, "Traceback" in done.stderr) == (1, False)
        assert "Read-only file system" in done.stderr
        assert run_prep("verify", update.out).returncode == 0
        remount("rw")
        assert update.rerun() == update.units - 2


@pytest.mark.parametrize(("count", "words"), [(300, 1000), (70_000, 0)], ids=[".bin", ".docs"])
def test_a_write_error_that_the_disk_reports_early_is_not_forgotten(
    tmp_path, monkeypatch, count, words
):
    """Linux reports a failed write to one fsync, so the one that ends the shard would pass."""
    fsync, errors = os.fsync, [OSError(errno.EIO, "Input/output error")]

    def failing_once(descriptor):
        if os.fstat(descriptor).st_size > 2**20 and errors:
            raise errors.pop()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing_once)
    source = write_jsonl(tmp_path / "in.jsonl", [f"{n} {'word ' * words}" for n in range(count)])
    done = run_prep("build", source, "--out", tmp_path / "out", "--tokenizer", "bytes")
    assert (done.returncode, "Input/output error" in done.stderr) == (1, True)
    assert not (tmp_path / "out/manifest.json").exists()
