"""Excluding a document, and erasing it. With the `bytes` tokenizer its tokens are plain to see."""

import json
import os
import shutil
from unittest import mock

import pytest
import xxhash

import prep
from prep.dataset.versions import pin, unpin
from prep.sources import local
from prep.versions import exclusions, marks
from tests.support.commands import run_prep
from tests.support.corpus import (
    build_small,
    files_holding,
    manifest_of,
    sentences,
    write_jsonl,
)
from tests.support.nightly import Nightly, kept, rotate_logs

SECRET = "Jane lives at 12 Kettle Road, and her boat is the red one by the third lamp at the quay"
TEXTS = [*sentences(100), SECRET, *sentences(100, 1)]


def hash_of(text):
    return xxhash.xxh3_128_hexdigest(text.encode())


class Site(Nightly):
    """A corpus, a list of hashes and what is built from them."""

    def __init__(self, folder, kind):
        super().__init__(folder, kind)
        self.list = folder / "takedowns.txt"
        self.where = ", in the source web" * self.is_mix  # As a purge names a finding.
        self.write(TEXTS)
        self.exclude()

    def exclude(self, *texts):
        self.list.write_text("".join(f"{hash_of(text)}\n" for text in texts))

    def run(self, *flags):
        return super().run("--set", f"clean.exclude={self.list}", *flags)

    build = Nightly.rebuild

    def clean_build(self, *flags):
        clean = self.out.with_name("clean")
        shutil.rmtree(clean, ignore_errors=True)
        self.build(*flags, "--out", clean)
        return self.published(clean)

    def take_down(self, *flags):
        """The versions before and after."""
        before = self.build(*flags)["version"]
        self.exclude(SECRET)
        return before, self.build(*flags)["version"]


@pytest.fixture
def site(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(local, "_SETTLING_NS", 0)  # --limit reuses nothing from a fresh file.
    return Site(tmp_path, kind)


# For what a unit's task does, or the list's parser: neither knows of mixes.
only_a_dataset = pytest.mark.parametrize("kind", ["dataset"])


def test_what_search_prints_takes_a_document_and_its_copies_out(site):
    write_jsonl(site.source / "b.jsonl", ["other", SECRET])
    units = site.build()["units"]["built"]
    site.list.write_text(run_prep("search", site.out, "Kettle Road", "--limit", 1).stdout)
    pending = site.build("--dry-run")["pending"]
    assert [unit["reason"] for unit in pending] == ["clean.exclude changed"] * 2
    assert site.build()["units"] == {"built": 2, "reused": units - 2}
    assert site.texts() == [*sentences(100), *sentences(100, 1), "other"]
    assert manifest_of(site.data)["records"]["dropped"]["excluded"] == 2
    dropped = run_prep("dropped", site.out, "--reason", "excluded", "--json").stdout.splitlines()
    assert [json.loads(line)["origin"]["number"] for line in dropped] == [101, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [(), ("--limit", 150), ("--set", "clean.dedup=true", "--set", "pack.mode=best_fit")]
)
@only_a_dataset
def test_a_rebuild_equals_a_clean_build_as_hashes_come_and_go(site, flags):
    site.build(*flags)
    without_a_list = site.published()
    steps = ([SECRET], None), ([SECRET, TEXTS[0]], None), ([TEXTS[0]], SECRET), ([], TEXTS[0])
    for listed, restored in steps:
        site.exclude(*listed)
        if restored:
            assert run_prep("restore", site.out, hash_of(restored)).returncode == 0
        assert site.build(*flags)["units"]["built"] == 1
        assert site.published() == site.clean_build(*flags)
    assert site.published() == without_a_list


def test_an_unchanged_list_is_not_held_against_the_shards_again(site, monkeypatch):
    site.take_down()
    monkeypatch.setattr(marks, "read_by_content", None)
    monkeypatch.setattr(exclusions, "_parse", None)
    assert site.build()["status"] == "unchanged"


@only_a_dataset
def test_a_pair_is_excluded_by_the_hash_of_both_halves(site):
    site.write([{"text": "q", "a": answer} for answer in "xy"])
    site.list.write_text(xxhash.xxh3_128_hexdigest(b"q\xffx"))
    site.build("--target-field", "a")
    assert [ids.tolist() for ids in prep.open_dataset(site.out)["train"]] == [[113, 256, 121, 256]]


@only_a_dataset
def test_the_funnel_has_a_stage_for_it(site):
    site.take_down("--set", 'clean.where=[["text", "!=", ""]]')
    *_, before, stage = manifest_of(site.data)["records"]["funnel"]
    assert stage == {
        "step": "exclude",
        "documents": 200,
        "bytes": before["bytes"] - len(SECRET),
        "dropped": {"excluded": {"documents": 1, "bytes": len(SECRET)}},
    }


@only_a_dataset
def test_a_trained_tokenizer_never_sees_an_excluded_document(site):
    site.write([*sentences(300), "Ω" * 400])
    keys = {"tokenizer.train.vocab_size": 320, "clean.exclude": site.list}
    for name, listed in ("with", []), ("without", ["Ω" * 400]):
        site.exclude(*listed)
        prep.build(site.source, site.out / name, set=keys)
        model = (site.out / name / "tokenizer.model").read_bytes()
        assert ("ΩΩ".encode() in model) == (name == "with")


def test_a_hash_that_matches_nothing_is_reported_and_once_under_quiet(site):
    site.build()
    site.exclude("never written")
    first, second, aloud = site.run("--quiet"), site.run("--quiet"), site.run("--json")
    assert f"matches no document: {hash_of('never written')}" in first.stderr
    assert (first.returncode, second.stderr) == (0, "")
    assert hash_of("never written") in aloud.stderr
    assert json.loads(aloud.stdout)["status"] == "unchanged"


@pytest.mark.parametrize("limit", [1, 50, 100])
def test_a_hash_past_the_limit_is_not_said_to_match_nothing(site, limit):
    site.exclude(SECRET)
    done = site.run("--quiet", "--limit", limit)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_list_is_parsed_once_for_all_the_sources(site, monkeypatch):
    parse = mock.Mock(wraps=exclusions._parse)
    monkeypatch.setattr(exclusions, "_parse", parse)
    site.exclude(SECRET)
    site.build()
    assert parse.call_count == 1


LOWER, UNLISTED = ("--set", "clean.lowercase=true"), ("--set", "clean.exclude=")


def test_it_stays_out_without_the_list_and_until_it_is_restored(site):
    before, after = site.take_down()
    assert site.build(*UNLISTED)["version"] == after
    site.exclude()
    assert site.build()["version"] == after
    assert run_prep("restore", site.out, hash_of(SECRET).upper()).returncode == 0
    assert run_prep("rollback", site.out).returncode == 0
    run_prep("rollback", site.out, "--release")
    assert site.build()["version"] == before


def test_restore_says_what_keeps_a_document_out(site):
    site.take_down()
    for wrong in "Jane", hash_of(TEXTS[0]):
        assert run_prep("restore", site.out, hash_of(SECRET), wrong).returncode == 2
    if site.is_mix:
        assert "the mix's folder" in run_prep("restore", site.data, hash_of(SECRET)).stderr
    assert f"from {site.list} too" in run_prep("restore", site.out, hash_of(SECRET)).stderr
    site.build()
    assert SECRET not in site.texts()


@pytest.mark.parametrize("known", ["from a shard", "from the source", "as read"])
@only_a_dataset
def test_it_stays_out_when_the_cleaning_changes(site, known):
    if known == "from a shard":
        site.build(*LOWER)
    site.exclude(SECRET if known == "as read" else SECRET.lower())
    if known == "from the source":
        site.build(*LOWER)
    for flags in ("--set", "clean.template=<{text}>"), LOWER, ():
        site.build(*flags)
        assert len(site.texts()) == 200
        assert not any("kettle road" in text.lower() for text in site.texts())


def test_excluding_most_of_a_corpus_is_published_with_a_warning(site):
    site.build()
    site.exclude(*TEXTS[1:])
    assert "200 are dropped as excluded" in site.run("--quiet").stderr
    assert site.texts() == TEXTS[:1]


NEAR = ("--set", "clean.dedup=near")


@pytest.mark.slow
@pytest.mark.parametrize("listed", [SECRET, SECRET.upper()], ids=["kept", "displaced"])
def test_its_near_copies_go_with_it_and_come_back_with_it(site, listed):
    copies = [SECRET.upper(), SECRET + "\n"]
    site.write([TEXTS[0].upper(), *copies], "b.jsonl")
    site.build(*NEAR)
    site.exclude(listed)
    site.build(*NEAR)
    assert site.texts() == [text for text in TEXTS if text != SECRET]
    assert site.published() == site.clean_build(*NEAR)
    assert run_prep("gc", site.out, "--purge").returncode == 0

    site.write([text for text in TEXTS if text != SECRET])
    site.write([f" {SECRET}!"], "c.jsonl")  # A copy that comes after the original has gone.
    for flags in NEAR, ():
        site.build(*flags)
        assert files_holding(site.out, SECRET) == files_holding(site.out, SECRET.upper()) == []
    site.exclude()
    run_prep("restore", site.out, hash_of(listed))
    site.build()
    assert site.texts()[-3:] == [*copies, f" {SECRET}!"]


@pytest.mark.slow
def test_search_finds_all_that_could_be_published(site):
    older, displaced, unfinished = (f"{SECRET}{end}" for end in (" today", "!", " at noon"))
    site.write([*TEXTS[:100], older])
    site.build(*NEAR, "--set", "tokenizer.eos=false")
    site.write(TEXTS)
    site.write(["other", displaced, SECRET], "b.jsonl")
    current = site.build(*NEAR)["version"]
    site.write([unfinished, {"text": 1}], "c.jsonl")
    assert site.run(*NEAR).returncode == 1

    done, source = run_prep("search", site.out, "Kettle Road"), " in web" * site.is_mix
    assert done.stdout.splitlines() == [
        f"{hash_of(SECRET)}  # train document 100{source}: a.jsonl, line 101",
        f"{hash_of(older)}  # not published{source}: a.jsonl, line 101",
        f"{hash_of(displaced)}  # not published{source}: b.jsonl, line 2",
        f"{hash_of(unfinished)}  # not published{source}: in the cache",
    ]
    assert done.stderr == "Found 4 documents, of which 3 not published.\n"
    assert run_prep("search", f"{site.out}@{current}", "Kettle Road").stdout.count("\n") == 1


ONE, TWO = hash_of(SECRET), hash_of(TEXTS[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "typed",
    [
        f"# Requests\n\n  {ONE}\t# Jane\u2028Doe\n{TWO}#\n{ONE}\n# {hash_of(TEXTS[1])}".encode(),
        f"\ufeff{ONE.upper()}\r\n\r\n\ufeff{TWO}\u00a0\r\n".encode(),
        f'"{ONE}"\r{TWO}'.encode(),
        f"{ONE}\r\n{TWO}\r\n".encode("utf-16"),
        f"{ONE} # Zoë\n{TWO}\n".encode("cp1252"),
    ],
)
@only_a_dataset
def test_the_list_is_read_as_people_type_it(site, typed):
    site.list.write_bytes(typed)
    site.build()
    assert site.texts() == [text for text in TEXTS[1:] if text != SECRET]


@pytest.mark.parametrize(
    "line", [ONE[:-1], ONE + "0", f"{ONE} {TWO}", "Jane", f"# Jane{ONE}  # train document 1: a"]
)
@only_a_dataset
def test_a_malformed_line_is_an_error_with_its_number(site, line):
    site.list.write_text(f"# Requests\n\n{line}\n")
    done = site.run()
    assert (done.returncode, "takedowns.txt, line 3: " in done.stderr) == (2, True)
    assert not (site.out / "manifest.json").exists()


@only_a_dataset
def test_the_list_lies_beside_the_recipe_and_must_exist(site, tmp_path):
    recipe = tmp_path / "r.toml"
    recipe.write_text('source.train = ["in"]\nclean.exclude = "takedowns.txt"\n')
    site.exclude(SECRET)
    build_small(recipe, site.out, "--val-fraction", 0)
    assert SECRET not in site.texts()
    site.list.unlink()
    assert f"Cannot read {site.list}" in site.run().stderr


def test_hashes_that_end_in_zero_bytes_or_share_a_half_are_told_apart():
    hexes = ["00" * 16, "01" + "00" * 15, "00" * 15 + "01", "ff" * 16, "ff" * 8 + "00" * 8]
    documents = [*map(bytes.fromhex, hexes)]
    for one in hexes:
        listed = marks.Hashes.of([one])
        others = marks.Hashes.of(hexes) - listed
        assert listed.matching(documents).tolist() == [each == one for each in hexes]
        assert list(others) == sorted(set(hexes) - {one})
        assert list(others | listed) == list(listed | others) == sorted(hexes)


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
