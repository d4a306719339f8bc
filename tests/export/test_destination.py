import os
import resource
import signal
import subprocess
import sys

import pytest

import prep
from prep.export import destination, export
from tests.support.by_hand import write_dataset
from tests.support.commands import run_prep, spawn_prep


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data", [[[n] * 500 for n in range(40)]], [[[7, 256]]])


@pytest.fixture
def out(tmp_path, data):
    """A folder that holds an earlier export."""
    assert run(data, tmp_path / "out", "datatrove", "--shard-tokens", 5000).returncode == 0
    return tmp_path / "out"


def run(data, to, format="nanogpt", *flags):
    return run_prep("export", data, "--format", format, "--to", to, *flags)


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.mark.slow
@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.parametrize("format", ["datatrove", "olmo", "parquet"])
def test_replacing_an_export_equals_a_first_one(data, out, monkeypatch, can_exchange, format):
    if not can_exchange:
        monkeypatch.setattr(destination, "_exchange", lambda *folders: False)
    out.chmod(0o750)
    assert run(data, out, format).returncode == 0
    assert run(data, out.parent / "new/fresh", format).returncode == 0
    assert contents(out) == contents(out.parent / "new/fresh")
    assert out.stat().st_mode & 0o777 == 0o750
    assert sorted(os.listdir(out.parent)) == ["data", "new", "out"]


def test_an_empty_folder_is_used_also_through_a_link(data, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to("disk")
    assert run(data, tmp_path / "link").returncode == 0
    assert (tmp_path / "link").is_symlink() and (tmp_path / "disk/train.bin").exists()


def test_an_older_version_can_be_exported(data, tmp_path):
    version = prep.open_dataset(data).version
    write_dataset(data, [[[1, 256]]])
    assert run(f"{data}@{version[:8]}", tmp_path / "old").returncode == 0
    assert (tmp_path / "old/train.bin").stat().st_size == 40 * 500 * 2


def test_the_earlier_export_stands_until_the_new_one_is_whole(data, out):
    before, seen = contents(out), []
    export(prep.open_dataset(data), "megatron", out, progress=lambda _: seen.append(contents(out)))
    assert seen == [before, before] and (out / "train.idx").exists()


@pytest.mark.parametrize("name", ["prepare.py", ".gitignore", "train/notes.txt", "train/000000.ds"])
def test_a_file_that_the_export_did_not_write_is_never_deleted(data, out, name):
    (out / name).write_text("mine")
    before = contents(out)
    done = run(data, out)
    assert done.returncode == 2 and name in done.stderr
    assert contents(out) == before


def test_another_tools_output_is_not_taken_for_ours(data, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/train.bin").write_bytes(b"ids")
    assert run(data, tmp_path / "theirs").returncode == 2
    assert contents(tmp_path / "theirs") == {"train.bin": b"ids"}


def test_a_file_added_during_the_export_is_kept(data, out):
    with pytest.raises(prep.UsageError, match="late"):
        export(prep.open_dataset(data), "nanogpt", out, progress=lambda _: (out / "late").touch())
    assert (out / "late").exists() and (out / "train/000000.ds").exists()


@pytest.mark.parametrize(
    ("to", "reason"),
    [
        ("../data", "dataset's own folder"),
        ("../data/shards/new", "dataset's own folder"),
        ("..", "not part of an earlier export"),
        ("../other", "holds a dataset"),
        ("../other/manifest.json", "is a file"),
        (".", "working directory"),
        ("s3://bucket/tokens", "go to a disk"),
    ],
)
def test_unsuitable_places_are_refused(data, tmp_path, monkeypatch, to, reason):
    write_dataset(tmp_path / "other", [[[1, 256]]])
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    before = contents(tmp_path)
    done = run(data, to)
    assert done.returncode == 2 and reason in done.stderr
    assert contents(tmp_path) == before


def test_a_second_export_to_the_same_folder_is_told_to_wait(data, out):
    codes = []
    export(
        prep.open_dataset(data),
        "megatron",
        out,
        progress=lambda _: codes.append(run(data, out).returncode),
    )
    assert codes == [75, 75] and (out / "train.idx").exists()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nanogpt", "parquet"])
def test_a_failed_write_leaves_the_earlier_export(data, out, format):
    before = contents(out.parent)
    done = spawn_prep(
        *("export", data, "--format", format, "--to", out),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert done.returncode == 1 and "File too large" in done.stderr
    assert "Traceback" not in done.stderr
    assert contents(out.parent) == before


def test_what_a_killed_export_left_is_cleared_by_the_next(data, out):
    before = contents(out)
    script = (
        "import os, sys, prep; from prep.export import export;"
        "die = lambda _: os.kill(os.getpid(), 9);"
        "export(prep.open_dataset(sys.argv[1]), 'megatron', sys.argv[2], progress=die)"
    )
    assert subprocess.run([sys.executable, "-c", script, data, out]).returncode == -signal.SIGKILL
    assert contents(out) == before and len(os.listdir(out.parent)) == 3

    assert run(data, out).returncode == 0
    assert sorted(os.listdir(out.parent)) == ["data", "out"]
    assert sorted(os.listdir(out)) == [destination.FILE_LIST, "train.bin", "val.bin"]


def test_a_shard_cut_short_after_opening_stops_the_export(data, tmp_path):
    dataset = prep.open_dataset(data)
    os.truncate(data / dataset["train"].shards[0].bin, 100)
    with pytest.raises(prep.DataError, match="shorter than its index"):
        export(dataset, "nanogpt", tmp_path / "out")
    assert os.listdir(tmp_path) == ["data"]
