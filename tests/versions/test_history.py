"""The order of versions, and what guards and rollbacks go by, outlast the run log and any crash."""

import json
import os
import shutil
import threading

import pytest

from prep.store import Disk
from prep.versions.history import History
from tests.support.commands import build, run_prep
from tests.support.corpus import sentences
from tests.support.nightly import kept, listed, rotate_logs
from tests.support.paths import ROOT
from tests.support.served import files_of

RELEASED = ROOT / "tests/upgrade/b6177c9"
FROZEN = ROOT / "tests/format_1/history.json"


def reverse_times(folder, versions):
    """As a copy or a checkout may leave them."""
    for age, version in enumerate(versions):
        os.utime(folder / f"versions/{version}.json", (1e9 - age, 1e9 - age))


def test_versions_keep_their_order_and_dates_when_the_log_is_rotated(nightly):
    versions = [nightly.build(night)["version"] for night in range(4)]
    before = listed(nightly.out)
    rotate_logs(nightly.out)
    reverse_times(nightly.out, versions)
    assert listed(nightly.out) == before
    nightly.build(3, "--keep", 2)
    assert kept(nightly.out) == versions[2:]


def test_a_version_that_is_made_again_is_the_newest(nightly):
    first, second, _ = (nightly.build(night)["version"] for night in (0, 1, 0))
    rotate_logs(nightly.out)
    assert kept(nightly.out) == [second, first]
    run_prep("rollback", nightly.out)
    assert nightly.texts() == sentences(100, 1)


def test_a_rollback_to_a_rejected_version_accepts_it_again(nightly):
    *_, last = (nightly.build(night)["version"] for night in range(2))
    for step in [], [last], ["--release"]:
        assert run_prep("rollback", nightly.out, *step).returncode == 0
    nightly.build(2)
    run_prep("rollback", nightly.out)
    assert nightly.texts() == sentences(100, 1)


def test_the_shrink_guard_knows_the_current_recipe_after_a_failed_attempt_and_rotation(nightly):
    shortest = "--set", "clean.min_chars=20"
    nightly.build(0, *shortest)
    assert nightly.run("--set", "clean.min_chars=2000").returncode == 1  # The cache now has this.
    nightly.write(sentences(10) + ["Access denied"] * 90)
    for _night in range(2):
        rotate_logs(nightly.out)
        done = nightly.run(*shortest)
        assert (done.returncode, "same recipe now keeps 10" in done.stderr) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("night", [2, 0], ids=["new", "made again"])
def test_a_kill_at_any_write_leaves_a_true_history(nightly, tmp_path, monkeypatch, night):
    """A copy of the folder before each write is what a kill there would leave."""
    versions = [nightly.build(each)["version"] for each in range(2)]
    copies, one_at_a_time, put_file = [], threading.Lock(), Disk.put_file

    def copy_first(self, name, scratch):
        with one_at_a_time:
            if name.endswith(".json") and not name.startswith(("origins/", "tokenizers/")):
                copies.append(tmp_path / f"kill-{len(copies)}")
                shutil.copytree(nightly.out, copies[-1], ignore=shutil.ignore_patterns("tmp"))
            put_file(self, name, scratch)

    with monkeypatch.context() as patch:
        patch.setattr(Disk, "put_file", copy_first)
        new = nightly.build(night)["version"]
    outcomes = set()
    for copy in copies:
        rotate_logs(copy)
        outcomes.add(is_published := nightly.texts(copy) == sentences(100, night))
        assert kept(copy)[-2:] == ([versions[1], new] if is_published else versions)
        assert run_prep("rollback", copy).returncode == 0
        assert nightly.texts(copy) == sentences(100, 1 if is_published else 0)
        if not is_published:  # Nor does a rollback ever lead to a version that nobody has seen.
            assert "no earlier version" in run_prep("rollback", copy).stderr
    assert outcomes == {False, True}


def test_a_damaged_history_is_made_anew_from_the_log(nightly):
    versions = [nightly.build(night)["version"] for night in range(3)]
    reverse_times(nightly.out, versions)
    (nightly.out / "history.json").write_text('{"format": 1, "versions": [{"ver')
    assert "history.json is damaged" in run_prep("versions", nightly.out).stderr
    nightly.rebuild()
    rotate_logs(nightly.out)
    assert (kept(nightly.out), run_prep("versions", nightly.out).stderr) == (versions, "")


def test_a_history_of_a_later_release_is_not_written_over(nightly):
    nightly.build(0)
    (history := nightly.out / "history.json").write_text('{"format": 2}')
    for done in nightly.run(), run_prep("gc", nightly.out, "--keep", 1):
        assert (done.returncode, "Upgrade shardmill" in done.stderr) == (1, True)
    assert history.read_text() == '{"format": 2}'


def test_versions_that_an_earlier_release_adds_are_the_newest(nightly):
    versions = [nightly.build(0)["version"]]
    before = (nightly.out / "history.json").read_bytes()
    versions += [nightly.build(night)["version"] for night in (1, 2)]
    (nightly.out / "history.json").write_bytes(before)  # Such a release writes only the log.
    reverse_times(nightly.out, versions)
    assert kept(nightly.out) == versions


def test_an_old_log_that_a_crash_cut_short_still_gives_the_order(nightly):
    versions = [nightly.build(night)["version"] for night in range(3)]
    first, second, third = (nightly.out / "runs.jsonl").read_text().splitlines()
    (nightly.out / "history.json").unlink()
    reverse_times(nightly.out, versions)
    for lines in [first, second[:-200], third], [first, second, third[:-200]]:
        (nightly.out / "runs.jsonl").write_text("\n".join(lines))
        assert kept(nightly.out) == versions


def test_with_neither_history_nor_log_the_files_times_give_the_order(nightly):
    versions = [nightly.build(night)["version"] for night in range(3)]
    reverse_times(nightly.out, versions)
    rotate_logs(nightly.out)
    (nightly.out / "history.json").unlink()
    assert kept(nightly.out) == [versions[1], versions[0], versions[2]]


@pytest.fixture
def released(tmp_path, kind):
    """Three versions that an earlier release built, and then rolled back from the last."""
    name = {"dataset": "history", "mix": "mix_history"}[kind]
    out = shutil.copytree(RELEASED / name, tmp_path / name)
    runs = [json.loads(line) for line in (out / "runs.jsonl").read_text().splitlines()[:3]]
    reverse_times(out, [run["version"] for run in runs])
    return out, runs


def test_reading_an_old_folder_writes_nothing_to_it(released, tmp_path):
    out, _ = released
    before = files_of(out)
    for command in ["versions"], ["verify"], ["inspect"], ["dropped"], ["sync", tmp_path / "copy"]:
        assert run_prep(command[0], out, *command[1:]).returncode == 0
    assert files_of(out) == before


@pytest.mark.parametrize("command", ["build", "gc"])
def test_an_old_folder_gets_its_history_from_its_log(released, command):
    out, runs = released
    if command == "build":
        build(RELEASED / f"source/{out.name}.toml", "--out", out)
    else:
        assert run_prep("gc", out, "--keep", 3).returncode == 0
    entries = json.loads((out / "history.json").read_text())["versions"]
    if command == "build" and runs[-1].pop("selection", None):  # It made that version again.
        assert entries[-1].pop("selection").startswith("recipe-")
        assert entries[-1].pop("tokenizer") == "local"
        assert "[source]" in entries[-1].pop("recipe")
    assert entries == [
        {"version": run["version"], "made": run["time"]}
        | {key: run[key] for key in ["selection"] if key in run}
        | ({"rejected": True} if run is runs[-1] else {})
        for run in runs
    ]
    rotate_logs(out)
    assert kept(out) == [run["version"] for run in runs]


def test_the_frozen_history_is_read_and_written_as_it_was(tmp_path):
    """Its build was killed just after it had replaced the manifest."""
    out = shutil.copytree(RELEASED / "history", tmp_path / "out")
    rotate_logs(out)
    shutil.copy(FROZEN, out)
    assert [(e["version"][:4], e["made"][11:19], e["current"]) for e in listed(out)] == [
        ("38bb", "02:00:01", False),
        ("3cc9", "02:00:02", False),
        ("ab5f", "02:00:03", True),
    ]
    History(Disk(str(out))).save()
    frozen = json.loads(FROZEN.read_text())
    settled = {"format": 1, "versions": [*frozen["versions"], frozen["pending"]]}
    for entry in settled["versions"]:
        entry.pop("cleaning", None)  # Nothing goes by it any more.
    assert json.loads((out / "history.json").read_text()) == settled
    assert " 38bb" in run_prep("rollback", out).stdout
