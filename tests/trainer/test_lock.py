"""One job in a run's folder, on a disk, on NFS, and on a file system that has no locks."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from tests.support.training import attempt, train
from trainer.run import lock


def nfs_flock(file, operation, plain=fcntl.flock):
    """As flock(2) describes NFS: an exclusive lock needs a file that is open for writing."""
    if operation & fcntl.LOCK_EX and fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))
    plain(file, operation)


def no_flock(file, operation):
    raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))


@pytest.fixture(autouse=True)
def quick_renewals(monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.02)


@pytest.mark.parametrize("flock", [fcntl.flock, nfs_flock, no_flock], ids=["disk", "nfs", "none"])
def test_two_jobs_cannot_share_a_folder(flags, tmp_path, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    with lock.write_lock(tmp_path):
        for _ in range(2):  # A job that was refused must leave the lock in place.
            done = attempt(*flags, "--out", tmp_path)
            assert done.returncode == 75 and "Another job" in done.stderr
    train(*flags, "--out", tmp_path, "--stop-at", 1)
    assert not list(tmp_path.glob(".l*"))


def test_a_dead_jobs_lease_expires(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_flock)
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 0.1)
    (tmp_path / ".lease").write_text("another-machine 1 0\n")
    assert "Waiting" in train(*flags, "--out", tmp_path, "--stop-at", 1).stderr


@pytest.mark.slow
def test_a_job_that_has_lost_its_lease_ends_at_once(tmp_path):
    script = """
import pathlib, sys, time
from trainer.run import lock
lock.RENEW_SECONDS, path = 0.02, pathlib.Path(sys.argv[1])
with lock._lease(path):
    path.write_text("theirs")
    time.sleep(60)
"""
    command = [sys.executable, "-c", script, tmp_path / ".lease"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 75 and "taken over" in done.stderr
    assert (tmp_path / ".lease").read_text() == "theirs"
