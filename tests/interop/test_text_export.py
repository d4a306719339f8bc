"""`datasets`, datatrove and DuckDB read a text export."""

import datetime as dt

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.export.test_text import export
from tests.support.chats import build_chats, chat
from tests.support.commands import build
from tests.support.corpus import build_small, sentences, write_jsonl
from tests.support.takedowns import hash_of

pytestmark = pytest.mark.interop

NOON = dt.datetime(2024, 2, 29, 12, tzinfo=dt.UTC)
RECORDS = [
    {"text": text, "url": f"u{n}", "score": n / 2 or None, "ok": n % 2 == 0, "seen": NOON}
    for n, text in enumerate(sentences(100))
]
HELD_OUT = [{"text": "Held out."}]


@pytest.fixture
def out(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    flags = "--val", write_jsonl(tmp_path / "b.jsonl", HELD_OUT), "--keep-fields"
    build_small(tmp_path / "a.parquet", tmp_path / "data", *flags, "url,score,ok,seen")
    return export(tmp_path / "data", "--shard-tokens", 2000)


def test_datasets_loads_both_splits(out, tmp_path):
    from datasets import load_dataset

    loaded = load_dataset(str(out), cache_dir=str(tmp_path / "cache"))
    assert loaded["train"].select_columns(list(RECORDS[0])).to_list() == RECORDS
    assert loaded["validation"].select_columns(["text"]).to_list() == HELD_OUT


def test_datasets_loads_a_source_of_a_mix_by_its_name(tmp_path):
    from datasets import load_dataset

    recipe = 'tokenizer.name = "bytes"\nsource.val_fraction = 0\n'
    for seed, name in enumerate(["web", "books"]):
        write_jsonl(tmp_path / f"{name}.jsonl", sentences(9, seed))
        recipe += f'[sources.{name}]\ntrain = ["{name}.jsonl"]\nweight = 1\n'
    (tmp_path / "mix.toml").write_text(recipe)
    build(tmp_path / "mix.toml", "--out", tmp_path / "data")
    books = load_dataset(str(export(tmp_path / "data")), "books", cache_dir=str(tmp_path / "cache"))
    assert list(books["train"]["text"]) == sentences(9, 1)


def test_datasets_gives_conversations_as_lists_of_messages(tmp_path):
    from datasets import load_dataset

    chats = [chat("Why?", "Because.", system="Be brief."), chat("Zoë?", "Yes.")]
    build_chats(tmp_path, chats, "--set", "shard.keep_text=true")
    loaded = load_dataset(str(export(tmp_path / "data")), cache_dir=str(tmp_path / "cache"))
    assert [row["messages"] for row in loaded["train"]] == chats


def test_datatrove_takes_the_columns_for_metadata(out):
    from datatrove.pipeline.readers import ParquetReader

    documents = ParquetReader(str(out), glob_pattern="train-*.parquet")()
    assert [(each.text, each.id, each.metadata["score"]) for each in documents] == [
        (record["text"], hash_of(record["text"]), record["score"]) for record in RECORDS
    ]


def test_duckdb_queries_every_type_of_column(out):
    import duckdb

    query = f"""SELECT text, url FROM '{out}/train-*.parquet'
        WHERE ok AND score >= 45 AND epoch(seen) = {NOON.timestamp()} ORDER BY score"""
    assert duckdb.sql(query).fetchall() == [(r["text"], r["url"]) for r in RECORDS[90::2]]
