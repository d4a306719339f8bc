import csv
import datetime as dt
import random
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prep
from prep.steps.where import Where
from tests.support.archives import tar
from tests.support.corpus import texts_of, write_jsonl
from tests.support.steps import as_documents

DRAW = random.Random(0)
RECORDS = [
    {
        "text": f"page {n}",
        "score": DRAW.choice([None, 1.0, 2.5, 3.0, 10.0]),
        "language": DRAW.choice(["en", "de", "fr"]),
        "safe": DRAW.choice([None, True, False]),
        "day": dt.date(2024, DRAW.randint(1, 12), 1),
    }
    for n in range(60)
]
FILTERS = [
    [["score", ">=", 3]],
    [["score", "!=", 3]],
    [["score", "<", 10], ["language", "in", ["en", "de"]]],
    [["language", "not in", ["en"]], ["safe", "==", True]],
    [["day", ">", dt.date(2024, 6, 1)]],
    [[["score", ">", 5]], [["language", "=", "fr"], ["safe", "=", False]]],
]


def build(source, where, **keys):
    keys = {"tokenizer.name": "bytes", "source.val_fraction": 0, "clean.where": where} | keys
    return prep.build(source, source.with_name("out"), set=keys)


def kept(source, where, **keys):
    build(source, where, **keys)
    return texts_of(source.with_name("out"))


def save(folder, format):
    path = folder / f"in.{format}"
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist(RECORDS), path)
    elif format == "jsonl":
        write_jsonl(path, [record | {"day": str(record["day"])} for record in RECORDS])
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(RECORDS[0]))
            writer.writeheader()
            writer.writerows(RECORDS)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("format", ["parquet", "jsonl", "csv"])
@pytest.mark.parametrize("where", FILTERS, ids=str)
def test_every_format_keeps_the_rows_that_pyarrow_does(tmp_path, format, where):
    expected = pq.read_table(save(tmp_path, "parquet"), filters=where)["text"].to_pylist()
    assert 0 < len(expected) < len(RECORDS)
    result = build(save(tmp_path, format), where)
    assert texts_of(tmp_path / "out") == expected
    assert result.records["dropped"]["where"] == len(RECORDS) - len(expected)


def test_only_the_columns_in_use_are_read(tmp_path):
    path = tmp_path / "in.parquet"
    pq.write_table(pa.Table.from_pylist(RECORDS), path, write_page_checksum=True)
    unused = pq.ParquetFile(path).metadata.row_group(0).column(2)
    assert unused.path_in_schema == "language"
    with path.open("r+b") as file:
        file.seek(unused.dictionary_page_offset)
        file.write(b"\xff" * unused.total_compressed_size)
    assert kept(path, [["score", "=", 10]]) == [r["text"] for r in RECORDS if r["score"] == 10]
    with pytest.raises(prep.DataError, match="corrupt"):
        build(path, [["language", "=", "en"]])


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_dotted_name_leads_into_an_object_and_an_absent_field_is_null(tmp_path, format):
    records = [{"text": "a", "meta": {"n": 2}}, {"text": "b"}, {"text": "c", "meta": {"n": 0}}]
    path = write_jsonl(tmp_path / f"in.{format}", records)
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    assert kept(path, [["meta.n", "!=", 0]]) == ["a"]


@pytest.mark.parametrize("format", ["parquet", "jsonl", "csv"])
def test_a_field_that_no_record_has_stops_the_build(tmp_path, format):
    with pytest.raises(prep.DataError, match=r'field "scor".*found: text, score, language'):
        build(save(tmp_path, format), [["scor", ">", 1]])


@pytest.mark.parametrize("lacking", "abc")
def test_so_does_a_member_of_an_archive_that_lacks_it(tmp_path, lacking):
    members = {f"{name}.jsonl": b'{"text": "x", "score": 2}' for name in "abc"}
    (path := tmp_path / "in.tar").write_bytes(tar(members))
    assert kept(path, [["score", ">", 1]]) == ["x"] * 3
    path.write_bytes(tar(members | {f"{lacking}.jsonl": b'{"text": "x", "quality": 2}'}))
    with pytest.raises(prep.DataError, match=rf"in.tar/{lacking}.jsonl: .*found: text, quality"):
        build(path, [["score", ">", 1]])


@pytest.mark.parametrize("format", ["parquet", "jsonl", "csv"])
def test_a_field_is_found_in_another_case(tmp_path, format):
    expected = [record["text"] for record in RECORDS if record["language"] == "de"]
    assert kept(save(tmp_path, format), [["Language", "=", "de"]]) == expected


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_the_exact_spelling_comes_first_and_two_others_are_no_match(tmp_path, format):
    records = [{"text": str(n), "Meta": {"ID": n, "Id": 1 - n, "N": n}} for n in (0, 1)]
    path = write_jsonl(tmp_path / f"in.{format}", records)
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    assert kept(path, [["meta.n", "=", 1]]) == ["1"]
    assert kept(path, [["Meta.Id", "=", 1]]) == ["0"]
    with pytest.raises(prep.DataError, match=r"found: text, Meta\.ID, Meta\.Id"):
        build(path, [["meta.id", "=", 1]])


def test_a_long_list_is_not_gone_through_for_each_batch():
    class Counted(list):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    step = Where.parse([["id", "in", values := Counted(range(0, 1000, 2))]])
    batch = replace(as_documents(["a", "b"]), fields={"id": np.array([3, 4], object)})
    assert list(step.apply(batch).texts) == [b"b"]
    passes = values.passes
    assert (list(step.apply(batch).texts), values.passes) == ([b"b"], passes)


def test_a_value_of_another_kind_is_a_bad_record(tmp_path):
    records = [{"text": "a", "n": 5}, {"text": "b", "n": "secret"}, {"text": "c", "n": "7"}]
    path = write_jsonl(tmp_path / "in.jsonl", records)
    with pytest.raises(prep.DataError, match=r'line 2: field "n" \(str\) is not a number') as error:
        build(path, [["n", ">", 1]])
    assert "secret" not in str(error.value)
    assert kept(path, [["n", ">", 1]], **{"source.max_bad": 1}) == ["a", "c"]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (["score", ">", 3], "Write it as"),
        ("score > 3", "Write it as"),
        ([["score", "~", 3]], "none of =, =="),
        ([["score", "in", 3]], "takes a list"),
        ([["score", "in", [1, "a"]]], "one kind"),
        ([["score", "in", []]], "takes a list"),
        ([["score", "=", [1]]], "takes one value"),
    ],
)
def test_a_malformed_condition_is_explained(tmp_path, where, message):
    with pytest.raises(prep.UsageError, match=message):
        build(save(tmp_path, "jsonl"), where)
