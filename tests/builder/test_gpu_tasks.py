"""Tasks that prefer a GPU. The GPUs here exist only in Ray's books."""

import json
import os
import signal
import subprocess
import sys

import pytest

from prep.store import open_store
from prep.tasks.executor import Executor, worker
from tests.support.cluster import ray_cluster

pytestmark = pytest.mark.slow


def test_each_gpu_keeps_one_worker_and_a_lost_one_is_replaced(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def task(_, job):
        if job == "crash" and not (tmp_path / job).exists():
            (tmp_path / job).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return worker.may_use_gpu and (os.environ["CUDA_VISIBLE_DEVICES"], os.getpid())

    def places(jobs):
        executor.expect([1] * len(jobs), store, gpus=2)
        results = dict(executor.map(task, None, jobs, prefers_gpu=True))
        assert sorted(results) == list(range(len(jobs)))
        return sorted(set(results.values()))

    store = open_store(str(tmp_path))
    with Executor("ray", None, None) as executor:
        executor.expect([1], store)  # As for the units: this Ray has no GPU.
        assert [gpu for gpu, _ in places(range(40))] == ["0", "1"]
        assert places(["crash"])
        assert executor.results(task, None, [0]) == [False]


@pytest.mark.parametrize(("gpus", "megabytes"), [(1, 900), (4, 20), (0, 0.2)])
def test_one_gpu_or_little_work_needs_no_ray(gpus, megabytes, tmp_path):
    with Executor("auto", 8, None) as executor:
        executor.expect([megabytes * 1e6] * 2, open_store(str(tmp_path)), slow=True, gpus=gpus)
        assert executor.name == "inline"


_SHARING_A_CLUSTER = """
import json, os, sys, ray
from prep.store import open_store
from prep.tasks.executor import Executor, worker

def task(_, job):
    return worker.may_use_gpu

@ray.remote(num_gpus=1, num_cpus=0)
class AnotherJob:
    def ready(self): pass

with Executor("auto", None, None) as executor:
    executor.expect([1] * 6, open_store(sys.argv[1]), gpus=0)
    other = AnotherJob.remote()
    ray.get(other.ready.remote())
    print(json.dumps([used for _, used in executor.map(task, None, range(6), prefers_gpu=True)]))
"""


def test_a_clusters_gpus_are_used_though_the_driver_has_none_and_one_is_taken(tmp_path):
    with ray_cluster(nodes=0) as cluster:
        cluster.add_node(gpus=2)
        command = [sys.executable, "-c", _SHARING_A_CLUSTER, tmp_path]
        printed = subprocess.check_output(command, env=cluster.env, timeout=300)
    assert json.loads(printed) == [True] * 6
