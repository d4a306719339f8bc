"""The score stage, with the `function` scorer."""

import json
import shutil
import signal
from zlib import crc32

import pytest

from tests.support.chats import chat
from tests.support.commands import build, run_prep, spawn_prep
from tests.support.corpus import files_holding, manifest_of, sentences, shrink_chunks
from tests.support.paths import ROOT
from tests.support.takedowns import hash_of

WORDS = "score.word.function=mine.py:last_word"


def quality_of(texts):
    return {text: crc32(text.encode()) for text in texts}


def test_a_document_is_scored_once_whatever_changes(site, monkeypatch):
    shrink_chunks(monkeypatch, 200)
    site.write("b.jsonl", [*site.texts[:50], *(text + "\n" for text in site.texts[50:60])])
    first = site.build("clean.dedup=near")
    assert site.scored() == sorted(site.column()) and first["scored"] == {"quality": 300}

    site.build()
    everything = {*site.texts, *(text + "\n" for text in site.texts[50:60])}
    assert len(site.scored()) == 10 and site.column() == quality_of(everything)

    renamed = "score.quality=", "score.q.function=mine.py:quality"
    for settings in [
        ["clean.dedup=true"],
        ["select.top.quality=0.5"],
        ["tokenizer.eos=false", "shard.source_mb=0.003"],
        ["source.val_fraction=0.3"],
        renamed,
    ]:
        site.build(*settings)
        assert site.noted() == [], settings  # Its file was not even run.
    assert site.column("q") == quality_of(everything)

    more = sentences(30, seed=1)
    site.write("a.jsonl", more[:10] + site.texts + more[10:20])
    site.write("c.jsonl", more[15:] * 2)
    site.build()
    assert site.scored() == sorted(more)
    assert site.column() == quality_of([*everything, *more])
    assert site.build(flags=["--out", "clean"])["version"] == manifest_of(site.out)["version"]


def test_another_score_reads_no_source_and_leaves_the_first_alone(site):
    site.build("score.quality=")
    assert site.build()["units"]["built"] == 0
    site.noted()
    done = site.build(WORDS)
    assert (done["units"]["built"], done["scored"]) == (0, {"quality": 0, "word": 300})
    expected = {text: None if "3" in text.split() else text.split()[-1] for text in site.texts}
    assert site.column("word") == expected


def test_scores_follow_the_code_its_arguments_and_the_files_that_it_reads(site, monkeypatch):
    site.build()
    site.build("score.quality.args.levels=7")
    assert site.column() == {text: crc32(text.encode()) % 7 for text in site.texts}
    site.define(
        "BONUS = int(open(os.path.dirname(__file__) + '/' + 'sunob'[::-1]).read())\n"
        "def quality(texts): return [BONUS] * len(texts)"
    )
    for bonus, scored in (1, 300), (2, 300), (2, 0), (1, 0):
        (site.folder / "bonus").write_text(str(bonus))
        assert site.build()["scored"] == {"quality": scored}
        assert set(site.column().values()) == {bonus}
    moved = shutil.copytree(site.folder, site.folder / "moved")
    site.recipe = moved / "recipe.toml"
    assert site.build()["scored"] == {"quality": 0}


@pytest.mark.parametrize(
    "value, expected",
    [
        ("float('nan') if n % 2 else n", lambda n: None if n % 2 else n),
        ("np.float32(n) if n > 200 else None", lambda n: n if n > 200 else None),
        ("np.bool_(n % 2)", lambda n: n % 2),
        ("'é' * (n % 2) if n > 290 else None", lambda n: "é" * (n % 2) if n > 290 else None),
        ("None", lambda n: None),
        ("n if n % 2 else __import__('pandas').NA", lambda n: n if n % 2 else None),
    ],
)
def test_a_missing_value_is_null_and_a_column_has_one_type(site, value, expected):
    site.define(
        "import numpy as np\n"
        f"def quality(texts): return ({value} for n in [int(t.split()[0][2:]) for t in texts])"
    )
    site.build()
    assert site.column() == {text: expected(n) for n, text in enumerate(site.texts)}


@pytest.mark.parametrize(
    "result, problem",
    [
        ("[1 / (not t.startswith('0.204 ')) for t in texts]", "ZeroDivisionError: division"),
        ("[1 for t in texts if not t.startswith('0.204 ')]", "it gave 0 values for 1 texts"),
        ("[[1] if t.startswith('0.204 ') else 1 for t in texts]", "it gave list, not a number"),
        ("['x' if t.startswith('0.204 ') else 1 for t in texts]", "numbers for some documents"),
    ],
)
def test_a_bad_result_stops_the_build_with_its_origin(site, result, problem):
    site.define(f"def quality(texts): return {result}")
    done = site.run("source.val_fraction=0")
    assert done.returncode == 1 and not (site.out / "manifest.json").exists()
    assert "a.jsonl, line 205: score.quality failed" in done.stderr and problem in done.stderr


def test_a_table_is_not_taken_for_the_names_of_its_columns(site):
    site.define("import pandas\ndef quality(texts): return pandas.DataFrame({'score': [1]})")
    done = site.run("score.quality.batch_size=1")
    assert done.returncode == 1 and "it returned a table" in done.stderr


def test_a_failed_build_keeps_its_scores_even_through_gc(site, monkeypatch):
    site.build(WORDS)
    site.noted()
    site.write("b.jsonl", more := sentences(200, seed=1))
    monkeypatch.setenv("FAULT", "1.150 ")
    done = site.run(WORDS)
    assert "b.jsonl, line 151" in done.stderr and "out of credit (mine.py, line" in done.stderr
    before = site.scored()
    assert run_prep("gc", site.out, "--keep", 1).returncode == 0
    monkeypatch.delenv("FAULT")
    done = site.build(WORDS)
    assert before and done["scored"] == {"quality": 200 - len(before), "word": 200}
    assert site.column() == quality_of(site.texts + more)


@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_shard_loses_only_the_last_scores(site, monkeypatch):
    site.write("a.jsonl", texts := sentences(3000))
    site.define(
        "import time\n"
        "def slowly(texts, calls=[]):\n"
        "    calls.append(time.sleep(0.2))\n"
        "    if len(calls) == 8 and 'KILL' in os.environ: os.kill(os.getpid(), 9)\n"
        "    return quality(texts)"
    )
    settings = "score.quality.function=mine.py:slowly", "shard.source_mb=128"
    settings += ("score.quality.batch_size=256",)
    monkeypatch.setenv("KILL", "")
    killed = spawn_prep("build", site.recipe, *(f"--set={each}" for each in settings))
    assert killed.returncode == -signal.SIGKILL
    monkeypatch.delenv("KILL")
    assert site.build(*settings)["scored"]["quality"] <= 3000 - 256
    assert site.column() == quality_of(texts)


@pytest.mark.slow
def test_ray_gives_the_same_version_and_loads_once_a_worker(site):
    settings = WORDS, "select.top.quality=0.5", "select.tokens=5000"
    flags = "--executor", "ray", "--workers", "2"
    on_ray = site.build(*settings, flags=flags, run=spawn_prep)
    noted = site.noted()
    assert len(noted) - noted.count(None) == 600 and noted.count(None) <= 2 * (1 + 2)
    assert site.build(*settings, flags=["--out", "inline"])["version"] == on_ray["version"]


@pytest.mark.parametrize("seconds, handed_over", [(0, True), (1e9, False)])
def test_a_slow_function_moves_to_ray_after_its_first_task(site, monkeypatch, seconds, handed_over):
    asked = []  # How many texts were scored whenever Ray would have started.

    def connect(*_):
        asked.append(len(site.scored()))

    monkeypatch.setattr("prep.score.stage._RAY_FROM_SECONDS", seconds)
    monkeypatch.setattr("prep.tasks.executor.Executor._connect", connect)
    site.build(flags=["--workers", "2"])
    assert bool(asked) == handed_over and all(0 < count < 100 for count in asked)
    assert site.column() == quality_of(site.texts)


def test_a_purge_removes_a_score_that_quotes_its_document(site):
    site.define("def quality(texts): return [text.upper() for text in texts]")
    secret, keys = site.texts[7], ["clean.exclude=list", "select.tokens=3000"]
    (site.folder / "list").write_text("")
    site.build(*keys)
    assert files_holding(site.out, secret.upper())
    (site.folder / "list").write_text(hash_of(secret))
    assert site.build(*keys)["scored"] == {"quality": 0}
    assert run_prep("gc", site.out, "--purge").returncode == 0
    assert files_holding(site.out, secret.upper()) == files_holding(site.out, secret) == []
    done = site.build("clean.exclude=list")
    assert (done["scored"], done["units"]["built"]) == ({"quality": 0}, 0)


def test_scores_and_drops_outlive_an_upgrade(tmp_path):
    """The folder is frozen: never build it again to make this pass."""
    folder = shutil.copytree(ROOT / "tests/upgrade/scored", tmp_path / "scored")
    listed = run_prep("dropped", folder / "out", "--json").stdout.splitlines()
    assert [json.loads(line)["reason"] for line in listed] == ["select.top"] * 2 + ["duplicate"]
    done = build(folder / "recipe.toml", "--set", "select.top.length=0.75")
    assert (done["scored"], done["cutoffs"]) == ({"length": 0}, {"length": 2})


def test_gc_forgets_a_model_that_the_recipe_no_longer_names(site):
    site.build()
    site.build("score.quality=")
    run_prep("gc", site.out, "--keep", 1)
    assert not list(site.out.glob("columns/*"))


def test_a_damaged_score_is_found_and_made_again(site):
    version = site.build()["version"]
    file = site.out / manifest_of(site.out)["splits"]["train"]["shards"][0]["columns"]["quality"]
    file.write_bytes(bytes(file.stat().st_size))
    assert run_prep("verify", site.out).returncode == 1
    assert site.build()["version"] == version and site.column() == quality_of(site.texts)


@pytest.mark.parametrize(
    "record, setting",
    [
        ({"text": "Why?", "answer": "Because."}, "source.target_field=answer"),
        (
            {"messages": [{"role": "system", "content": "Be brief."}, *chat("Why?", "Because.")]},
            "source.messages_field=messages",
        ),
    ],
)
def test_a_scorer_gets_both_sides_of_a_pair_or_a_conversation(site, record, setting):
    site.write("a.jsonl", [record])
    site.build(setting, "source.val_fraction=0")
    assert site.scored() == ["Why?\n\nBecause."]


@pytest.mark.parametrize(
    "setting, message",
    [
        ("score.tokens.function=mine.py:quality", "has its own column"),
        ("score.x.label=a", "needs exactly one of the keys"),
        ("score.quality.arg.levels=1", "Did you mean args?"),
        ("score.quality.args.level=1", "cannot call quality(texts, **args)"),
        ("score.quality.function=mine.py:other", "defines no function other(texts)"),
        ("score.quality.function=gone.py:f", "cannot read"),
        ("source.keep_fields=quality", "has a field of that name"),
    ],
)
def test_a_mistake_in_a_score_is_found_before_the_source_is_read(site, setting, message):
    done = site.run(setting)
    assert done.returncode == 2 and message in done.stderr
    assert not list(site.out.glob("shards/*"))
