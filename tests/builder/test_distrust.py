"""Once the fast engine is caught giving wrong ids, nothing that it made is published."""

from dataclasses import replace

import pytest

import prep
from prep import tokenization
from prep.tasks.cache import Cache
from tests.support.commands import build, run_prep
from tests.support.corpus import write_jsonl
from tests.support.libraries import PYTHIA, library_ids

pytestmark = pytest.mark.slow

# gigatoken really does get this wrong. Vetting would find that out, so these tests skip it.
WRONG = "a\u088f's a\u0301\u1dfa\u0323"
# Each is a unit. The cross-check samples three documents of a batch, and misses the first file's.
FILES = {
    "a.jsonl": [*(f"Plain line {n}." for n in range(200)), WRONG],
    "b.jsonl": [f"{n} {WRONG}" for n in range(40)],
}


class Dataset:
    def __init__(self, folder):
        self.source, self.out = folder / "in", folder / "out"
        self.arguments = [self.source, "--out", self.out, "--tokenizer", PYTHIA]
        self.arguments += ["--val-fraction", 0, "--set", "shard.source_mb=0.01"]
        self.texts = []

    def add(self, name):
        write_jsonl(self.source / name, FILES[name])
        self.texts += FILES[name]

    def is_exact(self):
        documents = prep.open_dataset(self.out)["train"]
        ids = [documents[n][:-1].tolist() for n in range(len(documents))]
        return ids == library_ids(PYTHIA, self.texts)


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenization, "prepare", lambda given, _: replace(given, suspects=()))
    return Dataset(tmp_path)


@pytest.fixture
def wrong_since_last_night(dataset):
    dataset.add("a.jsonl")
    build(*dataset.arguments)
    assert not dataset.is_exact()
    dataset.add("b.jsonl")
    return dataset


@pytest.mark.parametrize("executor", ["inline", "ray"])
def test_the_units_of_this_run_are_built_again(dataset, executor):
    dataset.add("a.jsonl")
    dataset.add("b.jsonl")
    done = run_prep("build", *dataset.arguments, "--executor", executor, "--workers", 1)
    assert "gigatoken gave other ids" in done.stderr
    assert "2 built, 0 reused" in done.stdout
    assert dataset.is_exact()


def test_the_units_of_earlier_runs_are_built_again_once(wrong_since_last_night):
    dataset = wrong_since_last_night
    assert build(*dataset.arguments)["units"] == {"built": 2, "reused": 0}
    assert dataset.is_exact()
    assert build(*dataset.arguments)["units"] == {"built": 0, "reused": 2}


def test_units_that_the_reference_made_are_kept(dataset, monkeypatch):
    dataset.add("a.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr(tokenization, "prepare", lambda given, _: given)
        build(*dataset.arguments)
    dataset.add("b.jsonl")
    assert build(*dataset.arguments)["units"] == {"built": 1, "reused": 1}
    assert dataset.is_exact()


def test_distrust_outlives_a_kill_gc_and_the_text_that_showed_it(
    wrong_since_last_night, monkeypatch
):
    def killed(*_):
        raise SystemExit(137)

    dataset = wrong_since_last_night
    with monkeypatch.context() as patch:
        patch.setattr(Cache, "commit", killed)
        patch.setattr(Cache, "compact", killed)
        assert run_prep("build", *dataset.arguments).returncode == 137
    (dataset.source / "b.jsonl").unlink()
    dataset.texts = FILES["a.jsonl"]
    build(*dataset.arguments, "--tokenizer", "bytes")
    assert run_prep("gc", dataset.out, "--keep", 2).returncode == 0
    (pending,) = build(*dataset.arguments, "--dry-run")["pending"]
    assert "the fast engine gave wrong ids" in pending["reason"]
    build(*dataset.arguments)
    assert dataset.is_exact()


def test_wrong_ids_for_a_cut_text_are_not_published(dataset, monkeypatch):
    line = "a b c d e f g h i j k l m\n"
    write_jsonl(dataset.source / "b.jsonl", [line + text for text in FILES["b.jsonl"]])
    dataset.texts = [line + FILES["b.jsonl"][0], *FILES["b.jsonl"][1:]]
    with monkeypatch.context() as patch:
        patch.setattr(tokenization, "prepare", lambda given, _: given)
        build(*dataset.arguments)
    done = run_prep("build", *dataset.arguments, "--set", "clean.dedup_paragraphs=true")
    assert done.returncode == 0 and "gigatoken gave other ids" in done.stderr
    assert dataset.is_exact()
