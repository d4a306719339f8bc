"""The real readers get every token back."""

import json
import random

import numpy as np
import pytest

import prep
from tests.support.by_hand import write_dataset
from tests.support.commands import build, run_prep

pytestmark = pytest.mark.interop

SEQ_LEN = 15


@pytest.fixture(params=[("uint16", 65_536), ("int32", 200_000)], ids=lambda param: param[0])
def corpus(request, tmp_path):
    """A dataset, its documents by split, and the bytes in a token."""
    dtype, vocab_size = request.param
    rng = np.random.default_rng(0)

    def documents(count):
        # Whole windows of SEQ_LEN + 1, since datatrove leaves out a file's last part-window.
        sizes = (rng.integers(1, 4, count) * (SEQ_LEN + 1)).tolist()
        return [[*rng.integers(257, vocab_size, size - 1).tolist(), 256] for size in sizes]

    train, val = documents(90), documents(6)
    shards = [train[:50], train[50:51], train[51:]]
    tokenizer = {"name": "owner/model", "vocab_size": vocab_size}
    data = write_dataset(tmp_path / "data", shards, [val], dtype=dtype, **tokenizer)
    return data, {"train": train, "val": val}, np.dtype(dtype).itemsize


def export(data, format, *flags):
    done = run_prep("export", data, "--format", format, "--to", data.parent / "out", *flags)
    assert done.returncode == 0, done.stderr
    return data.parent / "out"


def read_with_megatron(prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(str(prefix))
    return [dataset[n].tolist() for n in range(len(dataset))], dataset.document_indices.tolist()


def test_megatron_reads_the_merged_pair(corpus):
    data, splits, _ = corpus
    out = export(data, "megatron")
    for name, documents in splits.items():
        assert read_with_megatron(out / name) == (documents, list(range(len(documents) + 1)))


def test_the_merged_pair_is_what_megatrons_own_builder_writes(corpus, tmp_path):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    data, splits, width = corpus
    builder = IndexedDatasetBuilder(str(tmp_path / "own.bin"), {2: np.uint16, 4: np.int32}[width])
    for ids in splits["train"]:
        builder.add_document(torch.tensor(ids), [len(ids)])
    builder.finalize(str(tmp_path / "own.idx"))
    out = export(data, "megatron")
    for suffix in (".bin", ".idx"):
        assert (out / f"train{suffix}").read_bytes() == (tmp_path / f"own{suffix}").read_bytes()


@pytest.mark.parametrize("pairs", [False, True])
def test_megatron_reads_the_native_shards_of_a_real_build(tmp_path, pairs):
    rng = random.Random(0)
    records = [{"text": f"é{n}" * rng.randint(1, 40), "answer": f"{n}!"} for n in range(300)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    build(
        *(tmp_path / "a.jsonl", "--out", tmp_path / "data", "--tokenizer", "bytes"),
        *("--val-fraction", 0, "--set", "shard.source_mb=0.01", "--executor", "inline"),
        *(("--set", "source.target_field=answer") if pairs else ()),
    )
    dataset = prep.open_dataset(tmp_path / "data")
    assert len(dataset["train"].shards) > 2
    sequences = []
    for shard in dataset["train"].shards:
        ids, firsts = read_with_megatron(dataset.path / shard.bin.removesuffix(".bin"))
        assert firsts == list(range(0, len(ids) + 1, 1 + pairs))
        sequences += ids
    fields = ["text", "answer"][: 1 + pairs]
    eos = dataset.tokenizer.eos_id
    assert sequences == [[*record[field].encode(), eos] for record in records for field in fields]
    if not pairs:
        assert read_with_megatron(export(dataset.path, "megatron") / "train")[0] == sequences


def test_datatrove_reads_every_token_and_every_border(corpus):
    from datatrove.utils.dataset import DatatroveFolderDataset

    data, splits, width = corpus
    out = export(data, "datatrove", "--shard-tokens", 700)
    assert len(list(out.glob("train/*.ds"))) > 2
    for name, documents in splits.items():
        dataset = DatatroveFolderDataset(str(out / name), SEQ_LEN, "*.ds", token_size=width)
        windows = [dataset[n]["input_ids"].tolist() for n in range(len(dataset))]
        assert np.ravel(windows).tolist() == np.concatenate(documents).tolist()

    out = export(data, "datatrove")
    positions = [position for ids in splits["train"] for position in range(len(ids))]
    whole = DatatroveFolderDataset(
        str(out / "train"), len(positions) - 1, "*.ds", token_size=width, return_positions=True
    )
    assert whole[0]["positions"].tolist() == positions


def test_the_files_are_what_datatroves_own_writer_writes(corpus, tmp_path):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    data, splits, width = corpus
    own = TokenizedFile(
        str(tmp_path / "own"),
        "000000.ds",
        tokenizer_name_or_path="owner/model",
        save_final_metadata=True,
        token_size=width,
    )
    for ids in splits["train"]:
        own.write(ids, None)
    own.close()
    out = export(data, "datatrove")
    for name in ("000000.ds", "000000.ds.index", "000000.ds.metadata"):
        assert (out / "train" / name).read_bytes() == (tmp_path / "own" / name).read_bytes()


def test_datasets_loads_the_rows_by_split(corpus, tmp_path):
    from datasets import load_dataset

    data, splits, _ = corpus
    out = export(data, "parquet", "--pack", "best_fit", "--seq-len", 100, "--shard-tokens", 1000)
    loaded = load_dataset(str(out), cache_dir=str(tmp_path / "cache"))
    assert list(loaded) == ["train", "validation"]
    for rows, documents in zip(loaded.values(), splits.values(), strict=True):
        ids = np.array(list(rows["input_ids"]))[np.array(list(rows["attention_mask"])) == 1]
        found = np.split(ids, np.flatnonzero(ids == 256)[:-1] + 1)
        assert sorted(part.tolist() for part in found) == sorted(documents)


def test_a_transformers_model_gets_the_same_loss_from_labels_as_from_targets(tmp_path):
    import torch
    from datasets import load_dataset
    from transformers import GPT2Config, GPT2LMHeadModel

    data = write_dataset(tmp_path / "data", [[[1, 2, 3, 256], [4, 256], [5, 6, 7, 8, 9, 256]]])
    out = export(data, "parquet", "--pack", "best_fit", "--seq-len", 8)
    rows = load_dataset(str(out), split="train", cache_dir=str(tmp_path / "cache"))
    batch = {name: torch.tensor(column) for name, column in rows[:].items()}
    targets = batch.pop("targets")
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=257, n_embd=16, n_layer=1, n_head=1)).eval()
    output = model(**batch)
    expected = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), targets.flatten())
    assert output.loss.item() == pytest.approx(expected.item(), rel=1e-6)
