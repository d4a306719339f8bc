"""`prep.build` on Python objects, and with a loaded tokenizer."""

import io
import itertools
import subprocess
import sys
import tracemalloc
from decimal import Decimal

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

import prep
from tests.support.commands import run_prep
from tests.support.corpus import files_holding, sentences, texts_of, write_jsonl

TEXTS = sentences(300)
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
SMALL = {"shard.source_mb": 0.004}


def build(data, out, keys=None, val_fraction=0, **options):
    keys = SMALL | {"source.val_fraction": val_fraction} | (keys or {})
    return prep.build(data, out, tokenizer="bytes", set=keys, **options)


def test_every_kind_of_object_gives_the_same_version(tmp_path):
    table, frame = pa.Table.from_pylist(RECORDS), pd.DataFrame(RECORDS)
    dataset = datasets.Dataset.from_list(RECORDS)
    kinds = [
        *(RECORDS, iter(RECORDS), TEXTS, iter(TEXTS), dataset, dataset.to_iterable_dataset(3)),
        *(table, table.to_reader(7), table["text"], table.to_batches(50)),
        pa.table({"text": pa.array(TEXTS).cast(pa.binary()).dictionary_encode()}),
        *(frame, frame["text"], frame.set_index("id"), frame.itertuples()),
        (row for _, row in frame.iterrows()),
    ]
    versions = {build(data, tmp_path / str(n)).version for n, data in enumerate(kinds)}
    assert len(versions) == 1 and texts_of(tmp_path / "0") == TEXTS
    assert str(prep.open_dataset(tmp_path / "0")["train"].origin(250)) == "train, row 251"


def test_a_dataset_gives_the_rows_that_iterating_over_it_gives(tmp_path):
    dataset = datasets.Dataset.from_list(RECORDS).filter(lambda row: row["id"] % 3)
    chosen = dataset.shuffle(seed=1).select(range(100))
    upper = chosen.with_transform(lambda batch: {"text": [t.upper() for t in batch["text"]]})
    lazy = chosen.to_iterable_dataset().map(lambda row: {"text": row["text"][:9]})
    for n, data in enumerate([chosen, upper, lazy]):
        build(data, tmp_path / str(n))
        assert texts_of(tmp_path / str(n)) == [row["text"] for row in data]


def test_only_the_train_split_of_a_dataset_dict_is_trained_on(tmp_path):
    parts = {"train": RECORDS[:200], "validation": RECORDS[200:250], "test": RECORDS[250:]}
    splits = datasets.DatasetDict({n: datasets.Dataset.from_list(r) for n, r in parts.items()})
    build(splits, tmp_path, val_fraction=None)
    assert (texts_of(tmp_path), texts_of(tmp_path, "val")) == (TEXTS[:200], TEXTS[200:250])


def test_a_rebuild_costs_the_rows_that_changed(tmp_path, caplog):
    first = build(RECORDS, tmp_path)
    assert first.units["built"] > 6
    build([text * 20 for text in TEXTS], tmp_path.with_suffix(".few"), {"clean.max_chars": 900})
    assert "Old versions" not in caplog.text  # The scratch files are none.
    assert (
        build([r | {"id": 0, "unused": object()} for r in RECORDS], tmp_path).status == "unchanged"
    )
    changed = [*RECORDS[:20], {"text": "a new row"}, *RECORDS[20:]]
    assert 1 <= build(changed, tmp_path, dry_run=True).units["built"] <= 2
    second = build(changed, tmp_path)
    assert 1 <= second.units["built"] <= 2
    assert second.version == build(changed, tmp_path.with_suffix(".fresh")).version


def test_fields_reach_steps_and_missing_or_bad_values_are_accounted_for(tmp_path):
    frame = pd.DataFrame(
        {"body": ["a", None, float("nan"), 7, "e", "f"], "n": [5, 5, 5, 5, 1, None]}
    )
    keys = {"source.text_field": "body", "clean.where": [["n", ">", 2]]}
    with pytest.raises(prep.DataError, match="train, row 4"):
        build(frame, tmp_path, keys)
    result = build(frame, tmp_path, keys | {"source.max_bad": 1})
    assert result.records["dropped"] == {"bad": 1, "empty": 2, "where": 2}
    assert texts_of(tmp_path) == ["a"]
    with pytest.raises(prep.DataError, match=r'no field "text" \(found: body, n\)'):
        build(frame, tmp_path)


def test_values_of_numpy_and_pandas_are_kept_as_they_are(tmp_path):
    rows = [
        {"text": "a", "at": np.datetime64("2020-01-02T03:04:05", "ns"), "n": Decimal(2**60 + 1)},
        {"text": "b", "at": pd.NaT, "n": pd.NA},
    ]
    build(rows, tmp_path, {"source.keep_fields": ["at", "n"]})
    table = prep.open_dataset(tmp_path)["train"].table().to_pydict()
    assert (table["at"], table["n"]) == (["2020-01-02T03:04:05", None], [2**60 + 1, None])


def test_conversations_in_a_table_are_read_as_in_its_parquet_file(tmp_path):
    def chat(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        turns = [{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": [call]}]
        return {"messages": [turns[0] | {"tool_calls": None}, turns[1] | {"content": ""}]}

    table, keys = (
        pa.Table.from_pylist([chat(a=1), chat(b=2)]),
        {"source.messages_field": "messages"},
    )
    pq.write_table(table, tmp_path / "chats.parquet")
    build(table, tmp_path / "a", keys), build(tmp_path / "chats.parquet", tmp_path / "b", keys)
    ids = [list(map(list, prep.open_dataset(tmp_path / name)["train"])) for name in "ab"]
    assert ids[0] == ids[1] and len(ids[0]) == 2


def test_an_iterable_is_never_held_whole_and_a_limit_ends_it(tmp_path):
    build(TEXTS, tmp_path / "warm")
    endless = ({"text": str(n), "pad": "x" * 20_000} for n in itertools.count())
    keys = {"source.limit": 2000, "clean.where": [["pad", "!=", ""]], "shard.source_mb": 1}
    tracemalloc.start()
    result = build(endless, tmp_path / "out", keys)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.records["kept"] == 2000 and peak < 2000 * 20_000 / 2


def test_no_copy_of_the_text_outlives_a_build_or_after_a_kill_a_purge(tmp_path):
    build([*RECORDS, {"text": "too short"}], tmp_path, {"clean.min_chars": 20})
    assert not files_holding(tmp_path, "too short")
    killed = f"""import os, prep
def texts():
    yield from (f"a secret, number {{n}}" for n in range(5000))
    os.kill(os.getpid(), 9)
prep.build(texts(), {str(tmp_path)!r}, tokenizer="bytes", set={SMALL})"""
    assert subprocess.run([sys.executable, "-c", killed]).returncode == -9
    assert files_holding(tmp_path, "a secret")
    assert run_prep("gc", tmp_path, "--purge").returncode == 0
    assert not files_holding(tmp_path, "a secret")


def test_paths_are_never_taken_for_texts(tmp_path):
    files = [write_jsonl(tmp_path / f"in/part {n}.jsonl", [TEXTS[n]]) for n in range(2)]
    for n, paths in enumerate([files, iter(files), map(str, files), pd.Series(map(str, files))]):
        build(paths, tmp_path / str(n))
        assert texts_of(tmp_path / str(n)) == TEXTS[:2]
    titles = ["The Lord of the Rings.txt", "/gone/all the books there are"] * 2
    lines = [f"{file}\n" for file in files]
    endless, with_gap = itertools.cycle(["web", "books"]), [str(files[0]), None]
    for missing in titles, lines, endless, with_gap, {"train": iter(titles)}:
        with pytest.raises(prep.UsageError, match=r"(?s)does not exist.*as records"):
            build(missing, tmp_path / "out")


@pytest.mark.parametrize(
    ("data", "out", "keys", "message"),
    [
        (RECORDS, None, {}, "needs `out`"),
        ({"text": TEXTS}, "out", {}, 'no split "train"'),
        ({"train": "a.jsonl"}, "out", {}, "must hold records"),
        (io.StringIO('{"text": "one of two lines"}\n' * 2), "out", {}, "an open file"),
        (set(TEXTS), "out", {}, "another order"),
        (iter([]), "out", {}, "used up"),
        ([{"text": object()}], "out", {}, "Row 1 of the data"),
        (RECORDS, "out", {"source.val": "v.jsonl"}, "source.val is set"),
    ],
)
def test_what_cannot_be_built_is_named(tmp_path, data, out, keys, message):
    with pytest.raises(prep.ShardmillError, match=message):
        build(data, out and tmp_path / out, keys)


def test_a_loaded_tokenizer_gives_the_ids_of_its_file_and_keeps_the_cache(tmp_path):
    build(TEXTS, tmp_path / "bytes")
    file = prep.open_dataset(tmp_path / "bytes").tokenizer_path / "tokenizer.json"
    loaded = tokenizers.Tokenizer.from_file(str(file))
    keys = {"source.val_fraction": 0, "tokenizer.eos": "<|endoftext|>"}
    results = [prep.build(TEXTS, tmp_path / "out", tokenizer=loaded, set=keys) for _ in range(2)]
    assert [result.status for result in results] == ["built", "unchanged"]
    assert texts_of(tmp_path / "out") == TEXTS
