"""What one does with a run: sample from it, trace a step, and push it."""

import contextlib
import gc
import io
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.commands import build, run_prep
from tests.support.model_hub import TOKEN, model_hub
from tests.support.training import EOS, SMALL, attempt, call, metrics, train
from trainer import sample, show
from trainer.learner import Learner
from trainer.train import main as train_main

pytestmark = pytest.mark.slow

RHYME = "the quick brown fox"


def build_lines(folder, files, *more):
    (folder / "text").mkdir(exist_ok=True)
    for name, records in files.items():
        (folder / "text" / name).write_text("".join(json.dumps(r) + "\n" for r in records))
    build(folder / "text", "--tokenizer", "bytes", "--out", folder / "data", *more)
    return folder / "data"


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    """A run that knows one line by heart, and whose dataset is gone."""
    folder = tmp_path_factory.mktemp("parrot")
    shards = build_lines(folder, {"a.jsonl": [{"text": RHYME}] * 100}, "--val-fraction", 0)
    train("--shards", shards, *SMALL, "--steps", 60, "--lr", 0.02, "--out", folder / "run")
    shutil.rmtree(shards)
    return folder / "run"


@pytest.mark.parametrize(
    ("flags", "text"),
    [([], RHYME), (["--prompt", "brown"], "brown fox"), (["--tokens", 5], RHYME[:5])],
)
def test_a_sample_continues_the_prompt_to_the_end_of_a_document(parrot, flags, text):
    assert call(sample.main, parrot, "--temperature", 0, *flags).stdout == text + "\n"


def test_a_sample_follows_its_seed(parrot):
    def text(seed):
        return call(sample.main, parrot, "--temperature", 5, "--seed", seed).stdout

    assert text(1) == text(1) != text(2)


@pytest.mark.parametrize("bos", [False, True])
def test_the_saved_tokenizer_says_which_markers_it_adds(tmp_path, bos):
    flags = ["--set=tokenizer.bos=<s>"] * bos
    shards = build_lines(tmp_path, {"a.jsonl": [{"text": RHYME}] * 50}, *flags, "--val-fraction", 0)
    train("--shards", shards, *SMALL, "--steps", 1, "--out", tmp_path / "run")
    config = json.loads((tmp_path / "run/model/tokenizer_config.json").read_text())
    assert (config["add_bos_token"], config["add_eos_token"]) == (bos, False)


def test_a_marker_in_a_prompt_is_a_token(tmp_path, monkeypatch):
    shards = build_lines(tmp_path, {"a.jsonl": [{"text": RHYME}] * 50}, "--val-fraction", 0)
    train("--shards", shards, *SMALL, "--steps", 1, "--out", tmp_path / "run")
    prompts = []
    monkeypatch.setattr(sample, "generate", lambda _, ids, *__: prompts.append(ids) or iter(()))
    call(sample.main, tmp_path / "run", "--prompt", "a<|endoftext|>b")
    assert prompts == [[97, 256, 98]]


@pytest.mark.parametrize(
    ("change", "advice"),
    [("tokenizer.bos=false", "tokenizer.bos=true"), ("source.target_field=text", "--init-from")],
)
def test_a_switch_of_data_loses_no_bos_and_learns_no_prompts(tmp_path, change, advice):
    files, bos = {"a.jsonl": [{"text": RHYME}] * 50}, "--set=tokenizer.bos=<|endoftext|>"
    command = ["--shards", build_lines(tmp_path, files, bos), *SMALL, "--out", tmp_path / "run"]
    train(*command, "--steps", 2, "--stop-at", 1)
    build_lines(tmp_path, files, bos, f"--set={change}")
    refused = attempt(*command, "--switch-data")
    assert refused.returncode == 2 and advice in refused.stderr


def test_a_run_on_pairs_answers_its_prompt(tmp_path):
    records = [{"text": "up", "answer": "down"}, {"text": "in", "answer": "out"}] * 20
    pairs = ["--set", "source.target_field=answer"]
    shards = build_lines(tmp_path, {"a.jsonl": records}, *pairs, "--val-fraction", 0)
    train("--shards", shards, *SMALL, "--steps", 80, "--seq-len", 8, "--out", tmp_path / "run")
    for record in records[:2]:
        done = call(sample.main, tmp_path / "run", "--prompt", record["text"], "--temperature", 0)
        assert done.stdout == record["answer"] + "\n"


@pytest.mark.parametrize("mixed", [False, True])
def test_pairs_learned_with_their_prompts_get_a_stop_whose_advice_works(tmp_path, mixed):
    def build_pairs(*more):
        records = [{"text": "a long prompt", "answer": "yes"}] * 50
        return build_lines(
            tmp_path, {"a.jsonl": records}, "--set=source.target_field=answer", *more
        )

    datasets = [build_pairs("--set=pack.mode=concat")]
    if mixed:
        (tmp_path / "plain").mkdir()
        plain = build_lines(tmp_path / "plain", {"a.jsonl": [{"text": RHYME}] * 50})
        datasets = [f"{datasets[0]}=1", f"{plain}=1"]
    command = ["--shards", *datasets, *SMALL, "--steps", 1]
    refused = attempt(*command, "--out", tmp_path / "first")
    assert refused.returncode == 2 and "To learn both, pass --pack concat" in refused.stderr
    assert (
        "\nlayout  concat\n" in train(*command, "--pack=concat", "--out", tmp_path / "first").stderr
    )
    assert metrics(tmp_path / "first")[0]["targets"] == 6 * 32

    advice = "without pack.mode" if mixed else "--pack pairs"
    assert advice in refused.stderr
    if mixed:
        build_pairs()
    else:
        command += advice.split()
    said = train(*command, "--out", tmp_path / "second").stderr
    assert f"\nlayout  {'pairs concat' if mixed else 'pairs'}\n" in said and "prompts" not in said
    answer = len("yes") + 1
    expected = 3 * answer + 3 * 32 if mixed else 6 * answer
    assert metrics(tmp_path / "second")[0]["targets"] == expected


@pytest.mark.parametrize(("encoding", "shown"), [("ascii", r"\xe9\u65e5"), ("cp1252", r"é\u65e5")])
def test_any_text_can_be_printed_in_any_encoding(tmp_path, encoding, shown):
    def output(main, *args):
        stdout, stderr = io.TextIOWrapper(io.BytesIO(), encoding), io.StringIO()
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            assert main(list(map(str, args))) == 0
        return stdout.buffer.getvalue().decode(encoding), stderr.getvalue()

    text, escaped = "é日\x1b[2J$_$", rf"{shown}\x1b[2J$_$"
    shards = build_lines(tmp_path, {f"{text}.jsonl": [{"text": RHYME}] * 50})
    out = tmp_path / f"{text}\nforged"
    summary, banner = output(train_main, "--shards", shards, *SMALL, "--steps", 1, "--out", out)
    assert escaped in summary and "\x1b" not in banner and "\nforged" not in banner
    assert output(sample.main, out, "--prompt", text)[0].startswith(escaped)
    assert f"{escaped}.jsonl" in output(show.main, out, "--step", 1)[0]


@pytest.mark.parametrize("command", [[sample.main], [show.main, "--step", 1]])
def test_a_folder_that_is_no_run_is_named(tmp_path, command):
    done = call(*command, tmp_path)
    assert done.returncode == 2 and f"no run in {tmp_path}" in done.stderr


def test_the_model_folder_is_for_others_to_read(parrot):
    files = list((parrot / "model").iterdir())
    expected = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert {path.name for path in files} == expected
    assert {path.stat().st_mode for path in files} == {(parrot / "run.json").stat().st_mode}


def test_show_leads_from_a_step_to_the_lines_that_it_trained_on(tmp_path, monkeypatch):
    def texts(name):
        return [{"text": f"{name} says {n * n}"} for n in range(30)]

    def watched(self, step, batch, plain=Learner.step):
        rows = [bytes(t if t != EOS else 10 for t in row) for row in batch["input_ids"].tolist()]
        seen[step] = [row.decode().strip().split("\n") for row in rows]
        return plain(self, step, batch)

    seen, out = {}, tmp_path / "run"
    monkeypatch.setattr(Learner, "step", watched)
    shards = build_lines(tmp_path, {"b.jsonl": texts("b"), "c.jsonl": texts("c")})
    command = ["--shards", shards, *SMALL, "--pack", "best_fit", "--steps", 6, "--out", out]
    train(*command, "--stop-at", 3)
    build_lines(tmp_path, {"a\x1b[2J.jsonl": texts("a")})
    train(*command, "--switch-data")

    for step, rows in seen.items():
        traced = [[] for _ in rows]
        for line in call(show.main, out, "--step", step, "--json").stdout.splitlines():
            entry = json.loads(line)
            lines = (tmp_path / "text" / entry["origin"]["path"]).read_text().splitlines()
            traced[entry["row"]].append(json.loads(lines[entry["origin"]["number"] - 1])["text"])
        assert traced == rows
    table = "".join(call(show.main, out, "--step", step).stdout for step in seen)
    assert "b.jsonl, line " in table and "a\\x1b[2J.jsonl" in table and "\x1b" not in table
    assert "steps 1 to 6" in call(show.main, out, "--step", 7).stderr


def test_gc_spares_the_data_of_an_unfinished_run(tmp_path):
    def rebuild_and_collect(word):
        build_lines(tmp_path, {"a.jsonl": [{"text": f"{word} {n}"} for n in range(90)]})
        gc.collect()  # A reader that is still open would protect the version too.
        assert run_prep("gc", shards, "--keep", 1).returncode == 0
        return len(list(shards.glob("versions/*")))

    shards = tmp_path / "data"
    command = ["--shards", shards, *SMALL, "--steps", 2, "--out", tmp_path / "run"]
    rebuild_and_collect("first")
    train(*command, "--stop-at", 1)
    assert rebuild_and_collect("second") == 2
    train(*command)
    assert rebuild_and_collect("second") == 1


def test_a_refused_push_can_be_tried_again(parrot, tmp_path):
    def push(token):
        hub_settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_TOKEN": token}
        return subprocess.run(
            [sys.executable, "-m", "trainer.train", "--out", parrot, "--push-to-hub", "me/parrot"],
            env=os.environ | hub_settings | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"},
            capture_output=True,
            text=True,
        )

    with model_hub() as hub:
        refused = push("hf_read_only")
        assert refused.returncode == 1 and "Traceback" not in refused.stderr
        assert "token may write" in refused.stderr and not hub.repos
        accepted = push(TOKEN)
    assert accepted.returncode == 0, accepted.stderr
    assert hub.repos["me/parrot"] == {p.name: p.read_bytes() for p in (parrot / "model").iterdir()}
    assert hub.private["me/parrot"]
