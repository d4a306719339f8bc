import errno
import fcntl
import os

import pytest

from prep.core.files import lock_file, write_atomically


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    path = tmp_path / "new" / "file"
    write_atomically(path, b"old")

    def failing(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", failing)
    with pytest.raises(OSError, match="Input/output"):
        write_atomically(path, b"new")
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_readers_share_a_lock_and_a_writer_has_it_alone(tmp_path):
    path = tmp_path / "lock"
    with lock_file(path) as file:
        assert file.writable()  # Or NFS refuses the lock.
        with pytest.raises(BlockingIOError):
            lock_file(path, shared=True, best_effort=True)
    readers = lock_file(path, shared=True), lock_file(path, shared=True)
    with readers[0], readers[1], pytest.raises(BlockingIOError):
        lock_file(path)
    lock_file(path).close()


def test_a_file_deleted_by_its_last_holder_is_not_locked(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: (tmp_path / "lock").unlink())
    with pytest.raises(FileNotFoundError):
        lock_file(tmp_path / "lock", wait=True)


def test_a_file_system_without_locks_is_an_error_unless_best_effort(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    lock_file(tmp_path / "lock", best_effort=True).close()
    with pytest.raises(OSError, match="No locks"):
        lock_file(tmp_path / "lock")
