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
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import prep
from prep.builder.executor import lean

_PREFIX = "shardmill-ray-"
_LONGEST_FOLDER = 35  # Ray puts sockets in it, and their paths are capped.


@contextlib.contextmanager
def private_ray(cpus: int) -> Iterator[None]:
    with _temp_folder() as folder, loopback_only(folder), lean.start_up(), _in_own_group():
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
            lean.shut_down()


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
        from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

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
            # Ray keeps the first token that it reads, and this process may start or join others.
            forget_token = AuthenticationTokenLoader.instance().reset_cache
            forget_token()
            try:
                yield
            finally:
                forget_token()


def _in_own_group() -> contextlib.AbstractContextManager[object]:
    """`timeout` signals our whole process group, and a driver aborts if its Ray dies first.

    Linux still ends Ray's processes with the driver, however it dies.
    """
    from ray._private import services

    start = functools.partial(services.ConsolePopen, start_new_session=sys.platform == "linux")
    return mock.patch.object(services, "ConsolePopen", start)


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
