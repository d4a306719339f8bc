"""Joining a cluster, or starting a private Ray. Either lasts until the given `stack` closes.

Ray reads its settings as it is imported, which is why the imports of it come late.
"""

import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from prep.core.errors import TryLater, UsageError
from prep.core.files import lock_file
from prep.core.interrupts import Interrupted
from prep.tasks.executor import ray_internals

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It would report SIGTERM as a crash.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_FOLDER_PREFIX = "shardmill-ray-"
_LONGEST_FOLDER = 35  # Ray puts sockets in it, and their paths are capped.


def join_cluster(stack: ExitStack, address: str) -> None:
    if "://" in address:
        raise UsageError(
            f"Cannot join {address}: give the head's HOST:PORT, or `auto` on one of the nodes. "
            "From outside the cluster, use `ray job submit -- prep build ...`."
        )
    ray_internals.set_environment(stack, **QUIET)
    import ray

    stack.callback(ray.shutdown)
    try:
        host, _, port = address.rpartition(":")
        if port.isdecimal():  # Ray itself would keep trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        _init(address=address)
    except (ray.exceptions.AuthenticationError, RuntimeError) as error:  # Or another release.
        raise UsageError(f"The Ray cluster at {address} did not let us in: {error}") from error
    except OSError as error:
        raise TryLater(f"Cannot reach a Ray cluster at {address}: {error}") from error


def start_private_ray(stack: ExitStack, cpus: int, gpus: int = 0) -> None:
    """A Ray of our own, which listens only on loopback, calls nobody and leaves nothing behind."""
    ray_internals.set_environment(
        stack,
        **QUIET,
        RAY_TMPDIR=_temp_folder(stack),
        PYTHONPATH=os.pathsep.join(sys.path),
        # The raylet may try its object store a moment too soon, and would then sleep for a second.
        RAY_raylet_client_connect_timeout_milliseconds="20",
        RAY_raylet_client_num_connect_attempts="1000",
        # Only a dashboard reads the history of tasks, and the exit would wait to send it.
        RAY_task_events_report_interval_ms="0",
        # Or glibc returns each batch's buffers to the kernel, which must clear them for the next.
        MALLOC_MMAP_THRESHOLD_=str(32 << 20),
        MALLOC_TRIM_THRESHOLD_=str(64 << 20),
    )
    started = ray_internals.keep_on_loopback(stack)
    ray_internals.save_time(stack)
    stack.callback(ray_internals.shut_down, started)
    _init(
        address="local",  # Otherwise it joins any cluster that it finds.
        num_cpus=cpus,
        num_gpus=gpus,
        resources={"TPU": 0},  # Looking for TPUs calls a metadata address.
        include_dashboard=False,
        object_store_memory=100 << 20,
    )
    ray_internals.check_listeners(started)


def _init(**options: Any) -> None:
    """`ray.init`, after which SIGTERM is ours again: Ray's handler just calls `sys.exit`."""
    import ray

    ours = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(**options, logging_level=logging.ERROR, log_to_driver=False)
    except SystemExit as stop:
        raise (Interrupted(signal.SIGTERM) if stop.code == signal.SIGTERM else stop) from None
    finally:
        if signal.getsignal(signal.SIGTERM) != ours:
            signal.signal(signal.SIGTERM, ours)


def _temp_folder(stack: ExitStack) -> str:
    parent = tempfile.gettempdir()
    if len(os.fsencode(f"{parent}/{_FOLDER_PREFIX}12345678")) > _LONGEST_FOLDER:
        parent = "/tmp"
    # A killed build cannot remove its folder, so the next one does.
    for lock in Path(parent).glob(f"{_FOLDER_PREFIX}*/lock"):
        with suppress(OSError), lock_file(lock):
            shutil.rmtree(lock.parent)
    folder = tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=parent)
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    stack.enter_context(lock_file(Path(folder, "locking")))
    os.rename(f"{folder}/locking", f"{folder}/lock")  # So that it is never seen unlocked.
    return folder
