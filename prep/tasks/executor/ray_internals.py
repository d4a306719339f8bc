"""Every use of Ray's private parts. Only a private Ray needs them; joining a cluster uses none.

A default `ray.init()` listens on the machine's outside address and calls the cloud metadata
addresses, and has no public switch for that. The patches that prevent it apply to every release,
and if one does not fit, Ray is not started. Those that only save time apply to tested releases.
Each lasts until the given `stack` closes. Run as a script, this file is a Ray worker.
"""

import functools
import gc
import os
import runpy
import secrets
import sys
import time
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from typing import Any, NoReturn

import psutil

# To add a release, run the Makefile's RAY_TESTS and tests/operations/test_faults.py with it.
TESTED_RELEASES = ("2.56", "2.57", "2.58", "2.59", "2.60", "2.61")

_STAY_ON_LOOPBACK = ("gcs_server", "raylet", "reaper", "monitor", "log_monitor")


def set_environment(stack: ExitStack, **variables: str) -> None:
    stack.callback(os.environ.update, {n: os.environ[n] for n in variables if n in os.environ})
    for name, value in variables.items():
        stack.callback(os.environ.pop, name, None)
        os.environ[name] = value


def keep_on_loopback(stack: ExitStack) -> list[psutil.Process]:
    """Confine any Ray that starts from now on. Returns a list that its processes are added to."""
    on_exit = stack.enter_context(ExitStack())  # Closes once the environment is restored.
    set_environment(
        stack,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Forces loopback on Linux too.
        RAY_AUTH_MODE="token",  # Keeps other users out. It is the default only from 2.61 on.
        RAY_AUTH_TOKEN=os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
    )
    try:
        from ray._private import node, ray_constants, services
        from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

        # Ray reads its settings once, and this process may use another Ray before or after.
        _patch(stack, ray_constants, "ENABLE_RAY_CLUSTER", False)
        forget_token = AuthenticationTokenLoader.instance().reset_cache
        for reload in (forget_token, lambda: Config.initialize("")):
            reload()
            on_exit.callback(reload)
        _patch(stack, node.Node, "start_api_server", _skip)  # It makes the metadata calls.
        address = services.get_node_ip_address()  # type: ignore[no-untyped-call]
        start = services.start_ray_process
        # `timeout` signals our whole process group, and a driver aborts if its Ray dies first.
        # Linux still ends Ray's processes with the driver, however it dies.
        popen = functools.partial(services.ConsolePopen, start_new_session=sys.platform == "linux")
    except (ImportError, AttributeError) as error:
        _refuse(str(error))
    if not ip_address(address).is_loopback:
        _refuse(f"it would listen on {address}")
    started = []

    def start_if_known(command: list[str], kind: str, **options: Any) -> object:
        if kind not in _STAY_ON_LOOPBACK:
            _refuse(f"it would start a {kind} process")
        info = start(command, kind, **options)
        started.append(psutil.Process(info.process.pid))
        return info

    _patch(stack, services, "start_ray_process", start_if_known)
    _patch(stack, services, "ConsolePopen", popen)
    return started


def check_listeners(started: list[psutil.Process]) -> None:
    for process in _with_descendants(started):
        with suppress(psutil.NoSuchProcess):
            for socket in process.net_connections("tcp"):
                host = socket.laddr.ip.removeprefix("::ffff:")
                if socket.status == psutil.CONN_LISTEN and not ip_address(host).is_loopback:
                    _refuse(f"it listens on {host}")


def save_time(stack: ExitStack) -> None:
    """Each of these patches saves 0.2 s or more. docs/architecture.md has the figures."""
    import ray

    if ".".join(ray.__version__.split(".")[:2]) not in TESTED_RELEASES:
        return
    from ray._private import services, utils
    from ray._private.node import Node

    # The raylet's two Python agents serve nothing that we use. It needs something to run in their
    # place, and `cat` ends when the raylet does.
    ports = ("metrics_agent", "metrics_export", "dashboard_agent_listen", "runtime_env_agent")
    no_agents = [f"--{name}_port=-1" for name in ports]
    no_agents += [f"--{name}_agent_command=/bin/sh -c cat" for name in ("dashboard", "runtime_env")]
    start_process, start_raylet = services.start_ray_process, Node.start_raylet

    def start_without_agents(command: list[str], kind: str, **options: Any) -> object:
        return start_process(command + no_agents if kind == "raylet" else command, kind, **options)

    def start_with_our_workers(node: Any, *args: Any, **options: Any) -> None:
        node._ray_params.worker_path = __file__
        start_raylet(node, *args, **options)

    set_environment(stack, RAY_enable_metrics_collection="0")
    set_environment(stack, RAY_enable_pipe_based_agent_to_parent_health_check="1")
    _patch(stack, services, "start_ray_process", start_without_agents)
    _patch(stack, utils, "get_dashboard_dependency_error", ImportError)  # It imports aiohttp.
    _skip_serializers(stack)
    _patch(stack, Node, "start_raylet", start_with_our_workers)
    _patch(stack, Node, "start_monitor", _skip)
    _patch(stack, Node, "start_log_monitor", _skip)
    _patch(stack, Node, "kill_all_processes", _skip)  # It waits for them; `shut_down` does not.


def _skip_serializers(stack: ExitStack) -> None:
    """Every process would import pydantic, for objects that we never send."""
    from ray.util import serialization_addons

    _patch(stack, serialization_addons, "apply", _skip)


def shut_down(started: list[psutil.Process]) -> None:
    """Stop Ray and leave no process behind, even if it had not finished starting."""
    import ray

    processes = _with_descendants(started)
    ray.shutdown()
    for process in (processes := processes + _with_descendants(started)):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            # `wait` would hang on an orphan, in a container whose first process reaps none.
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.005)
    psutil.wait_procs(started)


def _with_descendants(processes: list[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process, *process.children(recursive=True)]
    return found


def _patch(stack: ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _skip(*_: object, **__: object) -> None:
    pass


def _refuse(reason: str) -> NoReturn:
    from prep.core.errors import (
        ShardmillError,  # A worker imports `prep` only once Ray has set it up.
    )

    raise ShardmillError(
        f"The installed Ray cannot be kept off the network ({reason}), so it is not used. "
        f"Run `pip install 'ray=={TESTED_RELEASES[-1]}.*'`, or build with --executor inline."
    )


if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # Or the modules beside this one would hide others of the same name.
    gc.disable()  # Imports make many objects and no garbage.
    _skip_serializers(ExitStack())
    gc.freeze()
    gc.set_threshold(2000, 50, 7)  # As in the driver, for the imports that a task makes.
    gc.enable()
    runpy.run_module("ray._private.workers.default_worker", run_name="__main__")
