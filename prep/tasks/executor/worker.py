"""A Ray worker's side: the checks of its node, which return any problem, and its jobs."""

import functools
import hashlib
import logging
import logging.handlers
import pickle
import queue
import sys
import time
import unicodedata
import uuid
from collections.abc import Generator
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from prep.core.errors import ShardmillError
from prep.sources import open_file
from prep.store import open_output
from prep.tasks.executor import Checkpoint, Progress, events

PACKAGE = Path(__file__).parents[2]
_PROGRESS_SECONDS = 1
# The libraries that decide a shard's bytes. An optional one counts once a task has imported it, so
# a node needs only what the recipe uses. Each has its module, and the packages that may provide it.
_ALWAYS_USED = ("shardmill", "tokenizers", "sentencepiece", "gigatoken")
_OPTIONAL = {
    "pycld2": ["pycld2"],
    "fasttext": ["fasttext-predict", "fasttext-wheel", "fasttext"],
    "resiliparse": ["resiliparse"],
    "w3lib": ["w3lib"],
    "trafilatura": ["trafilatura"],
    "stopwordsiso": ["stopwordsiso"],
    "transformers": ["transformers"],
}

may_use_gpu = True  # For tasks to read. A Ray worker may use one only if Ray gave it one.


def run(pickled_task: bytes, pickled_jobs: bytes) -> Generator[tuple[int | None, Any], None, None]:
    """The jobs' log records, progress and results, each with its job's position."""
    task, context = pickle.loads(pickled_task)
    due = time.monotonic() + _PROGRESS_SECONDS
    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    logging.getLogger("prep").handlers = [logging.handlers.QueueHandler(records)]
    try:
        with closing(events(task, context, pickle.loads(pickled_jobs))) as stream:
            for position, event in stream:
                while not records.empty():
                    yield position, records.get()
                may_skip = isinstance(event, Progress) and not isinstance(event, Checkpoint)
                if not may_skip or time.monotonic() >= due:
                    due = time.monotonic() + _PROGRESS_SECONDS
                    yield position, event
    except (ShardmillError, OSError) as error:
        yield None, error  # Raising would wrap its message in a traceback.


@functools.cache
def installed_versions() -> dict[str, str]:
    """Of everything that may decide a shard's bytes."""
    code = hashlib.sha256()
    for file in sorted(PACKAGE.rglob("*.py")):
        code.update(file.read_bytes())
    versions = {name: _version(name) for name in _ALWAYS_USED}
    versions["shardmill"] += f" (code {code.hexdigest()[:8]})"
    versions["Python with Unicode"] = unicodedata.unidata_version
    return versions | {module: _version(*packages) for module, packages in _OPTIONAL.items()}


def _version(*packages: str) -> str:
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(package)
    return "unknown"


def check_versions(on_driver: dict[str, str]) -> str | None:
    for name, version in installed_versions().items():
        is_used = name not in _OPTIONAL or name in sys.modules
        if is_used and version != on_driver.get(name):
            return (
                f"runs {name} {version}, and this machine {on_driver.get(name)}. "
                "Install the same version on every node."
            )
    return None


@functools.lru_cache(maxsize=1)
def check_access(pickled_paths: bytes) -> str | None:
    output, test_file, inputs = pickle.loads(pickled_paths)
    try:
        store = open_output(output)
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
