"""transformers loads what we train, and we fine-tune what transformers loads."""

import json
import math
import shutil

import pytest

import prep
from tests.support.commands import build
from tests.support.paths import ROOT, shared
from tests.support.training import SMALL, attempt, call, losses, metrics, on_ranks, train, weights

pytestmark = [pytest.mark.interop, pytest.mark.slow]

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from trainer import sample  # noqa: E402
from trainer.model.pretrained import Pretrained  # noqa: E402
from trainer.run import weights as saved  # noqa: E402

load_model = transformers.AutoModelForCausalLM.from_pretrained
load_tokenizer = transformers.AutoTokenizer.from_pretrained
ROWS = ["--seq-len", 32, "--global-batch", 4, "--device", "cpu"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "sums.jsonl"
    path.write_text("".join(json.dumps({"text": f"{n} + 1 = {n + 1}"}) + "\n" for n in range(300)))
    return path


@pytest.fixture(scope="module")
def shards(text):
    build(text, "--tokenizer", "bytes", "--val-fraction", 0.1, "--out", text.parent / "data")
    return text.parent / "data"


def published(folder, shards, kind, **shape):
    """An untrained model of another architecture, saved with the shards' tokenizer."""
    torch.manual_seed(0)
    markers = {"bos_token_id": None, "eos_token_id": 256, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=257, hidden_size=32, num_hidden_layers=2, **markers, **shape
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    load_tokenizer(prep.open_dataset(shards).tokenizer_path).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def gpt2(shards):
    """It has dropout, learned positions and tied embeddings."""
    return published(shards.parent / "gpt2", shards, "gpt2", n_head=2, n_positions=32)


@pytest.mark.parametrize("shape", ["--tied", "--no-tied --kv-heads 4"])
def test_the_exported_model_gives_our_logits_and_our_text(shards, tmp_path, shape):
    train("--shards", shards, *SMALL, *shape.split(), "--steps", 30, "--out", tmp_path)
    theirs, report = load_model(tmp_path / "model", output_loading_info=True)
    assert type(theirs).__name__ == "LlamaForCausalLM" and not any(report.values())

    ids = load_tokenizer(tmp_path / "model")("12 + 1 =", return_tensors="pt").input_ids
    assert ids.tolist() == [list(b"12 + 1 =")]
    ours = saved.load_model(*saved.find_weights(tmp_path))
    torch.testing.assert_close(ours.logits(ids), theirs(ids).logits, atol=1e-4, rtol=0)

    greedy = theirs.generate(ids, max_new_tokens=10, do_sample=False)[0]
    done = call(sample.main, tmp_path, "--prompt", "12 + 1 =", "--temperature", 0, "--tokens", 10)
    assert done.stdout == bytes(token for token in greedy.tolist() if token < 256).decode() + "\n"


def test_a_fine_tune_with_dropout_resumes_bit_for_bit(shards, gpt2, tmp_path):
    command = ["--shards", shards, "--init-from", gpt2, *ROWS, "--steps", 6, "--optimizer", "muon"]
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert "warning" not in train(*command, "--out", whole).stderr
    train(*command, "--out", parts, "--stop-at", 3)
    train(*command, "--out", parts, "--gradient-checkpointing")
    assert losses(parts) == losses(whole) and weights(parts) == weights(whole)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("gpt2", {"n_head": 2}),
        ("qwen3", {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 48}),
        ("mamba", {"state_size": 4}),
        ("openai-gpt", {"n_head": 2}),  # It has no cache.
    ],
)
def test_other_architectures_learn_and_sample(shards, tmp_path, kind, shape):
    base, out = published(tmp_path / "base", shards, kind, **shape), tmp_path / "run"
    train("--shards", shards, "--init-from", base, *ROWS, "--steps", 15, "--lr", 0.01, "--out", out)
    assert metrics(out)[-1]["val_loss"] < losses(out)[0] - 1

    model, text = load_model(out / "model"), list(b"7 +")
    tokens = sample.generate(Pretrained(out / "model").eval(), text, 32, 257, 0, 1)
    for _ in range(6):
        text = [*text, int(model(torch.tensor([text])).logits[0, -1].argmax())]
        assert next(tokens) == text[-1]


def test_two_ranks_fine_tune_with_document_masks_as_one_does(shards, tmp_path):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 48}
    base = published(tmp_path / "base", shards, "llama", **heads)
    command = ["--shards", shards, "--init-from", base, *ROWS, "--steps", 4, "--lr", 0.01]
    train(*command, "--out", tmp_path / "plain")
    train(*command, "--document-mask", "--out", tmp_path / "one")
    ranks = on_ranks(2, *command, "--document-mask", "--micro-batch", 1, "--out", tmp_path / "two")
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)
    assert losses(tmp_path / "plain") != pytest.approx(losses(tmp_path / "one"), abs=1e-4)


TEMPLATE = "{% for m in messages %}«{{ m.role }}»{{ m.content }}{{ '\\n' }}{% endfor %}"


@pytest.mark.parametrize("template", [TEMPLATE, {"default": TEMPLATE, "tool_use": "tools"}])
def test_the_chat_template_and_its_stop_tokens_survive_fine_tuning(shards, tmp_path, template):
    base = published(tmp_path / "base", shards, "gpt2", n_head=2)
    load_tokenizer(base, chat_template=template).save_pretrained(base)
    transformers.GenerationConfig(eos_token_id=[10, 256]).save_pretrained(base)
    first, second = tmp_path / "first", tmp_path / "second"
    command = ["--shards", shards, *ROWS, "--steps", 2]
    train(*command, "--init-from", base, "--out", first, "--stop-at", 1)
    shutil.rmtree(base)
    train("--out", first)
    train(*command, "--init-from", first, "--out", second)

    for folder in (first / "checkpoints" / "step-00000001", first / "model", second / "model"):
        tokenizer, chat = load_tokenizer(folder), [{"role": "user", "content": "1 + 1"}]
        assert tokenizer.chat_template == template
        assert tokenizer.apply_chat_template(chat, tokenize=False) == "«user»1 + 1\n"
        assert load_model(folder).generation_config.eos_token_id == [256, 10]


@pytest.mark.parametrize("ours", [False, True])
def test_the_base_models_bos_is_kept_by_default_and_never_lost(text, tmp_path, ours):
    with_bos, shards, base = tmp_path / "with-bos", tmp_path / "data", tmp_path / "base"
    build(text, "--tokenizer", "bytes", "--set", "tokenizer.bos=<s>", "--out", with_bos)
    if ours:
        train("--shards", with_bos, *SMALL, "--steps", 1, "--out", base)
    else:
        published(base, with_bos, "gpt2", n_head=2)
    rebuild = [text, "--tokenizer", base / "model" if ours else base, "--out", shards]
    command = ["--shards", shards, "--init-from", base, *ROWS, "--steps", 1]

    build(*rebuild, "--set", "tokenizer.bos=false")
    refused = attempt(*command, "--out", tmp_path / "second")
    assert refused.returncode == 2 and "`--set tokenizer.bos=true`" in refused.stderr
    build(*rebuild)
    assert "BOS" not in train(*command, "--out", tmp_path / "second").stderr
    assert load_tokenizer(tmp_path / "second" / "model").encode("a") == [257, 97]


def test_what_a_model_cannot_do_is_refused(shards, gpt2, tmp_path):
    def refusal(model, *more):
        done = attempt("--shards", shards, "--init-from", model, *ROWS, *more, "--out", out)
        assert done.returncode == 2 and not out.exists()
        return done.stderr

    out = tmp_path / "run"
    mamba = published(tmp_path / "mamba", shards, "mamba", state_size=4)
    bert = published(tmp_path / "bert", shards, "bert", num_attention_heads=2, intermediate_size=8)
    assert "not causal" in refusal(bert)
    assert "Pass --seq-len 32" in refusal(gpt2, "--seq-len", 64)
    assert "cannot mask attention" in refusal(mamba, "--document-mask")
    assert "does not match the shards" in refusal("distilbert/distilgpt2")
    assert "Cannot load" in refusal(tmp_path / "no" / "such" / "run")
    for path in mamba.glob("tokenizer*"):
        path.unlink()
    assert "tokenizer" in refusal(mamba)


def test_distilgpt2_fine_tunes_on_wikitext_with_added_tokens(tmp_path):
    lines = shared("wikitext2/wiki.valid.raw").read_text().splitlines(keepends=True)
    records = (json.dumps({"text": line}) + "\n" for line in lines if len(line) > 100)
    (tmp_path / "train.jsonl").write_text("".join(records))
    shards, out = tmp_path / "data", tmp_path / "run"
    recipe = ROOT / "pipelines" / "examples" / "wikitext-2-padded.toml"
    build(recipe, "--set", f"source.copy={tmp_path / 'train.jsonl'}", "--out", shards)

    rows = ["--seq-len", 48, "--global-batch", 2, "--eval-rows", 4, "--device", "cpu"]
    command = ["--shards", shards, "--init-from", "distilbert/distilgpt2", *rows, "--steps", 6]
    train(*command, "--lr", 1e-4, "--eval-every", 1, "--out", out)
    first, *_, last = (line["val_loss"] for line in metrics(out))
    assert last < first - 0.1 and first < math.log(50_257) - 4

    model, tokenizer = load_model(out / "model"), load_tokenizer(out / "model")
    assert model.get_input_embeddings().num_embeddings == len(tokenizer) == 50_257 + 4
    assert tokenizer.decode(model.generation_config.eos_token_id) == "<|end|>"
    assert call(sample.main, out, "--prompt", " The", "--tokens", 5).stdout.startswith(" The")
