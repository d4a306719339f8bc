"""A mask stays with its tokens through layouts, cleaning, mixes, stores and exports.

In these conversations, the learned tokens are the capitals and the end marker after them.
"""

import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

import prep
from prep.dataset import manifest
from tests.support.chats import (
    CHAT_FLAGS,
    build_chats,
    chat,
    ids_and_masks,
    marked_texts,
    numbered_chats,
    write_chats,
)
from tests.support.commands import build, run_prep
from tests.support.corpus import build_small, manifest_of, published, sentences, write_jsonl
from tests.support.libraries import SMOLLM2, library_ids
from tests.support.served import assert_same, serve

END = 258
SMALL_UNITS = ("--set", "shard.source_mb=0.002")
LAYOUTS = [
    {"mode": "best_fit"},  # The stored plan.
    {"mode": "best_fit", "seq_len": 200},
    {"mode": "document", "seq_len": 200},
    {"mode": "document", "seq_len": 200, "overflow": "split"},
    {"mode": "document", "seq_len": 200, "overflow": "window", "ignore": -1},
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    build_chats(folder, numbered_chats(80), *SMALL_UNITS)
    assert len(manifest_of(folder / "data")["splits"]["train"]["shards"]) > 5
    return folder / "data"


def is_capital(ids):
    return np.isin(ids, list(b"OK"))


def should_learn(inputs, following):
    return is_capital(following) | ((following == END) & is_capital(inputs))


def assert_right_masks(folder, split="train"):
    for ids, mask in ids_and_masks(folder, split):
        assert mask == [False, *should_learn(np.array(ids[:-1]), np.array(ids[1:]))]


def without_masks(folder, copy):
    """The same tokens and plans, as a plain dataset."""
    table = manifest_of(folder)
    for shard in table["splits"]["train"]["shards"]:
        del shard["mask"]
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("versions"))
    (copy / "manifest.json").write_text(json.dumps(table))
    return copy


def test_the_stored_masks_are_right(data):
    assert_right_masks(data)


@pytest.mark.parametrize("pack", LAYOUTS, ids=str)
def test_every_layout_ignores_all_targets_but_the_answers(data, tmp_path, pack):
    masked, plain = (
        prep.open_dataset(folder)["train"].rows(**pack)
        for folder in (data, without_masks(data, tmp_path / "plain"))
    )
    order = np.random.default_rng(0).permutation(len(plain))
    expected = plain.batch(order)
    kept = should_learn(expected["input_ids"], expected["targets"])
    expected["targets"][~kept] = pack.get("ignore", -100)
    assert kept.any()
    assert_same(masked.batch(order), expected)


@pytest.mark.slow
@pytest.mark.parametrize("pack", LAYOUTS, ids=str)
def test_a_url_gives_the_batches_of_a_disk(data, hub, pack):
    here, there = (
        prep.Batches(prep.open_dataset(location)["train"].rows(**pack), 2)
        for location in (data, serve(hub, data))
    )
    for number in range(min(here.batches_per_epoch, 40)):
        assert_same(here[number], there[number])
    assert any(request.path.endswith(".mask") for request in hub.requests)


@pytest.mark.parametrize("mode", ["best_fit", "document"])
def test_labels_for_transformers_are_the_answers(data, mode):
    from trainer.data import RowDataset

    for item in RowDataset(prep.open_dataset(data)["train"].rows(mode=mode, seq_len=200), True):
        ids, labels = item["input_ids"].numpy(), item["labels"].numpy()
        expected = np.where(should_learn(ids[:-1], ids[1:]), ids[1:], -100)
        assert labels[1:].tolist() == expected.tolist()  # transformers skips the first.


def test_by_default_a_conversation_that_fits_is_whole_and_the_rest_are_reported(tmp_path):
    chats = [*numbered_chats(30), chat("Q" * 300, "A")]
    source, out = write_chats(tmp_path / "chats.jsonl", chats), tmp_path / "data"
    command = ["build", source, "--out", out, "--tokenizer", "bytes", "--val-fraction", 0]
    done = run_prep(*command, *CHAT_FLAGS, "--set", "pack.seq_len=256")
    assert "longer than a row of 256 tokens: 1 of 31" in done.stderr
    assert "longer than a row: 1 of 31" in run_prep("inspect", out).stdout
    rows = prep.open_dataset(out)["train"].rows()
    placed = [document for row in range(len(rows)) for document in rows.documents(row)]
    assert sorted(placed) == [*range(30)] and len(rows) < 30

    advice = "--set pack.seq_len=322"  # Two headers of 6 and 11, the texts, and two ends of 2.
    assert advice in done.stderr
    again = build(*command[1:], *CHAT_FLAGS, *advice.split())
    assert (again["units"]["built"], again["packing"]["too_long"]) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("dedup", ["true", "near"])
def test_removing_duplicates_keeps_the_masks_of_the_rest(tmp_path, dedup):
    chats = numbered_chats(60)
    repeated = [each for n in range(60) for each in (chats[n], chats[n // 3])]
    build_chats(tmp_path / "once", chats)
    done = build_chats(tmp_path, repeated, *SMALL_UNITS, "--set", f"clean.dedup={dedup}")
    assert done["records"]["dropped"]["duplicate"] == 60
    assert ids_and_masks(tmp_path / "data") == ids_and_masks(tmp_path / "once/data")


def test_conversations_are_duplicates_only_if_the_same_roles_say_the_same(tmp_path):
    sharegpt = [{"from": "human", "value": "ab"}, {"from": "gpt", "value": "c"}]
    chats = [chat("ab", "c"), chat("a", "bc"), chat("ab", "c")[::-1], sharegpt]
    chats.append({"messages": chat("ab", "c"), "tools": [{"name": "add"}]})
    assert build_chats(tmp_path, chats, "--set", "clean.dedup=true")["records"]["kept"] == 4


@pytest.mark.slow
def test_a_shared_system_prompt_does_not_make_near_duplicates(tmp_path):
    system, (question, other) = " ".join(sentences(60)), sentences(2, seed=1)
    chats = [chat(text, "OK", system=system) for text in (question, other, question.upper())]
    done = build_chats(tmp_path, chats, "--set", "clean.dedup=near")
    assert (done["records"]["kept"], done["records"]["dropped"]["near_duplicate"]) == (2, 1)


def test_validation_and_takedowns_keep_the_masks_of_the_rest(tmp_path):
    build_chats(tmp_path, numbered_chats(40), "--val-fraction", 0.3)
    (tmp_path / "gone.txt").write_text(run_prep("search", tmp_path / "data", "ask 0.1").stdout)
    excluding = ["--set", f"clean.exclude={tmp_path}/gone.txt"]
    done = build_chats(tmp_path, numbered_chats(40), "--val-fraction", 0.3, *excluding)
    assert done["records"]["dropped"]["excluded"] == 11 and done["splits"]["val"]["documents"]
    for split in "train", "val":
        assert_right_masks(tmp_path / "data", split)


def test_steps_rewrite_and_judge_what_is_said(tmp_path):
    call = {"function": {"name": "Mail", "arguments": {"name": "Zoe@boats.org"}}}
    calling = [*chat(" Write to Zoe@boats.org "), {"role": "assistant", "tool_calls": [call]}]
    records = [{"messages": calling, "n": 1}, {"messages": calling, "n": 0}]
    records.append({"messages": chat("Q", "A", system="Long enough, but not said."), "n": 1})
    settings = [
        'steps=["pii"]',
        "lowercase=true",
        "strip=true",
        "min_chars=9",
        'where=[["n",">",0]]',
    ]
    done = build_chats(tmp_path, records, *(f"--set=clean.{each}" for each in settings))
    assert done["records"]["dropped"] == {"empty": 0, "too_short": 1, "where": 1}
    assert marked_texts(tmp_path / "data") == [
        "‹im_start›user\nwrite to email@example.com‹im_end›\n‹im_start›assistant\n⟦<tool_call>"
        '{"name": "Mail", "arguments": {"name": "email@example.com"}}</tool_call>‹im_end›⟧\n'
    ]


def test_a_function_may_drop_a_conversation_but_not_rewrite_it(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def short(text, record): return text if len(record['messages']) == 2 else None\n"
        "def shout(text, record): return text.upper()\n"
    )
    chats, step = [chat("q", "a"), chat("q", "a", "q", "a")], f"clean.function={tmp_path}/mine.py"
    assert build_chats(tmp_path, chats, "--set", f"{step}:short")["records"]["kept"] == 1
    with pytest.raises(AssertionError, match=r"line 1: .* may only keep or drop"):
        build_chats(tmp_path, chats, "--set", f"{step}:shout")


def test_a_mix_learns_all_of_the_text_and_only_the_answers_of_the_conversations(tmp_path):
    write_chats(tmp_path / "chats.jsonl", numbered_chats(20))
    write_jsonl(tmp_path / "text.jsonl", ["1234567890" * 9] * 20)
    (tmp_path / "mix.toml").write_text(
        'tokenizer.name = "bytes"\npack.seq_len = 200\nsource.val_fraction = 0\n'
        'sources.text = { train = "text.jsonl", weight = 1 }\n'
        'sources.chats = { train = "chats.jsonl", weight = 1, messages_field = "messages" }\n'
    )
    build(tmp_path / "mix.toml", "--out", tmp_path / "mix")
    assert [manifest_of(tmp_path / "mix" / name)["format"] for name in ("text", "chats")] == [1, 2]
    batches = prep.Batches(prep.open_dataset(tmp_path / "mix")["train"].rows(), 8)
    batch, is_chat = batches[0], batches.samples(0)[0] == 1
    assert is_chat.sum() == 4 and (batch["targets"][~is_chat] >= 0).all()
    ids, learned = batch["input_ids"][is_chat], batch["targets"][is_chat] >= 0
    assert (learned[:, :-1] == should_learn(ids[:, :-1], ids[:, 1:])).all()


def test_text_that_was_built_apart_gets_the_markers_without_being_tokenized_again(data, tmp_path):
    def mixed(*args):
        done = build_small(write_jsonl(tmp_path / "a.jsonl", sentences(40)), tmp_path / "a", *args)
        both = map(prep.open_dataset, [data, tmp_path / "a"])
        prep.Batches([dataset["train"].rows() for dataset in both], 2)
        return done

    with pytest.raises(prep.UsageError, match="chat_template = true"):
        mixed()
    assert mixed("--set", "tokenizer.chat_template=true")["units"]["built"] == 0


@pytest.mark.slow
def test_the_example_recipe_takes_a_file_of_ones_own(tmp_path):
    source = write_chats(tmp_path / "mine.jsonl", [chat("Hello", "Hi there")])
    done = run_prep("build", "examples/chat", "--source", source, "--out", tmp_path / "data")
    assert "--init-from HuggingFaceTB/SmolLM2-135M" in done.stdout
    ((ids, mask),) = ids_and_masks(tmp_path / "data")
    (answer,) = library_ids(SMOLLM2, ["Hi there"])
    assert np.compress(mask, ids).tolist() == [*answer, 2]  # It has <|im_end|> already.


@pytest.mark.slow
def test_parquet_carries_the_masks_as_labels(data, tmp_path):
    assert run_prep("export", data, "--format", "parquet", "--to", tmp_path / "out").returncode == 0
    table = pq.read_table(next((tmp_path / "out").glob("*.parquet"))).to_pydict()
    ids, labels = np.array(table["input_ids"]), np.array(table["labels"])
    assert ((labels != -100)[:, 1:] == should_learn(ids[:, :-1], ids[:, 1:])).all()


@pytest.mark.parametrize("format", ["nanogpt", "llmc", "megatron", "datatrove", "olmo"])
def test_an_export_that_cannot_carry_masks_stops(data, tmp_path, format):
    done = run_prep("export", data, "--format", format, "--to", tmp_path / "out")
    assert done.returncode == 2 and "loss masks" in done.stderr and "parquet" in done.stderr
    assert not (tmp_path / "out").exists()


def test_a_reader_of_format_1_refuses_only_conversations(data, tmp_path, monkeypatch):
    build_small(write_jsonl(tmp_path / "text.jsonl", sentences(9)), tmp_path / "text")
    monkeypatch.setattr(manifest, "FORMAT", 1)
    assert len(prep.open_dataset(tmp_path / "text")["train"])
    with pytest.raises(prep.DataError, match=r"format 2.*Upgrade"):
        prep.open_dataset(data)


def test_a_damaged_mask_is_found_and_mended_and_gc_and_sync_keep_masks(data, tmp_path):
    folder = shutil.copytree(data.parent, tmp_path / "copy")
    mask = folder / "data" / manifest_of(data)["splits"]["train"]["shards"][1]["mask"]
    mask.write_bytes(bytes(mask.stat().st_size))
    verified = run_prep("verify", folder / "data")
    assert verified.returncode == 1 and mask.name in verified.stdout + verified.stderr
    assert build_chats(folder, numbered_chats(80), *SMALL_UNITS, "--keep", 1)["units"]["built"] == 1
    assert run_prep("sync", folder / "data", tmp_path / "synced").returncode == 0
    assert ids_and_masks(tmp_path / "synced") == ids_and_masks(data)


@pytest.mark.slow
def test_a_rebuild_costs_what_changed(tmp_path):
    def built(chats, *args):
        return build_chats(tmp_path, chats, *SMALL_UNITS, *args)["units"]["built"]

    units = built(numbered_chats(80))
    assert built(numbered_chats(80)) == 0
    assert 0 < built(numbered_chats(82)) <= 2
    assert built(numbered_chats(80), "--set", "tokenizer.bos=<s>") == units


@pytest.mark.slow
def test_ray_gives_the_bytes_of_one_process(data, tmp_path):
    source, flags = data.parent / "chats.jsonl", ["--tokenizer", "bytes", "--val-fraction", "0"]
    command = ["build", source, "--out", tmp_path, *CHAT_FLAGS, *flags, *SMALL_UNITS]
    subprocess.run([sys.executable, "-m", "prep", *command, "--executor", "ray"], check=True)
    assert published(tmp_path) == published(data)


@pytest.mark.slow
def test_a_build_of_plain_text_loads_no_template_engine(tmp_path):
    source = write_jsonl(tmp_path / "text.jsonl", sentences(9))
    program = "import sys; from prep.cli import main; main(); print(*sys.modules)"
    command = ["build", source, "--out", tmp_path / "data", "--tokenizer", "bytes"]
    done = subprocess.run([sys.executable, "-c", program, *command], capture_output=True, text=True)
    assert "prep.builder.pipeline" in done.stdout.split() and "jinja2" not in done.stdout.split()
