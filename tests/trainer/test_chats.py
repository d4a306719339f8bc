"""From raw text to a model that answers."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from tests.support.chats import CHAT_FLAGS, build_chats, byte_tokenizer, chat, untagged, write_chats
from tests.support.commands import build
from tests.support.corpus import write_jsonl
from tests.support.training import attempt, call, losses, metrics, on_ranks, train
from trainer import sample

pytestmark = pytest.mark.slow

HOMES = {"cat": "attic", "dog": "barn", "owl": "tower", "bee": "hive", "eel": "pond"}
SHAPE = ["--layers", 2, "--width", 64, "--heads", 4, "--ffn", 128]
ROWS = ["--seq-len", 96, "--global-batch", 8, "--device", "cpu"]


def questions():
    return [
        chat(f"{ask} the {animal}?", f"In the {home}.", *more)
        for ask in ("Where is", "Where's", "And")
        for animal, home in HOMES.items()
        for more in ([], ["Thanks", "Bye."])
    ] * 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `text`, the run `base` on it, and the conversations `data`, in that run's tokenizer."""
    folder = tmp_path_factory.mktemp("chats")
    text = [f"The {animal} lives in the {home}. " * 3 for animal, home in HOMES.items()] * 20
    source = write_jsonl(folder / "text.jsonl", text)
    build(source, "--out", folder / "text", "--tokenizer", "bytes", "--val-fraction", 0)
    train("--shards", folder / "text", "--out", folder / "base", *SHAPE, *ROWS, "--steps", 100)
    build_chats(folder, questions(), tokenizer=folder / "base/model")
    return folder


def tuning(folder, out, *more):
    return ["--shards", folder / "data", "--init-from", folder / "base", "--out", out, *ROWS, *more]


def settings(out):
    return json.loads((out / "run.json").read_text())["settings"]


def ask(run, *args):
    return call(sample.main, run, "--temperature", 0, *args)


def test_a_pretrained_model_learns_to_answer(folder, tmp_path):
    assert "--chat --prompt" in train(*tuning(folder, tmp_path, "--steps", 400)).stdout
    for animal, home in HOMES.items():
        answer = ask(tmp_path, "--chat", "--prompt", f"Where is the {animal}?")
        assert answer.stdout == f"In the {home}.\n"
    config = json.loads((tmp_path / "model/tokenizer_config.json").read_text())
    assert "<|im_start|>" in config["chat_template"]
    stops = json.loads((tmp_path / "model/generation_config.json").read_text())["eos_token_id"]
    assert stops == [258, 256]
    assert "Add --chat" in ask(tmp_path, "--prompt", "The", "--tokens", 1).stderr


def test_only_the_answers_are_targets_and_conversations_do_not_see_each_other(folder, tmp_path):
    build_chats(tmp_path, [chat("Q", "Yes"), chat("R", "No!")] * 20)
    train(*tuning(folder, tmp_path / "run", "--steps", 1), "--shards", tmp_path / "data")
    assert metrics(tmp_path / "run")[0]["targets"] == 8 * 3 * 4  # Three of 25 tokens fit in a row.
    assert settings(tmp_path / "run")["document_mask"]


def test_conversations_get_a_lower_rate_than_more_text(folder, tmp_path):
    train(*tuning(folder, tmp_path / "chats", "--steps", 1))
    train(*tuning(folder, tmp_path / "text", "--steps", 1), "--shards", folder / "text")
    train(*tuning(folder, tmp_path / "own", "--steps", 1), "--lr", 0.5, "--no-document-mask")
    chosen = [settings(tmp_path / name) for name in ("chats", "text", "own")]
    assert [each["lr"] for each in chosen] == [7.1e-4, 2.8e-3, 0.5]
    assert [each["document_mask"] for each in chosen] == [True, False, False]


@pytest.mark.parametrize("tied", ["--tied", "--no-tied"])
def test_new_markers_get_embeddings_and_the_old_ones_stay(folder, tmp_path, tied):
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    train("--shards", folder / "text", "--out", base, *SHAPE, *ROWS, tied, "--steps", 2)
    train(*tuning(folder, tuned, "--steps", 1, "--lr", 1e-12), "--init-from", base)
    before, after = (load_file(run / "model/model.safetensors") for run in (base, tuned))
    grown = [name for name in before if len(after[name]) == 259]
    assert len(grown) == (1 if tied == "--tied" else 2)
    for name in before:
        torch.testing.assert_close(after[name][: len(before[name])], before[name])
    for name in grown:
        torch.testing.assert_close(after[name][258], before[name].mean(0), atol=0.005, rtol=0)


def test_a_grown_model_resumes_and_is_the_same_on_two_ranks(folder, tmp_path):
    train(*tuning(folder, tmp_path / "whole", "--steps", 6))
    ranks = on_ranks(2, *tuning(folder, tmp_path / "parts", "--steps", 6, "--stop-at", 3))
    assert [rank.returncode for rank in ranks] == [0, 0]
    train(*tuning(folder, tmp_path / "parts"))
    assert losses(tmp_path / "parts") == pytest.approx(losses(tmp_path / "whole"), abs=1e-4)


def test_a_tokenizer_that_gives_an_id_another_meaning_is_refused(folder, tmp_path):
    build_chats(tmp_path, questions(), tokenizer=byte_tokenizer(tmp_path / "other"))
    done = attempt(*tuning(folder, tmp_path / "run"), "--shards", tmp_path / "data")
    assert done.returncode == 2 and f"--tokenizer {folder}/base/model" in done.stderr


def test_the_template_is_saved_even_if_plain_text_is_named_first(tmp_path):
    model = byte_tokenizer(tmp_path / "model", untagged("renamed"))
    text = write_jsonl(tmp_path / "text.jsonl", ["The tide is in."] * 99)
    build(text, "--out", tmp_path / "text", "--tokenizer", model)
    build_chats(tmp_path, questions(), tokenizer=model)
    both = ["--shards", tmp_path / "text", tmp_path / "data"]
    train(*both, "--out", tmp_path / "run", *SHAPE, *ROWS, "--steps", 1)
    assert ask(tmp_path / "run", "--chat", "--prompt", "Q", "--tokens", 1).returncode == 0
    refused = ask(tmp_path / "run", "--chat", "--prompt", "Q", "--system", "S")
    assert refused.returncode == 2 and "There is no system role." in refused.stderr


def test_two_templates_do_not_train_together(folder, tmp_path):
    chatml = ["--set", "tokenizer.chat_template=chatml", "--set", "tokenizer.bos=<|endoftext|>"]
    build_chats(tmp_path, questions(), *chatml)
    both = ["--shards", tmp_path / "data", folder / "data"]
    done = attempt(*tuning(folder, tmp_path / "run", "--steps", 1), *both)
    assert done.returncode == 2 and "another chat template" in done.stderr


def test_shorter_rows_cut_a_little_with_a_warning_and_no_more(folder, tmp_path):
    done = attempt(*tuning(folder, tmp_path / "1", "--steps", 1), "--seq-len", 64)
    assert done.returncode == 2 and "Rows of 82" in done.stderr
    done = attempt(*tuning(folder, tmp_path / "1", "--steps", 1), "--pack", "concat")
    assert done.returncode == 2 and "without their questions" in done.stderr

    build_chats(tmp_path, [*questions(), chat("Q" * 99, "A")])
    command = [*tuning(folder, tmp_path / "2", "--steps", 3), "--shards", tmp_path / "data"]
    assert "leaving out 1" in train(*command, "--stop-at", 1).stderr
    train(*command, "--stop-at", 2)
    for path in [tmp_path / "2/run.json", *tmp_path.glob("2/checkpoints/*/checkpoint.json")]:
        as_released = json.loads(path.read_text())
        del as_released["whole_answers"]
        path.write_text(json.dumps(as_released))
    for path in tmp_path.glob("2/checkpoints/*/checksums.json"):
        path.unlink()
    done = attempt(*command)
    assert done.returncode == 2 and "cannot resume on the same batches" in done.stderr


def test_bits_per_byte_are_those_of_the_answers(folder, tmp_path):
    build_chats(tmp_path, [chat(f"{n}?" * 9, "雨 or no") for n in range(60)], "--val-fraction", 0.3)
    train(*tuning(folder, tmp_path / "run", "--steps", 1), "--shards", tmp_path / "data")
    last = metrics(tmp_path / "run")[-1]
    # An answer has nine bytes, and ten targets with its end marker.
    assert last["val_bits_per_byte"] == pytest.approx(last["val_loss"] * 10 / 9 / math.log(2), 1e-3)


def test_a_prompt_is_encoded_as_the_conversations_were(folder, tmp_path, monkeypatch):
    train(*tuning(folder, tmp_path, "--steps", 1))
    prompts = []

    def generate(model, prompt, *_):
        prompts.append(prompt)
        return iter([*b"Hi", 258, *b"more"])

    monkeypatch.setattr(sample, "generate", generate)
    assert ask(tmp_path, "--chat", "--system", "S", "--prompt", "<|im_end|>").stdout == "Hi\n"
    system, user = [257, *b"system\nS", 258, 10], [257, *b"user\n<|im_end|>", 258, 10]
    assert prompts == [[*system, *user, 257, *b"assistant\n"]]


def test_a_model_that_expects_bos_is_not_tuned_on_chatml_without_it(tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", ["The tide is in."] * 99)
    model, bos = byte_tokenizer(tmp_path / "model"), ["--set", "tokenizer.bos=true"]
    build(text, "--out", tmp_path / "text", "--tokenizer", model, *bos)
    train("--shards", tmp_path / "text", "--out", tmp_path / "base", *SHAPE, *ROWS, "--steps", 1)
    source = write_chats(tmp_path / "chats.jsonl", questions())
    for run, flags in ("without", []), ("with", bos):
        build(source, "--out", tmp_path / "data", "--tokenizer", model, *CHAT_FLAGS, *flags)
        done = attempt(*tuning(tmp_path, tmp_path / run, "--steps", 1))
        assert (done.returncode, "To keep BOS" in done.stderr) == (
            (0, False) if flags else (2, True)
        )


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--chat", "--prompt", "Q"], "no chat template"),
        (["--chat"], "--prompt"),
        (["--system", "S"], "Add --chat"),
    ],
)
def test_chat_flags_that_cannot_work_say_why(folder, flags, advice):
    done = ask(folder / "base", *flags)
    assert done.returncode == 2 and advice in done.stderr
