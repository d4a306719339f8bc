import random

import pytest

from prep.core.errors import DamagedFile, DataError, UsageError
from tests.support.paths import shared
from tests.support.reading import read_all, write

LINES = ["The kettle sang.", "Zoë counted 3 boats."]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_make_no_difference(tmp_path, encoding, newline):
    path = write(tmp_path / "a.txt", newline.join(LINES).encode(encoding))
    assert read_all(path).texts == LINES
    assert read_all(path, text_mode="file").texts == ["\n".join(LINES)]


def test_a_source_file_is_one_document_kept_as_it_is(tmp_path):
    code = '{"a": 1}\n\n    x = 1  \n'
    assert read_all(write(tmp_path / "a.py", code)).texts == [code]


def test_a_file_in_another_encoding_is_never_guessed_at(tmp_path):
    path = write(tmp_path / "a.txt", "\n".join(LINES * 50).encode("cp1252"))
    bad = read_all(path).bad
    assert list(bad) == list(range(2, 101, 2))
    assert bad[2] == "not valid UTF-8"
    assert read_all(path, encoding="Windows-1252").texts == LINES * 50


def test_a_byte_order_mark_outranks_the_setting(tmp_path):
    path = write(tmp_path / "a.txt", "\n".join(LINES).encode("utf-8-sig"))
    assert read_all(path, encoding="cp1252").texts == LINES


def test_a_byte_that_the_encoding_lacks_costs_one_line(tmp_path):
    got = read_all(write(tmp_path / "a.txt", b"caf\xe9\n\x81\nend"), encoding="cp1252")
    assert (got.texts, list(got.bad)) == (["café", "end"], [2])


def test_a_lone_surrogate_in_utf16_is_repaired(tmp_path):
    got = read_all(write(tmp_path / "a.txt", "a \ud83d b".encode("utf-16", "surrogatepass")))
    assert (got.texts, got.repaired) == (["a \ufffd b"], 1)


def test_utf16_that_stops_inside_a_character_is_damaged(tmp_path):
    with pytest.raises(DamagedFile, match="truncated"):
        read_all(write(tmp_path / "a.txt", "hello".encode("utf-16")[:-1]))


@pytest.mark.parametrize("settings", [{"encoding": "klingon"}, {"separator": "\\n\\n"}])
def test_an_impossible_setting_is_a_usage_error(tmp_path, settings):
    with pytest.raises(UsageError, match=f"--{next(iter(settings))}"):
        read_all(write(tmp_path / "a.txt", "one"), **settings)


def test_a_marker_far_from_the_start_asks_for_a_decision(tmp_path):
    path = write(tmp_path / "a.txt", "A line.\n" * 20_000 + "<|endoftext|>\nLast.\n")
    with pytest.raises(DataError, match="--separator"):
        read_all(path, unit_bytes=50_000)
    assert len(read_all(path, separator="<|endoftext|>").texts) == 2
    assert read_all(path, text_mode="line").texts[-2] == "<|endoftext|>"


def test_a_marker_inside_a_line_is_text(tmp_path):
    lines = ["<|endoftext|> ends a text.", "Two."]
    assert read_all(write(tmp_path / "a.txt", "\n".join(lines))).texts == lines


@pytest.mark.parametrize("middle", ["x" * 3_000_000, "xxxxxxx\n" * 400_000], ids=["line", "lines"])
def test_a_paragraph_over_the_limit_costs_only_itself(tmp_path, middle):
    path = write(tmp_path / "a.txt", f"one\n\n{middle}\n\ntwo")
    got = read_all(path, text_mode="paragraph", max_record_mb=0.001)
    assert (got.texts, list(got.bad)) == (["one", "two"], [3])
    assert got.lines[1] == 5 + middle.count("\n")


def test_a_file_over_the_limit_is_not_cut_short(tmp_path):
    got = read_all(write(tmp_path / "a.md", "a\r\n" * 10**6), max_record_mb=1.5)
    assert (got.texts, list(got.bad)) == ([], [1])


def test_binary_files_are_refused(tmp_path):
    with pytest.raises(DamagedFile, match="not text"):
        read_all(write(tmp_path / "a.txt", random.Random(0).randbytes(5000)))


def test_the_tinystories_sample_has_its_known_stories():
    path = shared("tinystories/train-head.txt")
    stories = [story.strip() for story in path.read_text(encoding="utf-8").split("<|endoftext|>")]
    got = read_all(path, unit_bytes=100_000)
    assert [text.strip() for text in got.texts] == stories
    assert len(stories) == 2317


def test_the_wikitext_sample_has_its_known_lines():
    texts = read_all(shared("wikitext2/wiki.valid.raw"), unit_bytes=100_000).texts
    assert sum(bool(text.strip()) for text in texts) == 2461
    assert not any("\r" in text for text in texts)
