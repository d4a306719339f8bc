import pytest

from prep.core.ragged import Texts
from prep.recipe.settings import TokenizerSettings
from prep.tokenization import Encoder, encoding, prepare, resolve
from prep.tokenization.engines import load_reference
from tests.support.libraries import (
    AWKWARD,
    CODE,
    GPT2,
    MINILM,
    PROSE,
    PYTHIA,
    T5,
    encoded,
    library_ids,
    sentencepiece_model,
)
from tests.support.paths import shared

TEXTS = [
    "short",
    PROSE[1] + CODE[0] + " ".join(AWKWARD) * 30,
    "",
    "你好，世界。今天天气很好。" * 200,
    "1234567," * 400,
    "x" * 3000,
]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(encoding, "REFERENCE_PART_BYTES", 700)
    monkeypatch.setattr(encoding, "FAST_PART_BYTES", 2000)
    monkeypatch.setattr(encoding, "CALL_BYTES", 5000)


@pytest.fixture(params=[GPT2, PYTHIA, T5, MINILM, "bpe", "mistral"])
def name(request, tmp_path):
    if request.param == "bpe":
        return sentencepiece_model(tmp_path / "m.model")
    if request.param == "mistral":
        return str(shared("tokenizers/mistral-v1.model"))
    return request.param


@pytest.mark.slow
def test_a_document_encoded_in_parts_has_the_ids_of_the_whole(name):
    tokenizer = resolve(TokenizerSettings(name, eos=False))
    assert encoded(Encoder(tokenizer), TEXTS) == library_ids(name, TEXTS)


@pytest.mark.slow
def test_so_it_has_with_the_fast_engine():
    ours = Encoder(prepare(resolve(TokenizerSettings(GPT2)), 10**12))
    texts = [*TEXTS, PROSE[1] + "\U00020000" + PROSE[1]]
    assert (encoded(ours, texts), ours.engine) == (library_ids(GPT2, texts), "gigatoken")


def call_sizes(name, text):
    tokenizer = resolve(TokenizerSettings(name, eos=False))
    reference, sizes = load_reference(tokenizer.library, tokenizer.files), []

    def encode(texts):
        sizes.append(sum(map(len, texts)))
        return reference.encode(texts, 1)

    encoding.encode_in_parts(encode, Texts.of([text]), reference, 700)
    return sizes


@pytest.mark.slow
def test_no_call_holds_much_of_a_long_document(name):
    assert max(call_sizes(name, "".join(PROSE).encode()[:40_000])) < 8000


def test_sentencepiece_unigram_always_gets_the_whole(tmp_path):
    model = sentencepiece_model(tmp_path / "m.model", model_type="unigram")
    assert call_sizes(model, b"one two " * 5000) == [40_000]
