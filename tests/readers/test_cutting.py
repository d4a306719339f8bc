"""Wherever a file is cut, into pieces or into chunks, no record is lost or doubled."""

import io
import json
from itertools import groupby, pairwise
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_128_hexdigest

from prep import readers
from prep.readers.ranges import RangeReader
from prep.recipe.settings import SourceSettings
from tests.support.hub import parquet
from tests.support.reading import COMPRESS, as_csv, jsonl, listed, read_all, write

TEXT = st.text('ab "\\\n\r\t{}[],;é雨\u2028\x85😀', max_size=12)
LINE = st.sampled_from(["", " ", "one", "  two ", "é雨", "a\u2028b\x0c", "---", " --- ", "--- no"])
UNIT = st.integers(1, 120)
STEP = st.integers(8, 64)
NEWLINE = st.sampled_from(["\n", "\r\n"])
quick = settings(max_examples=80)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cutting")


def read_in_chunks(path, step, unit_bytes=10**9, **settings):
    with patch("prep.readers.ranges.RangeReader", lambda *args: RangeReader(*args, step=step)):
        return read_all(path, unit_bytes, **settings)


@pytest.mark.slow
@quick
@given(st.lists(TEXT | st.sampled_from([None, 0, 1])), NEWLINE, st.booleans(), UNIT, STEP)
def test_json_lines(folder, values, newline, bom, unit, step):
    values = ["first", *values, "last"]
    odd = {0: "", 1: '{"text": "cut'}
    lines = [odd.get(value, json.dumps({"text": value}, ensure_ascii=False)) for value in values]
    path = write(folder / "a.jsonl", "\ufeff" * bom + newline.join(lines))
    got = read_in_chunks(path, step, unit)
    numbered = list(enumerate(values, 1))
    assert list(zip(got.lines, got.texts, strict=True)) == [
        (number, value) for number, value in numbered if isinstance(value, str)
    ]
    assert list(got.bad) == [number for number, value in numbered if value == 1]
    assert got.nulls == values.count(None)


@pytest.mark.slow
@quick
@given(st.lists(LINE, min_size=1), NEWLINE, UNIT, STEP)
def test_text_by_line(folder, lines, newline, unit, step):
    path = write(folder / "a.txt", "".join(line + newline for line in lines))
    got = read_in_chunks(path, step, unit, text_mode="line")
    assert (got.texts, got.lines) == (lines, list(range(1, len(lines) + 1)))


@pytest.mark.slow
@settings(max_examples=200)
@given(st.lists(LINE, max_size=40), st.sampled_from(["", "---"]), NEWLINE, UNIT, STEP)
def test_text_by_paragraph_or_separator(folder, lines, divider, newline, unit, step):
    expected = []
    for parts, run in groupby(enumerate(lines, 1), lambda pair: pair[1].strip(" ") == divider):
        run = list(run)
        if not parts and (filled := [number for number, line in run if line]):
            expected.append((filled[0], "\n".join(line for _, line in run).strip("\n")))
    mode = {"separator": divider} if divider else {"text_mode": "paragraph"}
    got = read_in_chunks(write(folder / "a.txt", newline.join(lines)), step, unit, **mode)
    assert list(zip(got.lines, got.texts, strict=True)) == expected


@pytest.mark.slow
@quick
@given(st.lists(TEXT, min_size=1), st.sampled_from([None, 2]), st.booleans(), STEP)
def test_json_items(folder, texts, indent, array, step):
    records = [{"other": [text, {"text": 1}], "text": text} for text in texts]
    data = json.dumps(records, indent=indent, ensure_ascii=False)
    if not array:
        data = "\n".join(json.dumps(record, indent=2) for record in records)
    got = read_in_chunks(write(folder / "a.json", data), step)
    assert (got.texts, got.lines) == (texts, list(range(1, len(texts) + 1)))


@pytest.mark.slow
@quick
@given(st.lists(TEXT), st.sampled_from(",;\t"), STEP)
def test_csv(folder, texts, delimiter, step):
    data = as_csv([("id", "text"), *enumerate(texts)], delimiter=delimiter)
    got = read_in_chunks(write(folder / "a.csv", data), step)
    assert (got.texts, got.bad) == (texts, {})


@pytest.mark.slow
@quick
@given(st.lists(TEXT | st.none(), max_size=30), st.integers(1, 5), st.integers(1, 600))
def test_parquet(folder, texts, rows, unit):
    got = read_all(write(folder / "a.parquet", parquet(texts, row_group_size=rows)), unit)
    kept = [(number, text) for number, text in enumerate(texts, 1) if text is not None]
    assert list(zip(got.lines, got.texts, strict=True)) == kept
    assert got.nulls == texts.count(None)


@pytest.mark.slow
@quick
@given(st.lists(TEXT, min_size=1), st.sampled_from(["gz", "zst", "bz2"]), st.integers(1, 99), STEP)
def test_compressed_members_that_end_anywhere(folder, texts, suffix, member, step):
    data = jsonl(texts)
    members = [COMPRESS[suffix](data[at : at + member]) for at in range(0, len(data), member)]
    with patch("prep.readers.compression._INPUT_BYTES", step):
        got = read_in_chunks(write(folder / "a.jsonl", b"".join(members)), step)
    assert got.texts == texts


@quick
@given(st.lists(LINE, min_size=2), st.sampled_from(["utf-16", "utf-32", "utf-8"]), STEP)
def test_wide_encodings_with_cr_line_ends(folder, lines, encoding, step):
    data = "".join(line + "\r" for line in lines).encode(encoding)
    assert read_in_chunks(write(folder / "a.txt", data), step, text_mode="line").texts == lines


@quick
@given(st.lists(LINE), st.lists(LINE), st.sampled_from(["line", "paragraph"]), UNIT)
def test_an_append_moves_no_border(folder, lines, more, mode, unit):
    def borders(text):
        (file,) = listed(write(folder / "a.txt", text))
        return readers.survey(file, SourceSettings(text_mode=mode), unit).borders

    before = borders("\n".join(lines))
    assert borders("\n".join(lines) + "\n".join(more))[: len(before) - 1] == before[:-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "stories.txt", "a.parquet"])
def test_a_large_file_gives_pieces_of_about_the_size_asked(tmp_path, name):
    texts = [f"Document number {number}." for number in range(5000)]
    data = {
        "a.jsonl": jsonl(texts),
        "a.txt": "\n".join(texts),
        "stories.txt": "\n<|endoftext|>\n".join(texts),
        "a.parquet": parquet(texts, row_group_size=20),
    }[name]
    got = read_all(write(tmp_path / name, data), len(data) // 10)
    assert got.texts == texts
    assert 6 <= got.pieces <= 11


@pytest.mark.parametrize(
    ("name", "data", "is_read_in_order"),
    [
        ("a.jsonl", jsonl(["one", "two", "three"] * 9), True),
        ("a.jsonl.gz", COMPRESS["gz"](jsonl(["one", "two"])), True),
        ("a.csv", as_csv([["text"], ["one"], ["two"]]), True),
        ("a.parquet", parquet(["one", "two", "three"] * 9, row_group_size=4), False),
    ],
    ids=["jsonl", "gzip", "csv", "parquet"],
)
def test_a_range_is_hashed_as_stored_and_only_once_if_it_is_read_in_order(
    tmp_path, name, data, is_read_in_order
):
    (file,) = listed(write(tmp_path / name, data))
    survey = readers.survey(file, SourceSettings(), 100)
    for start, end in pairwise(survey.borders):
        reader = RangeReader(file, io.BytesIO(data), survey.options, start, end, step=16)
        assert sum(map(len, readers.read(reader)))
        if is_read_in_order:
            reader.stream.close()
        assert reader.digest() == xxh3_128_hexdigest(data[start:end])
