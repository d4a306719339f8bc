"""A version that looks wrong is refused, or published with a warning."""

import json

import pytest

from tests.support.commands import run_prep
from tests.support.corpus import SMALL_UNITS, manifest_of, sentences, write_jsonl

TEXTS = sentences(100)
FILTER = "--set", "clean.min_chars=20"


def build(source, *flags):
    return run_prep("build", source, "--out", source.with_name("out"), *SMALL_UNITS, *flags)


@pytest.mark.slow
@pytest.mark.parametrize("log_rotated", [False, True])
@pytest.mark.parametrize(
    ("flags", "junk"), [(FILTER, "Access denied"), (("--set", "clean.dedup=true"), TEXTS[0])]
)
def test_the_same_recipe_may_not_keep_far_fewer_documents(tmp_path, flags, junk, log_rotated):
    source = write_jsonl(tmp_path / "in.jsonl", TEXTS)
    build(source, *flags)
    if log_rotated:
        (tmp_path / "out/runs.jsonl").unlink()
    write_jsonl(source, TEXTS[:10] + [junk] * 90)
    for _ in "two nights":
        done = build(source, *flags)
        assert (done.returncode, "now keeps 10 documents" in done.stderr) == (1, True)
    assert manifest_of(tmp_path / "out")["records"]["kept"] == 100
    assert build(source, *flags, "--allow-shrink").returncode == 0


def test_a_changed_recipe_that_drops_most_documents_warns_even_when_quiet(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", TEXTS[:10] + [f"short {n}" for n in range(90)])
    build(source)
    done = build(source, *FILTER, "--quiet")
    assert (done.returncode, done.stdout) == (0, "")
    assert done.stderr.startswith("warning: The changed recipe keeps 10 documents")
    assert "90 are dropped as too_short" in done.stderr
    assert build(source, *FILTER, "--quiet").stderr == ""


ALLOW = """
from pathlib import Path
WORDS = set(Path(__file__).with_name("words.txt").read_text().split())
def keep(text, record): return text if text.split()[0] in WORDS else None
def trim(text, record): return " ".join(word for word in text.split() if word in WORDS) + "."
"""


@pytest.mark.parametrize("name", ["keep", "trim"])
@pytest.mark.parametrize("older_history", [False, True])
def test_a_file_that_was_cut_short_is_no_edit_to_the_recipe(tmp_path, name, older_history):
    words = [f"word{n}" for n in range(100)]
    source = write_jsonl(tmp_path / "in.jsonl", words)
    for folder, allowed in ("whole", words), ("cut", words[:2]):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "mine.py").write_text(ALLOW)
        (tmp_path / folder / "words.txt").write_text("\n".join(allowed))
    flags = "--val-fraction", 0, "--set"
    build(source, *flags, f"clean.function={tmp_path}/whole/mine.py:{name}")
    if older_history:
        history = tmp_path / "out/history.json"
        history.write_text(history.read_text().replace("recipe-", ""))
    cut = *flags, f"clean.function={tmp_path}/cut/mine.py:{name}"
    done = build(source, *cut)
    assert (done.returncode, "The same recipe now keeps" in done.stderr) == (1, True)
    assert manifest_of(tmp_path / "out")["records"]["kept"] == 100
    edited = build(source, *cut, "--set", "clean.strip=true")
    assert edited.returncode == (1 if older_history else 0)
    assert build(source, *cut, "--allow-shrink").returncode == 0


def table_in(printed):
    return [line.split()[:2] for line in printed.splitlines()]


@pytest.mark.parametrize(
    ("rule", "reason", "row"),
    [("min_chars=9999", "too_short", "too_short"), ('where=[["text", "=", "x"]]', "where", "no")],
)
@pytest.mark.parametrize("published", [False, True])
def test_a_build_that_drops_everything_shows_where_it_went(tmp_path, rule, reason, row, published):
    source, out = write_jsonl(tmp_path / "in.jsonl", [*TEXTS, ""]), tmp_path / "out"
    if published:
        build(source)
    done = build(source, "--set", f"clean.{rule}", "--quiet")
    assert (done.returncode, ["read", "101"] in table_in(done.stderr)) == (1, True)
    assert any(line[0] == row for line in table_in(done.stderr))
    assert done.stderr.endswith(f"prep dropped {out} --limit 20\n")
    assert (out / "manifest.json").exists() == published

    def dropped(dataset):
        lines = run_prep("dropped", dataset, "--json").stdout.splitlines()
        return [(each["reason"], each["text"]) for each in map(json.loads, lines)]

    assert dropped(out) == [*((reason, text) for text in TEXTS), ("empty", "")]
    if published:
        assert dropped(f"{out}@{manifest_of(out)['version']}") == [("empty", "")]
    build(source)
    assert dropped(out) == [("empty", "")]


def test_the_funnel_starts_with_as_many_records_as_the_summary(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [*TEXTS, "", {"text": 1}])
    done = build(source, "--set", 'clean.where=[["text", "!=", "x"]]', "--max-bad", 1)
    assert "102 read = 100 kept" in done.stdout
    for printed in done.stdout, run_prep("inspect", tmp_path / "out").stdout:
        assert {line[1] for line in table_in(printed) if line[:1] == ["read"]} == {"102"}


def test_other_ids_are_a_warning_even_when_quiet(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", TEXTS)
    quiet = "--quiet", "--val-fraction", 0
    build(source, *quiet)
    assert build(source, *quiet, "--set", "pack.seq_len=64").stderr == ""
    done = build(source, *quiet, "--set", "tokenizer.bos=<s>")
    assert (done.returncode, "warning: The tokenizer's ids" in done.stderr) == (0, True)


@pytest.mark.parametrize(("fraction", "warns"), [(1e-9, True), (0, False), (0.5, False)])
def test_an_empty_validation_split_is_a_warning_unless_it_was_asked_for(tmp_path, fraction, warns):
    done = build(write_jsonl(tmp_path / "in.jsonl", TEXTS), "--val-fraction", fraction)
    assert (done.returncode, "validation split is empty" in done.stderr) == (0, warns)
