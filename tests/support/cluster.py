"""A real Ray cluster of two nodes, on loopback. Run as a script, this is its keeper."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile

import psutil

from tests.support.paths import ROOT


@contextlib.contextmanager
def two_nodes():
    """Yields the environment that joins it, and a function that kills the node of a worker."""
    env = os.environ | {"RAY_AUTH_TOKEN": secrets.token_hex(16)}
    env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", __name__], cwd=ROOT, env=env, **pipes) as keeper:

        def kill_node_of(worker):
            print(worker.ppid(), file=keeper.stdin, flush=True)
            assert keeper.stdout.readline() == "killed\n"
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()  # It would outlive its raylet by a moment, and might finish its task.

        address = keeper.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield env | {"RAY_ADDRESS": address}, kill_node_of


def keep():
    from prep.builder.executor.private_ray import loopback_only

    with tempfile.TemporaryDirectory(dir="/tmp") as folder, loopback_only(folder):
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        node = {"num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}
        try:
            cluster.add_node(num_cpus=0, include_dashboard=False, **node)
            nodes = [cluster.add_node(num_cpus=1, **node) for _ in range(2)]
            by_raylet = {each.all_processes["raylet"][0].process.pid: each for each in nodes}
            print(cluster.address, flush=True)
            for line in sys.stdin:
                cluster.remove_node(by_raylet[int(line)], allow_graceful=False)
                print("killed", flush=True)
        finally:
            cluster.shutdown()


if __name__ == "__main__":
    keep()
