"""transformers loads the tokenizer that a dataset carries, and gives the ids in its shards."""

import json

import pytest

import prep
from prep.recipe.settings import TrainTokenizerSettings
from prep.tokenization import train_sentencepiece
from tests.support.commands import build
from tests.support.libraries import (
    AWKWARD,
    CODE,
    GPT2,
    MINILM,
    PROSE,
    PYTHIA,
    SMOLLM2,
    T5,
    hub_file,
    sentencepiece_model,
    word_tokenizer,
)
from tests.support.paths import shared

pytestmark = pytest.mark.interop

TEXTS = [*(f"{text}a{text}" for text in AWKWARD), *PROSE[:5], CODE[0][:4000]]


def built(folder, name, *settings, texts=TEXTS):
    """The dataset, its documents, and its tokenizer as transformers loads it."""
    from transformers import AutoTokenizer

    source, out = folder / "corpus.jsonl", folder / "out"
    source.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    options = [word for setting in settings for word in ("--set", f"tokenizer.{setting}")]
    build(source, "--tokenizer", name, *options, "--val-fraction", 0, "--out", out)
    dataset = prep.open_dataset(out)
    documents = [dataset["train"][n].tolist() for n in range(len(texts))]
    return dataset, documents, AutoTokenizer.from_pretrained(dataset.tokenizer_path)


def trained(path, kind):
    texts = [text.encode() for text in (*PROSE[:10], CODE[0])]
    path.write_bytes(train_sentencepiece(texts, TrainTokenizerSettings(800, kind)))
    return path


LOCAL = {
    "mistral": lambda path: shared("tokenizers/mistral-v1.model"),
    "t5 model": lambda path: hub_file(T5, "spiece.model"),
    "default bpe": sentencepiece_model,
    "trained bpe": lambda path: trained(path, "bpe"),
    "trained unigram": lambda path: trained(path, "unigram"),
}


@pytest.mark.parametrize("name", [GPT2, SMOLLM2, PYTHIA, T5, MINILM, "bytes", *LOCAL])
def test_transformers_gives_the_ids_in_the_shards(tmp_path, name):
    name = LOCAL[name](tmp_path / "m.model") if name in LOCAL else name
    settings = ("bos=<|start|>", "eos=<|end|>", "pad=<|pad|>", 'special=["<|tool|>"]')
    dataset, documents, loaded = built(tmp_path, name, *settings)
    info = dataset.tokenizer
    assert [[*ids, loaded.eos_token_id] for ids in loaded(TEXTS).input_ids] == documents
    assert (loaded.bos_token_id, loaded.pad_token_id) == (info.bos_id, info.pad_id)
    assert len(loaded) == info.vocab_size == loaded.convert_tokens_to_ids("<|tool|>") + 1


@pytest.mark.parametrize("name", [GPT2, "bytes", "mistral", "trained bpe"])
def test_transformers_decodes_the_text(tmp_path, name):
    name = LOCAL[name](tmp_path / "m.model") if name in LOCAL else name
    dataset, documents, loaded = built(tmp_path, name)
    assert loaded.batch_decode(documents, skip_special_tokens=True) == TEXTS
    assert loaded.eos_token_id == dataset.tokenizer.eos_id
    assert loaded(TEXTS[0]).input_ids == documents[0][:-1]


def test_special_token_text_is_split_on_request(tmp_path):
    text = "one <|endoftext|> two"
    _, [document], loaded = built(tmp_path, GPT2, texts=[text])
    assert loaded(text, split_special_tokens=True).input_ids == document[:-1]


@pytest.mark.parametrize("name", [GPT2, SMOLLM2, PYTHIA, T5, MINILM, "mistral", "trained unigram"])
def test_markers_as_tokens_are_what_transformers_gives(tmp_path, name):
    name = LOCAL[name](tmp_path / "m.model") if name in LOCAL else name
    texts = [f"<|tool|>{text}<|end|> a <|tool|><|tool|>{text}" for text in TEXTS]
    settings = "eos=<|end|>", 'special=["<|tool|>"]', "markers=tokens"
    _, documents, loaded = built(tmp_path, name, *settings, texts=texts)
    assert [[*ids, loaded.eos_token_id] for ids in loaded(texts).input_ids] == documents


def test_an_added_token_keeps_its_id_when_the_vocabulary_has_gaps(tmp_path):
    folder = word_tokenizer(tmp_path / "words", {"?": 0, "a": 7})
    _, documents, loaded = built(tmp_path, folder, "eos=<e>", "max_unknown=0.5", texts=["a b"])
    assert (documents, loaded.eos_token_id) == ([[7, 0, 8]], 8)
