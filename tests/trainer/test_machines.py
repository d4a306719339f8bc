"""Machines as people find them: no compiler, a GPU that torch cannot use, Debian's /etc/hosts."""

import os
import shlex
import subprocess
import sys

import pytest
import torch

from tests.support.faults import unshared
from tests.support.training import SCRIPT, attempt, losses, train
from trainer import hardware

pytestmark = pytest.mark.slow


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    torch.compiler.reset()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        yield


def test_a_run_goes_on_uncompiled_if_compiling_was_only_the_default(
    flags, reference, tmp_path, no_compiler, monkeypatch
):
    monkeypatch.setattr(hardware, "compiles_by_default", lambda *_: True)  # As on a GPU.
    said = train(*flags, "--out", tmp_path / "run").stderr
    assert "python3-dev" in said and "goes on uncompiled" in said and ", compiled" not in said
    assert losses(tmp_path / "run") == losses(reference)


def test_a_run_stops_if_it_was_asked_to_compile_and_cannot(flags, tmp_path, no_compiler):
    done = attempt(*flags, "--out", tmp_path / "run", "--compile")
    assert done.returncode == 2 and "python3-dev" in done.stderr and "--no-compile" in done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that sees no GPU")
def test_a_gpu_that_torch_cannot_use_is_not_passed_over(shards, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A100-SXM4-40GB, 535.104.05'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    done = attempt("--shards", shards, "--out", tmp_path / "run")
    assert done.returncode == 2 and "A100-SXM4-40GB with driver 535.104.05" in done.stderr
    assert "pip install" in done.stderr and not (tmp_path / "run").exists()

    assert hardware.select_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.select_device().type == "cpu"


TWO_HOSTS = """
mount -t tmpfs tmpfs /run
ip netns add one && ip netns add two
ip link add eth0 netns one type veth peer name eth0 netns two
ip -n one address add 10.77.0.1/24 dev eth0 && ip -n two address add 10.77.0.2/24 dev eth0
for host in one two; do ip -n $host link set lo up && ip -n $host link set eth0 up; done
{one} & first=$!
{two}
wait $first
"""


def test_two_machines_that_call_themselves_loopback_train_together(flags, reference, tmp_path):
    """Each is a network namespace, with the /etc/hosts that Debian's installer writes."""

    def host(name, rank, others):
        (hosts := tmp_path / name).write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n{others}")
        launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--node-rank", rank]
        launch += ["--master-addr", "one", SCRIPT, *flags, "--out", tmp_path / "run"]
        setup = f"hostname {name} && mount --bind {shlex.quote(str(hosts))} /etc/hosts"
        inside = f"{setup} && exec timeout 300 {shlex.join(map(str, launch))}"
        return f"ip netns exec {name} unshare --uts sh -c {shlex.quote(inside)}"

    script = TWO_HOSTS.format(one=host("one", 0, ""), two=host("two", 1, "10.77.0.1 one\n"))
    command = [*unshared("net", "ip link set lo up"), "unshare", "--mount", "sh", "-ec", script]
    env = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "2 x cpu" in done.stderr, done.stderr
    assert losses(tmp_path / "run") == pytest.approx(losses(reference), rel=2e-4)
