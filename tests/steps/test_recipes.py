"""Steps as a user meets them: named in a recipe, and run by `prep build`."""

import itertools
import json
import subprocess
import sys
import threading

import pytest

from tests.support.commands import build, run_prep, spawn_prep
from tests.support.corpus import manifest_of, published, texts_of, write_jsonl

BLOCKING = """
from pathlib import Path
import prep
import wording

BLOCKED = Path(__file__).with_name("blocked.txt").read_text().split()

def keep(text, record):
    if any(word in text for word in BLOCKED):
        return prep.Drop("blocked")
    return None if text == "skip" else wording.polish(text)
"""
FUNCTION = '{ step = "function", function = "mine.py:keep", watch = "blocked.txt" }'


def write_recipe(folder, steps, texts, more=""):
    write_jsonl(folder / "in.jsonl", texts)
    path = folder / "recipe.toml"
    path.write_text(
        f'out = "out"\n[tokenizer]\nname = "bytes"\n[clean]\nsteps = [{steps}]\n'
        f'[source]\ntrain = "in.jsonl"\nval_fraction = 0\n{more}'
    )
    return path


@pytest.fixture
def blocking(tmp_path):
    (tmp_path / "mine.py").write_text(BLOCKING)
    (tmp_path / "wording.py").write_text(
        "def polish(text):\n    from csv import END\n    return text + END"
    )
    (tmp_path / "csv.py").write_text("END = '!'")
    (tmp_path / "blocked.txt").write_text("red")
    return write_recipe(tmp_path, FUNCTION, ["a red boat", "a gull", "skip", "a tide"])


def test_editing_a_watched_file_or_an_imported_module_redoes_the_work(tmp_path, blocking):
    done = build(blocking)
    assert texts_of(tmp_path / "out") == ["a gull!", "a tide!"]
    assert done["records"]["dropped"] == {"empty": 0, "filtered": 1, "function.blocked": 1}
    assert build(blocking)["status"] == "unchanged"
    (tmp_path / "blocked.txt").write_text("gul")
    build(blocking)
    assert texts_of(tmp_path / "out") == ["a red boat!", "a tide!"]
    (tmp_path / "csv.py").write_text("END = '?'")
    build(blocking)
    assert texts_of(tmp_path / "out") == ["a red boat?", "a tide?"]
    assert hasattr(__import__("csv"), "reader"), "the user's module hides none of Python's"


@pytest.mark.slow
def test_workers_get_the_function_and_its_modules(tmp_path, blocking):
    assert build(blocking, "--executor", "ray", run=spawn_prep, cwd="/")["executor"] == "ray"
    assert texts_of(tmp_path / "out") == ["a gull!", "a tide!"]


def test_a_watched_file_that_changes_during_the_build_spoils_nothing(tmp_path, blocking):
    edit = "    Path(__file__).with_name('blocked.txt').write_text('a longer list')\n    if any"
    (tmp_path / "mine.py").write_text(BLOCKING.replace("    if any", edit))
    done = run_prep("build", blocking)
    assert (done.returncode, "changed during the build" in done.stderr) == (75, True)
    assert not (tmp_path / "out/manifest.json").exists()


@pytest.mark.parametrize(
    ("result", "message"),
    [("prep.Drop(text)", "over 200 reasons"), ("prep.Drop(text * 99)", "up to 60 characters")],
)
def test_a_reason_is_the_name_of_a_rule_and_not_the_text(tmp_path, result, message):
    (tmp_path / "mine.py").write_text(f"import prep\ndef keep(text, record): return {result}")
    step = '{ step = "function", function = "mine.py:keep" }'
    done = run_prep("build", write_recipe(tmp_path, step, map(str, range(300))))
    assert (done.returncode, message in done.stderr) == (1, True), done.stderr


def test_steps_run_in_the_order_written_and_before_the_plain_keys(tmp_path):
    code = "def a(text, record): return text + ' A'\ndef b(text, record): return text + ' B'"
    (tmp_path / "f.py").write_text(code)
    steps = ", ".join(f'{{ step = "function", function = "f.py:{name}" }}' for name in "bab")
    build(write_recipe(tmp_path, steps, ["X"]), "--set", "clean.lowercase=true")
    assert texts_of(tmp_path / "out") == ["x b a b"]


def test_a_pair_is_judged_by_its_input_and_dropped_whole(tmp_path, blocking):
    pairs = [{"text": "a red boat", "to": "fine"}, {"text": "a gull", "to": "red"}]
    recipe = write_recipe(tmp_path, FUNCTION, pairs, 'target_field = "to"')
    build(recipe)
    assert texts_of(tmp_path / "out") == ["a gull!", "red"]
    dropped = json.loads(run_prep("dropped", tmp_path / "out", "--json").stdout)
    assert (dropped["text"], dropped["target"]) == ("a red boat", "fine")


def test_spelling_out_a_default_builds_nothing_and_a_threshold_does(tmp_path):
    text = "Write to ann@example.org or to 8.8.8.8"
    build(write_recipe(tmp_path, '"pii"', [text]))
    same = write_recipe(tmp_path, '{ step = "pii", ips = true }', [text])
    assert build(same)["units"]["built"] == 0
    build(write_recipe(tmp_path, '{ step = "pii", ips = false }', [text]))
    assert texts_of(tmp_path / "out") == ["Write to email@example.com or to 8.8.8.8"]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ('"gopher_qualty"', "Did you mean gopher_quality?"),
        ('"nothing"', "Choose from language, "),
        ("{ min_words = 3 }", "needs a name"),
        ('{ step = "gopher_quality", min_word = 3 }', "Did you mean min_words?"),
        ('{ step = "gopher_quality", min_words = "3" }', "min_words"),
        ('{ step = "fasttext", label = "a" }', "model"),
        ('{ step = "function", function = "mine" }', "file.py:name"),
        ('{ step = "function", function = "gone.py:f" }', "cannot read"),
        ("3", "clean.steps"),
    ],
)
def test_a_wrong_step_is_explained_before_anything_is_written(tmp_path, steps, message):
    done = run_prep("build", write_recipe(tmp_path, steps, ["a"]))
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "out").exists()


def run_python(code, *args, **options):
    command = [sys.executable, "-c", f"import sys; from prep.cli import main; {code}"]
    return subprocess.run([*command, *map(str, args)], capture_output=True, text=True, **options)


@pytest.mark.slow
def test_a_missing_extra_is_one_line(tmp_path):
    recipe = write_recipe(tmp_path, '"c4"', ["a"])
    done = run_python("sys.modules['numba'] = None; sys.exit(main())", "build", recipe)
    assert done.returncode == 2
    assert done.stderr.splitlines() == [
        "error: Step c4 needs the extra `curate`. "
        "In shardmill's folder, run: pip install '.[curate]'"
    ]


@pytest.mark.slow
def test_a_build_with_no_step_loads_none_of_their_code(tmp_path):
    done = run_python("main(); print(*sys.modules)", "build", write_recipe(tmp_path, "", ["a"]))
    assert "funnel" not in manifest_of(tmp_path / "out")["records"]
    assert not {"numba", "pycld2", "fasttext", "prep.steps.builtin"} & set(done.stdout.split())


@pytest.mark.slow
def test_the_common_crawl_recipe_keeps_english_prose(tmp_path):
    prose = (
        "The kettle sang at dawn and the boats went out with the tide.\n"
        "Three of them could be seen from the window of her small kitchen.\n"
        "One was red and it came home long after all the others had tied up.\n"
        "Nobody in the village knew what kept its owner out so late.\n"
        "She decided that tomorrow she would walk down to the harbour and ask."
    )
    german = "Die Boote fuhren am Morgen hinaus und kamen erst spät am Abend zurück. " * 9
    source = write_jsonl(tmp_path / "in.jsonl", [german, prose, "Buy the boats now\n" * 40])
    flags = "--source", source, "--out", tmp_path / "out", "--tokenizer", "bytes"
    done = build("examples/common-crawl", *flags, "--val-fraction", 0)
    assert texts_of(tmp_path / "out") == [prose]
    reasons = {"language.other": 1, "gopher_repetition.repeated_lines": 1, "empty": 0}
    assert done["records"]["dropped"] == reasons


@pytest.mark.slow
def test_steps_that_work_on_several_batches_at_once_give_the_bytes_of_one_thread(
    tmp_path, monkeypatch
):
    from prep.steps.pii import Pii

    prose = "The tide came in over the sand and we sat with the boats to wait for it, {}.\n"
    for file in range(12):
        texts = [prose.format(f"me{file}@example.org") * n for n in (1, 2)]
        write_jsonl(tmp_path / f"in/{file:02}.jsonl", [*texts, "Die Flut kam über den Sand.", " "])
    settings = ["--tokenizer", "bytes", "--set", 'clean.steps=["language", "fineweb", "pii"]']
    settings += ["--val-fraction", 0, "--executor", "inline", "--workers"]
    build(tmp_path / "in", "--out", tmp_path / "one", *settings, 1)

    together, calls, plain = threading.Barrier(2), itertools.count(), Pii.apply

    def apply(step, documents):
        # An empty batch prepares the step. Only the first two after it are sure to meet: the
        # reader waits for the oldest batch, whose neighbours may all have finished.
        if documents.records and next(calls) < 2:
            together.wait(60)
        return plain(step, documents)

    monkeypatch.setattr(Pii, "apply", apply)
    monkeypatch.setattr("prep.builder.unit_reader._THREAD_BATCH_BYTES", 1)
    build(tmp_path / "in", "--out", tmp_path / "several", *settings, 3)
    assert next(calls) == 12
    assert published(tmp_path / "several") == published(tmp_path / "one")
    assert len(texts_of(tmp_path / "one")) == 12
