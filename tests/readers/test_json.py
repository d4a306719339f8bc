import gzip
import json
import tracemalloc

import pytest

from prep.core.errors import DamagedFile, DataError
from prep.readers.json_items import ListFinder
from tests.support.reading import COMPRESS, jsonl, read_all, write


def between_good_lines(tmp_path, line, **settings):
    line = line.encode() if isinstance(line, str) else line
    data = jsonl(["before"]) + line + b"\n" + jsonl(["after"])
    return read_all(write(tmp_path / "a.jsonl", data), **settings)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"text": "cut', "not valid JSON"),
        ('{"text": "a"} {"text": "b"}', "not valid JSON"),
        ('{"text": 7}', 'field "text" is a number, not a string'),
        ('{"text": ["a"]}', 'field "text" is a list'),
        ('{"body": "a"}', 'no field "text" (found: body)'),
        ("[1]", "a list, not a JSON object"),
        (b'{"text": "caf\xe9"}', "not valid UTF-8"),
        (b"\0" * 50, "not valid JSON"),
    ],
)
def test_a_bad_line_costs_only_itself(tmp_path, line, reason):
    got = between_good_lines(tmp_path, line)
    assert (got.texts, got.lines, list(got.bad)) == (["before", "after"], [1, 3], [2])
    assert reason in got.bad[2]


@pytest.mark.parametrize(
    "line",
    [
        '{"n": NaN, "m": -Infinity, "text": "kept"}',
        '{"title": "\\ud83d", "text": "kept"}',
        b'{"title": "caf\xe9", "n": NaN, "text": "kept"}',
        '{"n": NaN, "big": ' + "9" * 5000 + ', "text": "kept"}',
        '\ufeff{"text": "kept"}',
        '{" TEXT ": "kept"}',
        '{"Text": "other", "text": "kept"}',
    ],
    ids=lambda line: ascii(line[:30]),
)
def test_only_the_field_in_use_matters(tmp_path, line):
    got = between_good_lines(tmp_path, line)
    assert (got.texts, got.bad, got.repaired) == (["before", "kept", "after"], {}, 0)


def test_surrogates_are_paired_or_replaced(tmp_path):
    got = between_good_lines(tmp_path, r'{"text": "\ud83d\ude00 \ude00 \ud83d"}')
    assert (got.texts[1], got.repaired) == ("😀 \ufffd \ufffd", 1)


def test_a_broken_first_line_does_not_hide_the_format(tmp_path):
    got = read_all(write(tmp_path / "a.jsonl", b'{"text": "cut\n' + jsonl(["one", "two"])))
    assert (got.texts, list(got.bad)) == (["one", "two"], [1])


@pytest.mark.parametrize("name", ["a.json", "a.txt", "part-00000", "A.JSONL", "a.csv"])
def test_json_lines_are_recognised_whatever_the_suffix(tmp_path, name):
    assert read_all(write(tmp_path / name, jsonl(["one", "two"]))).texts == ["one", "two"]


def test_format_overrules_the_content(tmp_path):
    path = write(tmp_path / "a.txt", jsonl(["one"]))
    assert "--format" in read_all(path).notices[0]
    assert read_all(path, format="text").texts == ['{"text": "one"}']


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"page": {"body": "found"}, "body": "other"}, "page.body"),
        ({"page.body": "found", "page": {"body": "other"}}, "page.body"),
        ({"Page": {" Body": "found"}}, "page.body"),
        ({'a "b"': "found", "value": "other"}, 'a "b"'),
    ],
)
def test_a_field_is_found_by_its_path(tmp_path, record, name):
    path = write(tmp_path / "a.jsonl", json.dumps(record) + '\n{"value": "other"}')
    got = read_all(path, text_field=name)
    assert (got.texts, list(got.bad)) == (["found"], [2])


def test_a_wrong_field_suggests_the_longest_text(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"id": "a", "page": {"body": "A long text."}, "n": 1}')
    with pytest.raises(DataError, match=r"found: id, page.body, n\). Try --text-field page.body"):
        read_all(path)


def test_two_spellings_are_ambiguous(tmp_path):
    with pytest.raises(DataError, match=r"Text, TEXT.*--text-field"):
        read_all(write(tmp_path / "a.jsonl", '{"Text": "a", "TEXT": "b"}'))


def test_pairs_stay_aligned_with_their_whole_records(tmp_path):
    records = [{"q": "1", "a": None}, {"q": "2", "a": "two"}, {"q": None}, {"q": "4", "a": "four"}]
    path = write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)))
    got = read_all(path, whole_records=True, text_field="q", target_field="a")
    assert (got.texts, got.targets, got.fields) == (["2", "4"], ["two", "four"], records[1::2])
    assert (got.nulls, list(got.bad)) == (1, [3])


def test_an_array_may_hold_bare_strings(tmp_path):
    got = read_all(write(tmp_path / "a.json", '["one", null, 3, "four"]'))
    assert (got.texts, got.nulls, list(got.bad)) == (["one", "four"], 1, [3])


def test_an_array_cut_anywhere_is_damaged(tmp_path):
    data = json.dumps([{"text": "one ]"}, {"text": 'two \\"'}])
    for end in range(1, len(data)):
        with pytest.raises(DamagedFile, match="truncated"):
            read_all(write(tmp_path / "a.json", data[:end]))


def test_stray_quotes_that_join_items_are_damage(tmp_path):
    data = '[{"text": "5" tall"}, {"text": "lost"}, {"text": "6" tall"}]'
    with pytest.raises(DamagedFile, match="item 1"):
        read_all(write(tmp_path / "a.json", data))


@pytest.mark.parametrize(("depth", "kept"), [(500, True), (501, False), (100_000, False)])
def test_nesting_is_limited_to_500_levels(tmp_path, depth, kept):
    deep = "[" * (depth - 1) + "]" * (depth - 1)
    got = between_good_lines(tmp_path, f'{{"text": "deep", "other": {deep}}}', whole_records=True)
    assert got.texts == ["before", *["deep"] * kept, "after"]
    assert kept or "500 levels" in got.bad[2]


def test_brackets_inside_text_are_not_nesting(tmp_path):
    text = "[{\n" * 2000
    assert between_good_lines(tmp_path, json.dumps({"text": text, "copy": text})).texts[1] == text


@pytest.mark.parametrize("size", [1001, 5_000_000])
def test_a_line_over_the_limit_costs_only_itself(tmp_path, size):
    line = json.dumps({"text": "x" * size})
    got = between_good_lines(tmp_path, line, max_record_mb=0.001)
    assert (got.texts, got.lines) == (["before", "after"], [1, 3])
    assert "--max-record-mb" in got.bad[2]


@pytest.mark.slow
def test_a_first_line_longer_than_any_buffer_is_read(tmp_path):
    text = "é" * 3_000_000
    path = write(tmp_path / "a.json.gz", gzip.compress(json.dumps({"Text": text}).encode(), 1))
    assert read_all(path).texts == [text]


def test_an_endless_compressed_line_is_refused_in_bounded_memory(tmp_path):
    compress = COMPRESS["zst"]
    path = write(tmp_path / "a.jsonl.zst", compress(b'{"text": "') + compress(b"a" * 10**7) * 5000)
    tracemalloc.start()
    try:
        with pytest.raises(DamagedFile, match="--max-record-mb"):
            read_all(path, max_record_mb=4)
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


def test_blank_lines_are_no_records_but_count_as_lines(tmp_path):
    got = between_good_lines(tmp_path, "\n \r\n" * 20_000 + "{broken")
    assert (got.texts, got.lines, list(got.bad)) == (["before", "after"], [1, 40_003], [40_002])


DECOYS = {"note": '"data": [', "list": [{"text": "no"}], "meta": {"data": [{"text": "no"}]}}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    ("key", "wrap"),
    [
        ("data", lambda items: DECOYS | {"data": items, "after": DECOYS}),
        ("é.rows", lambda items: {"rows": ["no"], "é": {"rows": items}}),
        ("a.b", lambda items: {"a": [{"b": [item], "c": ["no"]} for item in items]}),
    ],
)
def test_records_are_found_under_their_key_wherever_the_stream_is_cut(key, wrap, indent):
    items = [{"text": 'one ]"', "data": [1]}, {"text": "two"}]
    data = json.dumps(wrap(items), indent=indent).encode() * 2
    for size in 1, 2, 7, len(data):
        chunks = (data[start : start + size] for start in range(0, len(data), size))
        lists = b"".join(ListFinder(tuple(key.split(".")), "a.json").chunks(chunks))
        assert json.loads(lists.replace(b"][", b",")) == items * 2


def test_records_may_come_in_pages_beside_files_that_have_no_wrapper(tmp_path):
    pages = '{"data": [{"text": "one"}, 7]}\n{"data": []}\n{"data": [{"text": "two"}]}\n'
    got = read_all(write(tmp_path / "a.jsonl", pages), records="data")
    assert (got.texts, got.lines, list(got.bad)) == (["one", "two"], [1, 3], [2])
    for name, data in ("b.jsonl", jsonl(["one"])), ("c.json", '[{"text": "one"}]'):
        assert read_all(write(tmp_path / name, data), records="data").texts == ["one"]


def test_an_object_without_the_list_is_not_passed_over(tmp_path):
    path = write(tmp_path / "a.json", '{"data": [{"text": "one"}]}\n{"rows": [{"text": "two"}]}')
    with pytest.raises(DataError, match=r'no list "data" \(lists found: rows\)'):
        read_all(path, records="data")


@pytest.mark.parametrize("layout", ["```\n{0}\n```", '{0}\n"lost"\n{0}', "{0}\nlost"])
def test_text_between_wrappers_is_not_passed_over(tmp_path, layout):
    path = write(tmp_path / "a.json", layout.format('{"data": ["one"]}'))
    with pytest.raises(DamagedFile, match="text outside its JSON objects"):
        read_all(path, records="data")


def test_a_wrapper_cut_anywhere_is_damaged(tmp_path):
    data = json.dumps({"data": [{"text": "one ]"}, {"text": "two"}], "count": 2})
    for end in range(1, len(data)):
        with pytest.raises(DamagedFile, match="truncated"):
            read_all(write(tmp_path / "a.json", data[:end]), records="data")
