"""What an earlier release got wrong is corrected, and only that.

Commit b6177c9 built the folders in `frozen` from the `source` beside them. Never build them again.
"""

import shutil

import pytest

import prep
from tests.support.chats import marked_texts
from tests.support.commands import build, run_prep
from tests.support.corpus import published
from tests.support.paths import ROOT

FROZEN = ROOT / "tests/chats/frozen"
RECIPE, LONGER = FROZEN / "source/chats.toml", "--set=pack.seq_len=128"


def test_only_the_unit_that_was_wrong_is_built_again(tmp_path):
    out = shutil.copytree(FROZEN / "data", tmp_path / "data")
    assert "⟦5" in marked_texts(out)[2] and "Sing." not in marked_texts(out)[3]
    assert build(RECIPE, "--out", out, LONGER)["units"] == {"built": 1, "reused": 1}
    assert "⟦5" not in marked_texts(out)[2] and "Sing." in marked_texts(out)[3]
    build(RECIPE, "--out", tmp_path / "new", LONGER)
    assert published(out) == published(tmp_path / "new")


@pytest.mark.parametrize("frozen", ["taken_down", "data"])  # Listed before the upgrade, or after.
@pytest.mark.parametrize("has_grown", [False, True])
def test_a_takedown_that_would_no_longer_match_stops_the_build(tmp_path, frozen, has_grown):
    out = shutil.copytree(FROZEN / frozen, tmp_path / "data")
    source = shutil.copytree(FROZEN / "source", tmp_path / "source")
    with open(source / "in/wrong.jsonl", "a") as file:
        file.write((source / "in/right.jsonl").read_text() * has_grown)
    args = source / "chats.toml", "--out", out, LONGER, f"--set=clean.exclude={source}/gone.txt"
    for _night in range(2):
        done = run_prep("build", *args)
        assert done.returncode == 1 and "were taken down" in done.stderr
    assert done.stderr.endswith("wrong.jsonl, line 2\n")
    (source / "gone.txt").write_text(done.stderr.splitlines()[-1])
    build(*args)
    assert not any("Gull?" in text for text in marked_texts(out))
    assert any("2+2?" in text for text in marked_texts(out))


def test_stored_rows_stay_as_they_were_for_the_runs_that_read_them():
    rows = prep.open_dataset(FROZEN / "data")["train"].rows()
    assert sorted(n for row in range(len(rows)) for n in rows.documents(row)) == [0, 1, 1, 2, 3]


@pytest.mark.slow
def test_no_new_run_starts_on_rows_that_split_a_conversation(tmp_path):
    from tests.support.training import attempt

    data = shutil.copytree(FROZEN / "data", tmp_path / "data")
    done = attempt("--shards", data, "--out", tmp_path / "run", "--seq-len", 64, "--steps", 1)
    assert done.returncode == 2 and "Build it again" in done.stderr
