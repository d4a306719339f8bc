import ipaddress
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.commands import spawn_prep
from tests.support.corpus import sentences, texts_of, write_jsonl
from tests.support.faults import without_network

# Importing Ray first is the harder case: it has then read its settings before we could set them.
_BUILD = """
import ray, prep
keys = {"tokenizer.name": "bytes", "source.val_fraction": 0}
assert prep.build("in.jsonl", "out", set=keys, executor="ray").executor == "ray"
"""


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_ray_listens_on_and_calls_only_loopback(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", sentences(10))
    trace = ["strace", "--seccomp-bpf", "-f", "-e", "trace=bind,connect,sendto", "-o", "trace"]
    command = [*without_network(), *trace, sys.executable, "-c", _BUILD]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert texts_of(tmp_path / "out") == sentences(10)

    pattern = r'(bind|connect|sendto)\(.*(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"'
    calls = re.findall(pattern, (tmp_path / "trace").read_text())
    assert {"bind", "connect"} <= {call for call, _ in calls}
    assert [call for call in calls if not ipaddress.ip_address(call[1]).is_loopback] == []


def test_one_command_can_start_ray_for_each_of_several_recipes(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", sentences(10))
    for name in "ab":
        recipe = '[source]\ntrain = ["in.jsonl"]\nval_fraction = 0\n[tokenizer]\nname = "bytes"\n'
        (tmp_path / f"{name}.toml").write_text(recipe)
    done = spawn_prep("build", "a.toml", "b.toml", "--executor", "ray", cwd=tmp_path)
    assert (done.returncode, done.stdout.count("on Ray")) == (0, 2), done.stderr
    assert texts_of(tmp_path / "data/b") == sentences(10)
