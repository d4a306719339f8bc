"""The versions that hold a taken-down document: barring them, and erasing them."""

import json
import os
import shutil

import pytest

import prep
from prep.dataset.versions import pin, unpin
from tests.support.commands import run_prep
from tests.support.corpus import (
    files_holding,
    write_jsonl,
)
from tests.support.nightly import kept, rotate_logs
from tests.support.takedowns import LOWER, SECRET, TEXTS, UNLISTED, hash_of

ONE = hash_of(SECRET)


def test_rollback_refuses_a_version_that_holds_it_but_not_an_earlier_one(site):
    site.write(TEXTS[:100])
    earlier = site.build()["version"]
    site.write(TEXTS)
    before, after = site.take_down()
    site.list.unlink()  # The folder remembers.
    done = run_prep("rollback", site.out)
    assert done.returncode == 1
    assert f"Version {before} holds the excluded document {ONE}" in done.stderr
    assert prep.open_dataset(site.out).version == after
    assert not (site.out / "hold").exists()
    assert run_prep("rollback", site.out, earlier).returncode == 0


def test_a_hash_counts_before_any_build_has_succeeded_with_it(site):
    before = site.build()["version"]
    write_jsonl(site.source / "b.jsonl", ["new"])
    current = site.build()["version"]
    site.exclude(SECRET)
    assert run_prep("rollback", site.out).returncode == 1
    (site.source / "b.jsonl").write_text("{broken\n")
    assert site.run().returncode == 1
    site.list.unlink()
    done = run_prep("gc", site.out, "--purge")
    assert (done.returncode, f"Removed version {before}" in done.stdout) == (1, True)
    assert (
        f"{current}{site.of} holds the excluded document {ONE}{site.where}.\n  It is the current"
        in done.stderr
    )
    assert run_prep("verify", site.out).returncode == 0


def test_a_hold_that_keeps_it_published_fails_the_build(site):
    site.build()
    write_jsonl(site.source / "b.jsonl", ["new"])
    site.build()
    run_prep("rollback", site.out)
    site.exclude(SECRET)
    for _night in range(2):
        done = site.run()
        assert (done.returncode, f"`prep rollback {site.out} --release`" in done.stderr) == (
            1,
            True,
        )
    done = run_prep("gc", site.out, "--purge")
    assert (done.returncode, "prep rollback --release" in done.stderr) == (1, True)
    assert SECRET in site.texts()
    run_prep("rollback", site.out, "--release")
    site.build()
    assert SECRET not in site.texts()


def test_export_refuses_a_version_that_holds_it(site, tmp_path):
    before, after = site.take_down()
    flags = ("--format", "megatron", "--to", tmp_path / "export")
    for source in [], ["--source", "web"] * site.is_mix:
        done = run_prep("export", f"{site.out}@{before}", *flags, *source)
        assert (done.returncode, f"excluded document {ONE}" in done.stderr) == (1, True)
    assert not (tmp_path / "export").exists()
    assert run_prep("export", f"{site.out}@{after}", *flags).returncode == 0


@pytest.mark.slow
def test_a_purge_leaves_no_file_with_its_tokens_and_builds_write_none(site):
    flags = ("--set", "clean.dedup=true", "--set", "pack.mode=best_fit")
    site.write(TEXTS[:100])
    earlier = site.build(*flags)["version"]
    site.write(TEXTS)
    write_jsonl(site.source / "b.jsonl", ["other", SECRET])  # Only an original keeps this copy.
    other_markers = site.build("--set", "tokenizer.eos=false")["version"]
    before, after = site.take_down(*flags)
    held = files_holding(site.out, SECRET)
    shutil.copy(held[0], site.data / "tmp" / f"{'0' * 32}.part")  # As killed builds leave them.
    shutil.copy(held[0], site.data / "shards" / f"{'0' * 32}.bin")

    done = run_prep("gc", site.out, "--purge")
    assert (done.returncode, done.stderr, files_holding(site.out, SECRET)) == (0, "", [])
    first, *others = done.stdout.splitlines()[:3]
    assert first == f"Removed version {earlier}{site.of}: it is from before the last takedown."
    assert others == [
        f"Removed version {version}{site.of}: it holds the excluded document {ONE}{site.where}."
        for version in (other_markers, before)
    ]
    assert run_prep("verify", f"{site.out}@{after}").returncode == 0
    assert site.build(*flags)["units"]["built"] == 0
    shutil.rmtree(site.data / "cache")
    site.build(*flags)
    assert files_holding(site.out, SECRET) == []


def test_a_purge_erases_the_units_of_a_build_that_never_published(site):
    site.write(TEXTS[:100])
    site.build()
    write_jsonl(site.source / "b.jsonl", [SECRET, {"text": 1}])
    assert site.run().returncode == 1
    assert files_holding(site.out, SECRET)
    site.exclude(SECRET)
    done = run_prep("gc", site.out, "--purge")
    assert (done.returncode, "build or sync again" in done.stderr) == (1, True)
    assert files_holding(site.out, SECRET) == []


def test_a_purge_names_every_run_and_reader_in_its_way(site, tmp_path):
    before, _ = site.take_down()
    runs = [tmp_path / "first-run", tmp_path / "second-run"]
    for run in runs:
        run.mkdir()
        pin(site.out, before, run)
    reader = prep.open_dataset(f"{site.out}@{before}")
    done = run_prep("gc", site.out, "--purge", "--quiet")
    assert done.returncode == 1
    for named in (before, *runs, f"process {os.getpid()} "):
        assert str(named) in done.stderr
    for run in runs:
        unpin(site.out, before, run)
    assert run_prep("gc", site.out, "--purge").returncode == 1
    assert bytes(site.train(reader)[100][:-1].tolist()).decode() == SECRET
    del reader
    assert run_prep("gc", site.out, "--purge").returncode == 0
    assert files_holding(site.out, SECRET) == []


def test_a_version_whose_hashes_are_lost_does_not_pass_for_clean(site):
    site.build()
    old = set(site.data.glob("shards/*.docs"))
    before, _ = site.take_down()
    for path in old - {site.out / name for name in site.published()}:
        path.write_bytes(bytes(path.stat().st_size))
    assert f"{before}{site.of}: it may hold" in run_prep("gc", site.out, "--purge").stdout
    assert files_holding(site.out, SECRET) == []


@pytest.mark.parametrize("purged", ["original", "copy"])
def test_a_purge_removes_every_version_from_before_and_none_since(site, tmp_path, purged):
    folder = site.out if purged == "original" else tmp_path / "copy"

    def publish(*flags):
        version = site.build(*flags)["version"]
        assert purged == "original" or run_prep("sync", site.out, folder).returncode == 0
        return version

    site.write([*TEXTS[:100], f"{SECRET}, before an edit"])
    publish()
    site.write(TEXTS)
    publish(*LOWER)
    publish()
    site.exclude(SECRET)
    since = [publish(), publish(*LOWER)]
    rotate_logs(folder)
    done = run_prep("gc", folder, "--purge")
    assert (done.returncode, done.stderr, kept(folder)) == (0, "", since)
    assert files_holding(folder, SECRET) == files_holding(folder, SECRET.lower()) == []


def test_the_run_log_quotes_no_record_and_a_purge_scrubs_an_old_one(site, tmp_path):
    function = tmp_path / "f.py"
    function.write_text(
        "def f(text, record):\n    assert 'Jane' not in text, text\n    return text\n"
    )
    assert SECRET in site.run("--set", f"clean.function={function}:f").stderr
    assert files_holding(site.out, SECRET) == []
    logs = list(site.out.rglob("runs.jsonl"))
    for log in logs:
        error = json.loads(log.read_text())["error"]
        assert error == f"DataError at {site.source}/a.jsonl, line 101"
        old = json.dumps({"status": "failed", "error": f"b.csv, row 7: bad row '{SECRET}'"})
        log.write_text(f"{log.read_text()}{old}\n{old[:-2]}\n")
    site.take_down()
    assert run_prep("gc", site.out, "--purge").returncode == 0
    assert files_holding(site.out, SECRET) == []
    for log in logs:
        errors = [json.loads(line).get("error") for line in log.read_text().splitlines()]
        assert errors == [error, "Error at b.csv, row 7", None, None]


def test_a_damaged_record_stops_rollback_and_purge_until_a_build_mends_it(site):
    site.take_down()
    for record in site.out.rglob("exclusions"):
        record.write_bytes(record.read_bytes().replace(bytes.fromhex(ONE), bytes(16)))
    for command in ("rollback", site.out), ("gc", site.out, "--purge"):
        assert "exclusions is damaged" in run_prep(*command).stderr
    assert "exclusions is damaged" in site.run(*UNLISTED).stderr
    site.build()
    assert run_prep("gc", site.out, "--purge").returncode == 0


def test_gc_needs_something_to_go_by(site):
    site.build()
    assert run_prep("gc", site.out).returncode == 2
    assert "No document is excluded" in run_prep("gc", site.out, "--purge").stderr


def test_a_copy_learns_the_list_and_takes_no_version_that_breaks_it(site, tmp_path):
    copy, stale = tmp_path / "copy", tmp_path / "stale"
    site.build("--out", stale, "--set", "clean.exclude=")
    run_prep("sync", stale, copy)
    before, _ = site.take_down()
    assert run_prep("sync", site.out, copy).returncode == 0
    for refused in (
        ("rollback", copy),
        ("sync", f"{site.out}@{before}", tmp_path / "new"),
        ("sync", stale, copy),
    ):
        assert f"holds the excluded document {ONE}" in run_prep(*refused).stderr
    assert files_holding(copy, SECRET)
    assert run_prep("gc", copy, "--purge").returncode == 0
    assert files_holding(copy, SECRET) == []
    site.exclude()
    run_prep("restore", site.out, ONE)
    site.build()
    assert "`prep restore`" in run_prep("sync", site.out, copy).stderr
    assert run_prep("restore", copy, ONE).returncode == 0
    assert run_prep("sync", site.out, copy).returncode == 0
    assert SECRET in site.texts(copy)
