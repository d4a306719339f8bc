"""A Ray worker's side: the checks of its node, which return any problem, and its jobs."""

import functools
import hashlib
import logging
import logging.handlers
import pickle
import queue
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import prep
from prep.core.errors import ShardmillError
from prep.sources import open_file
from prep.store import open_store
from prep.tasks.executor.inline import Progress, events
from prep.versions.runlog import library_versions

_PROGRESS_SECONDS = 1


def run(pickled_task: bytes, pickled_jobs: bytes) -> Iterator[tuple[int | None, Any]]:
    """The jobs' log records, progress and results, each with its job's position."""
    task, context = pickle.loads(pickled_task)
    due = time.monotonic() + _PROGRESS_SECONDS
    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    logging.getLogger("prep").handlers = [logging.handlers.QueueHandler(records)]
    try:
        for position, event in events(task, context, pickle.loads(pickled_jobs)):
            while not records.empty():
                yield position, records.get()
            if not isinstance(event, Progress) or time.monotonic() >= due:
                due = time.monotonic() + _PROGRESS_SECONDS
                yield position, event
    except (ShardmillError, OSError) as error:
        yield None, error  # Raising would wrap its message in a traceback.


@functools.cache
def installed_versions() -> dict[str, str]:
    """The versions that decide a shard's bytes."""
    code = hashlib.sha256()
    for file in sorted(Path(prep.__file__).parent.rglob("*.py")):
        code.update(file.read_bytes())
    versions = library_versions()
    return versions | {"shardmill": f"{versions['shardmill']} (code {code.hexdigest()[:8]})"}


def check_versions(on_driver: dict[str, str]) -> str | None:
    for name, version in installed_versions().items():
        if version != on_driver.get(name):
            return (
                f"runs {name} {version}, and this machine {on_driver.get(name)}. "
                "Install the same version on every node."
            )
    return None


@functools.lru_cache(maxsize=1)
def check_access(pickled_paths: bytes) -> str | None:
    output, test_file, inputs = pickle.loads(pickled_paths)
    try:
        store = open_store(output)
        if store.read(test_file) is None:
            return f"cannot see the output {output}. Use a shared disk, or --out s3://..."
        store.put(own_file := f"tmp/{uuid.uuid4().hex}.part", b"")
        store.delete([own_file])
    except (OSError, ShardmillError) as error:
        return f"cannot write to the output {output}: {error}"
    for file in inputs:
        try:
            with open_file(file) as stream:
                stream.read(1)
        except (OSError, ShardmillError):
            return (
                f"cannot see the input {file.shown}. "
                "Mount it at the same path on every node, or read it from a URL."
            )
    return None
