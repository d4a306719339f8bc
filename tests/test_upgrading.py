"""An upgrade costs nothing: what an earlier release built is still up to date.

The datasets in `upgrade`, caches included, were built from `upgrade/source` by commit 8cd7c5c,
and those in `upgrade/b6177c9` from its own `source` by that commit.
They are frozen: never build them again to make a test pass.
"""

import dataclasses
import json
import os
import shutil
import tomllib
import unicodedata
from collections import Counter

import pytest

from prep.core import keys
from prep.core.frozen import to_table
from prep.dataset.manifest import Shard
from prep.readers import ReadOptions
from prep.sources import local
from tests.support.commands import build, run_prep
from tests.support.corpus import manifest_of, published, write_jsonl
from tests.support.paths import ROOT
from tests.support.reading import built_texts

FROZEN = ROOT / "tests/upgrade"
RECIPES = ["plain", "deduplicated"]


@pytest.fixture(autouse=True)
def unicode_as_it_was(monkeypatch):
    """The folders were built on Python 3.11, and hold no character that is newer."""
    monkeypatch.setattr(unicodedata, "unidata_version", "14.0.0")


def touched_source(tmp_path):
    source = shutil.copytree(FROZEN / "source", tmp_path / "source")
    for path in source.rglob("*"):
        os.utime(path)
    return source


def with_text_files(recipe):
    """Its folder may have .txt files beside records, and those now have to be asked for."""
    (folder,) = (
        recipe.parent / name for name in tomllib.loads(recipe.read_text())["source"]["train"]
    )
    patterns = [str(folder / "*.txt")] * any(folder.glob("*.txt"))
    return recipe, "--set", f"source.train={json.dumps([str(folder), *patterns])}"


def test_text_files_beside_records_stop_a_released_recipe(tmp_path):
    out = shutil.copytree(FROZEN / "plain", tmp_path / "out")
    assert (
        "text files (e.txt," in run_prep("build", FROZEN / "source/plain.toml", "--out", out).stderr
    )
    assert published(out) == published(FROZEN / "plain")


def identities(folder):
    """A file that is written again gets another inode, even if its bytes are the same."""
    return {path: path.stat().st_ino for path in folder.glob("[sp]*/*")}


@pytest.mark.parametrize("name", RECIPES)
def test_a_released_dataset_is_unchanged_and_nothing_is_built(tmp_path, name):
    out = shutil.copytree(FROZEN / name, tmp_path / name)
    before = identities(out)
    done = build(*with_text_files(touched_source(tmp_path) / f"{name}.toml"), "--out", out)
    assert (done["status"], done["units"]["built"]) == ("unchanged", 0)
    assert published(out) == published(FROZEN / name)
    assert identities(out) == before, "filtered copies and row plans are reused too"


@pytest.mark.parametrize("name", [*RECIPES, "trial"])
def test_a_clean_build_gives_the_released_bytes(tmp_path, name):
    done = build(*with_text_files(FROZEN / f"source/{name}.toml"), "--out", tmp_path / "out")
    assert done["version"] == manifest_of(FROZEN / name)["version"]
    assert published(tmp_path / "out") == published(FROZEN / name)


@pytest.mark.parametrize("name", ["cleaned", "paired"])
def test_a_split_by_the_cleaned_text_is_dealt_again(tmp_path, name):
    def hashes(folder, *splits):
        shards = (s for split in splits for s in manifest_of(folder)["splits"][split]["shards"])
        files = ((folder / shard["docs"]).read_bytes() for shard in shards)
        return sorted(data[n : n + 16] for data in files for n in range(0, len(data), 32))

    out, recipe = (
        shutil.copytree(FROZEN / name, tmp_path / name),
        with_text_files(FROZEN / f"source/{name}.toml"),
    )
    assert build(*recipe, "--out", out)["status"] == "built"
    assert hashes(out, "train", "val") == hashes(FROZEN / name, "train", "val")
    assert hashes(out, "val") != hashes(FROZEN / name, "val")
    build(*recipe, "--out", tmp_path / "fresh")
    assert published(out) == published(tmp_path / "fresh")
    assert build(*recipe, "--out", out)["units"]["built"] == 0


@pytest.fixture
def sources_as_they_were(monkeypatch):
    """The datasets below were built with these patches, so their cached surveys still apply."""
    monkeypatch.setattr(local, "_SETTLING_NS", 0)
    monkeypatch.setattr(local, "_signature", lambda status: str(status.st_size))


def test_crawls_that_were_read_as_text_are_corrected(tmp_path, sources_as_they_were):
    out = shutil.copytree(FROZEN / "crawled", tmp_path / "out")
    assert "WARC-Type: conversion" in built_texts(out)
    assert build(*with_text_files(FROZEN / "source/crawled.toml"), "--out", out)["units"] == {
        "built": 2,
        "reused": 1,
    }
    assert built_texts(out) == [
        *("The ferry left at six.", "Rain fell on the pier."),
        *("The geese were fed.", "A gull stood on the mast.", "The tide turned."),
        *("Bring the oars.", "Mend the net."),
    ]
    assert (
        build(*with_text_files(FROZEN / "source/crawled.toml"), "--out", out)["status"]
        == "unchanged"
    )


def test_only_a_table_that_was_misread_is_built_again(tmp_path, sources_as_they_were):
    out = shutil.copytree(FROZEN / "tabled", tmp_path / "out")
    assert built_texts(out) == ["The ferry left.", "text", "Rain fell.", 'She said "go".']
    assert build(FROZEN / "source/tabled.toml", "--out", out)["units"] == {"built": 1, "reused": 1}
    assert built_texts(out) == ["The ferry left.", "Rain fell.", 'She said "go".']


def test_text_that_is_looked_at_again_is_not_built_again(tmp_path, sources_as_they_were):
    out = shutil.copytree(FROZEN / "noted", tmp_path / "out")
    done = build(FROZEN / "source/noted.toml", "--out", out)
    assert (done["status"], done["units"]["built"]) == ("unchanged", 0)


@pytest.mark.parametrize(
    ("value", "written"),
    [
        (ReadOptions("jsonl", 10), lambda options: keys.unit_settings("", 0, 1, [(options, 0, 1)])),
        (Shard("b", "i", "d", 1, 2, "s", 3, 0), to_table),
    ],
)
def test_a_field_that_a_later_release_adds_counts_only_when_it_is_set(value, written):
    later = dataclasses.make_dataclass(
        "Later", [("added", int, 0)], bases=(type(value),), frozen=True
    )
    unset, *used = (written(later(**dataclasses.asdict(value), added=n)) for n in range(3))
    assert unset == written(value)
    assert unset != used[0] != used[1]
    if written is to_table:
        assert used[0] == unset | {"added": 1}


@pytest.mark.parametrize(
    ("setting", "built"), [("normalize=NFKC", 1), ("lowercase=true", 1), ("strip=true", 0)]
)
def test_another_unicode_version_rebuilds_only_what_its_tables_decide(
    tmp_path, monkeypatch, setting, built
):
    source = write_jsonl(tmp_path / "in.jsonl", [" One text. "])
    flags = "--out", tmp_path / "out", "--tokenizer", "bytes", "--set", f"clean.{setting}"
    build(source, *flags, "--val-fraction", 0)
    monkeypatch.setattr(unicodedata, "unidata_version", "99.0.0")
    assert build(source, *flags, "--val-fraction", 0)["units"]["built"] == built


CURATED = FROZEN / "b6177c9"

# What each recipe drops, in source order. A copy is followed by the document kept in its place.
TAKEN_DOWN = [f"a.jsonl:{line} excluded" for line in (1, 2, 4)]
COPIES = ["a.jsonl:4 duplicate a.jsonl:2", "b.jsonl:3 duplicate a.jsonl:3"]
NEAR_COPIES = ["b.jsonl:1 near_duplicate a.jsonl:1", "b.jsonl:4 near_duplicate a.jsonl:3"]
LEAK = "b.jsonl:5 in_validation held_out.jsonl:1"
BY_WORD = ["notes.jsonl:2 function.advert", "notes.jsonl:3 filtered"]
DROPS = {
    "where": [f"boats.jsonl:{line} where" for line in range(2, 13)],
    "where_any": [f"boats.jsonl:{line} where" for line in range(1, 14) if line not in (3, 4, 7)],
    "steps": [
        "pages.jsonl:2 language.other",
        "pages.jsonl:3 gopher_repetition.repeated_lines",
        "pages.jsonl:4 gopher_repetition.top_4_gram",
        "pages.jsonl:5 c4.curly_bracket",
        "pages.jsonl:6 fineweb.repeated_line_chars",
        "pages.jsonl:7 fasttext.low_score",
        "pages.jsonl:8 decontaminate.quiz.jsonl",
        "pages.jsonl:10 function.blocked_site",
        "pages.jsonl:11 gopher_quality.too_few_words",
    ],
    "steps_tuned": [
        "pages.jsonl:1 c4.too_few_sentences",
        "pages.jsonl:2 language.other",
        "pages.jsonl:3 gopher_repetition.repeated_line_chars",
        "pages.jsonl:4 gopher_quality.few_stop_words",
        "pages.jsonl:6 fineweb.repeated_line_chars",
        "pages.jsonl:7 fasttext.high_score",
        "pages.jsonl:8 decontaminate.quiz.jsonl",
        "pages.jsonl:10 where",
        "pages.jsonl:11 gopher_quality.few_stop_words",
    ],
    "function": BY_WORD,
    "function_step": BY_WORD,
    "normalized": ["spelled.jsonl:2 duplicate spelled.jsonl:1", "spelled.jsonl:3 too_short"],
    "exact": [*COPIES, LEAK],
    "near": sorted([*COPIES, *NEAR_COPIES, LEAK]),
    "near_tuned": sorted([*COPIES, *NEAR_COPIES]),
    "excluded": TAKEN_DOWN,
    "excluded_near": [*TAKEN_DOWN, COPIES[1], NEAR_COPIES[1]],
    "best_fit": [*COPIES, LEAK],
    "worded": ["notes.jsonl:1 too_long"],
    "mix": [
        *(f"logs/{drop}" for drop in [*TAKEN_DOWN, COPIES[1], NEAR_COPIES[1]]),
        "letters/letters.jsonl:1 duplicate logs/a.jsonl:5",
        "letters/letters.jsonl:3 near_duplicate logs/a.jsonl:3",
        "letters/letters.jsonl:4 excluded",
        "letters/letters.jsonl:5 function.advert",
    ],
    "chats": ["talks.jsonl:2 chat.no_assistant_turn"],
    "chats_curated": [
        "talks.jsonl:2 chat.no_assistant_turn",
        "talks.jsonl:3 duplicate talks.jsonl:1",
        "talks.jsonl:5 decontaminate.quiz.jsonl",
        "talks.jsonl:6 function.blocked_site",
        "talks.jsonl:8 near_duplicate talks.jsonl:7",
    ],
    "wet": ["text.warc.wet.gz:3 too_short"],
    "warc": ["pages.warc:2 warc.http_status", "pages.warc:3 warc.not_text"],
    "archives": ["a.tar.gz/may.jsonl:2 too_short", "b.zip/july.jsonl:1 too_short"],
}
FILTERS = ["language", "gopher_repetition", "gopher_quality", "c4", "fineweb", "fasttext"]
# The documents left after each step.
FUNNELS = {
    "where": {"read": 13, "where": 2},
    "where_any": {"read": 13, "where": 3},
    "steps": {"read": 11}
    | dict(zip(FILTERS, [10, 8, 7, 6, 5, 4], strict=True))
    | {"decontaminate": 3, "pii": 3, "function": 2},
    "steps_tuned": {"read": 11, "where": 10}
    | dict(zip(FILTERS, [9, 8, 6, 5, 4, 3], strict=True))
    | {"decontaminate": 2, "pii": 2},
    "function_step": {"read": 4, "function": 2},
    "near": {"read": 12, "dedup": 7},
    "excluded_near": {"read": 10, "exclude": 7, "dedup": 5},
    "chats_curated": {
        "read": 9,
        "decontaminate": 8,
        "pii": 8,
        "function": 7,
        "normalize": 7,
        "chat": 6,
        "dedup": 4,
    },
}
# Each was built after each of the three files of `source/days` came, and then rolled back. A run
# on another machine pins the first version. These are the documents in each version.
HISTORIES = {"history": [1, 3, 4], "mix_history": [5, 6, 7]}
COMPILING = {"steps", "steps_tuned", "near", "near_tuned", "excluded_near", "mix", "chats_curated"}
# These published the near copy that a taken-down document had displaced.
NEAR_COPY_RETURNED = {"excluded_near": "b.jsonl:1", "mix": "logs/b.jsonl:1"}
# Their units have no sketches, so they are up to date only under FineWeb's method.
UNVERIFIED = ["near", "near_tuned", "chats_curated"]
FINEWEB = "--set", "clean.minhash.threshold=0"
# Only reading their one unit again shows that the fixes to pages and steps leave it as it is.
READ_AGAIN = {"warc", "steps", "steps_tuned", "chats_curated"}
CURATED_RECIPES = [
    pytest.param(name, marks=[pytest.mark.slow] * (name in COMPILING))
    for name in DROPS
    if name not in NEAR_COPY_RETURNED
]


def thawed(tmp_path, name):
    """A copy whose versions' times run against their order, as a checkout may leave them."""
    out = shutil.copytree(CURATED / name, tmp_path / name)
    for age, version in enumerate(versions_as_made(name)):
        os.utime(out / f"versions/{version}.json", (1e9 - age, 1e9 - age))
    return out


def versions_as_made(name):
    runs = map(json.loads, (CURATED / name / "runs.jsonl").read_text().splitlines())
    return [run["version"] for run in runs if run["status"] == "built"]


def moved_recipe(tmp_path, name):
    source = shutil.copytree(CURATED / "source", tmp_path / "source", copy_function=shutil.copy)
    return source / f"{name}.toml"


def printed(*args):
    done = run_prep(*args)
    assert done.returncode == 0, done.stderr
    return done.stdout


def all_published(folder):
    """`published`, of a mix too."""
    if not (folder / "mix.json").exists():
        return published(folder)
    mix = (folder / "mix.json").read_bytes()
    sources = [source["name"] for source in json.loads(mix)["sources"]]
    return {"mix.json": mix} | {name: published(folder / name) for name in sources}


def products(folder):
    """Each shard, filtered copy, signature file and plan, with what writing it would change."""
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns, path.read_bytes())
        for kind in ("shards", "signatures", "plans")
        for path in folder.glob(f"**/{kind}/*")
    }


def drops_of(folder):
    def place(document):
        source = f"{document['source']}/" if document.get("source") else ""
        return f"{source}{document['origin']['path']}:{document['origin']['number']}"

    return [
        f"{place(drop)} {drop['reason']}" + (f" {place(drop['kept'])}" if drop.get("kept") else "")
        for drop in map(json.loads, printed("dropped", folder, "--json").splitlines())
    ]


def listed(folder):
    return json.loads(printed("versions", folder, "--json"))


def kept_versions(folder):
    return [entry["version"] for entry in listed(folder)]


def current_version(folder):
    (version,) = (entry["version"] for entry in listed(folder) if entry["current"])
    return version


def test_every_frozen_recipe_is_tested():
    assert {path.stem for path in CURATED.glob("source/*.toml")} == {*DROPS, *HISTORIES}


@pytest.mark.parametrize("name", CURATED_RECIPES)
def test_a_curated_folder_is_unchanged_and_nothing_is_written_again(tmp_path, name):
    out = thawed(tmp_path, name)
    before, flags = products(out), ("--out", out, *FINEWEB * (name in UNVERIFIED))
    done = build(moved_recipe(tmp_path, name), *flags)
    assert (done["status"], done["units"]["built"]) == ("unchanged", name in READ_AGAIN)
    if name in READ_AGAIN:
        before = products(out)
        assert build(tmp_path / f"source/{name}.toml", *flags)["units"]["built"] == 0
    assert before and products(out) == before
    assert all_published(out) == all_published(CURATED / name)
    assert drops_of(out) == DROPS[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", UNVERIFIED)
def test_near_duplicates_are_verified_once_and_a_right_version_stays(tmp_path, name):
    out, recipe = thawed(tmp_path, name), moved_recipe(tmp_path, name)
    done = build(recipe, "--out", out)
    assert (done["status"], done["units"]["reused"]) == ("unchanged", 0)
    assert drops_of(out) == DROPS[name]
    assert build(recipe, "--out", out)["units"]["built"] == 0


@pytest.mark.parametrize("name", CURATED_RECIPES)
def test_a_clean_build_gives_the_curated_bytes(tmp_path, name):
    done = build(moved_recipe(tmp_path, name), "--out", tmp_path / "out")
    assert done["version"] == versions_as_made(name)[-1]
    assert all_published(tmp_path / "out") == all_published(CURATED / name)
    assert drops_of(tmp_path / "out") == DROPS[name]


@pytest.mark.parametrize("name", [*DROPS, *HISTORIES])
def test_a_frozen_folder_verifies_and_lists_its_versions(tmp_path, name):
    out = thawed(tmp_path, name)
    printed("verify", out)
    assert kept_versions(out) == versions_as_made(name)


@pytest.mark.parametrize("name", DROPS)
def test_a_frozen_folder_still_tells_what_it_dropped(tmp_path, name):
    out = thawed(tmp_path, name)
    assert drops_of(out) == DROPS[name]
    report = json.loads(printed("inspect", out, "--json"))
    datasets = [source["dataset"] for source in report.get("sources", {}).values()] or [report]
    counted = sum((Counter(dataset["records"]["dropped"]) for dataset in datasets), Counter())
    assert counted == Counter(drop.split()[1] for drop in DROPS[name])


@pytest.mark.parametrize("name", FUNNELS)
def test_a_frozen_folder_still_has_its_funnel(tmp_path, name):
    funnel = json.loads(printed("inspect", thawed(tmp_path, name), "--json"))["records"]["funnel"]
    assert [(stage["step"], stage["documents"]) for stage in funnel] == [*FUNNELS[name].items()]


@pytest.mark.slow
@pytest.mark.parametrize("name", NEAR_COPY_RETURNED)
def test_an_old_takedown_now_takes_the_near_copy_too(tmp_path, name):
    out, recipe = thawed(tmp_path, name), moved_recipe(tmp_path, name)
    printed("gc", out, "--purge")  # So that no signature of the document is left.
    build(recipe, "--out", out)
    assert sorted(drops_of(out)) == sorted([*DROPS[name], f"{NEAR_COPY_RETURNED[name]} excluded"])
    assert build(recipe, "--out", out)["units"]["built"] == 0
    build(recipe, "--out", tmp_path / "clean")
    assert all_published(out) == all_published(tmp_path / "clean")


def test_an_old_takedown_still_bars_and_purges_the_version_before_it(tmp_path):
    out = thawed(tmp_path, "excluded_near")
    _, clean = versions_as_made("excluded_near")
    refused = run_prep("rollback", out)
    assert refused.returncode == 1 and "holds the excluded document" in refused.stderr
    printed("gc", out, "--purge")
    assert kept_versions(out) == [clean]
    printed("verify", out)


@pytest.mark.parametrize("name", HISTORIES)
class TestAnOldHistory:
    def test_is_listed_oldest_first(self, tmp_path, name):
        entries = listed(thawed(tmp_path, name))
        assert [entry["documents"] for entry in entries] == HISTORIES[name]
        assert [entry["current"] for entry in entries] == [False, True, False]
        assert [entry["held"] for entry in entries] == [False, True, False]
        first, second, third = (entry["made"] for entry in entries)
        assert first < second < third

    def test_has_the_drops_of_each_version(self, tmp_path, name):
        out = thawed(tmp_path, name)
        counts = [len(drops_of(f"{out}@{version}")) for version in versions_as_made(name)]
        assert counts == {"history": [1, 1, 2], "mix_history": [1, 2, 3]}[name]

    def test_holds_until_it_is_released(self, tmp_path, name):
        out, recipe, made = (
            thawed(tmp_path, name),
            moved_recipe(tmp_path, name),
            versions_as_made(name),
        )
        before = products(out)
        done = build(recipe, "--out", out)
        assert (done["status"], done["version"], done["units"]["built"]) == ("held", made[2], 0)
        assert current_version(out) == made[1]
        printed("rollback", out, "--release")
        assert build(recipe, "--out", out)["units"]["built"] == 0
        assert (kept_versions(out), current_version(out)) == (made, made[2])
        assert products(out) == before

    def test_rolls_back_further(self, tmp_path, name):
        out, made = thawed(tmp_path, name), versions_as_made(name)
        printed("rollback", out)
        assert (kept_versions(out), current_version(out)) == (made, made[0])
        assert "no earlier version" in run_prep("rollback", out).stderr

    def test_remembers_the_version_that_was_rolled_back_from(self, tmp_path, name):
        out, recipe, made = (
            thawed(tmp_path, name),
            moved_recipe(tmp_path, name),
            versions_as_made(name),
        )
        (recipe.parent / "days/4.jsonl").write_text('{"text": "Thursday was wet."}\n')
        printed("rollback", out, "--release")
        fourth = build(recipe, "--out", out)["version"]
        printed("rollback", out)
        assert (kept_versions(out), current_version(out)) == ([*made, fourth], made[1])

    def test_gc_keeps_the_newest_the_current_and_the_pinned(self, tmp_path, name):
        out, made = thawed(tmp_path, name), versions_as_made(name)
        printed("gc", out, "--keep", 1)
        assert kept_versions(out) == made
        (pin,) = out.glob("pins/*")
        pin.unlink()
        printed("gc", out, "--keep", 1)
        assert kept_versions(out) == made[1:]
        for version in made[1:]:
            printed("verify", f"{out}@{version}")
