"""Tokens that only a tokenizer's configuration lists get the ids that transformers gives them."""

import base64
import json
import shutil

import pytest

from prep.core.errors import UsageError
from prep.recipe.settings import TokenizerSettings
from prep.tokenization import encoder, resolve
from tests.support.libraries import GPT2, carry, encoded, hub_file, sentencepiece_model

pytestmark = pytest.mark.interop

TEXTS = ["a<tool>b  <think>  c", "word and swordfish", "cathedral the", "x <fin> <fill> <image>"]
MARKERS = {"eos_token": "<fin>", "pad_token": "<fill>"}


def save(folder, **files):
    for stem, table in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(table))
    return folder


def gpt2_with(folder, config, **files):
    shutil.copy(hub_file(GPT2), folder / "tokenizer.json")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **config}
    return save(folder, tokenizer_config=config, **files)


def llama_with(folder, config, **files):
    sentencepiece_model(folder / "tokenizer.model", byte_fallback=True)
    return save(folder, tokenizer_config={"tokenizer_class": "LlamaTokenizer", **config}, **files)


def by_transformers(folder, texts):
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(folder)
    ids = loaded(texts, add_special_tokens=False, split_special_tokens=True).input_ids
    return ids, loaded.eos_token_id, loaded.pad_token_id, len(loaded)


def by_shardmill(folder, texts):
    tokenizer = resolve(TokenizerSettings(str(folder)))
    info = tokenizer.info
    return encoded(encoder(tokenizer), texts), info.eos_id, info.pad_id, info.vocab_size


def follow_advice(name, reason, monkeypatch, tmp_path):
    """Run the conversion that the refusal prints. Returns the folder that it makes."""
    import transformers

    with pytest.raises(UsageError, match=reason) as refusal:
        resolve(TokenizerSettings(str(name)))
    monkeypatch.chdir(tmp_path)
    exec(str(refusal.value).splitlines()[-1].strip(), {"transformers": transformers})
    return tmp_path / "converted"


LISTED = {
    "1169": {"content": "the", "special": False},  # In the vocabulary, but not as an added token.
    "50257": {"content": "<tool>", "special": False, "normalized": False},
    "50258": {"content": "<fin>", "special": False},
    "50259": {"content": "<think>", "special": False, "lstrip": True, "rstrip": True},
    "50260": {"content": "<fill>", "special": True},
    "50261": {"content": "<image>", "special": True},
    "50262": {"content": "swordf", "special": False, "single_word": True},
}
ADDED = {"<fill>": 50259, "<tool>": 50257, "<fin>": 50258, "<image>": 50260}
SPECIAL = {"additional_special_tokens": ["<image>"]}


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"added_tokens_decoder": LISTED}, {}),
        (SPECIAL, {"added_tokens": ADDED}),
        ({"added_tokens_decoder": LISTED}, {"added_tokens": {"<stale>": 50257}}),
    ],
    ids=["config", "added_tokens.json", "both"],
)
def test_a_tokenizer_json(tmp_path, config, files):
    folder = gpt2_with(tmp_path, MARKERS | config, **files)
    expected = by_transformers(folder, TEXTS)
    assert 50257 in expected[0][0]
    assert by_shardmill(folder, TEXTS) == expected
    carried = carry(resolve(TokenizerSettings(str(folder))), tmp_path / "carried")
    assert by_transformers(carried, TEXTS) == expected


def test_a_sentencepiece_model_with_special_tokens(tmp_path):
    added = {"<fin>": 602, "<image>": 600, "<fill>": 601}
    folder = llama_with(tmp_path, MARKERS | SPECIAL, added_tokens=added)
    assert (
        by_shardmill(folder, ["the"])[1:] == by_transformers(folder, ["the"])[1:] == (602, 601, 603)
    )


def test_a_sentencepiece_model_with_an_ordinary_token_is_converted(tmp_path, monkeypatch):
    folder = llama_with(tmp_path, {"eos_token": "</s>"}, added_tokens={"<tool>": 600})
    converted = follow_advice(folder, "sentencepiece cannot match", monkeypatch, tmp_path)
    expected = by_transformers(folder, TEXTS)
    assert 600 in expected[0][0]
    assert by_shardmill(converted, TEXTS) == expected


def test_an_id_out_of_sequence_is_settled_by_converting(tmp_path, monkeypatch):
    folder = gpt2_with(tmp_path, {"eos_token": "<fin>"}, added_tokens={"<fin>": 50300})
    converted = follow_advice(
        folder / "tokenizer.json", "id 50300, but 50257", monkeypatch, tmp_path
    )
    assert by_shardmill(converted, TEXTS) == by_transformers(folder, TEXTS)


def test_a_tekken_file_is_converted(tmp_path, monkeypatch):
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab"]
    special = ["<unk>", "<s>", "</s>", "<pad>"]
    tekken = {
        "config": {
            "pattern": r"\p{L}+|\P{L}",
            "default_vocab_size": len(special) + len(pieces),
            "default_num_special_tokens": len(special),
            "version": "v7",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(special)
        ],
    }
    converted = follow_advice(save(tmp_path, tekken=tekken), "tekken", monkeypatch, tmp_path)
    assert by_shardmill(converted, ["ab c"])[:2] == ([[4 + 256, 4 + ord(" "), 4 + ord("c")]], 2)
