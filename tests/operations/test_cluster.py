import os
import re
import shutil
import socket
import subprocess
import sys

import pytest

from tests.support import crawls
from tests.support.cluster import ray_cluster
from tests.support.commands import PREP, spawn_prep
from tests.support.corpus import published, sentences, texts_of, write_jsonl
from tests.support.fasttext_model import classifier
from tests.support.faults import with_private_disk
from tests.support.paths import ROOT

_PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.mark.slow
def test_a_cluster_is_checked_before_any_work_and_survives_a_lost_node(update, tmp_path):
    private = tmp_path / "private"
    only_here = with_private_disk(private)

    def refusal(*command, **extra):
        done = subprocess.run(command, env=env | extra, capture_output=True, text=True)
        assert done.returncode == 1, done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr

    with ray_cluster(nodes=2) as cluster:
        env = cluster.env
        build = [*PREP, "build", "--tokenizer", "bytes", "--out"]
        unseen = refusal(*only_here, *build, private / "out", update.source)
        assert f"cannot see the output {private}/out" in unseen

        fill = ["sh", "-c", f'echo text > {private}/a.txt && exec "$@"', "sh"]
        unseen = refusal(*only_here, *fill, *build, tmp_path / "a", private / "a.txt")
        assert f"cannot see the input {private}/a.txt" in unseen

        other = shutil.copytree(ROOT / "prep", tmp_path / "other/prep")
        (other / "new_feature.py").write_text("NEW = True\n")
        mismatch = refusal(*build, tmp_path / "b", update.source, PYTHONPATH=str(other.parent))
        assert "Install the same version on every node" in mismatch
        assert not list(tmp_path.glob("[ab]/shards"))

        # Ray puts the driver's folder first on its workers' path, ahead of the real package.
        (tmp_path / "prep.py").write_text("raise SystemExit('an old one-off script')")
        with update.trap.holding(*update.args, env=env, cwd=tmp_path) as (driver, worker):
            cluster.kill_node_of(worker)
            update.trap.release()
            summary, errors = driver.communicate()
    assert (driver.returncode, "A worker was lost" in errors) == (0, True), errors
    assert "on Ray" in summary
    assert published(update.out) == update.new


@pytest.mark.slow
def test_a_node_must_match_the_driver_in_unicode_and_in_the_libraries_that_the_recipe_uses(
    tmp_path,
):
    (site := tmp_path / "site").mkdir()
    for package in "pycld2", "fasttext_predict", "resiliparse":
        (info := site / f"{package}-0.0.1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 0.0.1\n")
    (tmp_path / "text.wet").write_bytes(crawls.wet(sentences(3)))
    (tmp_path / "pages.warc").write_bytes(crawls.response(crawls.page("A page.").encode()))
    for_the_library = classifier({"good": {"the": 1}, "bad": {"the": -1}}, loss="ova")
    (tmp_path / "model.bin").write_bytes(for_the_library)

    def build(source, step=""):
        (recipe := tmp_path / "recipe.toml").write_text(
            f'source.train = "{source}"\nsource.val_fraction = 0\nclean.steps = [{step}]'
        )
        shutil.rmtree(out := tmp_path / "out", ignore_errors=True)
        env = cluster.env | {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}"}
        done = spawn_prep("build", recipe, "--out", out, "--tokenizer", "bytes", env=env)
        assert (out / "manifest.json").exists() == (done.returncode == 0), done.stderr
        return done

    with ray_cluster(nodes=1) as cluster:
        assert "on Ray" in build("text.wet").stdout
        for library, source, step in [
            ("pycld2", "text.wet", '"language"'),
            ("fasttext", "text.wet", '{ step = "fasttext", model = "model.bin", label = "good" }'),
            ("resiliparse", "pages.warc", ""),
        ]:
            refusal = build(source, step).stderr
            assert re.search(rf"runs {library} [\d.]+, and this machine 0\.0\.1\.", refusal), (
                refusal
            )
        (site / "sitecustomize.py").write_text("import unicodedata as u; u.unidata_version = '99'")
        assert re.search(r"Unicode [\d.]+, and this machine 99", build("text.wet").stderr)


_COUNT_TASKS = """
import sys, ray
from prep.tasks.executor import Executor
from prep.store import open_store

def task_id(context, job):
    return ray.get_runtime_context().get_task_id()

with Executor("auto", None, None) as executor:
    executor.expect([1] * 240, open_store(sys.argv[1]))
    print(len({task for _, task in executor.map(task_id, None, range(240))}))
"""


def wait_for_line(process, text):
    assert any(text in line for line in process.stderr), f"it never said {text!r}"


@pytest.mark.slow
def test_a_cluster_without_cpus_is_reported_and_offered_every_job(tmp_path):
    command = [sys.executable, "-c", _COUNT_TASKS, tmp_path]
    with ray_cluster(nodes=0) as cluster, cluster.driver(command, **_PIPES) as driver:
        wait_for_line(driver, "no free CPU to run on (0 in all)")
        cluster.add_node()
        tasks, errors = driver.communicate()
    assert tasks == "240\n", errors


@pytest.mark.slow
def test_a_cluster_whose_cpus_are_all_taken_is_reported(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", sentences(10))
    script = """if True:
        import os, ray, prep
        from prep.tasks.executor import on_ray
        on_ray._PATIENCE_SECONDS = 0
        ray.init(address=os.environ["RAY_ADDRESS"])
        ray.get((taken := ray.util.placement_group([{"CPU": 1}])).ready())
        prep.build("in.jsonl", "out", set={"tokenizer.name": "bytes", "source.val_fraction": 0})
    """
    command = [sys.executable, "-c", script]
    with ray_cluster(nodes=1) as cluster, cluster.driver(command, cwd=tmp_path, **_PIPES) as driver:
        wait_for_line(driver, "no free CPU to run on (1 in all)")
        cluster.add_node()
        driver.communicate()
    assert texts_of(tmp_path / "out") == sentences(10)


@pytest.mark.slow
def test_a_node_that_joins_later_is_checked_too(update, tmp_path):
    (without := tmp_path / "without").mkdir()
    (without / "prep.py").write_text("raise ImportError('not installed')")
    command = [*PREP, "build", *map(str, update.args)]
    # Not from the checkout: Ray would put that on the node's path, with the real package in it.
    with ray_cluster(nodes=0) as cluster, cluster.driver(command, cwd=tmp_path, **_PIPES) as driver:
        wait_for_line(driver, "no free CPU")
        cluster.add_node(python_path=without)
        wait_for_line(driver, "cannot import shardmill (not installed). Install the same version")
        assert driver.wait() == 1
    assert published(update.out) == update.old


@pytest.mark.slow
def test_a_cluster_that_is_down_means_try_later(update):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        done = spawn_prep("build", *update.args, "--address", address)
    assert (done.returncode, address in done.stderr) == (75, True)


@pytest.mark.slow
def test_a_cluster_builds_every_source_of_a_mix(tmp_path):
    names = "web", "code"
    for seed, name in enumerate(names):
        write_jsonl(tmp_path / f"{name}.jsonl", sentences(20, seed))
    recipe = tmp_path / "mix.toml"
    recipe.write_text("".join(f'[sources.{n}]\ntrain = "{n}.jsonl"\nweight = 1\n' for n in names))
    flags = "--out", tmp_path / "out", "--tokenizer", "bytes", "--val-fraction", 0
    with ray_cluster(nodes=1) as cluster:
        done = spawn_prep("build", recipe, *flags, env=cluster.env)
    assert (done.returncode, done.stdout.count("on Ray")) == (0, 2), done.stderr
    assert texts_of(tmp_path / "out/code") == sentences(20, seed=1)
