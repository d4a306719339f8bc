import json

import pytest

from prep.errors import DamagedFile, DataError
from tests.support.paths import shared
from tests.support.reading import as_csv, read_all, write


def test_every_column_of_csv_spectrum():
    paths = sorted(shared("csv-spectrum/csvs").iterdir())
    assert len(paths) == 11
    for path in paths:
        rows = json.loads(shared(f"csv-spectrum/json/{path.stem}.json").read_bytes())
        for name in rows[0]:
            got = read_all(path, text_field=name, whole_records=True)
            assert (got.texts, got.fields) == ([row[name] for row in rows], rows), path


@pytest.mark.parametrize(
    "data",
    [
        'id,text\n1,"a, b; c"\n2,007\n',
        'id;Text \r\n1;"a, b; c"\r\n;\r\n\r\n2;007',
        "id\ttext\n1\ta, b; c\n2\t007\n",
        "id|text\n1|a, b; c\n2|007\n",
        'id, text\n1, "a, b; c"\n2, 007\n',
        'id,text\r1,"a, b; c"\r2,007\r',
        'sep=;\nExport, May\n\nid;text\n1;"a, b; c"\n2;007\n',
        'id,text\n1,"a, b; c",,\nid,text\n2,007\n',
        "text\na, b; c\n007\n",
    ],
)
def test_dialects_give_the_same_texts(tmp_path, data):
    got = read_all(write(tmp_path / "a.csv", data))
    assert (got.texts, got.bad) == (["a, b; c", "007"], {})


def test_a_spreadsheet_saved_as_unicode_text_is_a_table(tmp_path):
    got = read_all(write(tmp_path / "a.txt", "id\tText\r\n1\tZoë\r\n".encode("utf-16")))
    assert got.texts == ["Zoë"]
    assert "read as csv" in got.notices[0]


def test_another_delimiter_can_be_named(tmp_path):
    assert read_all(write(tmp_path / "a.dat", "id:text\n1:a,b"), delimiter=":").texts == ["a,b"]


def test_unquoted_tsv_keeps_its_quotation_marks(tmp_path):
    texts = ['"Go," she said.', '"Why?"', '"Because']
    data = "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)
    assert read_all(write(tmp_path / "a.tsv", data)).texts == texts


@pytest.mark.parametrize("row", [b"2,with, a comma", b"2", b'2,"never closed', b"2,caf\xe9"])
def test_a_bad_row_costs_only_itself_and_has_its_true_line(tmp_path, row):
    data = b'Title\nid,text\n1,"two\nlines"\n' + row + b'\n3,plain\n4,"quoted"\n'
    got = read_all(write(tmp_path / "a.csv", data))
    assert got.texts == ["two\nlines", "plain", "quoted"]
    assert (got.lines, list(got.bad)) == ([3, 6, 7], [5])


def test_a_file_that_stops_inside_a_quote_is_damaged(tmp_path):
    with pytest.raises(DamagedFile, match=r"truncated.*line 3"):
        read_all(write(tmp_path / "a.csv", 'id,text\n1,one\n2,"two\nand'))


def test_cells_may_be_long_up_to_the_limit(tmp_path):
    texts = ["one", "x" * 300_000, "two"]
    path = write(tmp_path / "a.csv", as_csv([("id", "text"), *enumerate(texts)]))
    assert read_all(path).texts == texts
    got = read_all(path, max_record_mb=0.1)
    assert (got.texts, list(got.bad)) == (["one", "two"], [3])


def test_an_open_quote_is_not_followed_past_the_limit(tmp_path):
    path = write(tmp_path / "a.csv", 'id,text\n1,"open\n' + "2,more\n" * 1000)
    with pytest.raises(DamagedFile, match=r"line 2.*--max-record-mb"):
        read_all(path, max_record_mb=0.001)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("Title\nid;body\n1;A long text.\n", r"found: id, body\). Try --text-field body"),
        ("text,text\na,b\n", "more than one field"),
    ],
)
def test_a_missing_or_doubled_column_is_named(tmp_path, data, message):
    with pytest.raises(DataError, match=message):
        read_all(write(tmp_path / "a.csv", data))
