"""Each error's advice is followed as a user would, and must lead to the right documents."""

import gzip
import io
import json
import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.commands import build, run_prep
from tests.support.reading import built_texts, jsonl, write

TEXTS = ["The ferry left at six.", "Müller fed the geese."]
ONE, TWO = TEXTS
RECORDS = [{"text": text} for text in TEXTS]

# A flag and a value that is ready to paste.
SUGGESTION = re.compile(r"(?:[Tt]ry|give|as in|bad with) (--.+?)(?:[.,:;](?:\s|$)| \()")


@pytest.fixture
def options(tmp_path):
    return "--out", tmp_path / "out", "--val-fraction", 0, "--tokenizer", "bytes"


def refusal(*args):
    done = run_prep("build", *args)
    assert done.returncode == 1
    return done.stderr


def suggestions(message):
    return list(map(shlex.split, SUGGESTION.findall(message)))


def lines(records):
    return "\n".join(map(json.dumps, records))


def table(**columns):
    out = io.BytesIO()
    pq.write_table(pa.table(columns), out)
    return out.getvalue()


CURED_BY_A_FLAG = {
    "wrapped.json": json.dumps({"version": "1.0 beta", "data": RECORDS}),
    "indented.json": json.dumps({"version": "1.0", "data": RECORDS}, indent=2),
    "nested.json": json.dumps({"result": {"the rows": [{"id": "a", "post": t} for t in TEXTS]}}),
    "squad.json": json.dumps(
        {"data": [{"title": "A title", "paragraphs": [{"context": text}]} for text in TEXTS]}
    ),
    "strings.json": json.dumps({"name": "A corpus", "lines": TEXTS}),
    "pages.jsonl": lines({"next": "page 2", "items": [record]} for record in RECORDS),
    "country.jsonl": lines({"code": "US", "url": "x" * 99, "about": text} for text in TEXTS),
    "odd-name.jsonl": lines({"-the " + "long " * 20: text} for text in TEXTS),
    "columns.parquet": table(abstract=TEXTS, title=["A b", "C d"], url=["x" * 99] * 2),
    "numbers.parquet": table(text=[1, 2], post=TEXTS),
    "other-name.csv": f"id,post\n1,{ONE}\n2,{TWO}\n",
    "no-header.tsv": f"ham\t{ONE}\nspam\t{TWO}\n",
    "no-header.csv": f"{ONE},1,a\n{TWO},2,b\n",
    "one-column.csv": f"{ONE}\n{TWO}\n",
    "value.csv": f"id,type,body\n1,image,{ONE}\n2,text,{TWO}\n",
    "double-spaced.csv": f"id,type,body\r\r\n1,image,{ONE}\r\r\n2,text,{TWO}\r\r\n",
    "value-and-no-header.csv": f"1,image,{ONE}\n2,text,{TWO}\n",
    "first-value.csv": f"1,text,{ONE}\n2,image,{TWO}\n",
    "in-a-cell.csv": f'id,note,body\n1,"a\n\ntext\nb",{ONE}\n2,,{TWO}\n',
    "windows.csv": f"text\n{ONE}\n{TWO}\n".encode("cp1252"),
    "windows.jsonl": jsonl(TEXTS).decode().encode("cp1252"),
    "broken.jsonl": jsonl(TEXTS) + b"{broken\n",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CURED_BY_A_FLAG)
def test_the_first_suggestion_gives_the_documents(tmp_path, options, name):
    path = write(tmp_path / name, CURED_BY_A_FLAG[name])
    build(path, *options, *suggestions(refusal(path, *options))[0])
    assert built_texts(tmp_path / "out") == TEXTS


@pytest.mark.parametrize(
    ("name", "data", "texts"),
    [
        ("a.tsv", 'id\ttext\n1\t"Wait\n2\tnight."\n', ['"Wait', 'night."']),
        ("a.tsv", 'text\n"Wait\nnight."\n', ['"Wait', 'night."']),
        ("a.csv", 'id|text\n1|"Wait\n2|night."\n', ['"Wait', 'night."']),
        ("a.csv", 'id,text\n1,"Wait\n2,night\n', ['"Wait', "night"]),
        ("a.csv", 'id,text\n1,"Say \\"go\\""\n', ['Say "go"']),
        ("a.csv", 'id,text\n1,Say \\"go\\"\n', ['Say "go"']),
        ("a.tsv", 'id\ttext\n1\t"Say \\"go\\"."\n2\tx\n', ['Say "go".', "x"]),
    ],
)
def test_the_suggested_quoting_gives_the_documents(tmp_path, options, name, data, texts):
    path = write(tmp_path / name, data)
    build(path, *options, *suggestions(refusal(path, *options))[0])
    assert built_texts(tmp_path / "out") == texts


@pytest.mark.parametrize(
    ("data", "texts"),
    [
        ('id\ttext\n1\t"One\n\ttwo"\n', ["One\n\ttwo"]),
        ("Made by\tAnn\nid\ttext\n1\tOne\n", ["One"]),
    ],
)
def test_the_last_suggestion_gives_the_other_reading(tmp_path, options, data, texts):
    path = write(tmp_path / "a.tsv", data)
    build(path, *options, *suggestions(refusal(path, *options))[-1])
    assert built_texts(tmp_path / "out") == texts


def test_a_wrapper_over_the_record_limit_is_streamed(tmp_path, options):
    path = write(tmp_path / "a.json", json.dumps({"version": "1", "data": RECORDS * 5000}))
    options = *options, "--max-record-mb", 0.1
    build(path, *options, *suggestions(refusal(path, *options))[0])
    assert built_texts(tmp_path / "out") == TEXTS * 5000


def test_a_missing_target_is_not_answered_with_the_text_field(tmp_path, options):
    path = write(tmp_path / "a.jsonl", lines([{"text": ONE, "answer": "yes"}] * 2))
    message = refusal(path, *options, "--target-field", "label")
    assert suggestions(message) == [["--target-field", "answer"]]


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_a_data_frame_is_to_be_saved_by_rows(tmp_path, options, orient):
    frame = pytest.importorskip("pandas").DataFrame({"id": [1, 2], "text": TEXTS})
    frame.to_json(path := tmp_path / "a.json", orient=orient)
    message = refusal(path, *options)
    assert suggestions(message) == []
    assert 'to_json(path, orient="records", lines=True)' in message
    frame.to_json(path, orient="records", lines=True)
    build(path, *options)
    assert built_texts(tmp_path / "out") == TEXTS


NOT_CURED_BY_A_FLAG = {
    "by-id.json": json.dumps({"a1": ONE, "b2": TWO}),
    "objects-by-id.json": json.dumps({"a1": {"text": ONE}, "b2": {"text": TWO, "n": 1}}),
    "chats-by-id.json": json.dumps({name: [{"role": "user", "content": ONE}] for name in "ab"}),
    "one-long-by-id.json": json.dumps({"a1": ONE * 20, "b2": TWO}),
    "rows.json": json.dumps({"rows": [[1, ONE], [2, TWO]]}),
    "no-text.jsonl": lines({"id": name, "n": 1} for name in "ab"),
    "nested.parquet": table(id=["page 1"], sections=[[{"title": "a", "content": ONE}]]),
    "all-bad.jsonl": lines([{"text": TEXTS}] * 18),
    "most-bad.jsonl": lines([{"text": ONE}, *[{"body": TWO}] * 17]),
    "stray-byte.parquet": table(text=[b"caf\xe9"]),
    "cut.jsonl.gz": gzip.compress(jsonl(TEXTS))[:-9],
}


@pytest.mark.parametrize("name", NOT_CURED_BY_A_FLAG)
def test_no_flag_is_suggested_where_none_would_do(tmp_path, options, name):
    message = refusal(write(tmp_path / name, NOT_CURED_BY_A_FLAG[name]), *options)
    assert suggestions(message) == []
    assert not re.search("--max-bad|--encoding|--skip-damaged", message)


def test_the_advice_on_encodings_says_how_far_it_reaches(tmp_path, options):
    write(tmp_path / "in/a.txt", TWO)
    write(tmp_path / "in/b.txt", TWO.encode("cp1252"))
    assert "applies to every file" in refusal(tmp_path / "in", *options)
    assert "a.txt is in UTF-8" in refusal(tmp_path / "in", *options, "--encoding", "cp1252")


@pytest.mark.slow
def test_a_flood_of_bad_records_ends_the_build_early_and_a_share_reads_on(tmp_path, options):
    path = write(tmp_path / "a.jsonl.gz", gzip.compress(jsonl(TEXTS) + b"{\n" * 70_000))
    message = refusal(path, *options, "--max-bad", 5)
    assert int(re.search(r"of the first ([\d,]+)", message)[1].replace(",", "")) < 70_000
    assert "a.jsonl.gz, line 3: not valid JSON" in message
    assert "70,000 of 70,002 records" in refusal(path, *options, "--max-bad", "1%")


@pytest.mark.slow
def test_bad_records_do_not_keep_a_damaged_file_from_being_skipped(tmp_path, options):
    write(tmp_path / "in/a.jsonl", jsonl(TEXTS))
    write(tmp_path / "in/b.jsonl.gz", gzip.compress(jsonl(["x"]) + b"{%99s\n" % b"" * 50_000)[:-9])
    build(tmp_path / "in", *options, "--skip-damaged")
    assert built_texts(tmp_path / "out") == TEXTS
