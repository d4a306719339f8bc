import csv
import gzip
import io
from contextlib import suppress

import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

from prep.core.errors import DamagedFile, DataError
from prep.readers import arrow
from tests.support.hub import parquet
from tests.support.paths import shared
from tests.support.reading import read_all, write


def stream(table, **options):
    out = io.BytesIO()
    with pa.ipc.new_stream(out, table.schema) as writer:
        writer.write_table(table, **options)
    return out.getvalue()


@pytest.fixture(params=["parquet", "feather", "stream"])
def save(request, tmp_path):
    def save(columns):
        path, table = tmp_path / "data", pa.table(columns)
        if request.param == "stream":
            return write(path, stream(table, max_chunksize=2))
        (pq.write_table if request.param == "parquet" else feather.write_feather)(table, path)
        return path

    return save


@pytest.mark.parametrize(
    "kind",
    [
        pa.string(),
        pa.large_string(),
        pa.string_view(),
        pa.binary(),
        pa.large_binary(),
        pa.dictionary(pa.int8(), pa.string()),
    ],
    ids=str,
)
def test_every_text_type_is_read(save, kind):
    got = read_all(save({"id": [1, 2, 3, 4], " Text": pa.array(["Zoë", None, "007", "雨"], kind)}))
    assert (got.texts, got.lines, got.nulls) == (["Zoë", "007", "雨"], [1, 3, 4], 1)


def test_nested_fields_pairs_and_whole_records(save):
    pages = [{"q": "1", "a": "one"}, None, {"q": "3", "a": None}, {"q": "4", "a": "four"}]
    path = save({"page": pages, "n": [1, 2, 3, 4]})
    for whole in False, True:
        got = read_all(path, whole_records=whole, text_field="page.q", target_field="page.a")
        assert (got.texts, got.targets, got.nulls) == (["1", "4"], ["one", "four"], 2)
    assert got.fields == [{"page": pages[0], "n": 1}, {"page": pages[3], "n": 4}]


def test_an_invalid_or_long_value_costs_only_its_row(save):
    texts = pa.array([b"one", b"caf\xe9", b"x" * 2000, b"four"]).view(pa.string())
    got = read_all(save({"text": texts}), max_record_mb=0.001, whole_records=True)
    assert got.texts == ["one", "four"]
    assert "UTF-8" in got.bad[2]
    assert "--max-record-mb" in got.bad[3]


def test_a_wrong_column_names_the_text_columns(save):
    with pytest.raises(DataError, match=r"found: id, body\). Try --text-field body"):
        read_all(save({"id": [1], "body": ["a"]}))
    with pytest.raises(DataError, match=r"holds int64, not text.*body"):
        read_all(save({"text": [1], "body": ["a"]}))


@pytest.mark.parametrize(
    "columns", [{}, {"text": pa.array([], pa.float64())}, {"id": pa.array([], pa.int64())}]
)
def test_a_file_with_no_rows_has_no_schema_to_check(save, columns):
    assert read_all(save(columns)).texts == []


@pytest.mark.slow
@pytest.mark.parametrize("short_rows", [0, 1500, 5000])
@pytest.mark.parametrize("kind", ["parquet", "dictionary", "view"])
def test_rows_that_share_one_stored_text_come_in_small_batches(
    tmp_path, monkeypatch, kind, short_rows
):
    monkeypatch.setattr("prep.readers.parquet._WORST_BATCH_BYTES", 4_000_000)
    texts, path = ["a", "b" * 200_000], tmp_path / "data"
    indices = [0] * short_rows + [1] * 100
    if kind == "view":
        write(path, stream(pa.table({"text": views(texts, indices)})))
    else:
        table = pa.table({"text": pa.DictionaryArray.from_arrays(indices, texts)})
        if kind == "parquet":
            pq.write_table(table, path, store_schema=False)
        else:
            write(path, stream(table))
    decoded, binary = [], arrow._binary

    def measured(batch, field):
        column = binary(batch, field)
        decoded.append(max(batch.get_total_buffer_size(), column.nbytes))
        return column

    monkeypatch.setattr(arrow, "_binary", measured)
    assert read_all(path).texts == [texts[index] for index in indices]
    assert max(decoded) < 9_000_000 < 100 * len(texts[1]) / 2


def views(texts, indices):
    """A `string_view` array whose rows point to the same bytes, as polars makes by gathering."""
    _, entries, *data = pa.array(texts, pa.string_view()).buffers()
    rows = b"".join(entries[16 * index : 16 * index + 16].to_pybytes() for index in indices)
    return pa.Array.from_buffers(pa.string_view(), len(indices), [None, pa.py_buffer(rows), *data])


@pytest.mark.slow
def test_rows_keep_their_numbers_across_batches(save):
    texts = [f"{number:0500}" for number in range(10_000)]
    got = read_all(save({"text": texts}))
    assert (got.texts, got.lines) == (texts, list(range(1, 10_001)))


def test_an_arrow_stream_cut_between_batches_is_damaged(tmp_path):
    first = stream(pa.table({"text": ["one"]}))[:-8]
    assert len(pa.ipc.open_stream(first).read_all()) == 1  # pyarrow sees nothing wrong.
    with pytest.raises(DamagedFile, match="truncated"):
        read_all(write(tmp_path / "a.arrow", first))


def test_arrow_streams_joined_with_cat_are_not_read_by_half(tmp_path):
    with pytest.raises(DamagedFile, match="follows its end"):
        read_all(write(tmp_path / "a.arrow", stream(pa.table({"text": ["one"]})) * 2))


def test_a_parquet_page_that_fails_its_checksum_is_damage(tmp_path):
    path = tmp_path / "a.parquet"
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    pq.write_table(pa.table({"text": ["The kettle sang."]}), path, **options)
    write(path, path.read_bytes().replace(b"kettle", b"nettle"))
    with pytest.raises(DamagedFile, match=r"a\.parquet.*corrupt"):
        read_all(path)


@pytest.mark.slow
def test_no_flipped_byte_gives_a_crash_or_loses_rows_unnoticed(save):
    path = save({"text": pa.array(["one", "two", "one"]).dictionary_encode()})
    data = path.read_bytes()
    for place in range(8, len(data), 3):
        write(path, data[:place] + bytes([data[place] ^ 0x06]) + data[place + 1 :])
        with suppress(DataError):
            got = read_all(path)
            assert len(got.texts) + got.nulls + len(got.bad) >= 3, place


@pytest.mark.parametrize("data", [b"", b"<html>Not found</html>"])
def test_a_failed_download_is_not_an_empty_table(tmp_path, data):
    with pytest.raises(DamagedFile, match="truncated"):
        read_all(write(tmp_path / "a.parquet", data))


def test_gzipped_parquet_asks_to_be_decompressed(tmp_path):
    with pytest.raises(DataError, match="Decompress it"):
        read_all(write(tmp_path / "a.parquet.gz", gzip.compress(parquet(["one"]))))


def test_every_text_column_of_the_parquet_samples():
    compared = 0
    for path in [*shared("parquet").glob("*.parquet"), *shared("web").glob("*.parquet")]:
        table = pq.read_table(path)
        for field in table.schema:
            if field.type in (pa.string(), pa.large_string(), pa.binary()):
                values = table[field.name].cast(pa.string()).to_pylist()
                got = read_all(path, text_field=field.name)
                assert got.texts == [value for value in values if value is not None], path
                assert got.nulls == values.count(None)
                compared += 1
    assert compared == 22


def test_delta_encoded_strings_match_their_published_values():
    with shared("parquet/delta_byte_array_expect.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for name in rows[0]:
        got = read_all(shared("parquet/delta_byte_array.parquet"), text_field=name)
        assert got.texts == [row[name] for row in rows if row[name]]


def test_tiny_row_groups_give_the_same_rows_as_one(tmp_path):
    texts = [None if number % 7 == 0 else f"{number % 50:0300}" for number in range(3000)]
    got = read_all(write(tmp_path / "a.parquet", parquet(texts, row_group_size=3)))
    assert list(zip(got.lines, got.texts, strict=True)) == [
        (number, text) for number, text in enumerate(texts, 1) if text
    ]
