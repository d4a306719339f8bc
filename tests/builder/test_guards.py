"""A version that looks wrong is refused, or published with a warning."""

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


def test_other_ids_are_a_warning_even_when_quiet(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", TEXTS)
    quiet = "--quiet", "--val-fraction", 0
    build(source, *quiet)
    assert build(source, *quiet, "--set", "pack.seq_len=64").stderr == ""
    done = build(source, *quiet, "--set", "tokenizer.bos=<s>")
    assert (done.returncode, "warning: The tokenizer's ids" in done.stderr) == (0, True)


@pytest.mark.parametrize(
    ("line", "flags", "warns"),
    [
        ("a line of a book, wrapped at about fifty characters", [], True),
        ("a line of a book, wrapped at about fifty characters", ["--text-mode", "file"], False),
        ("a short sentence", ["--text-mode", "line"], False),
        ("a whole story on one line " * 9, [], False),
    ],
)
def test_mostly_tiny_documents_are_a_warning(tmp_path, line, flags, warns):
    (tmp_path / "book.txt").write_text(f"{line}\n" * 50)
    done = build(tmp_path / "book.txt", "--val-fraction", 0, *flags)
    assert (done.returncode, "--text-mode file" in done.stderr) == (0, warns)


@pytest.mark.parametrize(("fraction", "warns"), [(1e-9, True), (0, False), (0.5, False)])
def test_an_empty_validation_split_is_a_warning_unless_it_was_asked_for(tmp_path, fraction, warns):
    done = build(write_jsonl(tmp_path / "in.jsonl", TEXTS), "--val-fraction", fraction)
    assert (done.returncode, "validation split is empty" in done.stderr) == (0, warns)
