"""The example recipes from text to batches, against the tokenizer libraries and plain Python."""

import io
import os
import random
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download

import prep
from prep.recipe.mix import load_any_recipe
from tests.support.commands import build, spawn_prep
from tests.support.hub import StandInHub, parquet
from tests.support.paths import shared
from tests.support.plain_rows import (
    all_rows,
    as_lists,
    concat_rows,
    row_of,
    shuffled_row,
    truncated,
    window_starts,
)

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
WORDS = "Once upon a time Lily found 42 red apples, and THE café's dog ran home. Why? Zoë knew!"


def stories(count, longest, seed=0):
    """Distinct texts, of which every tenth has `longest` words."""
    chance = random.Random(seed)
    sizes = [chance.randint(3, 80) if number % 10 else longest for number in range(count)]
    texts = (" ".join(chance.choices(WORDS.split(), k=size)) for size in sizes)
    return [f"Story {number}: {text}" for number, text in enumerate(texts)]


def tokenizer_files(name):
    files = ("tokenizer.json", "tokenizer_config.json", "config.json")
    return [Path(hf_hub_download(name, file)) for file in files]


def encoder(name):
    tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_files(name)[0]))
    if hasattr(tokenizer, "compile"):
        tokenizer = tokenizer.compile()
    return lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids)


def stacked(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def shuffled_batch(rows, first, size, seed=0):
    return stacked([rows[shuffled_row(n, len(rows), seed)] for n in range(first, first + size)])


@pytest.fixture
def hub():
    with StandInHub() as hub:
        yield hub


@pytest.fixture
def build_with_gpt2(hub, tmp_path, monkeypatch):
    """Builds in this process, where the stand-in serves datasets but not tokenizers."""
    folder = tokenizer_files(GPT2)[0].parent

    def run(recipe, *args):
        assert load_any_recipe([recipe], {}).tokenizer.name == GPT2
        with monkeypatch.context() as patch:
            for key, value in hub.env(tmp_path).items():
                patch.setenv(key, value)
            return build_example(recipe, tmp_path / "out", "--tokenizer", folder, *args)

    return run


def build_example(recipe, out, *args, **options):
    build(recipe, "--out", out, "--executor", "inline", *args, **options)
    return prep.open_dataset(out)


@pytest.mark.slow
def test_wikitext_with_four_new_tokens_gives_padded_rows_with_masks_and_labels(
    hub, build_with_gpt2
):
    pytest.importorskip("torch")
    from trainer.data import RowDataset

    texts = [f" {text} \n" for text in stories(400, longest=300)]
    hub.add_wikitext([line for text in texts for line in (text, "")], ["Left alone."])
    dataset = build_with_gpt2("examples/wikitext-2-padded")

    start, end, pad, unknown = range(50257, 50261)
    assert (dataset.tokenizer.vocab_size, dataset.tokenizer.unk_id) == (50261, unknown)
    encode = encoder(GPT2)
    expected = []
    for text in texts:
        ids = truncated([start, *encode(f" {text} "), end], 256)
        room = 256 - len(ids)
        expected.append(
            {
                "input_ids": ids + [pad] * room,
                "attention_mask": [1] * len(ids) + [0] * room,
                "labels": ids + [-100] * room,
            }
        )
    train, val = (
        list(map(as_lists, RowDataset(dataset[name].rows(), labels=True)))
        for name in ("train", "val")
    )
    assert train == [row for row in expected if row not in val]
    assert val == [row for row in expected if row not in train]
    assert 22 <= len(val) <= 58  # 40, within three deviations.


@pytest.mark.slow
def test_tinystories_streams_from_the_hub_into_smollm2_rows_of_2048(hub, tmp_path):
    texts = {"train": stories(200, longest=400), "val": stories(40, longest=400, seed=1)}
    hub.add_tinystories(texts["train"], texts["val"])
    hub.add(SMOLLM2, {f.name: f.read_bytes() for f in tokenizer_files(SMOLLM2)}, kind="models")
    env = os.environ | hub.env(tmp_path)
    dataset = build_example(
        "examples/tinystories-smollm2", tmp_path / "out", run=spawn_prep, env=env
    )

    encode = encoder(SMOLLM2)
    rows = {name: concat_rows([[*encode(t), 0] for t in texts[name]], 2048) for name in texts}
    batches = prep.Batches(dataset["train"].rows(), 4)
    for k in range(6):
        assert as_lists(batches[k]) == shuffled_batch(rows["train"], 4 * k, 4)
    assert all_rows(dataset["val"].rows()) == rows["val"] != []


def test_passages_with_sentencepiece_are_truncated_or_windowed_and_shuffled(tmp_path):
    texts = stories(60, longest=900)
    (tmp_path / "book.txt").write_text("\n".join(texts) + "\n", encoding="utf-8")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=60, minloglevel=2
    )
    (tmp_path / "spm.model").write_bytes(model.getvalue())
    library = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    documents = library.encode(texts, add_bos=True, add_eos=True)
    command = [
        *("examples/passages", "--out", tmp_path / "out", "--executor", "inline"),
        *("--set", f"source.train={tmp_path}/book.txt", "--tokenizer", tmp_path / "spm.model"),
        *("--val-fraction", 0),
    ]

    def check(pieces):
        expected = [row_of([piece], 512, pad=library.eos_id(), ignore=-1) for piece in pieces]
        rows = prep.open_dataset(tmp_path / "out")["train"].rows()
        assert all_rows(rows) == expected
        for seed in 1, 2:
            batch = prep.Batches(rows, 16, seed=seed)[5]
            assert as_lists(batch) == shuffled_batch(expected, 80, 16, seed)

    build(*command)
    check([(truncated(ids, 512), 0) for ids in documents])

    assert build(*command, "--set", "pack.overflow=window")["units"]["built"] == 0
    windows = [(ids, start) for ids in documents for start in window_starts(ids, 512, 256)]
    assert len(windows) > len(documents)
    assert all(shard.plan for shard in prep.open_dataset(tmp_path / "out")["train"].shards)
    check(windows)


@pytest.mark.slow
@pytest.mark.parametrize("corpus", ["tinystories", "fineweb"])
def test_an_added_pad_gives_shifted_rows_divided_among_ranks(hub, build_with_gpt2, corpus):
    texts = stories(45, longest=600)
    if corpus == "fineweb":
        hub.add_fineweb(texts)
        source = ["--set=source.hub=HuggingFaceFW/fineweb", "--set=source.config=sample-10BT"]
        source += ["--val-fraction=0"]
    else:
        hub.add_tinystories(texts, ["Held out."])
        source = []
    rows = build_with_gpt2("examples/tinystories-padded", *source)["train"].rows()

    encode = encoder(GPT2)
    expected = [row_of([(truncated([*encode(t), 50256], 512), 0)], 512, pad=50257) for t in texts]
    for rank in range(3):
        batches = prep.Batches(rows, 12, rank=rank, world_size=3)
        for epoch in range(2):
            assert list(map(as_lists, batches.epoch(epoch))) == [
                shuffled_batch(expected, 45 * epoch + first + 4 * rank, 4) for first in (0, 12, 24)
            ]


@pytest.mark.slow
def test_parquet_becomes_lower_cased_t5_inputs_and_targets(tmp_path):
    texts = stories(30, longest=1100)
    (tmp_path / "articles.parquet").write_bytes(parquet(texts))
    source = ("--set", f"source.train={tmp_path}/articles.parquet", "--val-fraction", 0)
    rows = build_example("examples/t5-pairs", tmp_path / "out", *source)["train"].rows()

    # SeqIO's vocabulary is this model, where the build read tokenizer.json.
    library = sentencepiece.SentencePieceProcessor(
        hf_hub_download("google-t5/t5-small", "spiece.model")
    )
    batch = prep.Batches(rows, 30, shuffle=False)[0]
    for name, length in ("inputs", 1024), ("targets", 200):
        kept = [[*library.encode(text.lower())[: length - 1], 1] for text in texts]
        assert batch[name].dtype == np.int32
        assert batch[name].tolist() == [ids + [0] * (length - len(ids)) for ids in kept]
        assert batch[name][0, -1] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sample", "args", "best_fit", "document"),
    [
        ("web/c4-sample.json.gz", [], 0.2, 65),
        ("tinystories/train-head.txt", ["--set=clean.strip=true"], 1.6, 79),
    ],
)
def test_padding_on_real_text_matches_a_plain_implementation(
    tmp_path, sample, args, best_fit, document
):
    args = [*args, "--val-fraction=0", "--set=pack.mode=best_fit"]
    split = build_example(shared(sample), tmp_path / "out", *args)["train"]
    for mode, percent, digits in ("best_fit", best_fit, 1), ("document", document, 0):
        rows = split.rows(mode=mode)
        held = rows.batch(range(len(rows)))["attention_mask"].mean()
        assert round(100 * (1 - held), digits) == percent
