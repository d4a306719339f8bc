"""`source.keep_fields`, as `split.table()` shows it."""

import datetime as dt
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prep
from tests.support.commands import build, run_prep
from tests.support.corpus import build_small, files_holding, manifest_of, sentences, write_jsonl
from tests.support.crawls import record
from tests.support.takedowns import SECRET, hash_of

NO_VAL = ("--val-fraction", 0)


def kept(source, fields, *flags):
    out = source.parent / "out"
    build_small(source, out, *NO_VAL, "--keep-fields", fields, *flags)
    return prep.open_dataset(out)["train"].table()


@pytest.mark.parametrize(
    ("first", "second", "type", "expected"),
    [
        (1, 2**60, pa.int64(), [1, 2**60]),
        (3, 0.1, pa.float64(), [3.0, 0.1]),
        (None, -4, pa.int64(), [None, -4]),
        (float("nan"), 2, pa.int64(), [None, 2]),
        (True, False, pa.bool_(), [True, False]),
        ("12", "", pa.large_string(), ["12", ""]),
        (12, "n/a", pa.large_string(), ["12", "n/a"]),
        (True, 2, pa.large_string(), ["true", "2"]),
        (2**60 + 1, 0.5, pa.large_string(), ["1152921504606846977", "0.5"]),
        (2**63, 1, pa.large_string(), ["9223372036854775808", "1"]),
        (["é", 1], {"a": None}, pa.large_string(), ['["é", 1]', '{"a": null}']),
        (None, None, pa.large_string(), [None, None]),
    ],
)
def test_a_column_has_one_type_that_holds_the_values_of_every_unit(
    tmp_path, first, second, type, expected
):
    for name, seed, value in ("a", 0, first), ("b", 1, second):
        records = [{"text": text, "value": value} for text in sentences(40, seed)]
        write_jsonl(tmp_path / f"in/{name}.jsonl", records)
    column = kept(tmp_path / "in", "value")["value"]
    assert column.num_chunks > 1 and column.type == type
    assert column.to_pylist() == [expected[0]] * 40 + [expected[1]] * 40


def test_every_reader_gives_its_fields_and_a_file_without_one_gives_nulls(tmp_path):
    source, noon = tmp_path / "in", dt.datetime(2024, 2, 29, 12, tzinfo=dt.UTC)
    write_jsonl(source / "a.jsonl", [{"text": "json", "URL": "j", "meta": {"n": 1}, "id": 7}])
    paris = noon.astimezone(dt.timezone(dt.timedelta(hours=1)))
    table = {"text": ["parquet"], "meta": [{"n": Decimal("2.5")}], "seen": [paris], "ok": [True]}
    pq.write_table(pa.table(table), source / "b.parquet")
    pq.write_table(pa.table({"text": ["day"], "seen": [noon.date()]}), source / "c.parquet")
    (source / "d.csv").write_text("text,meta.n,zip,ok\ncsv,1e3,02134,FALSE\nblank,,10001,\n")
    page = record(
        "conversion", b"wet", "http://a.example/", **{"WARC-Date": "2020-01-02T03:04:05Z"}
    )
    (source / "e.warc.wet").write_bytes(page)

    rows = kept(source, "url,date,meta.n,seen,ok,zip,source_id=id").to_pylist()
    assert [{k: v for k, v in row.items() if v is not None} for row in rows] == [
        {"url": "j", "meta.n": 1.0, "source_id": 7, "tokens": 5},
        {"meta.n": 2.5, "seen": noon, "ok": True, "tokens": 8},
        {"seen": noon.replace(hour=0), "tokens": 4},
        {"meta.n": 1000.0, "zip": "02134", "ok": False, "tokens": 4},
        {"zip": "10001", "tokens": 6},
        {"url": "http://a.example/", "date": "2020-01-02T03:04:05Z", "tokens": 4},
    ]


def test_a_cell_that_could_be_either_of_two_numbers_stays_text(tmp_path):
    (tmp_path / "a.csv").write_text("text;n;x\nOne;1.200;0.125\nTwo;7;inf\n")
    table = kept(tmp_path / "a.csv", "n,x").to_pydict()
    assert (table["n"], table["x"]) == (["1.200", "7"], [0.125, float("inf")])


def test_the_language_is_the_one_that_the_step_found(tmp_path):
    texts = [
        "The boats came home one by one, and the kettle was singing in the kitchen.",
        "Die Boote kamen eines nach dem anderen nach Hause, und der Kessel sang in der Küche.",
    ]
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": t, "language": "xx"} for t in texts])
    steps = 'clean.steps=[{step="language", keep=["en", "de"]}]'
    assert kept(source, "language", "--set", steps)["language"].to_pylist() == ["en", "de"]


def test_a_renamed_file_gives_its_new_path(tmp_path):
    (source := tmp_path / "in").mkdir()
    (source / "a.txt").write_text("One page.")
    assert kept(source, "path", "--text-mode", "file")["path"].to_pylist() == ["a.txt"]
    (source / "a.txt").rename(source / "b.txt")
    assert kept(source, "path", "--text-mode", "file")["path"].to_pylist() == ["b.txt"]


@pytest.mark.parametrize(
    ("fields", "code", "advice"),
    [
        ("ulr", 1, "a.jsonl: text, url, id)"),
        ("id", 2, '"source_id=id"'),
        ("Tokens", 2, "its own column"),
        ("minhash", 2, "its own column"),
        ("url,URL", 2, "twice"),
        ("*", 2, "a field's name"),
    ],
)
def test_a_name_that_cannot_be_a_column_stops_the_build(tmp_path, fields, code, advice):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "One.", "url": "u", "id": 1}])
    flags = "--tokenizer", "bytes", "--keep-fields", fields
    done = run_prep("build", source, "--out", tmp_path / "out", *flags)
    assert done.returncode == code and advice in done.stderr
    assert not (tmp_path / "out/manifest.json").exists()


def test_a_new_file_changes_the_type_without_reading_the_others_again(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    flags = *NO_VAL, "--keep-fields", "n", "--set", "clean.dedup=true"
    records = [{"text": text, "n": n} for n, text in enumerate(sentences(30) * 2)]
    write_jsonl(source / "a.jsonl", records)
    first = build_small(source, out, *flags)
    write_jsonl(source / "b.jsonl", [{"text": "Late. " * 100, "n": 0.5}])
    assert build_small(source, out, *flags)["units"]["reused"] == first["units"]["built"]
    assert prep.open_dataset(out)["train"].table()["n"].to_pylist() == [*range(30), 0.5]
    build_small(source, tmp_path / "clean", *flags)
    assert manifest_of(out) == manifest_of(tmp_path / "clean")
    assert run_prep("gc", out, "--keep", 1).returncode == 0
    assert build_small(source, out, *flags)["units"]["built"] == 0


def test_a_purge_removes_the_fields_of_a_taken_down_document(tmp_path):
    records = [{"text": t, "url": "http://all.example", "n": 1} for t in sentences(20)]
    records.append({"text": SECRET, "url": "http://jane.example", "n": 5551234})
    source, out = write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "out"
    flags = source, "--out", out, "--tokenizer", "bytes", "--keep-fields", "url,n"
    build(*flags)
    assert files_holding(out, "jane.example") and files_holding(out, "5551234")
    (tmp_path / "list.txt").write_text(hash_of(SECRET))
    build(*flags, "--set", f"clean.exclude={json.dumps(str(tmp_path / 'list.txt'))}")
    assert run_prep("gc", out, "--purge").returncode == 0
    assert not (files_holding(out, "jane.example") or files_holding(out, "5551234"))
    number = (5551234).to_bytes(8, "little")
    assert not any(number in path.read_bytes() for path in (out / "columns").iterdir())
