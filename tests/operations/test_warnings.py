"""Every warning is printed even under --quiet, and is kept in the run log."""

import json
import subprocess
import sys

import pytest

from tests.support.commands import run_prep
from tests.support.corpus import sentences, write_jsonl

RECIPE = 'out = "{name}"\n[tokenizer]\nname = "bytes"\n[source]\nval_fraction = 0\nmax_bad = 1\n'
BAD = "1 of 11 records is bad, within --max-bad 1."


@pytest.fixture
def folder(tmp_path):
    write_jsonl(tmp_path / "good.jsonl", sentences(10))
    write_jsonl(tmp_path / "bad.jsonl", [*sentences(10), {"text": 5}])
    for name in "good", "bad":
        (tmp_path / f"{name}.toml").write_text(RECIPE.format(name=name) + f'train = "{name}.jsonl"')
    return tmp_path


def logged(folder):
    return json.loads((folder / "runs.jsonl").read_text().splitlines()[-1]).get("warnings")


def test_a_quiet_night_names_the_recipe_that_warns(folder):
    done = run_prep("build", folder / "bad.toml", folder / "good.toml", "--quiet")
    assert (done.returncode, done.stdout) == (0, "")
    assert done.stderr.startswith(f"warning: {folder}/bad.toml: {BAD}\n")
    assert (logged(folder / "bad"), logged(folder / "good")) == ([BAD], None)
    assert run_prep("build", folder / "good.toml", "--quiet").stderr == ""


def test_a_mix_logs_the_warnings_of_its_sources(folder):
    sources = "".join(f'[sources.{n}]\ntrain = "{n}.jsonl"\nweight = 1\n' for n in ("bad", "good"))
    (folder / "mix.toml").write_text(RECIPE.format(name="mix") + sources)
    assert run_prep("build", folder / "mix.toml").returncode == 0
    assert logged(folder / "mix") == [f"Source bad: {BAD}"]
    assert (logged(folder / "mix/bad"), logged(folder / "mix/good")) == ([BAD], None)


def test_a_damaged_file_is_logged_without_what_its_reader_said(folder):
    (folder / "cut.jsonl.gz").write_bytes(b"\x1f\x8b\x08\x00")
    both = f'source.train=["{folder}/good.jsonl", "{folder}/cut.jsonl.gz"]'
    done = run_prep("build", folder / "good.toml", "--set", both, "--skip-damaged", "--quiet")
    first, reason = done.stderr.splitlines()
    assert logged(folder / "good") == [first.removeprefix("warning: ")]
    assert "cut.jsonl.gz" in first and reason


@pytest.mark.slow
def test_a_program_that_sets_up_no_logging_still_sees_them(folder):
    command = [sys.executable, "-c", "import prep; prep.build('bad.toml')"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (done.stderr.count(BAD), logged(folder / "bad")) == (1, [BAD])
