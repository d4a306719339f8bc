"""Datasets on the stand-in web server, and what was fetched from it."""

import contextlib
import fcntl
from collections import Counter

import numpy as np

from tests.support.by_hand import write_dataset
from tests.support.corpus import manifest_of
from tests.support.training import counting


def serve(hub, folder, name=None, **options):
    """Put a folder's files on the web server, and return the folder's URL."""
    name = name or folder.name
    for path, data in files_of(folder).items():
        hub.put(f"{name}/{path}", data, **options)
    return f"{hub.url}/web/{name}"


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def write_shards(folder, train=24, val=2, documents=60, seed=0):
    """Shards of about 3 kB of ids and 1 kB of index."""
    splits = (
        [counting(documents, [seed, split, shard]) for shard in range(count)]
        for split, count in enumerate((train, val))
    )
    return write_dataset(folder, *splits)


def bins(folder, split="train"):
    return [shard["bin"] for shard in manifest_of(folder)["splits"][split]["shards"]]


def downloads(hub, folder, split="train"):
    """For each shard's number, how often all of its ids were asked for."""
    whole = {
        (name, f"bytes=0-{(folder / name).stat().st_size - 1}"): number
        for number, name in enumerate(bins(folder, split))
    }
    asked = (("/".join(r.path.split("/")[-2:]), r.headers.get("Range")) for r in hub.requests)
    return Counter(whole[each] for each in asked if each in whole)


def cached_bytes(parent):
    """Counted under the cache's lock, while no file is evicted, grown or renamed."""
    total, folder = 0, parent / "shardmill-shards"
    with contextlib.suppress(FileNotFoundError), (folder / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for path in folder.glob("*.*"):
            with contextlib.suppress(FileNotFoundError):  # A download that failed.
                total += path.stat().st_size
    return total


def assert_same(one, other):
    assert one.keys() == other.keys()
    for name in one:
        np.testing.assert_array_equal(one[name], other[name], strict=False)
