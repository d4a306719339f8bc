import os
import shutil
import time
from unittest.mock import Mock

import pytest

import prep
from prep.dataset.versions import pin, unpin
from prep.store import Disk
from tests.support.chats import build_chats, numbered_chats
from tests.support.commands import run_prep
from tests.support.corpus import files_holding, published, sentences
from tests.support.faults import small_disk
from tests.support.libraries import sentencepiece_model
from tests.support.nightly import kept, listed, rotate_logs
from tests.support.served import files_of


def test_older_versions_are_listed_in_order_and_open_by_prefix(nightly):
    versions = [nightly.build(night)["version"] for night in range(4)]
    assert kept(nightly.out) == versions
    assert nightly.texts(f"{nightly.out}@{versions[1][:6]}") == sentences(100, 1)
    with pytest.raises(prep.UsageError, match="prep versions"):
        prep.open_dataset(f"{nightly.out}@{'0' * 16}")


def test_a_rollback_holds_against_builds_and_gc_until_released(nightly):
    good = nightly.build(0)["version"]
    bad = nightly.build(1)["version"]
    assert run_prep("rollback", nightly.out).returncode == 0
    documents = 103 if nightly.is_mix else 100
    states = [(each["version"], each["documents"], each["held"]) for each in listed(nightly.out)]
    assert states == [(good, documents, True), (bad, documents, False)]

    later = nightly.build(2, "--keep", 1)
    assert later["status"] == "held"
    assert nightly.texts() == sentences(100, 0)
    assert kept(nightly.out) == [good, later["version"]]

    run_prep("rollback", nightly.out, "--release")
    released = nightly.build(2)
    assert (released["status"], released["units"]["built"]) == ("built", 0)
    assert nightly.texts() == sentences(100, 2)


def test_a_rollback_passes_over_a_version_that_was_rejected_before(nightly):
    nightly.build(0)
    nightly.build(1)
    run_prep("rollback", nightly.out)
    nightly.build(2)
    run_prep("rollback", nightly.out, "--release")
    nightly.build(3)
    rotate_logs(nightly.out)
    run_prep("rollback", nightly.out)
    assert nightly.texts() == sentences(100, 0)


def test_a_hold_outlasts_a_lost_manifest(nightly):
    nightly.build(0)
    nightly.build(1)
    run_prep("rollback", nightly.out)
    nightly.manifest.unlink()
    assert nightly.build(1)["status"] == "held"
    assert nightly.texts() == sentences(100, 0)


def test_a_damaged_old_version_is_listed_but_not_rolled_back_to(nightly):
    old = nightly.build(0)["version"]
    shard = min(nightly.data.glob("shards/*.bin"))
    shard.write_bytes(shard.read_bytes()[::-1])
    new = nightly.build(1)["version"]
    run_prep("verify", f"{nightly.out}@{old}")
    assert shard.name in run_prep("rollback", nightly.out).stderr

    (nightly.out / f"versions/{old}.json").write_text("")
    assert kept(nightly.out) == [old, new]
    assert "damaged" in run_prep("versions", nightly.out).stdout


def test_gc_leaves_just_the_kept_version_and_files_that_are_not_ours(nightly):
    for night in range(3):
        nightly.build(night, "--set", "pack.mode=best_fit")
    theirs = {"NOTES.md", "shards/mine.bin", "tmp/scratch.txt", "versions/notes.json"}
    for name in theirs:
        (nightly.data / name).write_text("mine")
    assert run_prep("gc", nightly.out, "--keep", 1).returncode == 0

    ours = {".shardmill", "runs.jsonl", "history.json"}
    left = {name for name in files_of(nightly.data) if not name.startswith(("cache/", "pins/"))}
    assert left == published(nightly.data).keys() | theirs | ours
    assert nightly.build(2, "--set", "pack.mode=best_fit")["status"] == "unchanged"


def test_gc_spares_a_version_while_a_reader_has_it_open(nightly):
    old = nightly.build(0)["version"]
    dataset = prep.open_dataset(nightly.out)
    new = nightly.build(1, "--keep", 1)["version"]
    assert bytes(nightly.train(dataset)[0][:-1].tolist()).decode() == sentences(1, 0)[0]
    assert nightly.texts(f"{nightly.out}@{old}") == sentences(100, 0)
    assert kept(nightly.out) == [old, new]

    del dataset
    run_prep("gc", nightly.out, "--keep", 1)
    assert files_holding(nightly.out, sentences(1, 0)[0]) == []
    assert kept(nightly.out) == [new]


def test_gc_spares_a_pinned_version_until_its_run_ends(nightly, tmp_path):
    old, run = nightly.build(0)["version"], tmp_path / "run"
    run.mkdir()
    pin(nightly.out, old, run)
    new = nightly.build(1, "--keep", 1)["version"]
    assert run_prep("verify", f"{nightly.out}@{old}").returncode == 0

    unpin(nightly.out, old, run)
    run_prep("gc", nightly.out, "--keep", 1)
    assert kept(nightly.out) == [new]


def test_gc_keeps_the_units_of_an_attempt_that_did_not_publish(nightly):
    nightly.build(0)
    with open(nightly.source / "a.jsonl", "a") as file:
        file.write("not JSON\n")
    larger_units = "--set", "shard.source_mb=1"
    assert nightly.run(*larger_units).returncode == 1
    run_prep("gc", nightly.out, "--keep", 1)
    assert nightly.rebuild(*larger_units, "--max-bad", 1)["units"] == {"built": 0, "reused": 1}


def test_a_copy_without_the_bookkeeping_still_opens(nightly):
    nightly.build(0)
    for folder in nightly.out / "versions", nightly.data / "cache":
        shutil.rmtree(folder)
    assert nightly.texts() == sentences(100, 0)


@pytest.mark.parametrize("command", [["gc", "--keep", "1"], ["rollback"], ["versions"], ["verify"]])
def test_commands_refuse_a_folder_that_is_no_dataset(tmp_path, command):
    done = run_prep(command[0], tmp_path / "typo", *command[1:])
    assert (done.returncode, "No dataset" in done.stderr) == (1, True)
    assert not (tmp_path / "typo").exists()


@pytest.fixture
def pinned(nightly, tmp_path):
    """An old version that a run has pinned, and that run's folder."""
    old, run = nightly.build(0)["version"], tmp_path / "home/run"
    run.mkdir(parents=True)
    pin(nightly.out, old, run)
    nightly.build(1)
    return old, run


@pytest.fixture
def gc_on_day(nightly, monkeypatch):
    start = time.time()

    def collect(day):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: start + day * 86400)
            return run_prep("gc", nightly.out, "--keep", 1)

    return collect


def test_a_pin_lapses_a_week_after_its_folder_is_first_missed(nightly, pinned, gc_on_day):
    old, run = pinned
    gc_on_day(0)
    moved = run.rename(run.with_name("moved"))
    assert f"its pin on {old} lapses on" in gc_on_day(30).stderr
    moved.rename(run)
    gc_on_day(33)
    run.rmdir()
    assert "which is gone" in gc_on_day(40).stdout
    nightly.build(1)
    gc_on_day(46.9)
    assert old in kept(nightly.out)
    assert f"its pin on {old} has lapsed" in gc_on_day(47.1).stderr
    assert old not in kept(nightly.out)
    assert list(nightly.out.glob("pins/*")) == []


def test_a_pin_stands_when_its_folder_cannot_be_seen(nightly, pinned, gc_on_day, monkeypatch):
    old, run = pinned
    stat = os.stat

    def as_another_user(path, **options):
        if str(path) == str(run):
            raise PermissionError(13, "Permission denied")
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", as_another_user)
    gc_on_day(0)
    assert f"{old}  pinned by {run}\n" in gc_on_day(30).stdout


def test_gc_stops_at_pins_that_it_can_list_but_not_examine(nightly, pinned, monkeypatch):
    def denied():
        raise PermissionError(13, "Permission denied")

    def scandir(path, scandir=os.scandir):
        if not str(path).endswith("/pins"):
            return scandir(path)
        return [Mock(is_dir=lambda **_: False, stat=denied) for _ in scandir(path)]

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        assert "Permission denied" in run_prep("gc", nightly.out, "--keep", 1).stderr
    assert pinned[0] in kept(nightly.out)


def test_gc_does_not_take_a_version_that_it_may_not_read_for_damaged(nightly, monkeypatch):
    old = nightly.build(0)["version"]
    nightly.build(1)
    read = Disk.read

    def as_a_bucket_denies(self, name):
        if name == f"versions/{old}.json":
            raise prep.DataError("Access denied")
        return read(self, name)

    with monkeypatch.context() as patch:
        patch.setattr(Disk, "read", as_a_bucket_denies)
        assert "Access denied" in run_prep("gc", nightly.out, "--keep", 2).stderr
    assert run_prep("verify", f"{nightly.out}@{old}").returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dataset"])
def test_gc_frees_a_disk_that_is_full(tmp_path, nightly):
    with small_disk(tmp_path / "disk") as (disk, remount):
        nightly.out = disk / "out"
        newest = [nightly.build(night)["version"] for night in range(3)][-1]
        remount(f"size={shutil.disk_usage(disk).used + 4096}")
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(100_000))
        for version in kept(nightly.out)[:-1]:  # Or their pages would make room for the cache.
            os.link(nightly.out / f"versions/{version}.json", disk / version)
        assert run_prep("gc", nightly.out, "--keep", 1).returncode == 0
        assert shutil.disk_usage(disk).free > 0
        assert kept(nightly.out) == [newest]
        assert nightly.build(2)["status"] == "unchanged"


def test_gc_removes_every_file_of_an_unused_tokenizer(nightly, tmp_path):
    sentencepiece_model(tmp_path / "spiece.model")
    nightly.build(0, "--tokenizer", tmp_path / "spiece.model")
    assert list(nightly.data.glob("tokenizers/*/reference.model"))
    nightly.build(0, "--keep", 1)
    used = nightly.train(prep.open_dataset(nightly.out)).dataset.tokenizer_path
    assert list(nightly.data.glob("tokenizers/*")) == [used]


def test_gc_removes_the_loss_masks_and_generation_config_of_old_conversations(tmp_path):
    build_chats(tmp_path, numbered_chats(5, seed=1), "--set", "tokenizer.bos=<s>")
    old = {*tmp_path.glob("data/shards/*.mask"), *tmp_path.glob("data/*/*/generation_config.json")}
    build_chats(tmp_path, numbered_chats(5, seed=2), "--keep", 1)
    assert (len(old), [path for path in old if path.exists()]) == (2, [])
    files = {name for name in files_of(tmp_path / "data") if name.startswith(("shards", "token"))}
    assert files < published(tmp_path / "data").keys()


def test_a_build_says_when_old_versions_outweigh_the_current_one(nightly):
    def warns(count, *args):
        nightly.write(sentences(count, seed=count))
        return f"run: prep gc {nightly.out} --keep 1" in nightly.run(*args).stderr

    assert [warns(100), warns(150), warns(160), warns(170, "--keep", 1)] == [0, 0, 1, 0]
