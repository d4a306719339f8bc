"""`prep export --format text`."""

import json
import tomllib

import pyarrow.parquet as pq
import pytest

from prep.export import job
from prep.recipe.mix import load_any_recipe
from prep.recipe.public import public_text
from tests.support.chats import build_chats, chat
from tests.support.commands import build, run_prep
from tests.support.corpus import build_small, files_holding, sentences, write_jsonl
from tests.support.takedowns import SECRET, TEXTS, hash_of

RECORDS = [{"text": text, "url": f"u{n}", "n": n or None} for n, text in enumerate(sentences(200))]
ROWS = [
    record
    | {"id": hash_of(record["text"]), "origin": f"a.jsonl, line {line}"}
    | {"tokens": len(record["text"].encode()) + 1}
    for line, record in enumerate(RECORDS, 1)
]


def run_export(data, *flags):
    out = str(data).partition("@")[0] + "-text"
    return run_prep("export", data, "--format", "text", "--to", out, *flags)


def export(data, *flags):
    done = run_export(data, *flags)
    assert done.returncode == 0, done.stderr
    return data.with_name(f"{data.name}-text")


def rows_of(folder, split="train"):
    files = sorted(folder.glob(f"{split}-*.parquet"))
    return [row for file in files for row in pq.read_table(file).to_pylist()]


@pytest.fixture
def data(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    build_small(source, tmp_path / "data", "--val-fraction", 0.2, "--keep-fields", "url,n")
    return tmp_path / "data"


def test_each_document_comes_out_once_with_its_hash_origin_and_columns(data, monkeypatch):
    monkeypatch.setattr(job, "CHUNK_TOKENS", 1500)
    out = export(data, "--shard-tokens", 4000)
    train, val = rows_of(out), rows_of(out, "validation")
    assert train == [row for row in ROWS if row not in val] and 20 < len(val) < 60
    assert val == [row for row in ROWS if row in val]
    files = sorted(out.glob("train-*"))
    assert files[-1].name == f"train-{len(files) - 1:05d}-of-{len(files):05d}.parquet" and files[1]
    assert pq.read_schema(files[0]).names == ["text", "id", "origin", "n", "url", "tokens"]

    mixed = rows_of(export(data, "--shuffle", 1))
    assert mixed[:20] != train[:20] and sorted(mixed, key=ROWS.index) == train


def test_pairs_have_a_target_and_conversations_their_messages(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "Q", "a": "A"}, {"text": "R", "a": "Bé"}])
    build_small(source, tmp_path / "pairs", "--target-field", "a", "--val-fraction", 0)
    rows = rows_of(export(tmp_path / "pairs"))
    assert [(r["text"], r["target"], r["tokens"]) for r in rows] == [("Q", "A", 4), ("R", "Bé", 6)]

    chats = [chat("Why?", "Because.", system="Be brief."), chat("Zoë?", "Yes.")]
    build_chats(tmp_path, chats)
    refused = run_export(tmp_path / "data")
    assert refused.returncode == 2 and "shard.keep_text" in refused.stderr
    assert not (tmp_path / "data-text").exists()
    version = build_chats(tmp_path, chats, "--set", "shard.keep_text=true")["version"]
    out = export(tmp_path / "data")
    assert [json.loads(row["messages"]) for row in rows_of(out)] == chats
    assert version in (out / "README.md").read_text()


def test_a_damaged_column_is_not_exported(data):
    for file in (data / "columns").glob("*.int64"):
        file.write_bytes(b"\x07" + file.read_bytes()[1:])
    done = run_export(data)
    assert done.returncode == 1 and "checksum" in done.stderr


def test_a_taken_down_document_is_not_exported(tmp_path):
    source, data = write_jsonl(tmp_path / "a.jsonl", TEXTS), tmp_path / "data"
    before = build_small(source, data, "--val-fraction", 0)["version"]
    assert SECRET in [row["text"] for row in rows_of(export(data))]
    (tmp_path / "list.txt").write_text(hash_of(SECRET))
    build_small(source, data, "--val-fraction", 0, "--set", f"clean.exclude={tmp_path}/list.txt")
    assert run_export(f"{data}@{before}").returncode != 0
    assert [row["text"] for row in rows_of(export(data))] == [t for t in TEXTS if t != SECRET]


def test_the_card_gives_each_sources_recipe_and_funnel_also_from_a_copy(tmp_path):
    write_jsonl(tmp_path / "web.jsonl", [*RECORDS, *RECORDS[1:4]])
    write_jsonl(tmp_path / "books.jsonl", [*sentences(30, 1), " "])
    (tmp_path / "mix.toml").write_text(
        """
        tokenizer.name = "bytes"
        [sources.web]
        train = ["web.jsonl"]
        clean = { where = [["n", "<", 150]], dedup = true }
        weight = 3
        [sources.books]
        train = ["books.jsonl"]
        weight = 1
        """
    )
    build(tmp_path / "mix.toml", "--out", tmp_path / "data")
    assert run_prep("sync", tmp_path / "data", tmp_path / "copy").returncode == 0
    out = export(tmp_path / "copy")
    assert len(rows_of(out / "web") + rows_of(out / "web", "validation")) == 149
    card = (out / "README.md").read_text()
    assert "| where | 152 | where: 51 |\n| dedup | 149 | duplicate: 3 |" in card
    assert "| source | 31 |  |\n| build | 30 | empty: 1 |" in card
    assert tomllib.loads(card.split("```")[1].removeprefix("toml")) == {
        "source": {"train": [".../web.jsonl"]},
        "clean": {"dedup": True, "where": [["n", "<", 150]]},
        "tokenizer": {"name": "bytes"},
    }
    assert not files_holding(out, str(tmp_path))


def test_the_recorded_recipe_has_no_credential_and_no_private_path():
    urls = ["https://ann:secret@secret.example/secret/a.jsonl?sig=secret", "s3://key:secret@secret"]
    step = {"function": "/secret/f.py:f", "args": {"key": "secret"}}
    keys = {"source.train": urls, "clean.steps": [step], "out": "s3://secret/out"}
    keys["clean.where"] = [["author", "not in", [f"secret {n}" for n in range(50)]]]
    text = public_text(load_any_recipe(["tinystories"], keys | {"source.hub": None}))
    assert "secret" not in text
    assert tomllib.loads(text)["clean"]["steps"] == [{"function": ".../f.py:f", "args": "..."}]
