import csv
import json
import random

import pytest

from prep.core.errors import DamagedFile, DataError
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


def random_texts(seed, pieces):
    draw = random.Random(seed)
    return ["x" + "".join(draw.choices(pieces, k=draw.randrange(8))) for _ in range(30)]


PIECES = ["a", " b", '"', '""', ",", "\t", "|", "\\", '\\"', "\n", "\n\n", "é"]


@pytest.mark.slow
@pytest.mark.parametrize("delimiter", ",\t|")
@pytest.mark.parametrize("way", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_what_the_csv_module_writes_needs_no_setting(tmp_path, delimiter, way):
    for seed in range(30):
        texts = random_texts(seed, PIECES)
        data = as_csv([("id", "text"), *enumerate(texts)], delimiter=delimiter, quoting=way)
        assert read_all(write(tmp_path / "a.csv", data)).texts == texts, seed


def as_spark_writes(text):
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"' if set(text) & set('",\n') else text


def test_backslash_quoting_keeps_the_backslashes_that_are_text(tmp_path):
    for seed in range(50):
        texts = random_texts(seed, PIECES)
        data = "text,other\n" + "".join(f"{cell},{cell}\n" for cell in map(as_spark_writes, texts))
        path = write(tmp_path / "a.csv", data)
        got = read_all(path, quoting="backslash", target_field="other")
        assert (got.texts, got.targets) == (texts, texts), seed
        with pytest.raises(DataError, match="--quoting backslash"):
            read_all(path)


@pytest.mark.slow
def test_an_unquoted_table_is_read_right_or_stops(tmp_path):
    stopped = 0
    for seed in range(200):
        draw = random.Random(seed)
        texts = draw.choices(['"Wait', 'night."', "Plain", 'Say "go" now', '"Go," I said'], k=5)
        data = "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)
        path = write(tmp_path / "a.tsv", data)
        assert read_all(path, quoting="none").texts == texts
        try:
            assert read_all(path).texts == texts, seed
        except DataError as error:
            assert "--quoting none" in str(error)
            stopped += 1
    assert 0 < stopped < 200


@pytest.mark.parametrize(
    ("rows", "way"),
    [
        ('1\t"Wait\n2\tnight."\n', "none"),
        ('1\t"Go," I said.\n', "none"),
        ('1\t"Why?"\n', "none"),
        ('1\t"Why, though?"\n2\tWell, why not?\n', "none"),
        ('1\t"Why, though?"\n2\tSay "go".\n', "none"),
        ('1\t"Say \\"go\\"."\n', "backslash"),
    ],
)
def test_doubtful_quotes_far_into_a_file_stop_it_too(tmp_path, rows, way):
    path = write(tmp_path / "a.tsv", "id\ttext\n" + f"0\t{'plain ' * 50}\n" * 1000 + rows)
    with pytest.raises(DataError, match=f"line 1002: .*--quoting {way}"):
        read_all(path)


@pytest.mark.parametrize("rows", ['1\tA b\n2\t"C, d"\n', '1\t"A b"\n2\t"C, d"\n'])
def test_tsv_quoted_as_by_a_spreadsheet_or_by_r_needs_no_setting(tmp_path, rows):
    assert read_all(write(tmp_path / "a.tsv", f"id\ttext\n{rows}")).texts == ["A b", "C, d"]


def test_one_odd_row_in_a_plainly_quoted_file_is_only_a_bad_record(tmp_path):
    got = read_all(write(tmp_path / "a.csv", 'id,text\n1,"Say \\"a\\"."\n2,"Say ""b""."\n'))
    assert (got.texts, list(got.bad)) == (['Say "b".'], [2])


@pytest.mark.slow
def test_a_cell_may_span_blocks(tmp_path):
    texts = ["one", 'a line with "quotes"\n' * 300_000, "two"]
    data = as_csv([("id", "text"), *enumerate(texts)]) + b'3,"open\n' + b"4,x\n" * 9 + b'5,"y"\n'
    got = read_all(write(tmp_path / "a.csv", data))
    assert got.texts == [*texts, *"x" * 9, "y"]
    assert (got.lines[:4], list(got.bad)) == ([2, 3, 300_004, 300_006], [300_005])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
@pytest.mark.parametrize("header", ["id,text", '"id","text"', "text,id", "text"])
def test_a_header_repeated_behind_a_byte_order_mark_is_no_record(tmp_path, header, encoding):
    part = f"\ufeff{header}\r\n{header.replace('text', 'One').replace('id', '1')}\r\n"
    got = read_all(write(tmp_path / "a.csv", (part * 2).encode(encoding)))
    assert (got.texts, got.lines, got.bad) == (["One", "One"], [2, 4], {})


def test_joined_tables_with_their_columns_in_another_order_are_refused(tmp_path):
    with pytest.raises(DataError, match="line 3 is a header with the columns in another order"):
        read_all(write(tmp_path / "a.csv", "id,text\n1,One\ntext,id\nTwo,2\n"))


@pytest.mark.parametrize(
    "title",
    ["Export\n", "Export,\n", "Export, May\n", "Made by,Ann\n\n", "Made by,Ann\n,\n", "a,b,c\n"],
)
def test_a_title_is_not_taken_for_the_header(tmp_path, title):
    assert read_all(write(tmp_path / "a.csv", f"{title}id,text\n1,One\n")).texts == ["One"]


@pytest.mark.parametrize(
    "data",
    [
        "ham,One\n\ufeffspam,Two",
        'ham, One\nspam, "Two"',
        "ham,One,\nspam,Two,\n",
        "ham\tOne\nspam\tTwo\n",
        "Title\nLabel;Text\nham;One\nspam;Two\n",
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_columns_name_a_table_whether_or_not_it_has_that_header(tmp_path, name, data):
    got = read_all(write(tmp_path / name, data), columns=("label", "text"), whole_records=True)
    assert [list(record.values()) for record in got.fields] == [["ham", "One"], ["spam", "Two"]]


def test_the_wrong_number_of_columns_is_refused(tmp_path):
    with pytest.raises(DataError, match="--columns names 2 columns"):
        read_all(write(tmp_path / "a.csv", "1,ham,One\n"), columns=("label,text",))
