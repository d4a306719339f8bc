"""What a release has offered, every later one must. Add to these tests; never edit them to pass.

The datasets in `format_1` and `format_2` were built from the `source` beside them, and are frozen.
"""

import datetime as dt
import inspect
import shutil

import pytest
import xxhash

import prep
from prep.recipe.loading import _TYPES
from tests.support.commands import build, run_prep
from tests.support.corpus import published
from tests.support.paths import ROOT

FROZEN, FROZEN_2 = ROOT / "tests/format_1", ROOT / "tests/format_2"


def test_a_format_1_dataset_opens_whole():
    dataset = prep.open_dataset(f"{FROZEN}/planned@114a91edf9002bee")
    documents = {
        name: [
            (bytes(ids[:-1].tolist()).decode(), dataset[name].origin(n).number)
            for n, ids in enumerate(dataset[name])
        ]
        for name in dataset
    }
    assert documents == {
        "train": [
            ("The kettle sang at dawn.", 1),
            ("Zoë counted 3 boats; one was red.", 3),
            ("A gull.", 7),
            ("Tide in, and the boats come home one by one.", 8),
        ],
        "val": [("雨が降っています。", 4), ("Tide out.", 6)],
    }
    rows = dataset["train"].rows()
    assert [rows.documents(n) for n in range(len(rows))] == [[0, 1], [1], [2, 3], [3]]
    assert rows[0]["input_ids"][:25].tolist() == [*b"The kettle sang at dawn.", 256]
    assert prep.Batches(rows, 4, seed=1).samples(1)[1].tolist() == [1, 3, 0, 2]


def test_a_format_1_dataset_of_wide_pairs_opens_whole():
    row = prep.open_dataset(FROZEN / "pairs")["train"].rows()[4]  # "Tide out." -> "boats"
    assert (row["inputs"].tolist(), row["targets"].tolist()) == ([3, 0, 1, 1], [70_000, 1, 1])


@pytest.mark.parametrize("name", ["planned", "pairs"])
def test_a_format_1_dataset_verifies_and_its_recipe_gives_the_same_bytes(tmp_path, name):
    copy = shutil.copytree(FROZEN / name, tmp_path / name)
    assert run_prep("verify", copy).returncode == 0
    command = [FROZEN / f"source/{name}.toml", "--out", copy]
    if name == "pairs":  # Half of its tokens are unknown, which now takes consent.
        assert "raise tokenizer.max_unknown" in run_prep("build", *command).stderr
        command += ["--set", "tokenizer.max_unknown=0.5"]
    assert build(*command)["status"] == "unchanged"
    assert published(copy) == published(FROZEN / name)


def test_a_dataset_with_every_type_of_column_and_kept_text_opens_whole():
    split = prep.open_dataset(FROZEN / "columns")["train"]
    assert list(map(split.text, range(3))) == ["Zoë counted 3 boats.", "tide out.", "a gull."]
    assert split.table().to_pydict() == {
        "n": [3, -1, None],
        "ok": [None, True, False],
        "score": [0.5, None, 2.25],
        "seen": [dt.datetime(2024, 2, 29, 12, tzinfo=dt.UTC), None, None],
        "url": ["http://quay.example/é", None, ""],
        "tokens": [22, 10, 8],
    }


def test_released_names_and_arguments_remain():
    names = """Batches DataError Dataset EncoderDecoderRows Rows ShardmillError Split TryLater
        UsageError build each_row_once open_dataset"""
    assert all(getattr(prep, name) and name in prep.__all__ for name in names.split())
    arguments = "source out set workers executor address dry_run keep allow_shrink"
    assert list(inspect.signature(prep.build).parameters)[:9] == arguments.split()


def test_released_recipe_keys_remain():
    tables = {
        "source": """hub config revision copy builtin train val val_fraction text_field target_field
            format text_mode separator delimiter encoding max_record_mb max_bad skip_damaged
            limit""",
        "clean": "function normalize lowercase strip min_chars max_chars template dedup",
        "tokenizer": "name revision eos bos pad unk special fast",
        "tokenizer.train": "vocab_size model sample_mb seed save",
        "pack": "mode seq_len stride overflow input_len target_len causal ignore",
        "shard": "source_mb",
    }
    released = {f"{table}.{key}" for table, keys in tables.items() for key in keys.split()}
    assert released | {"out"} <= _TYPES.keys()


def test_a_format_1_mix_opens_whole():
    mix = prep.open_dataset(f"{FROZEN}/mixed@5650a668ccf03490")
    assert list(mix.weights.items()) == [("notes", 3), ("code", 1)]
    assert bytes(mix.sources["notes"]["val"][1][:-1].tolist()) == b"Tide out."
    assert mix["train"].rows().sources["code"][0]["input_ids"].tolist() == [*b"def boil"]


def test_a_format_2_dataset_opens_whole():
    dataset = prep.open_dataset(f"{FROZEN_2}/chats@2147bc93016ce369")
    start, end = 257, 258
    asked = [start, *b"user\nGull?", end, 10, start, *b"assistant\n"]
    assert dataset["train"][2].tolist() == [*asked, *b"One.", end, 10]
    learned = {
        name: [row["targets"][row["targets"] != -100].tolist() for row in dataset[name].rows()]
        for name in dataset
    }
    call = b'<tool_call>{"name": "count", "arguments": {}}</tool_call>'
    assert learned == {
        "train": [[*b"Out.", end, *b"One.", end], [*b"Yes.", end, *b"No.", end]],
        "val": [[*call[:12]], [*call[12:], end, *b"Three.", end]],
    }


@pytest.mark.slow
def test_a_format_2_dataset_keeps_its_tokens_and_its_split_conversation_is_corrected(tmp_path):
    copy, recipe = shutil.copytree(FROZEN_2 / "chats", tmp_path / "copy"), "source/chats.toml"
    assert run_prep("verify", copy).returncode == 0
    done = build(FROZEN_2 / recipe, "--out", copy)
    assert (done["status"], done["units"]["built"]) == ("built", 0)
    old, new = map(prep.open_dataset, [FROZEN_2 / "chats", copy])
    assert new["train"].shards == old["train"].shards
    assert (len(new["val"]), len(new["val"].rows())) == (1, 0)
    build(FROZEN_2 / recipe, "--out", tmp_path / "new")
    assert published(tmp_path / "new") == published(copy)


def test_a_conversations_hash_is_that_of_its_json():
    """Lists of takedowns hold these."""
    text = '[[{"content":"Gull?","role":"user"},{"content":"One.","role":"assistant"}],null]'
    shown = run_prep("show", FROZEN_2 / "chats", "--doc", 2)
    assert xxhash.xxh3_128_hexdigest(text.encode()) in shown.stderr


def test_released_keys_for_conversations_remain():
    assert {"source.messages_field", "tokenizer.chat_template"} <= _TYPES.keys()
