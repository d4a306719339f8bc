"""`--set clean.steps.STEP.SETTING=VALUE`."""

import pytest

from tests.support.commands import build, run_prep
from tests.support.corpus import manifest_of, texts_of, write_jsonl

SHORT = "the boat and the kettle sang with all that have come to be at dawn"
LONG = " ".join([SHORT] * 4)
SET = "clean.steps.gopher_quality.min_words"
SHARED = 'source.val_fraction = 0\ntokenizer.name = "bytes"\n'


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "recipes/in.jsonl", [SHORT, LONG])

    def write(text):
        (tmp_path / "recipes/r.toml").write_text(SHARED + text)
        return "recipes/r.toml"

    return write


def with_steps(steps):
    return f'source.train = "in.jsonl"\nclean.steps = {steps}\n'


def test_it_gives_the_version_that_the_same_setting_gives_in_the_recipe(recipe, tmp_path):
    plain = recipe(with_steps('["gopher_quality"]'))
    default, by_flag = build(plain, "--out", "a"), build(plain, "--out", "b", "--set", f"{SET}=5")
    assert (texts_of(tmp_path / "a"), texts_of(tmp_path / "b")) == ([LONG], [SHORT, LONG])
    written = recipe(with_steps('[{ step = "gopher_quality", min_words = 5 }]'))
    assert build(written, "--out", "c")["version"] == by_flag["version"]
    assert build(written, "--out", "d", "--set", f"{SET}=")["version"] == default["version"]


def test_a_path_starts_at_the_current_folder_and_a_table_keeps_its_other_entries(recipe, tmp_path):
    (tmp_path / "mine.py").write_text("def f(text, record, a, b):\n    return a + b\n")
    steps = '[{ step = "function", function = "gone.py:f", args = { a = "x", b = "y" } }]'
    flags = ["--set=clean.steps.function.function=mine.py:f", "--set=clean.steps.function.args.b=z"]
    build(recipe(with_steps(steps)), "--out", "a", *flags)
    assert texts_of(tmp_path / "a") == ["xz", "xz"]


def test_in_a_mix_it_reaches_one_source_or_all_that_have_the_step(recipe, tmp_path):
    table = '[sources.{}]\ntrain = "in.jsonl"\nweight = 1\nclean.steps = {}\n'
    steps = {"a": ["gopher_quality"], "b": ["gopher_quality"], "c": []}
    file = recipe("".join(table.format(*each) for each in steps.items()))
    build(file, "--out", "m", "--set", f"{SET}=5", "--set", f"sources.b.{SET}=20")
    assert [manifest_of(tmp_path / "m" / name)["records"]["kept"] for name in steps] == [2, 1, 2]
    assert "Source c: " in run_prep("build", file, "--set", f"sources.c.{SET}=5").stderr
    assert "no source has" in run_prep("build", file, "--set", "clean.steps.c4.policy=true").stderr


@pytest.mark.parametrize(
    ("steps", "setting", "message"),
    [
        ('["c4"]', f"{SET}=5", "has no step gopher_quality"),
        ('["gopher_quality", "gopher_quality"]', f"{SET}=5", "lists gopher_quality 2 times"),
        ('["gopher_quality"]', f"{SET[:-1]}=5", "Did you mean min_words"),
        ('["gopher_quality"]', f"{SET}=many", "min_words"),
        ('["gopher_quality"]', "clean.steps.gopher_quality=5", "Name a step and its setting"),
    ],
)
def test_a_key_that_reaches_no_one_setting_is_an_error(recipe, steps, setting, message):
    done = run_prep("build", recipe(with_steps(steps)), "--set", setting)
    assert done.returncode == 2 and message in done.stderr
