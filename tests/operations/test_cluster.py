import shutil
import socket
import subprocess

from tests.support.cluster import two_nodes
from tests.support.commands import PREP, spawn_prep
from tests.support.corpus import published
from tests.support.faults import with_private_disk
from tests.support.paths import ROOT


def test_a_cluster_is_checked_before_any_work_and_survives_a_lost_node(update, tmp_path):
    private = tmp_path / "private"
    only_here = with_private_disk(private)

    def refusal(*command, **extra):
        done = subprocess.run(command, env=env | extra, capture_output=True, text=True)
        assert done.returncode == 1, done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr

    with two_nodes() as (env, kill_node_of):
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

        with update.trap.holding(*update.args, env=env) as (driver, worker):
            kill_node_of(worker)
            update.trap.release()
            summary, errors = driver.communicate()
    assert (driver.returncode, "A worker was lost" in errors) == (0, True), errors
    assert "on Ray" in summary
    assert published(update.out) == update.new


def test_a_cluster_that_is_down_means_try_later(update):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        done = spawn_prep("build", *update.args, "--address", address)
    assert (done.returncode, address in done.stderr) == (75, True)
