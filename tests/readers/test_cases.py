"""The awkward inputs in cases/, each through the whole command."""

import json
from pathlib import Path

import pytest

import prep
from tests.support.commands import build, run_prep
from tests.support.reading import built_texts

FOLDER = Path(__file__).parent / "cases"
CASES = json.loads((FOLDER / "cases.json").read_text())


def cases(key):
    chosen = [case for case in CASES if key in case]
    return pytest.mark.parametrize(
        "case", chosen, ids=lambda case: f"{case['file']}: {case['why']}"
    )


def arguments(case, out):
    usual = ["--out", out, "--val-fraction", 0, "--tokenizer", "bytes"]
    return [FOLDER / case["file"], *usual, *case.get("args", ())]


@cases("documents")
def test_gives_its_documents(case, tmp_path):
    records = build(*arguments(case, tmp_path))["records"]
    assert built_texts(tmp_path) == case["documents"]
    assert records["read"] == records["kept"] + sum(records["dropped"].values())
    if "dropped" in case:
        assert sum(records["dropped"].values()) == case["dropped"]


@cases("error_mentions")
def test_fails_by_name_and_publishes_nothing(case, tmp_path):
    done = run_prep("build", *arguments(case, tmp_path))
    assert done.returncode == 1
    assert [
        word for word in case["error_mentions"] if word.lower() not in done.stderr.lower()
    ] == []
    assert not (tmp_path / "manifest.json").exists()


def test_a_repair_is_counted(tmp_path):
    assert build(*arguments({"file": "lone-surrogate.jsonl"}, tmp_path))["records"]["repaired"] == 1


def test_cutting_at_markers_is_announced(tmp_path):
    done = run_prep("build", *arguments({"file": "stories.txt"}, tmp_path))
    assert "stories.txt: cut into documents at <|endoftext|> lines" in done.stderr
    assert prep.open_dataset(tmp_path)["train"].origin(1).number == 4
