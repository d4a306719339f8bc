import multiprocessing
import os
import signal
import time

import pytest

from prep import DataError, UsageError
from prep.dataset.mapping import map_file
from prep.store.cache import Cache, NoRoom, gigabytes
from tests.support.faults import small_disk

KB = 1e-6  # In gigabytes.
A, B, C, D = (letter * 32 for letter in "abcd")


def add(cache, key, size=1000):
    return cache.add(key, size, lambda file: file.write(key[0].encode() * size))


def keys(cache):
    return sorted(path.name[0] for path in cache.folder.glob("*.shard"))


def test_the_file_that_was_used_longest_ago_makes_room(tmp_path):
    cache = Cache.open(tmp_path, 3.5 * KB)
    for age, key in enumerate((A, B, C)):
        add(cache, key).close()
        os.utime(cache.path(key), (age, age))
    cache.get(A, 1000).close()
    add(cache, D).close()
    assert keys(cache) == ["a", "c", "d"]


def test_a_mapped_file_is_not_evicted_until_its_map_is_gone(tmp_path):
    cache = Cache.open(tmp_path, 1.5 * KB)
    with add(cache, A) as file:
        view = map_file(file)[10:20]
    with pytest.raises(NoRoom, match="Raise --cache-gb"):
        add(cache, B)
    assert view.tobytes() == b"a" * 10
    assert not list(cache.folder.glob("*.part"))
    del view
    add(cache, B).close()
    assert keys(cache) == ["b"]


def test_files_that_the_cache_did_not_fetch_are_never_evicted(tmp_path):
    cache = Cache.open(tmp_path, 1 * KB)
    theirs = [tmp_path / f"{A}.shard", cache.folder / "notes.shard", cache.folder / f"{A}.bin"]
    for path in theirs:
        path.write_bytes(bytes(5000))
    (link := cache.folder / f"{D}.shard").symlink_to(theirs[0])
    add(cache, B).close()
    add(cache, C).close()
    cache.clear()
    assert [path.stat().st_size for path in (*theirs, link)] == [5000] * 4


def test_a_failed_download_leaves_nothing(tmp_path):
    def fill(file):
        file.write(b"half")
        raise DataError("dropped")

    cache = Cache.open(tmp_path, 1)
    with pytest.raises(DataError, match="dropped"):
        cache.add(A, 8, fill)
    assert [path.name for path in cache.folder.iterdir()] == ["lock"]


def test_a_file_that_was_cut_short_counts_as_missing(tmp_path):
    cache = Cache.open(tmp_path, 1)
    add(cache, A).close()
    os.truncate(cache.path(A), 999)
    assert cache.get(A, 1000) is None
    with add(cache, A) as file:
        assert map_file(file).tobytes() == b"a" * 1000


def hold_one_and_download_another(parent, started):
    cache = Cache.open(parent, 2 * KB)
    with add(cache, A):
        cache.add(B, 1000, lambda file: (started.set(), time.sleep(600)))


@pytest.mark.slow
def test_a_killed_process_leaves_no_claim_on_any_file(tmp_path):
    context = multiprocessing.get_context("spawn")
    started = context.Event()
    other = context.Process(target=hold_one_and_download_another, args=(tmp_path, started))
    other.start()
    try:
        assert started.wait(120)
        cache = Cache.open(tmp_path, 2 * KB)
        assert add(cache, B) is None  # It is not fetched twice.
        with pytest.raises(NoRoom):
            add(cache, C)
    finally:
        os.kill(other.pid, signal.SIGKILL)
        other.join()
    with add(cache, C), add(cache, D):
        assert keys(cache) == ["c", "d"]
    assert not list(cache.folder.glob("*.part"))


@pytest.mark.slow
def test_unused_files_give_way_on_a_full_disk_and_then_it_is_reported(tmp_path):
    with small_disk(tmp_path / "disk") as (disk, remount):
        remount("size=256k")
        cache = Cache.open(disk, 1)
        add(cache, A, 100_000).close()
        with add(cache, B, 100_000), add(cache, C, 100_000):
            assert keys(cache) == ["b", "c"]
            with pytest.raises(DataError, match=r"is full. Free some space"):
                add(cache, D, 100_000)
        with pytest.raises(UsageError, match=r"needs a cache of 0.0003 GB, and the disk"):
            cache.require(300_000, "This")


@pytest.mark.parametrize("size", [1, 999, 1001, 3_999_999_999, 4 * 10**9, 123_456_789_012])
def test_the_size_that_is_advised_is_enough_and_not_much_more(size):
    assert size <= round(float(gigabytes(size)) * 10**9) <= size * 1.1


@pytest.mark.parametrize("gb", [0, -1, float("nan"), float("inf"), "10"])
def test_a_limit_must_be_a_number_above_zero(tmp_path, gb):
    with pytest.raises(UsageError, match="a number above 0"):
        Cache.open(tmp_path, gb)


def test_a_cache_that_cannot_be_made_names_the_flag(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match=r"Cannot use .*file.* --cache-dir"):
        Cache.open(tmp_path / "file", 1)
