"""`prep classifier train`. The fastText library reads what it writes."""

import json
import random

import fasttext
import pytest

from prep.classifier.examples import Examples
from prep.classifier.holding_out import hold_out
from tests.support.commands import build, run_prep
from tests.support.corpus import write_jsonl

pytestmark = pytest.mark.slow

WORDS = [a + b + c for a in "bdfgk" for b in "aeiou" for c in "lmnprstv"]


def texts(phrase, count, seed=0):
    rng = random.Random(f"{phrase} {seed}")
    return [" ".join([*rng.choices(WORDS, k=30), phrase, phrase]) for _ in range(count)]


# Both have the same words, so only a bigram tells them apart.
GOOD, BAD = "dog bites man .", "man bites dog ."


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_jsonl(tmp_path / "good.jsonl", texts(GOOD, 100))
    write_jsonl(tmp_path / "bad.jsonl", texts(BAD, 150))


def run(*args, out="model.bin"):
    return run_prep("classifier", "train", *args, "--out", out)


def train(*args, **options):
    done = run(*args or ["--good", "good.jsonl", "--bad", "bad.jsonl"], "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_tells_new_texts_apart():
    model = fasttext.load_model("model.bin")
    for phrase, label in (GOOD, "__label__good"), (BAD, "__label__bad"):
        assert {model.predict(text)[0][0] for text in texts(phrase, 50, seed=1)} == {label}


def test_the_library_reads_the_model_and_the_same_examples_give_the_same_bytes(tmp_path):
    figures = {"good": 100, "bad": 150, "held_out": 50, "precision": 1, "recall": 1, "auc": 1}
    assert train() == {"path": "model.bin", **figures}
    assert_tells_new_texts_apart()
    (tmp_path / "good.csv").write_text("\n".join(["text", *texts(GOOD, 100)[::-1] * 2]))
    build("bad.jsonl", "--tokenizer", "bytes", "--val-fraction", "0")
    done = run("--good", "good.csv", "--bad", "data/bad", out="again.bin")
    assert "precision 1.000, recall 1.000, AUC 1.000" in done.stdout, done.stderr
    assert (tmp_path / "again.bin").read_bytes() == (tmp_path / "model.bin").read_bytes()


def test_a_rare_label_is_still_found(tmp_path):
    write_jsonl(tmp_path / "good.jsonl", texts("good", 25))
    write_jsonl(tmp_path / "bad.jsonl", texts("", 900) + texts("good", 40, seed=1))
    train()
    model = fasttext.load_model("model.bin")
    found = [model.predict(text)[0][0] for text in texts("good", 50, seed=2)]
    assert found.count("__label__good") > 25


def test_it_imitates_a_column_and_leaves_out_documents_without_a_value(tmp_path):
    records = [{"text": text, "edu": 3} for text in texts(GOOD, 100)]
    records += [{"text": text, "edu": 2.9} for text in texts(BAD, 150)]
    records += [{"text": text, "edu": None} for text in texts(GOOD, 100, seed=2)]
    write_jsonl(tmp_path / "pool.jsonl", records)
    build("pool.jsonl", "--tokenizer", "bytes", "--keep-fields", "edu", "--val-fraction", "0")
    report = train("data/pool", "--column", "edu", "--at", "3")
    assert (report["good"], report["bad"]) == (100, 150)
    assert_tells_new_texts_apart()
    half = train("data/pool", "--column", "edu", "--at", "3", "--sample-mb", "0.019")
    assert half["good"] + half["bad"] == pytest.approx(125, abs=25)
    assert "0 of 250 documents" in run("data/pool", "--column", "edu", "--at", "4").stderr
    assert "no column 'ed'" in run("data/pool", "--column", "ed", "--at", "4").stderr


def test_near_duplicates_do_not_flatter_the_held_out_figures(tmp_path):
    """The labels mean nothing here, so only a copy of a training text could be recognized."""
    originals = [" ".join(texts("", 3, seed)) for seed in range(200)]
    copies = [[f"{text} copy {n}" for n in range(4)] for text in originals]
    good, bad = ([text for each in copies[n::2] for text in each] for n in range(2))
    write_jsonl(tmp_path / "good.jsonl", good)
    write_jsonl(tmp_path / "bad.jsonl", bad)
    assert train()["auc"] < 0.75
    examples = Examples.of(map(str.encode, good), map(str.encode, bad))
    held = examples.texts.select(hold_out(examples.texts, examples.is_good))
    assert (len(held), len({text[:-1] for text in held})) == (160, 40)


def test_the_sample_is_bounded():
    report = train("--good", "good.jsonl", "--bad", "bad.jsonl", "--sample-mb", "0.0151")
    assert (report["good"], report["bad"]) == (50, 50)


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        ("--good good.jsonl", 2, "either --good and --bad"),
        ("--good good.jsonl --bad bad.jsonl --at 0", 2, "either --good and --bad"),
        ("--good good.jsonl --bad good.jsonl", 1, "Only 0 of the good examples"),
        ("--good good.jsonl --bad broken.jsonl", 1, "--bad: 1 of the 151 records read are bad"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(args, code, message, tmp_path):
    (tmp_path / "broken.jsonl").write_text((tmp_path / "bad.jsonl").read_text() + "{\n")
    done = run(*args.split())
    assert (done.returncode, message in done.stderr) == (code, True), done.stderr
    assert not (tmp_path / "model.bin").exists()


def test_only_a_model_is_overwritten():
    done = run("--good", "good.jsonl", "--bad", "bad.jsonl", out="good.jsonl")
    assert "is not a fastText model" in done.stderr
