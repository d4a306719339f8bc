"""The fastText library is the reference."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fasttext
import numpy as np
import pytest

from prep.core.errors import TryLater, UsageError
from prep.core.ragged import Texts
from prep.score.kinds import parse_scorer
from prep.steps.fasttext_file import ModelFile
from prep.steps.fasttext_model import load_classifier
from tests.support.fasttext_model import classifier, random_classifier

# The library's own hash is the same for "(y" and "և".
KNOWN = ["</s>", "the", "a", "naïve", "日本語", "(y", "a\xa0b", "x" * 300, *map(str, range(200))]
OTHERS = ["The", "և", "😀", "__label__hq", "__label__", "__label__zz", "a__label__", "@1", "</s>x"]
SPACES = [" ", " ", " ", "\n", "\t", "\r\n", "\v", "\f", "\0", "  ", "\x85", "\x1c"]
TWO = ["__label__hq", "__label__cc"]
MANY = [*TWO, *(f"@{number}" for number in range(10))]


def random_texts():
    rng, words = random.Random(0), KNOWN[1:] + OTHERS * 10
    sizes = [*range(20), *range(505, 620), 5000]  # The kernel takes 512 words at a time.
    texts = ["".join(rng.choice(words) + rng.choice(SPACES) for _ in range(n)) for n in sizes]
    texts += [text.strip() for text in texts] + ["a " * n for n in range(505, 520)]
    return texts + [text + " </s> the rest is not read" for text in texts]


TEXTS = random_texts()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    load_classifier.cache_clear()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "shardmill-shards"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.bin").write_bytes(random_classifier(KNOWN, TWO))
    return tmp_path / "model.bin"


def scored(path, texts=TEXTS, **settings):
    scorer = parse_scorer("quality", {"fasttext": str(path), **settings})
    scorer.key()
    return scorer.load()(Texts.of(text.encode() for text in texts))


def predictions(path):
    model = fasttext.load_model(str(path))
    return [dict(zip(*model.predict(t.replace("\n", " "), k=-1), strict=True)) for t in TEXTS]


@pytest.mark.parametrize(
    ("labels", "settings", "is_folded"),
    [
        (TWO, {}, True),
        (TWO, {"ngrams": 1}, True),
        (TWO[:1], {}, True),
        (MANY, {"ngrams": 3, "dim": 16}, True),
        (MANY, {"ngrams": 5, "dim": 4}, True),
        (MANY, {"loss": "hs"}, False),
        (MANY, {"loss": "ova"}, False),
        (TWO, {"loss": "ns"}, False),
        (TWO, {"subwords": 3}, False),
    ],
)
def test_scores_and_best_labels_are_the_librarys(labels, settings, is_folded, path, cache):
    path.write_bytes(random_classifier(KNOWN, labels, **settings))
    expected = predictions(path)
    scores = scored(path, label="hq").values
    assert scores == pytest.approx([min(p.get(TWO[0], 0), 1) for p in expected], abs=2e-6)
    for label, each in zip(scored(path).values, expected, strict=True):
        each = {name.removeprefix("__label__"): value for name, value in each.items()}
        assert each[label.decode()] == max(each.values())
    assert len(list(cache.glob("*.shard"))) == is_folded


@pytest.mark.parametrize("dim", [4, 16])
def test_a_score_does_not_depend_on_its_batch(dim, path):
    path.write_bytes(random_classifier(KNOWN, MANY, dim))
    alone = [scored(path, [text], label="hq").values[0] for text in TEXTS[:50]]
    assert scored(path, label="hq").values[:50].tolist() == alone


@pytest.mark.parametrize("loss", ["softmax", "ova"])
def test_a_text_without_any_feature_has_no_score(loss, path):
    path.write_bytes(classifier({"hq": {"good": 1}, "cc": {}}, loss=loss))
    assert np.isnan(scored(path, ["good", "other"], label="hq").values).tolist() == [False, True]
    assert scored(path, ["good", "other"]).nulls.tolist() == [False, True]


def test_a_wrong_label_and_a_diverged_model_are_refused(path):
    with pytest.raises(UsageError, match=r"^score\.quality: .* no label 'good'\. It has: hq, cc$"):
        parse_scorer("quality", {"fasttext": str(path), "label": "good"}).key()
    path.write_bytes(classifier({"hq": {"good": np.nan}, "cc": {}}))
    with pytest.raises(UsageError, match="weights that are not numbers"):
        scored(path)


def test_a_model_is_folded_once_however_many_ask_and_again_if_that_is_damaged(
    path, cache, monkeypatch
):
    folds, entries = [], ModelFile.entries
    monkeypatch.setattr(ModelFile, "entries", lambda self: folds.append(1) or entries(self))
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: scored(path, label="hq").values.tolist(), range(4))
    assert (others, len(folds)) == ([first] * 3, 1)

    load_classifier.cache_clear()
    (folded,) = cache.glob("*.shard")
    folded.write_bytes(b"\xff" * folded.stat().st_size)
    assert (scored(path, label="hq").values.tolist(), len(folds)) == (first, 2)


def test_a_model_that_is_replaced_while_it_is_folded_is_not_kept(path, cache, monkeypatch):
    def replacing(self, entries=ModelFile.entries):
        path.write_bytes(path.read_bytes()[:-4] + bytes(4))
        return entries(self)

    monkeypatch.setattr(ModelFile, "entries", replacing)
    with pytest.raises(TryLater, match="changed during the build"):
        scored(path)
    assert not list(cache.glob("*.shard"))


_KILLED_WHILE_FOLDING = """
import os, sys
from prep.score.kinds import parse_scorer
from prep.steps.fasttext_file import ModelFile
ModelFile.entries = lambda _: os.kill(os.getpid(), 9)
parse_scorer("quality", {"fasttext": sys.argv[1]}).load()
"""


@pytest.mark.slow
def test_a_killed_fold_leaves_nothing_in_the_way(path, cache):
    assert subprocess.call([sys.executable, "-c", _KILLED_WHILE_FOLDING, path]) == -9
    assert list(cache.glob("*.part"))
    expected = [each[TWO[0]] for each in predictions(path)]
    assert scored(path, label="hq").values == pytest.approx(expected, abs=2e-5)
    assert not list(cache.glob("*.part"))
