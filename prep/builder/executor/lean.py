"""Starting and stopping a private Ray without the parts that only cost time.

This module and `lean_worker` replace private parts of Ray, as `private_ray` does.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock


@contextlib.contextmanager
def start_up() -> Iterator[None]:
    from ray._private.node import Node

    start_raylet = Node.start_raylet

    def start_with_our_workers(node: Any, *args: Any, **options: Any) -> None:
        node._ray_params.worker_path = str(Path(__file__).with_name("lean_worker.py"))
        start_raylet(node, *args, **options)

    with (
        _without_agents(),
        mock.patch.object(Node, "start_raylet", start_with_our_workers),
        # Only a dashboard reads the history of tasks, and the exit would wait to send it.
        mock.patch.dict(os.environ, RAY_task_events_report_interval_ms="0"),
        # These import aiohttp and pydantic, for a dashboard and for objects that we never send.
        mock.patch("ray._private.utils.get_dashboard_dependency_error", ImportError),
        mock.patch("ray.util.serialization_addons.apply"),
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


def shut_down() -> None:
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
