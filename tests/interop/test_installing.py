"""Installs into clean environments: from a wheel, from git, and as each image does."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
import yaml

from tests.support.corpus import manifest_of, sentences, texts_of, write_jsonl
from tests.support.faults import unshared
from tests.support.paths import ROOT

pytestmark = [pytest.mark.interop, pytest.mark.timeout(1800)]


def clean_environment(folder):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return os.environ | {"PATH": f"{folder}/bin:{os.environ['PATH']}"}


def shell(command, cwd, env, prefix=()):
    done = subprocess.run(
        [*prefix, "sh", "-ec", command], cwd=cwd, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sealed_off():
    """A command prefix: loopback is the only network, and every process ends with the shell."""
    return [
        *unshared("net", "ip link set lo up"),
        "unshare",
        "--pid",
        "--kill-child",
        "--mount-proc",
    ]


def installed(env, cwd):
    return {p["name"] for p in json.loads(shell("pip list --format json", cwd, env))}


def test_a_wheel_and_a_git_url_install_and_build_the_demo_anywhere(tmp_path):
    env = clean_environment(tmp_path / "venv")
    shell(f"{sys.executable} -m build --wheel --outdir dist {ROOT}", tmp_path, env)
    summary = shell("pip install -q dist/*.whl && prep build demo", tmp_path, env)
    assert "torch" not in installed(env, tmp_path)
    assert re.search(r"Train with: \S+ -m pip install torch safetensors && ", summary)

    ignore = shutil.ignore_patterns(".*", "__pycache__", "data", "runs")
    shutil.copytree(ROOT, tmp_path / "repo", ignore=ignore)
    commit = "git -c user.name=test -c user.email=test@example.com commit -qm all"
    shell(f"git init -q && git add . && {commit}", tmp_path / "repo", env)
    install = f"pip uninstall -qy shardmill && pip install -q git+file://{tmp_path}/repo"
    shell(f"{install} && prep build demo --out again", tmp_path, env)
    assert manifest_of(tmp_path / "again") == manifest_of(tmp_path / "data/demo")


def follow_dockerfile(name, folder):
    """Carry out an image's COPY and install steps. Returns its environment and entry point."""
    env, text = clean_environment(folder / name), (ROOT / f"docker/{name}.Dockerfile").read_text()
    (source := folder / f"{name}-src").mkdir()
    for step, rest in re.findall(r"(?m)^(COPY|RUN|ENV) (.*)", text):
        if step == "COPY":
            *names, to = rest.split()
            shell(f"cp -r {' '.join(names)} {source}/{to}", ROOT, env)
        elif step == "ENV":
            env |= dict(pair.split("=") for pair in rest.split())
        elif rest.startswith(("pip install", "echo")):
            shell(rest.replace("~", str(folder)), source, env)
    assert re.search(r"(?m)^USER [1-9]", text)
    return env | {"HOME": str(folder)}, json.loads(re.search(r"ENTRYPOINT (.*)", text)[1])


def as_container(command, address):
    """Gives a Ray node its own address, ports and temporary folder, as a container would.

    Nodes that share those and start together can pick the same socket, and one of them dies.
    """
    any_port = "--min-worker-port 0 --max-worker-port 0 --dashboard-agent-listen-port 0"
    command = command.replace("ray start", f"ray start --node-ip-address {address} {any_port}")
    return shlex.join(["unshare", "--mount", "sh", "-ec", private_tmp(command)])


def test_the_images_and_the_compose_file_go_from_text_to_a_model(tmp_path):
    prep_env, entry = follow_dockerfile("prep", tmp_path)
    assert "torch" not in installed(prep_env, tmp_path)
    assert "demo" in shell(" ".join([*entry, "recipes"]), tmp_path, prep_env)
    submit_a_job(tmp_path / "job", prep_env)

    services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
    assert not any("ports" in service for service in services.values())
    head, worker, build = (
        as_container(services[name]["command"][0], f"127.0.0.{number}")
        for number, name in enumerate(("ray-head", "ray-worker", "build"), start=2)
    )
    healthy = " ".join(services["ray-head"]["healthcheck"]["test"][1:])
    script = f"{head} & until {healthy}; do sleep 1; done; {worker} & {build}"
    script = script.replace("ray-head", "127.0.0.2").replace("$$", "$")
    prep_env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "t" * 32, "DATASET": "demo.toml"}
    write_jsonl(tmp_path / "in.jsonl", sentences(3000))
    recipe = 'source = {train = "in.jsonl", val_fraction = 0.05}\ntokenizer.name = "bytes"\n'
    (tmp_path / "demo.toml").write_text(f"{recipe}pack.seq_len = 64\n")
    # `ray start --address` refuses Ray's loopback mode; the namespace has no other address anyway.
    prep_env = on_loopback(prep_env) | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}

    trainer_env, entry = follow_dockerfile("trainer", tmp_path)
    assert not {"ray", "tokenizers", "pyarrow"} & installed(trainer_env, tmp_path)
    train = " ".join([*entry, *services["trainer"]["command"], "--steps 3 --global-batch 64"])
    train = train.replace("/work/", "")
    script += f"""
        mkdir gpu && cd gpu
        PATH={shlex.quote(trainer_env["PATH"])} PET_LOCAL_ADDR=127.0.0.1 {train}
    """
    (tmp_path / "s3").mkdir()
    with_bucket = ["env", "-C", ROOT, sys.executable, "-m", "tests.support.s3", tmp_path / "s3"]
    prefix = [*sealed_off(), *with_bucket, "env", "-C", tmp_path]
    prep_env |= {"SHARDS": "s3://bucket/demo"}
    assert "on Ray" in shell(private_tmp(script), tmp_path, prep_env, prefix)
    assert '"val_loss"' in (tmp_path / "gpu/runs/demo/metrics.jsonl").read_text()
    assert list(tmp_path.glob("gpu/cache/*/*.shard"))


def test_this_environment_has_the_oldest_ray_that_is_admitted():
    [oldest] = re.findall(r'"ray>=([\d.]+),', (ROOT / "pyproject.toml").read_text())
    assert metadata.version("ray") == f"{oldest}.0"


def test_ray_job_submit(tmp_path):
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    submit_a_job(tmp_path, os.environ | {"PATH": path})


def submit_a_job(folder, env):
    write_jsonl(folder / "in.jsonl", sentences(50))
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    env = env | {"HOME": str(folder), "RAY_AUTH_TOKEN": "t" * 32, "RAY_AUTH_MODE": "token"}
    script = f"""
        ray start --head --num-cpus 1 --resources '{{"TPU":0}}' --object-store-memory 200000000
        ray job submit --address http://127.0.0.1:8265 -- \
            prep build {folder}/in.jsonl --out {folder}/out --tokenizer bytes --val-fraction 0
    """
    assert "on Ray" in shell(private_tmp(script), folder, on_loopback(env), sealed_off())
    assert texts_of(folder / "out") == sentences(50)


def private_tmp(script):
    """Gives Ray a folder with a short path, on a file system that ends with the script."""
    return f"mount -t tmpfs tmpfs /dev/shm; export RAY_TMPDIR=/dev/shm\n{script}"


def on_loopback(env):
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled:"}
    return env | quiet | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
