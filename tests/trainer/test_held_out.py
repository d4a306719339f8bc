"""A run reports no validation loss on documents that its weights may have been trained on."""

import json
import shutil

import pytest

from tests.support.commands import build, run_prep
from tests.support.corpus import sentences, texts_of, write_jsonl
from tests.support.paths import ROOT
from tests.support.training import SMALL, metrics, train

pytestmark = pytest.mark.slow

FROZEN = ROOT / "tests/upgrade"
NOTES = json.dumps([str(FROZEN / "source/notes"), str(FROZEN / "source/notes/*.txt")])
CLEANED = (FROZEN / "source/cleaned.toml", "--set", f"source.train={NOTES}")
LOWERCASE = ("--set", "clean.lowercase=true")
TEMPLATE = ("--set", "clean.template=> {text}")


def build_notes(tmp_path, *flags, fraction=0.2, seed=0, count=300):
    source = write_jsonl(tmp_path / "notes.jsonl", [f"N{text}" for text in sentences(count, seed)])
    out = tmp_path / "data"
    build(source, "--out", out, "--tokenizer", "bytes", "--val-fraction", fraction, *flags)
    return out


def start(data, out, *flags):
    train("--shards", data, "--out", out, *SMALL, "--steps", 4, "--eval-every", 1, *flags)
    assert "val_loss" in metrics(out)[-1]
    return out


def start_from(parent, data, out):
    flags = "--steps", 1, "--seq-len", 32, "--global-batch", 6, "--device", "cpu"
    return train("--init-from", parent, "--shards", data, "--out", out, *flags)


def evaluated_steps(out):
    return [line["step"] for line in metrics(out) if any(key.startswith("val_") for key in line)]


@pytest.mark.parametrize(
    ("change", "options", "steps"),
    [
        (LOWERCASE, {}, [1, 2, 3, 4]),
        (TEMPLATE, {"fraction": 0.1, "count": 400}, [1, 2, 3, 4]),
        ((), {"seed": 1}, [1, 2, 3, 4]),  # Other documents, at the same files and lines.
        ((), {"fraction": 0.4}, [1, 2]),
        (LOWERCASE, {"fraction": 0.4}, [1, 2]),
    ],
)
def test_a_switch_keeps_its_validation_loss_unless_training_documents_are_held_out(
    tmp_path, change, options, steps
):
    out = start(build_notes(tmp_path), tmp_path / "run", "--stop-at", 2)
    build_notes(tmp_path, *change, **options)
    train("--out", out, "--switch-data", "--device", "cpu", "--stop-at", 3)
    done = train("--out", out, "--device", "cpu")
    assert evaluated_steps(out) == steps
    assert ("may have been trained on" in done.stderr) == (4 not in steps)


@pytest.mark.parametrize("same_cleaning", [True, False])
def test_a_switch_from_a_split_by_the_cleaned_text_ends_the_validation_loss(
    tmp_path, same_cleaning
):
    data = shutil.copytree(FROZEN / "cleaned", tmp_path / "data")
    out, trained = start(data, tmp_path / "run", "--stop-at", 2), set(texts_of(data))
    change = () if same_cleaning else ("--set", "clean.template=Note: {text}")
    build(*CLEANED, "--out", data, *change)
    assert bool(trained & set(texts_of(data, "val"))) == same_cleaning
    train("--out", out, "--switch-data", "--device", "cpu")
    assert evaluated_steps(out) == [1, 2]


@pytest.mark.parametrize(("fraction", "steps"), [(0.15, [1, 2, 3, 4]), (0.3, [1, 2])])
def test_the_end_of_a_book_is_unseen_unless_it_now_begins_earlier(tmp_path, fraction, steps):
    book, data = tmp_path / "book.txt", tmp_path / "data"
    book.write_text(" ".join(sentences(200)), "utf-8")
    flags = book, "--out", data, "--tokenizer", "bytes", "--text-mode", "file"
    build(*flags, "--val-fraction", 0.2)
    out = start(data, tmp_path / "run", "--stop-at", 2)
    build(*flags, "--val-fraction", fraction, *TEMPLATE)
    train("--out", out, "--switch-data", "--device", "cpu")
    assert evaluated_steps(out) == steps


@pytest.mark.parametrize("gone", [False, True])
def test_a_run_knows_what_the_runs_before_it_were_trained_on(tmp_path, gone):
    data = build_notes(tmp_path)
    first = start(data, tmp_path / "first")
    start_from(first, build_notes(tmp_path / "other", seed=1), tmp_path / "second")
    assert evaluated_steps(tmp_path / "second") == [1]
    for fraction, steps in (0.1, [1]), (0.5, []):
        build_notes(tmp_path, fraction=fraction)
        if gone:
            assert run_prep("gc", data, "--keep", 1).returncode == 0
            assert len(list(data.glob("versions/*.json"))) == 1
        start_from(tmp_path / "second", data, tmp_path / f"third-{fraction}")
        assert evaluated_steps(tmp_path / f"third-{fraction}") == steps


def test_a_run_from_a_split_by_the_cleaned_text_that_is_gone_has_no_validation_loss(tmp_path):
    data = shutil.copytree(FROZEN / "cleaned", tmp_path / "data")
    first = start(data, tmp_path / "first")
    build(*CLEANED, "--out", data, "--keep", 1)
    assert len(list(data.glob("versions/*.json"))) == 1
    start_from(first, data, tmp_path / "second")
    assert evaluated_steps(tmp_path / "second") == []


@pytest.mark.parametrize(("seed", "measured"), [(0, {"few"}), (1, {"few", "many"})])
def test_a_dataset_has_no_validation_loss_if_one_beside_it_trains_on_its_documents(
    tmp_path, seed, measured
):
    """The same text at two fractions: all that `few` holds out, `many` holds out too."""
    shards = []
    for name, options in ("few", {"fraction": 0.1}), ("many", {"fraction": 0.4, "seed": seed}):
        (tmp_path / "in" / name).mkdir(parents=True)
        shards.append(build_notes(tmp_path / "in" / name, **options).rename(tmp_path / name))
    train("--shards", *shards, "--out", tmp_path / "run", *SMALL, "--steps", 1)
    last = metrics(tmp_path / "run")[-1]
    assert {key.removeprefix("val_loss/") for key in last if "val_loss/" in key} == measured
