"""`trainer.compare`. benchmarks/verdicts.py measures how often its verdicts are right."""

import json
import random
import shutil
import signal
import string
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch

import prep
from tests.support.evaluation import SMALL_RUN, sentences, write_lines, write_texts
from tests.support.paths import ROOT
from tests.support.training import call, metrics, train, weights
from trainer import compare, evaluate
from trainer.comparison.fairness import caveats
from trainer.comparison.interval import critical_t, difference
from trainer.comparison.overlap import seen_in_training
from trainer.comparison.plan import Data, choose_model, plan_arms
from trainer.evaluation.items import Item

CPU = torch.device("cpu")


def build(folder, texts, **settings):
    settings["source.val_fraction"] = 0
    if "tokenizer.train.vocab_size" not in settings:
        settings["tokenizer.name"] = "bytes"
    prep.build(write_texts(folder.with_suffix(".jsonl"), texts), folder, set=settings)
    return folder


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    work, rng = tmp_path_factory.mktemp("compare"), random.Random(0)
    build(work / "good", sentences(200, 1))
    build(work / "junk", ["".join(rng.choices(string.ascii_letters, k=200)) for _ in range(200)])
    build(work / "few", sentences(10, 2), **{"pack.seq_len": 48})
    write_texts(work / "held.jsonl", sentences(20, 3))
    return work


def command(work, names, out, *more):
    flags = ["--on", work / "held.jsonl", "--seeds", 2, "--out", out, *SMALL_RUN, *more]
    return [*(work / name for name in names.split()), *flags]


def results(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.slow
def test_a_comparison_is_ordinary_runs_and_a_further_dataset_trains_only_its_own(work, tmp_path):
    out = tmp_path / "out"
    good, junk = results(
        call(compare.main, *command(work, "good junk", out, "--json", "--jobs", 2))
    )
    assert (good["verdict"], junk["verdict"]) == (None, "worse")
    assert junk["difference"] == pytest.approx(junk["bits_per_byte"] - good["bits_per_byte"])
    assert 0 < junk["interval"][0] < junk["difference"] < junk["interval"][1]
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")

    train("--shards", work / "junk", *SMALL_RUN, "--seed", 1, "--out", tmp_path / "alone")
    on = ["--on", work / "held.jsonl", "--json", "--device", "cpu"]
    (alone,) = results(call(evaluate.main, tmp_path / "alone", *on))
    assert junk["by_seed"][1] == pytest.approx(alone["bits_per_byte"])

    done = call(compare.main, *command(work, "good junk few", out, "--json"))
    assert results(done)[:2] == [good, junk] and "Runs to do: 2 of 6" in done.stderr
    repeats = 20 * 8 / (len("\0".join(sentences(10, 2))) // 32)
    assert f"few is so small that it repeats: a run reads it {repeats:.2f}" in done.stderr
    assert "it repeats" in (out / "results.txt").read_text()

    # A held-out file that repeats training text: only the rest of it counts, and nothing trains.
    leaky = write_texts(tmp_path / "leaky.jsonl", [*sentences(1, 2), *sentences(20, 3)])
    trained = {path: path.stat().st_mtime_ns for path in out.rglob("metrics.jsonl")}
    more = ["--on", leaky, "--skip-seen", "--json"]
    found = results(call(compare.main, *command(work, "good few", out, *more)))
    assert found[3]["items"] == 20
    assert found[3]["interval"] == pytest.approx(found[1]["interval"], abs=1e-5)
    assert trained == {path: path.stat().st_mtime_ns for path in out.rglob("metrics.jsonl")}


@pytest.mark.slow
def test_a_killed_comparison_leaves_no_worker_and_resumes(work, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    out, longer = tmp_path / "out", ["--steps", 150]
    argv = command(work, "good good", out, *longer, "--jobs", 1, "--json")
    with subprocess.Popen(
        [sys.executable, "-m", "trainer.compare", *map(str, argv)], cwd=ROOT
    ) as job:
        while not list(out.glob("runs/*/seed-0/checkpoints/step-*")):
            assert job.poll() is None
            time.sleep(0.01)
        workers = psutil.Process(job.pid).children(recursive=True)
        job.send_signal(signal.SIGKILL)
    while any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in workers):
        time.sleep(0.05)
    (run,) = out.glob("runs/*/seed-0")
    first_step = metrics(run)[0]
    assert not (run / "model").exists()

    _, same = results(call(compare.main, *argv))
    assert (same["difference"], same["verdict"]) == (0, "unclear")
    assert metrics(run)[0] == first_step  # Its timing would differ, had it been taken again.
    train("--shards", work / "good", *SMALL_RUN, *longer, "--out", tmp_path / "alone")
    assert weights(run) == weights(tmp_path / "alone")


def test_an_unfair_comparison_is_refused_before_any_training(work, tmp_path):
    def refusal(*args):
        done = call(compare.main, *args, "--out", tmp_path / "out", "--device", "cpu")
        assert done.returncode == 2 and not (tmp_path / "out" / "runs").exists()
        return done.stderr

    good, on = work / "good", ["--on", work / "held.jsonl"]
    leaky = build(tmp_path / "leaky", [*sentences(50, 4), sentences(20, 3)[6].upper()])
    assert "leaky has 1 of the 20 documents" in (said := refusal(good, leaky, *on))
    assert "at line 7." in said
    assert "rows of 48 tokens" in refusal(good, work / "few", *on)
    other = build(tmp_path / "other", sentences(50, 5), **{"tokenizer.train.vocab_size": 300})
    assert "another tokenizer" in refusal(good, other, *on)
    no_eos = build(tmp_path / "no_eos", sentences(50, 5), **{"tokenizer.eos": False})
    assert "have no BOS and no EOS" in refusal(good, no_eos, *on)
    short = build(tmp_path / "short", [f"{number:015}" for number in range(50)])
    said = refusal(good, short, *on, "--pack", "document", "--seq-len", 64)
    assert "are 0% padding" in said and "short are 75%" in said
    assert "--tokens" in refusal(good, good, *on, "--epochs", 1)
    one = write_lines(tmp_path / "one.jsonl", [{"text": "A single document."}])
    assert "two or more documents" in refusal(good, good, "--on", one)


def test_rows_of_other_lengths_still_get_the_same_tokens_and_the_budget_stays(work, tmp_path):
    good, few = (Data.open(str(work / name)) for name in ("good", "few"))
    first, second = plan_arms([good, few], {"tokens": 10_000}, ["rows"], tmp_path, CPU)
    assert (first.settings.seq_len, second.settings.seq_len) == (1024, 48)
    assert first.tokens == second.tokens >= 10_000

    large = Data.open(str(build(tmp_path / "large", sentences(3000, 6))))
    (alone,) = plan_arms([large], {}, [], tmp_path, CPU)
    assert 0.98 < alone.epochs["large"] <= 1.01
    assert plan_arms([large, good], {}, [], tmp_path, CPU)[0] == alone


def test_other_starting_weights_or_another_precision_never_reuse_a_run(work, tmp_path):
    good, base = Data.open(str(work / "good")), tmp_path / "base"

    def folder(precision=None):
        given = {"init_from": str(base), "steps": 2}
        return plan_arms([good], given, [], tmp_path / "out", CPU, precision)[0].folder

    train("--shards", work / "junk", *SMALL_RUN, "--out", base)
    first = folder()
    assert folder() == first != folder("bf16")
    shutil.rmtree(base)
    train("--shards", work / "junk", *SMALL_RUN, "--seed", 1, "--out", base)
    assert folder() != first

    given = {"init_from": str(base), "steps": 2, "seq_len": 32}
    arms = plan_arms([good, Data.open(str(work / "junk"))], given, [], tmp_path / "out", CPU)
    (note,) = caveats(arms, [])
    assert "junk goes on where --init-from stopped" in note


def test_the_default_model_needs_both_the_data_and_the_compute():
    assert choose_model(10e9, 1e19, 50_257) == "124m"
    assert choose_model(10e9, 2e17, 50_257) == choose_model(500e6, 1e19, 50_257) == "small"
    assert choose_model(10e9, 1e16, 50_257) == choose_model(50e6, 1e19, 50_257) == "tiny"


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_comparison_on_cuda(work, tmp_path):
    argv = command(work, "good junk", tmp_path, "--device", "cuda", "--no-compile", "--json")
    good, junk = results(call(compare.main, *argv))
    assert good["bits_per_byte"] + 1 < junk["bits_per_byte"]
    on = ["--on", work / "held.jsonl", "--device", "cpu", "--json"]
    (on_cpu,) = results(call(evaluate.main, good["runs"][0], *on))
    assert good["by_seed"][0] == pytest.approx(on_cpu["bits_per_byte"], rel=1e-4)


def test_held_out_text_is_found_after_edits_and_inside_other_text(tmp_path):
    rewrapped, masked, inside, cut, quoted, unseen = sentences(6, 7, words=100)
    book = sentences(10, 8, words=300)
    short = sentences(9, 9, words=12)
    training = [
        rewrapped.title().replace(" ", ",\n"),
        masked[:200] + "<email>" + masked[220:],
        f"A header. {inside} A footer.",
        *(cut[start : start + 50] for start in range(0, len(cut), 50)),
        quoted[:120],
        book[4],
        *("x" * shift + f"Quiz: {text} A) yes" for shift, text in enumerate(short[:8])),
        short[8][:-8],
        "1 + 1 = 2",
    ]
    dataset = prep.open_dataset(build(tmp_path / "data", training))
    seen = [rewrapped, masked, inside, cut, "\n".join(book), *short[:8], "1 + 1 = 2"]
    items = [Item("", (text,), 0, "") for text in (*seen, quoted, unseen, short[8], "yes")]
    assert seen_in_training(items, dataset).tolist() == [True] * len(seen) + [False] * 4
    questions = [Item(text, (" no", " yes"), 0, "") for text in short[7:]]
    assert seen_in_training(questions, dataset).tolist() == [True, False]


def test_students_t_is_that_of_the_tables():
    found = [critical_t(freedom) for freedom in (1, 2, 4, 30, 10**7)]
    assert found == pytest.approx([12.706, 4.303, 2.776, 2.042, 1.960], abs=1e-3)


@pytest.mark.parametrize(("of_seeds", "of_documents"), [(0.05, 0), (0, 0.5), (0.05, 0.5)])
def test_the_interval_holds_the_true_difference_95_times_in_100(of_seeds, of_documents):
    rng, held = np.random.default_rng(0), []
    for _ in range(1000):
        sizes = rng.integers(100, 2000, 100)
        shared = 2 + rng.normal(0, 0.3, (3, 1)) + rng.normal(0, 0.3, 100)
        extra = 0.1 + rng.normal(0, of_seeds, (3, 1)) + rng.normal(0, of_documents, 100)
        low, high = difference(shared * sizes, (shared + extra) * sizes, sizes).interval
        held.append(low < 0.1 < high)
    assert 0.93 < np.mean(held) < 0.995
