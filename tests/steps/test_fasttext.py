import hashlib
import math
import pickle
import shutil

import pytest

from prep.core.errors import DataError, TryLater, UsageError
from prep.steps.fasttext import FastText
from prep.steps.fasttext_model import load_classifier
from tests.support.fasttext_model import classifier
from tests.support.hub import StandInHub
from tests.support.steps import outcomes, reason

# "good" scores 8/10 for hq, and "spam" 1/10.
WEIGHTS = {"hq": {"good": math.log(8)}, "lq": {"spam": math.log(8)}, "other": {}}
MODEL = classifier(WEIGHTS)
RETRAINED = classifier(WEIGHTS | {"hq": {"good": -5}})
LOW, HIGH = "fasttext.low_score", "fasttext.high_score"


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    load_classifier.cache_clear()
    with StandInHub() as hub:
        for name, value in hub.env(tmp_path).items():
            monkeypatch.setenv(name, value)
        yield hub


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.bin").write_bytes(MODEL)
    return tmp_path / "model.bin"


def on_a_worker(model, label="hq", **settings):
    step = FastText(str(model), label, **settings).load()
    step.prepare()
    return pickle.loads(pickle.dumps(step))


def test_documents_are_kept_by_their_score(path):
    texts = ["spam", "very\ngood\n", "no known word", "\x00"]
    assert [why for why, _ in outcomes([on_a_worker(path)], texts)] == [LOW, None, LOW, LOW]
    assert reason(on_a_worker(path, min_score=0.79), "good") is None
    assert reason(on_a_worker(path, min_score=0.81), "good") == LOW
    assert reason(on_a_worker(path, "__label__lq", min_score=0, max_score=0.79), "spam") == HIGH


def test_the_scores_of_several_labels_add_up(path):
    assert reason(on_a_worker(path, ("hq", "other"), min_score=0.89), "good") is None
    assert reason(on_a_worker(path, ("hq", "other"), min_score=0.91), "good") == LOW
    assert reason(on_a_worker(path, ("hq", "lq", "other"), min_score=1), "good") is None


def test_the_key_follows_the_content_and_not_the_place(path, hub):
    step = FastText(str(path), "hq")
    key = step.load().key()
    assert key["model"] == hashlib.sha256(MODEL).hexdigest()
    assert FastText(hub.put("other.bin", MODEL), "hq").load().key() == key
    path.write_bytes(RETRAINED)
    assert step.load().key() != key


def test_a_worker_refuses_a_model_that_is_not_the_one_hashed(path):
    step = on_a_worker(path)
    path.write_bytes(RETRAINED)
    with pytest.raises(TryLater, match="changed during the build"):
        reason(step, "good")
    path.unlink()
    with pytest.raises(DataError, match=r"cannot see the model .* name it by a URL"):
        reason(step, "good")


@pytest.mark.parametrize("place", ["web", "hub"])
def test_a_remote_model_is_fetched_once_for_each_machine(place, hub, tmp_path, monkeypatch):
    def publish(model):
        hub.add("lab/quality", {"en/q.bin": model}, ref="v1", token="hf_a", kind="models")
        return hub.put("q.bin", model) if place == "web" else "hf://lab/quality@v1/en/q.bin"

    monkeypatch.setenv("HF_TOKEN", "hf_a")
    url = publish(MODEL)
    step = on_a_worker(url)
    assert on_a_worker(url).key() == step.key()
    assert len(MODEL) <= hub.bytes_sent() < 2 * len(MODEL)

    shutil.rmtree(tmp_path / "cache")
    assert reason(step, "good") is None

    publish(RETRAINED)
    assert reason(on_a_worker(url), "good") == LOW
    shutil.rmtree(tmp_path / "cache")
    load_classifier.cache_clear()
    with pytest.raises(TryLater, match="changed"):
        reason(step, "good")


def test_a_damaged_download_is_fetched_again(hub, tmp_path):
    step = on_a_worker(hub.put("q.bin", MODEL))
    (download,) = tmp_path.glob("cache/shardmill-shards/*.shard")
    download.write_bytes(RETRAINED)
    assert reason(step, "good") is None


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("missing.bin", "missing.bin is not a file"),
        ("hf://lab/missing/q.bin", "does not offer hf://lab/missing/q.bin"),
        ("hf://lab/quality", r"hf://OWNER/NAME\[@REVISION\]/FILE"),
    ],
)
def test_a_model_that_is_not_there_is_named(model, message):
    with pytest.raises(UsageError, match=message):
        FastText(model, "hq").load()


def test_an_unknown_label_is_refused_with_the_known_ones(path):
    with pytest.raises(UsageError, match=r"no label 'HQ'\. It has: hq, lq, other$"):
        on_a_worker(path, "HQ")


def test_a_file_that_is_no_whole_classifier_is_refused(path):
    damaged = {MODEL[:size]: "cut short" for size in range(4, len(MODEL))}
    damaged |= {b"": "not a fastText model", b"version https://git-lfs": "not a fastText model"}
    for content, message in (damaged | {classifier(WEIGHTS, False): "word vectors"}).items():
        path.write_bytes(content)
        with pytest.raises(UsageError, match=message):
            on_a_worker(path)
