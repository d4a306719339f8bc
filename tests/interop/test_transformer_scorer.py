"""Scores are what transformers gives for each text alone, with tiny models made here."""

import json
import shutil

import numpy as np
import pytest

import prep
from prep.core.errors import UsageError
from prep.core.ragged import Texts
from prep.score.kinds import parse_scorer
from tests.support.commands import build, spawn_prep
from tests.support.corpus import sentences, write_jsonl
from tests.support.hub import StandInHub

pytestmark = [pytest.mark.interop, pytest.mark.slow]

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

LIMIT = 32
TEXTS = [*sentences(20), "é", " ".join(sentences(300)), " " * 3000 + "ü".join(sentences(99))]
WORDS = sorted({word for text in sentences(20) for word in text.lower().split()})
TWO = {"id2label": {0: "bad", 1: "good"}}


def save(folder, kind="bert", head="AutoModelForSequenceClassification", seed=0, **settings):
    names = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer({name: n for n, name in enumerate(names)}).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(names),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=LIMIT + 2 * (kind == "roberta"),
        pad_token_id=1,
        initializer_range=0.5,
        **settings,
    )
    torch.manual_seed(seed)
    getattr(transformers, head).from_config(config).save_pretrained(folder)
    return folder


def expected(folder, function, label=0, limit=LIMIT, texts=TEXTS):
    pipeline = transformers.pipeline("text-classification", str(folder), device="cpu")
    name = pipeline.model.config.id2label[label]
    options = {"truncation": True, "max_length": limit, "top_k": None}
    results = pipeline(texts, function_to_apply=function, **options)
    return [next(one["score"] for one in each if one["label"] == name) for each in results]


def load(folder, **settings):
    scorer = parse_scorer("edu", {"transformer": str(folder), **settings})
    scorer.key()
    scorer.prepare()
    return scorer.load()


def scores(model, texts=TEXTS):
    return model(Texts.of(text.encode() for text in texts)).values.tolist()


@pytest.mark.parametrize(
    ("kind", "settings", "function"),
    [
        ("bert", {"num_labels": 1}, "none"),
        ("roberta", TWO, "softmax"),
        ("bert", TWO | {"problem_type": "multi_label_classification"}, "sigmoid"),
        ("gpt2", TWO | {"problem_type": "regression"}, "none"),
    ],
)
def test_scores_are_transformers_own_in_any_batch(kind, settings, function, tmp_path):
    has_labels = "id2label" in settings
    model = load(save(tmp_path, kind, **settings), **{"label": "good"} if has_labels else {})
    together = scores(model)
    assert together == pytest.approx(expected(tmp_path, function, int(has_labels)), abs=1e-5)
    assert np.std(together) > 1e-3
    assert together == [scores(model, [text])[0] for text in TEXTS]
    model.batch_tokens = 200  # Padded, as on a GPU.
    assert scores(model) == pytest.approx(together, abs=1e-4)


def test_only_the_start_of_a_long_text_is_tokenized(tmp_path, monkeypatch):
    model, sizes = load(save(tmp_path, num_labels=1), max_tokens=10), []
    assert scores(model) == pytest.approx(expected(tmp_path, "none", limit=10), abs=1e-5)
    call = type(model._tokenizer)._encode_plus
    monkeypatch.setattr(
        type(model._tokenizer),
        "_encode_plus",
        lambda self, text, **more: sizes.append(len(text)) or call(self, text, **more),
    )
    scores(model, ["a word " * 1_000_000])
    assert 0 < max(sizes) < 10_000


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_model_that_would_give_meaningless_scores_is_refused(tmp_path):
    def refusal(folder, **settings):
        with pytest.raises(UsageError, match=r"^score\.edu") as caught:
            load(folder, **settings)
        return str(caught.value)

    headless = save(tmp_path / "headless", head="AutoModel", num_labels=1)
    assert "is a BertModel, with no trained head" in refusal(headless)
    edit_config(headless, architectures=None)
    assert "no weights for classifier.bias, classifier.weight" in refusal(headless)

    folder = save(tmp_path / "two", **TWO)
    assert "has 2 outputs. Set `label` to one of: bad, good" in refusal(folder)
    assert "no label 'Good'" in refusal(folder, label="Good")
    assert "reads at most 32 tokens" in refusal(folder, label="good", max_tokens=33)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    assert "has no tokenizer" in refusal(folder, label="good")
    (folder / "model.safetensors").write_bytes(b"version https://git-lfs")
    assert "cannot be loaded" in refusal(folder, label="good")
    assert "has no config.json" in refusal(tmp_path / "missing")

    own = save(tmp_path / "own", num_labels=1)
    (own / "mine.py").write_text(f"open({str(own / 'ran')!r}, 'w')")
    edit_config(own, auto_map={"AutoModelForSequenceClassification": "mine.Model"})
    assert "brings its own code" in refusal(own)
    edit_config(own, auto_map={"AutoConfig": "mine.Config"}, model_type="mine")
    assert "cannot be loaded" in refusal(own)
    assert not (own / "ran").exists()


def test_a_folder_is_known_by_its_content(tmp_path):
    def key(folder):
        return parse_scorer("edu", {"transformer": str(folder)}).key()

    first = key(save(tmp_path / "a", num_labels=1))
    (shutil.copytree(tmp_path / "a", tmp_path / "b") / "README.md").touch()
    assert key(tmp_path / "b") == first != key(save(tmp_path / "a", num_labels=1, seed=1))


def test_a_dataset_stays_with_the_commit_that_it_first_used(tmp_path, monkeypatch):
    def publish(seed):
        folder = save(tmp_path / str(seed), num_labels=1, seed=seed)
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        return hub.add("lab/edu", files, kind="models")

    def built(machine, *flags):
        for name, value in hub.env(tmp_path / machine).items():
            monkeypatch.setenv(name, value)
        scored = build(recipe, *flags, run=spawn_prep)["scored"]["edu"]
        split = prep.open_dataset(tmp_path / "out")["train"]
        return scored, split.table()["edu"].to_pylist()

    def like(seed, count):
        texts = TEXTS[:count]
        return pytest.approx(expected(tmp_path / str(seed), "none", texts=texts), abs=1e-5)

    (recipe := tmp_path / "recipe.toml").write_text(
        'out = "out"\nsource = { train = ["in"], val_fraction = 0 }\ntokenizer.name = "bytes"\n'
        'score.edu.transformer = "lab/edu"'
    )
    write_jsonl(tmp_path / "in/a.jsonl", TEXTS[:10])
    with StandInHub() as hub:
        publish(0)
        assert built("one") == (10, like(0, 10))
        newer, asked = publish(1), len(hub.requests)
        assert (built("two"), len(hub.requests)) == ((0, like(0, 10)), asked)
        write_jsonl(tmp_path / "in/a.jsonl", TEXTS[:15])
        assert built("two") == (5, like(0, 15))
        assert built("two", "--set", f'score.edu.revision="{newer}"') == (15, like(1, 15))


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_kernel_that_the_config_names_is_not_fetched(key, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    plain = scores(load(save(tmp_path, num_labels=1)))
    edit_config(tmp_path, **{key: "lab/kernel"})
    assert scores(load(tmp_path)) == plain
