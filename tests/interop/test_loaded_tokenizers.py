"""`prep.build(tokenizer=...)` with an object from transformers."""

import pytest

import prep
from tests.support.chats import byte_tokenizer

pytestmark = pytest.mark.interop


def test_ids_are_those_of_the_object_as_the_user_changed_it(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(byte_tokenizer(tmp_path / "mine"))
    tokenizer.add_tokens(["kettle"])
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    texts, keys = (
        ["the kettle sang at dawn", "a red boat, and a kettle"],
        {"source.val_fraction": 0},
    )
    prep.build(texts, tmp_path / "out", tokenizer=tokenizer, set=keys)
    dataset = prep.open_dataset(tmp_path / "out")
    wanted = tokenizer([f"{text}<end>" for text in texts], add_special_tokens=False).input_ids
    assert [ids.tolist() for ids in dataset["train"]] == wanted
    assert dataset.tokenizer.name == "mine"
