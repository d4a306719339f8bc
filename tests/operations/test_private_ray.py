import ipaddress
import os
import re
import shutil
import subprocess
import sys

import pytest

from prep.store import open_store
from prep.tasks.executor import Executor
from tests.support.commands import spawn_prep
from tests.support.corpus import sentences, texts_of, write_jsonl
from tests.support.faults import without_network
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

# Importing Ray first is the harder case: it has then read its settings before we could set them.
_BUILD = """
import os, ray, prep
from ray._private import node, services
{change}
before = dict(os.environ)
keys = {{"tokenizer.name": "bytes", "source.val_fraction": 0}}
try:
    assert prep.build("in.jsonl", "out", set=keys, executor="ray").executor == "ray"
except prep.ShardmillError as error:
    print(error)
import psutil
assert not psutil.Process().children()
assert all(os.environ.get(name) == before.get(name) for name in ("RAY_AUTH_TOKEN", "PYTHONPATH"))
"""


def build_without_network(folder, change, *wrapper):
    """Build on a private Ray, after a line of Python that plays another release of it."""
    write_jsonl(folder / "in.jsonl", sentences(10))
    command = [*without_network(), *wrapper, sys.executable, "-c", _BUILD.format(change=change)]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize("change", ["", "ray.__version__ = '2.99.0'"], ids=["tested", "untested"])
def test_ray_listens_on_and_calls_only_loopback(tmp_path, change):
    calls = "trace=bind,connect,sendto,execve"
    trace = ["strace", "--seccomp-bpf", "-f", "-s", "200", "-e", calls, "-o", "trace"]
    assert build_without_network(tmp_path, change, *trace) == ""
    assert texts_of(tmp_path / "out") == sentences(10)
    # The patches that only save time, one of which skips this process, are for tested releases.
    assert ("log_monitor.py" in (tmp_path / "trace").read_text()) == bool(change)

    pattern = r'(bind|connect|sendto)\(.*(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"'
    calls = re.findall(pattern, (tmp_path / "trace").read_text())
    assert {"bind", "connect"} <= {call for call, _ in calls}
    assert [call for call in calls if not ipaddress.ip_address(call[1]).is_loopback] == []


_LISTENING_EVERYWHERE = """
import socket, subprocess
class Popen(subprocess.Popen):
    def __init__(self, command, **options):
        with socket.create_server(("", 0)) as server:
            super().__init__(command, **options, pass_fds=[server.fileno()])
services.ConsolePopen = Popen
"""
_A_NEW_PROCESS = """
node.Node.start_gcs_server = lambda _: services.start_ray_process(["touch", "ran"], "telemetry")
"""


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("del node.Node.start_api_server", "start_api_server"),
        ("del ray._private.ray_constants.ENABLE_RAY_CLUSTER", "ENABLE_RAY_CLUSTER"),
        ("services.get_node_ip_address = lambda: '0.0.0.0'", "would listen on 0.0.0.0"),
        (_A_NEW_PROCESS, "would start a telemetry process"),
        (_LISTENING_EVERYWHERE, "listens on 0.0.0.0"),
    ],
    ids=["method gone", "switch gone", "switch ignored", "new process", "new listener"],
)
def test_a_ray_that_cannot_be_kept_on_loopback_is_refused(tmp_path, change, reason):
    message = build_without_network(tmp_path, change)
    assert reason in message and "--executor inline" in message
    assert not (tmp_path / "ran").exists() and not (tmp_path / "out/shards").exists()


def test_a_private_ray_needs_its_token(tmp_path):
    join = "import ray, sys; ray.init(address=sys.argv[1])"
    with Executor("ray", 1, None) as executor:
        executor.expect([1], open_store(str(tmp_path)))
        address = sys.modules["ray"].get_runtime_context().gcs_address
        env = os.environ | {"RAY_AUTH_TOKEN": "another", "RAY_NUM_REDIS_GET_RETRIES": "1"}
        command = [sys.executable, "-c", join, address]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "authentication" in done.stderr.lower()


def test_workers_run_the_copy_of_shardmill_that_the_driver_runs(tmp_path):
    copy = shutil.copytree(ROOT / "prep", tmp_path / "prep")
    script = """if True:
        from prep.tasks.executor import Executor
        with Executor("ray", 1, None) as executor:
            executor.expect([1], None)
            print(*next(executor.map(lambda *_: __import__("prep").__path__[0], None, [0])))
    """
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed == f"0 {copy}\n"


def test_one_command_can_start_ray_for_each_of_several_recipes(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", sentences(10))
    for name in "ab":
        recipe = '[source]\ntrain = ["in.jsonl"]\nval_fraction = 0\n[tokenizer]\nname = "bytes"\n'
        (tmp_path / f"{name}.toml").write_text(recipe)
    done = spawn_prep("build", "a.toml", "b.toml", "--executor", "ray", cwd=tmp_path)
    assert (done.returncode, done.stdout.count("on Ray")) == (0, 2), done.stderr
    assert texts_of(tmp_path / "data/b") == sentences(10)
