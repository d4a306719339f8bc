"""Two inputs with one name must not share the folder that the name gives."""

import pytest

from prep.core.errors import UsageError
from prep.recipe.mix import load_any_recipe
from tests.support.commands import build, run_prep
from tests.support.reading import built_texts, jsonl, write

BYTES = "--tokenizer", "bytes", "--val-fraction", 0
ENGLISH, GERMAN = "english/train.jsonl", "german/train.jsonl"


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / ENGLISH, jsonl(["one"]))
    write(tmp_path / GERMAN, jsonl(["eins"]))
    build(ENGLISH, *BYTES)
    return tmp_path / "data/train"


@pytest.mark.parametrize("by_an_earlier_release", [False, True])
def test_a_namesake_does_not_replace_a_dataset(tmp_path, out, by_an_earlier_release):
    if by_an_earlier_release:
        (out / "input.txt").unlink()
    done = run_prep("build", GERMAN, *BYTES)
    assert (done.returncode, "--out" in done.stderr) == (2, True)
    assert build(ENGLISH, *BYTES)["status"] == "unchanged"
    write(tmp_path / ENGLISH, jsonl(["all new"]))
    build(ENGLISH, *BYTES)
    assert built_texts(out) == ["all new"]


def test_naming_the_folder_hands_it_over(out):
    build(GERMAN, "--out", "data/train", *BYTES)
    assert build(GERMAN, *BYTES)["status"] == "unchanged"
    assert "was built from" in run_prep("build", ENGLISH, *BYTES).stderr


def test_an_input_may_move(tmp_path, out):
    (tmp_path / "english").rename(tmp_path / "en")
    assert build("en/train.jsonl", *BYTES)["status"] == "unchanged"


def test_a_mix_has_at_most_a_thousand_sources(tmp_path):
    tables = "".join(f'[sources.s{n}]\ntrain = "a"\nweight = 1\n' for n in range(1001))
    with pytest.raises(UsageError, match="limit of 1,000"):
        load_any_recipe([str(write(tmp_path / "mix.toml", tables))], {})
