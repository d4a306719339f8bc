"""A Ray of our own, which listens only on loopback, calls nobody and leaves nothing behind.

A default `ray.init()` listens on the machine's outside address and asks the cloud metadata
addresses where it is. Ray has no public switch for the latter, so this module replaces private
parts of it. That is why pyproject.toml bounds Ray's version, and why a test watches the sockets.
"""

import contextlib
import fcntl
import functools
import logging
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import prep

_PREFIX = "shardmill-ray-"
_LONGEST_FOLDER = 35  # Ray puts sockets in it, and their paths are capped.


@contextlib.contextmanager
def private_ray(cpus: int) -> Iterator[None]:
    with _temp_folder() as folder, loopback_only(folder), _without_agents(), _in_own_group():
        try:
            init(
                str(Path(prep.__file__).parents[1]),
                address="local",  # Otherwise it joins any cluster that it finds.
                num_cpus=cpus,
                num_gpus=0,
                resources={"TPU": 0},  # Looking for TPUs calls a metadata address.
                include_dashboard=False,
                object_store_memory=100 << 20,
            )
            yield
        finally:
            _shut_down()


@contextlib.contextmanager
def loopback_only(folder: str) -> Iterator[None]:
    """Within this, any Ray that starts stays on loopback and keeps its files in `folder`."""
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Forces loopback on Linux too.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled:",
        "RAY_TMPDIR": folder,
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
    }
    with mock.patch.dict(os.environ, environment):
        from ray._private import ray_constants
        from ray._private.node import Node

        def skip(*_: object, **__: object) -> None:
            pass

        with (
            # The caller may have imported Ray before the environment was set.
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            # The first makes the metadata calls; the others only cost time.
            mock.patch.multiple(
                Node, start_api_server=skip, start_monitor=skip, start_log_monitor=skip
            ),
        ):
            yield


@contextlib.contextmanager
def _without_agents() -> Iterator[None]:
    """The raylet's two Python agents cost seconds to start, and serve nothing that we use."""
    from ray._private import services

    start = services.start_ray_process
    idle = "/bin/sh -c cat"  # The raylet needs something to run. This ends when the raylet does.
    ports = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")
    flags = [f"--{port}=-1" for port in (*ports, "runtime_env_agent_port")]
    flags += [f"--dashboard_agent_command={idle}", f"--runtime_env_agent_command={idle}"]

    def start_process(command: list[str], kind: str, **options: Any) -> object:
        return start(command + flags if kind == "raylet" else command, kind, **options)

    environment = {
        "RAY_enable_metrics_collection": "0",
        "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
    }
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(services, "start_ray_process", start_process),
    ):
        yield


def _in_own_group() -> contextlib.AbstractContextManager[object]:
    """`timeout` signals our whole process group, and a driver aborts if its Ray dies first.

    Linux still ends Ray's processes with the driver, however it dies.
    """
    from ray._private import services

    start = functools.partial(services.ConsolePopen, start_new_session=sys.platform == "linux")
    return mock.patch.object(services, "ConsolePopen", start)


def _shut_down() -> None:
    """Ray's graceful exit takes over a second, and nothing in its processes is worth saving."""
    import psutil
    import ray
    from ray._private.node import Node

    kill_all = Node.kill_all_processes

    def kill_at_once(node: Any, **_: object) -> None:
        started = [each.process for group in node.all_processes.values() for each in group]
        running = [psutil.Process(each.pid) for each in started if each.poll() is None]
        workers = [worker for each in running for worker in each.children(recursive=True)]
        kill_all(node, check_alive=False, allow_graceful=False, wait=True)
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                while worker.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.005)

    with mock.patch.object(Node, "kill_all_processes", kill_at_once):
        ray.shutdown()


def init(*import_from: str, **options: Any) -> None:
    """`ray.init`, without the liberties that it takes with this process and its workers."""
    import ray
    from ray.job_config import JobConfig

    # Other jobs put the current folder first on the workers' path, where a `prep.py` hides ours.
    job = JobConfig(_client_job=True, _py_driver_sys_path=list(import_from))
    with mock.patch("ray._private.utils.set_sigterm_handler", lambda handler: None):
        ray.init(**options, job_config=job, logging_level=logging.ERROR, log_to_driver=False)


@contextlib.contextmanager
def _temp_folder() -> Iterator[str]:
    parent = tempfile.gettempdir()
    if len(os.fsencode(f"{parent}/{_PREFIX}12345678")) > _LONGEST_FOLDER:
        parent = "/tmp"
    _remove_abandoned(Path(parent))
    folder = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
    try:
        with open(f"{folder}/locking", "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.rename(f"{folder}/locking", f"{folder}/lock")
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    """A killed build cannot remove its folder, so the next one does."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), open(folder / "lock", "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
