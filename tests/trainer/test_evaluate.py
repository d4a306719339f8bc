"""`trainer.evaluate`. tests/interop/test_evaluate.py holds its figures against transformers."""

import json
import math

import pytest
import torch

import prep
from tests.support.evaluation import SMALL_RUN, sentences, write_lines, write_texts
from tests.support.training import call, train
from trainer import evaluate
from trainer.evaluation.items import EvalSet, Item
from trainer.evaluation.models import LanguageModel, Tokenizer, open_model
from trainer.evaluation.scoring import score
from trainer.model.base import Model

QUESTION = {"question": "the cat", "choices": ["sees", "zzz"], "answer": 0}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    work = tmp_path_factory.mktemp("evaluate")
    texts, val = (write_texts(work / f"{n}.jsonl", sentences(n, n)) for n in (200, 9))
    prep.build(texts, work / "data", set={"tokenizer.name": "bytes", "source.val": [str(val)]})
    train("--shards", work / "data", *SMALL_RUN, "--checkpoint-every", 10, "--out", work / "run")
    return work / "run"


def results(*args):
    done = call(evaluate.main, *args, "--json", "--device", "cpu")
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


class Bigrams(Model):
    """It looks one token back, so the right answer does not depend on how a text is cut up."""

    vocab_size = 257
    head = torch.randn(257, 257, generator=torch.Generator().manual_seed(0))

    def logits(self, ids, positions=None):
        return self.head[ids]


@pytest.mark.parametrize("seq_len", [1, 3, 8, 100])
def test_every_byte_counts_once_however_long_the_text(seq_len):
    def expected(prompt, text):
        ids, chances = [256, *(prompt + text).encode()], Bigrams.head.log_softmax(-1)
        steps = range(len(prompt.encode()), len(ids) - 1)
        return -sum(float(chances[ids[n], ids[n + 1]]) for n in steps) / math.log(2)

    text = "naïve 猫 sat on the mat"
    pairs = [(prompt, text[:n]) for prompt in ("", "a long prompt é") for n in range(1, len(text))]
    tokenizer = Tokenizer(lambda text: list(text.encode()), lambda ids: bytes(ids).decode())
    model = LanguageModel(Bigrams(), tokenizer, 256, seq_len)
    found = score(model, [Item(prompt, (text,), 0, "") for prompt, text in pairs])
    assert found["bits"].tolist() == pytest.approx([expected(*pair) for pair in pairs], rel=1e-5)


def test_a_dataset_stands_for_its_validation_split_and_a_checkpoint_for_its_step(run):
    early, texts = run / "checkpoints" / "step-00000010", sentences(9, 9)
    on = run.parent / "9.jsonl", run.parent / "data"
    of_file, of_dataset, earlier, _ = results(run, early, "--on", *on)
    assert (of_file["run"], of_file["on"]) == (str(run), str(on[0]))
    assert (of_file["items"], of_file["bytes"]) == (9, len("".join(texts)))
    assert of_dataset == of_file | {"on": str(on[1])}
    assert of_file["bits_per_byte"] < earlier["bits_per_byte"] < 8
    assert results(run, "--on", on[1], "--limit", 3)[0]["bytes"] == len("".join(texts[::3]))


def test_windows_longer_than_a_run_ever_saw_are_refused(run):
    done = call(evaluate.main, run, "--on", run.parent / "9.jsonl", "--seq-len", 33)
    assert (done.returncode, done.stdout) == (2, "") and "Pass --seq-len 32" in done.stderr


def test_questions_get_an_accuracy_and_the_table_shows_it(run, tmp_path):
    path = write_lines(tmp_path / "q.jsonl", [QUESTION] * 3 + [QUESTION | {"answer": 1}])
    (found,) = results(run, "--on", path)
    assert (found["accuracy"], found["bytes"]) == (0.75, 3 * len(" sees") + len(" zzz"))
    last = call(evaluate.main, run, "--on", path, "--device", "cpu").stdout.splitlines()[-1]
    assert last.split()[-2:] == [f"{found['bits_per_byte']:.4f}", "75.0%"]


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        ('{"text": "cut sh', "line 2 is not JSON"),
        ('{"text": "\\ud800"}', "line 2 is not JSON in UTF-8"),
        ('{"text": null}', "line 2: this record has neither"),
        ('{"text": "a"}', "both text and questions (line 1 and line 2)"),
        (json.dumps(QUESTION | {"answer": 2}), "a number from 0 to 1"),
        (json.dumps(QUESTION | {"answer": True}), '"answer" is true'),
        (json.dumps(QUESTION | {"answer": "B"}), '"answer" is "B"'),
        (json.dumps(QUESTION | {"choices": "ab"}), '"choices" must be a list'),
    ],
)
def test_a_bad_line_stops_the_command_and_is_named(run, tmp_path, second_line, message):
    (tmp_path / "on.jsonl").write_text(f"{json.dumps(QUESTION)}\n{second_line}\n")
    done = call(evaluate.main, run, "--on", tmp_path / "on.jsonl", "--device", "cpu")
    assert (done.returncode, done.stdout) == (1, "") and message in done.stderr


def test_a_tokenizer_that_drops_text_is_noticed():
    tokenizer = Tokenizer(
        lambda text: list(text.replace("\n", "").encode()), lambda ids: bytes(ids).decode()
    )
    whole, lines = (EvalSet("on", [Item("", (text,), 0, "")]) for text in ("one two", "one\nfour"))
    assert tokenizer.describe_loss(whole) is None
    assert 'loses 12.5% of the bytes in on, such as "\\n"' in tokenizer.describe_loss(lines)


def test_a_chat_model_starts_a_text_with_the_bos_that_its_template_prints(tmp_path):
    (tmp_path / "chat.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    texts = write_texts(tmp_path / "texts.jsonl", sentences(50, 0))
    prep.build(texts, tmp_path / "text", set={"tokenizer.train.vocab_size": 300})
    turns = [[("user", text), ("assistant", "yes")] for text in sentences(30, 1, words=3)]
    chats = [{"messages": [{"role": r, "content": c} for r, c in each]} for each in turns]
    settings = {
        "tokenizer.name": str(tmp_path / "text" / "tokenizer.model"),
        "tokenizer.chat_template": str(tmp_path / "chat.jinja"),
        "source.messages_field": "messages",
    }
    prep.build(write_lines(tmp_path / "chats.jsonl", chats), tmp_path / "chats", set=settings)
    train("--shards", tmp_path / "chats", *SMALL_RUN, "--seq-len", 64, "--out", tmp_path / "run")
    first_id = prep.open_dataset(tmp_path / "chats")["train"][0][0]
    assert open_model(str(tmp_path / "run"), torch.device("cpu")).start_id == first_id
