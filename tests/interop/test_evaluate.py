"""`trainer.evaluate`, against transformers given one token to predict at a time."""

import json
import math

import pytest

import prep
from tests.support.evaluation import SMALL_RUN, sentences, write_lines, write_texts
from tests.support.training import call, train

pytestmark = [pytest.mark.interop, pytest.mark.slow]

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from trainer import evaluate  # noqa: E402

SEQ_LEN = 32
TEXTS = ["a", "naïve 猫\n\n  <|endoftext|> </s>", *sentences(2, 1, words=70)]
QUESTIONS = [
    {"question": text[:-1], "choices": ["the old river", "cat", "dog runs", "é"], "answer": n % 4}
    for n, text in enumerate([*sentences(10, 2, words=3), *sentences(2, 3, words=50)])
]


@pytest.fixture(scope="module", params=["bytes", "subwords", "gpt2"])
def model(request, tmp_path_factory):
    """What to give the command, and the folder that transformers loads."""
    work = tmp_path_factory.mktemp("model")
    settings = {"tokenizer.name": "bytes"}
    if request.param != "bytes":
        settings = {"tokenizer.train.vocab_size": 300, "tokenizer.bos": True}
    prep.build(write_texts(work / "in.jsonl", sentences(200, 0)), work / "data", set=settings)
    if request.param != "gpt2":
        train("--shards", work / "data", *SMALL_RUN, "--out", work / "run")
        return work / "run", work / "run" / "model"
    torch.manual_seed(0)
    shape = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": SEQ_LEN}
    config = transformers.GPT2Config(vocab_size=300, initializer_range=0.5, **shape)
    transformers.GPT2LMHeadModel(config).save_pretrained(work / "gpt2")
    tokenizer = prep.open_dataset(work / "data").tokenizer_path
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(work / "gpt2")
    return work / "gpt2", work / "gpt2"


class Reference:
    def __init__(self, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def encode(self, text):
        """With BOS if the tokenizer adds one, and otherwise after an EOS."""
        ids = self.tokenizer.encode(text, split_special_tokens=True)
        return ids if self.tokenizer.encode("") else [self.tokenizer.eos_token_id, *ids]

    @torch.no_grad()
    def bits(self, prompt, text):
        ids, first, nats = self.encode(prompt + text), len(self.encode(prompt)), 0.0
        for place in range(first, len(ids)):
            last_in_row = min(place + SEQ_LEN - 1 - (place - first) % SEQ_LEN, len(ids) - 1)
            context = torch.tensor([ids[max(0, last_in_row - SEQ_LEN) : place]])
            nats -= float(self.model(context).logits[0, -1].log_softmax(-1)[ids[place]])
        return nats / math.log(2)


def result(name, path, *flags):
    done = call(evaluate.main, name, "--on", path, "--json", "--device", "cpu", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_bits_a_byte_of_documents(model, tmp_path):
    name, reference = model[0], Reference(model[1])
    expected = sum(reference.bits("", text) for text in TEXTS) / len("".join(TEXTS).encode())
    found = result(name, write_texts(tmp_path / "on.jsonl", TEXTS))
    assert found["bits_per_byte"] == pytest.approx(expected, rel=1e-5)


def test_bits_a_byte_and_accuracy_of_questions(model, tmp_path):
    name, reference = model[0], Reference(model[1])
    total = size = right = right_for_length = 0
    for question in QUESTIONS:
        choices, answer = [f" {each}" for each in question["choices"]], question["answer"]
        bits = [reference.bits(question["question"], choice) for choice in choices]
        rates = [each / len(choice.encode()) for each, choice in zip(bits, choices, strict=True)]
        total, size = total + bits[answer], size + len(choices[answer].encode())
        right += bits[answer] == min(bits)
        right_for_length += rates[answer] == min(rates)
    found = result(name, write_lines(tmp_path / "on.jsonl", QUESTIONS))
    assert found["bits_per_byte"] == pytest.approx(total / size, rel=1e-5)
    assert found["accuracy"] == right / len(QUESTIONS)
    assert found["accuracy_norm"] == right_for_length / len(QUESTIONS)
