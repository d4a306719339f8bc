"""A real Ray cluster on loopback. Run as a script, this starts and stops its nodes."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile

import psutil

from prep.tasks.executor import ray_internals
from prep.tasks.executor.connect import QUIET
from tests.support.paths import ROOT


class Cluster:
    """A head with no CPU, and nodes with one each. A process with `env` joins it."""

    def __init__(self, manager, env):
        self._manager = manager
        address = manager.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        self.env = env | {"RAY_ADDRESS": address}

    def add_node(self, python_path="", gpus=0):
        """Its GPUs exist only in Ray's books."""
        self._ask(f"add {gpus} {python_path}")

    def kill_node_of(self, worker):
        self._ask(f"kill {worker.ppid()}")
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()  # It would outlive its raylet by a moment, and might finish its task.

    @contextlib.contextmanager
    def driver(self, command, **options):
        with subprocess.Popen(command, env=self.env, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def _ask(self, request):
        print(request, file=self._manager.stdin, flush=True)
        assert self._manager.stdout.readline() == "done\n"


@contextlib.contextmanager
def ray_cluster(nodes):
    env = os.environ | QUIET | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", __name__], cwd=ROOT, env=env, **pipes) as manager:
        cluster = Cluster(manager, env)
        for _ in range(nodes):
            cluster.add_node()
        yield cluster


def manage(stack):
    os.environ["RAY_TMPDIR"] = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
    stack.callback(ray_internals.shut_down, ray_internals.keep_on_loopback(stack))
    from ray import cluster_utils

    cluster, by_raylet = cluster_utils.Cluster(), {}
    stack.callback(cluster.shutdown)
    options = {"num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}
    options["include_log_monitor"] = False
    cluster.add_node(num_cpus=0, include_dashboard=False, no_monitor=True, **options)
    print(cluster.address, flush=True)
    for line in sys.stdin:
        request, _, argument = line.rstrip("\n").partition(" ")
        if request == "add":
            gpus, _, python_path = argument.partition(" ")
            with contextlib.ExitStack() as for_this_node:
                if python_path:
                    ray_internals.set_environment(for_this_node, PYTHONPATH=python_path)
                node = cluster.add_node(num_cpus=1, **options | {"num_gpus": int(gpus)})
            by_raylet[node.all_processes["raylet"][0].process.pid] = node
        else:
            cluster.remove_node(by_raylet[int(argument)], allow_graceful=False)
        print("done", flush=True)


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        manage(stack)
