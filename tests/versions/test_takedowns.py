"""Finding a document, keeping it out of every later build, and restoring it."""

import json
import shutil
from unittest import mock

import pytest
import xxhash

import prep
from prep.dataset.barred import why_barred
from prep.store import Disk
from prep.versions import exclusions, marks
from tests.support.commands import run_prep
from tests.support.corpus import (
    build_small,
    files_holding,
    manifest_of,
    sentences,
    write_jsonl,
)
from tests.support.paths import ROOT
from tests.support.takedowns import LOWER, SECRET, TEXTS, UNLISTED, hash_of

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


def test_it_stays_out_without_the_list_and_until_it_is_restored(site):
    before, after = site.take_down()
    assert site.build(*UNLISTED)["version"] == after
    site.exclude()
    assert site.build()["version"] == after
    assert run_prep("restore", site.out, hash_of(SECRET).upper()).returncode == 0
    assert run_prep("rollback", site.out).returncode == 0
    run_prep("rollback", site.out, "--release")
    assert site.build()["version"] == before


def test_a_page_that_was_edited_since_is_reported(site):
    site.take_down()
    site.write([*TEXTS[:100], f"{SECRET}, since May"])
    assert f"matches no document: {hash_of(SECRET)}" in site.run("--quiet").stderr


@pytest.mark.parametrize("cache", ["kept", "lost"])
def test_a_record_that_is_read_differently_stops_the_build_until_it_is_listed(site, cache):
    site.write([{"text": text, "page": f"<p>{text}"} for text in TEXTS])
    site.take_down()
    if cache == "lost":
        shutil.rmtree(site.data / "cache")
    field = ("--set", f"{'sources.web' if site.is_mix else 'source'}.text_field=page")
    for _night in range(2):
        done = site.run(*field)
        assert done.returncode == 1
        assert run_prep("gc", site.out, "--purge").returncode == 0
        assert files_holding(site.out, SECRET) == []
    advised = done.stderr.splitlines()[-1]
    assert advised.split()[0] == hash_of(f"<p>{SECRET}")
    site.list.write_text(advised)
    site.build(*field)
    assert site.texts() == [f"<p>{text}" for text in TEXTS if text != SECRET]


def test_the_record_that_moves_into_a_deleted_ones_place_stops_nothing(site):
    site.take_down()
    site.write(others := [text for text in TEXTS if text != SECRET])
    site.build(*LOWER)
    assert site.texts() == [text.lower() for text in others]


@only_a_dataset
@pytest.mark.parametrize("mode", ["file", "paragraph"])
def test_a_line_does_not_come_back_as_part_of_a_longer_document(site, mode):
    (site.source / "a.jsonl").unlink()
    (site.source / "a.txt").write_text(f"Six.\n\nThe ferry left.\n{SECRET}\n\nIt rained.\n")
    site.take_down("--text-mode", "line", "--allow-shrink")
    done = site.run("--text-mode", mode, "--allow-shrink")
    assert done.returncode == 1 and done.stderr.endswith("a.txt, line 4\n")
    site.list.write_text(done.stderr.splitlines()[-1])
    (site.source / "0.txt").write_text("another file")
    site.build("--text-mode", mode, "--allow-shrink")
    assert site.texts() == ["another file", *["Six.", "It rained."] * (mode == "paragraph")]


@only_a_dataset
def test_the_frozen_record_still_knows_its_document_as_read(site):
    """It was made with `lowercase`, and so lists another hash than this build's."""
    site.build()
    shutil.copytree(ROOT / "tests/format_1/takedowns", site.out, dirs_exist_ok=True)
    assert why_barred(Disk(str(site.out)), "0123456789abcdef") is None
    assert hash_of(SECRET.lower()) in why_barred(Disk(str(site.out)), "28e7aad865046ccf")
    shutil.rmtree(site.out / "shards")
    site.build()
    assert site.texts() == [text for text in TEXTS if text != SECRET]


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
        assert "matches no document" not in site.run(*flags).stderr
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
