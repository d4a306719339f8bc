"""Arrow's parser may take a block only where it gives what the line-by-line reading gives."""

import json
import random
from unittest import mock

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.readers import ReadOptions, json_blocks
from tests.support.reading import jsonl, read_all, write

strict = pytest.mark.skipif(
    int(pyarrow.__version__.split(".")[0]) < 27, reason="older parsers may be left unused"
)
FILLER = ["word " * 200] * 300  # Enough to be worth Arrow.
ODD_LINES = [
    b'{"text": "a"}{"text": "b"}',
    b'{"text": "a"} {"text": "b"}\n{"text":\n"c"}',
    b'{"text": "a"}{"text": "b"}\n{"text": "c", "x": {}\n}',
    b'{"text": "a"}{"text": "b"}\n{"text": "c}\n{"}',
    b'{"text": "a"}{"text": "b"}\n',
    b'{"text": "a"},{"text": "b"}',
    b'{"text": "a"}}',
    b'{"text": "a",}',
    b'{"text": "a", "text": "b"}',
    b'{"text": "a", "te\\u0078t": "b"}',
    b'{"te\\u0078t": "b"}',
    b'{"text": null, "text": "b"}',
    b'{"text": "a", "text": null}',
    b'{"text": null}',
    b'{"text": 7}',
    b'{"text": "2020-01-01"}',
    b'{"Text": "a"}',
    b'{"x": {"text": "inner"}}',
    b"{}",
    b'"bare"',
    b'{"text": "caf\xe9"}',
    b'{"text": "\xed\xa0\x80"}',
    b'{"text": "\xc0\x80"}',
    b'{"text": "\\ud83d \\ud83d\\ude00 \\u0000"}',
    b'{"text": "raw\ttab"}',
    b'{"text": "\\x41"}',
]
ODD_VALUES = [
    *b"NaN Inf -Infinity 01 1. .5 +1 1e999 - tru truee nul nulll 1x [1,] [1} {1:2} {a:1}".split(),
    *(b'"\\q"', b'"\\u12"', b'"\xff"', b'{"\\q": 1}', b'{"k": nul}', b"[1 2]", b"9" * 5000),
    *(b"[" * depth + b"]" * depth for depth in (30, 499, 500, 2000)),
]


def line_by_line(path, **settings):
    with mock.patch.object(json_blocks, "columns", return_value=None):
        return read_all(path, **settings)


@pytest.mark.slow
@strict
@given(
    records=st.lists(st.tuples(st.text(), st.text()), min_size=1, max_size=5),
    escaped=st.booleans(),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_a_sound_block_is_taken_whole(records, escaped, newline):
    values = [{"n": [1.5, None], "q": q, "in": {"q": 1, "a": a}} for q, a in records]
    block = "".join(json.dumps(value, ensure_ascii=escaped) + newline for value in values)
    options = ReadOptions("jsonl", 10**6, fields=(("q",), ("in", "a")))
    expected = [[text.encode() for text in column] for column in zip(*records, strict=True)]
    assert list(map(list, json_blocks.columns(block.encode(), options))) == expected


@strict
@pytest.mark.parametrize("words", [20, 200])
def test_a_large_file_needs_no_parse_for_each_line(tmp_path, words):
    texts = [f"{number} " + "word " * words for number in range(3000)]
    with mock.patch("prep.readers.json_values.decode", side_effect=AssertionError):
        got = read_all(write(tmp_path / "a.jsonl", jsonl(texts)))
    assert (got.texts, got.lines) == (texts, list(range(1, 3001)))


@pytest.mark.parametrize("line", ODD_LINES, ids=lambda line: ascii(line[:40]))
@pytest.mark.parametrize("filler", [FILLER, ["word " * 20] * 2500], ids=["long", "short"])
def test_an_odd_line_is_read_alike_in_a_large_file(tmp_path, line, filler):
    path = write(tmp_path / "a.jsonl", jsonl(filler) + line + b"\n" + jsonl(["after"]))
    assert read_all(path) == line_by_line(path)


@pytest.mark.slow
@pytest.mark.parametrize("usual", [b"1", b"true", b'"s"', b"[1]", b'{"k": 1}'])
def test_an_odd_value_in_an_unused_field_is_read_alike(tmp_path, usual):
    record = b'{"x": %b, "text": "%b"}\n'
    filler = record % (usual, b"word " * 60_000)
    for value in ODD_VALUES:
        odd = record % (value, b"a")
        for data in (filler + odd, odd + filler):
            path = write(tmp_path / "a.jsonl", data)
            assert read_all(path) == line_by_line(path), value[:40]


def test_the_limit_on_a_record_holds_in_a_large_file(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl([*FILLER, "x" * 200_000]))
    assert list(read_all(path, max_record_mb=0.1).bad) == [301]


@pytest.mark.slow
def test_a_damaged_line_is_refused_or_read_as_the_standard_library_reads_it():
    chance, options = random.Random(0), ReadOptions("jsonl", 10**6, fields=(("text",),))
    sound = r'{"a": [1, -2.5e3, null], "text": "é\u00e9\ud83d\ude00\"", "c": {"d": true}}'
    for _ in range(3000):
        line = bytearray(sound.encode())
        for _ in range(chance.randint(1, 2)):
            place = chance.randrange(len(line))
            new = chance.choices(b'{}[]",:\\u0d8e.- \t\r\n\0\xc3\xff', k=chance.randint(0, 1))
            line[place : place + chance.randint(0, 2)] = new
        block = sound.encode() + b"\n" + line + b"\n"
        if found := json_blocks.columns(block, options):
            lines = block.decode().split("\n")[:-1]
            assert list(map(list, found)) == [[json.loads(each)["text"].encode() for each in lines]]
