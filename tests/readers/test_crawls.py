import gzip
import random
import sys
import zipfile
import zlib
from itertools import accumulate
from unittest.mock import Mock

import brotli
import pytest

import prep
from prep.core.errors import DamagedFile, DataError
from prep.tasks import executor
from tests.support.commands import build, run_prep
from tests.support.crawls import DATE, chunked, page, record, response, wet, wet_records
from tests.support.reading import COMPRESS, built_texts, read_all, write

TEXTS = ["The ferry left at six.\nMüller fed the geese.", "雨\r\n\r\nWARC/1.0\r\nA: b\r\n\r\n", "x"]
SENTENCE = "Паром ушёл в шесть, и гуси остались на пристани."
HTML = page(SENTENCE).encode()
BYTES = ["--tokenizer", "bytes", "--val-fraction", 0]


@pytest.mark.parametrize("name", ["a.warc.wet", "a.WET", "a.txt", "a"])
@pytest.mark.parametrize("codec", [None, *COMPRESS])
def test_a_wet_file_gives_each_page_without_its_headers(tmp_path, name, codec):
    data = b"".join(map(COMPRESS.get(codec, bytes), wet_records(TEXTS)))
    found = read_all(write(tmp_path / (f"{name}.{codec}" if codec else name), data))
    assert (found.texts, found.lines, found.fields) == (TEXTS, [2, 3, 4], [])


def test_records_have_a_url_and_a_date(tmp_path):
    data = wet(["one"]) + record("conversion", b"two", "<http://wget.example/é>")
    assert read_all(write(tmp_path / "a.wet", data), whole_records=True).fields == [
        {"text": "one", "url": "http://site0.example/", "date": DATE},
        {"text": "two", "url": "http://wget.example/é", "date": DATE},
    ]


@pytest.mark.slow
def test_records_may_straddle_chunks_anywhere(tmp_path):
    draw = random.Random(0)
    texts = [f"{n} " * draw.choice([1, 5, 50, 2000]) for n in range(3000)] + ["long " * 10**6, "z"]
    for name, data in ("a.wet", wet(texts)), ("a.wet.gz", gzip.compress(wet(texts), 1)):
        assert read_all(write(tmp_path / name, data)).texts == texts


def test_headers_are_read_in_any_case_and_with_bare_line_feeds(tmp_path):
    data = b"WARC/1.1\nwarc-type:conversion\nX: a\n b\nCONTENT-LENGTH:  2 \n\nhi\n\n\n"
    assert read_all(write(tmp_path / "a.wet", data * 2)).texts == ["hi", "hi"]


@pytest.mark.slow
@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_a_file_cut_inside_any_record_is_damaged(tmp_path, pack):
    records = wet_records(TEXTS[:2])
    data, borders = b"".join(records), set(accumulate(map(len, records)))
    for size in set(range(len(data))) - borders:
        with pytest.raises(DamagedFile, match=r"a\.wet is truncated"):
            read_all(write(tmp_path / "a.wet", pack(data[:size])))


def test_cut_or_corrupt_gzip_members_are_damage(tmp_path):
    filler = random.Random(0).randbytes(100_000).hex()  # The damage lies past what a survey reads.
    *members, last = map(gzip.compress, wet_records(["one", filler, "two"]))
    spoiled = [last[:size] for size in range(1, len(last), 7)]
    for tail in *spoiled, last[:-1], last[:-8] + bytes(8), last[:12] + last[20:], last + b"junk":
        with pytest.raises(DamagedFile, match="gzip"):
            read_all(write(tmp_path / "a.wet.gz", b"".join(members) + tail))
    padded = bytes(9).join([*members, last, b""])
    assert read_all(write(tmp_path / "a.wet.gz", padded)).texts == ["one", filler, "two"]


@pytest.mark.parametrize("length", [b"20", b"24", b"-22", b"", b"9" * 17, b"9" * 5000], ids=len)
def test_a_wrong_length_is_damage(tmp_path, length):
    data = wet(["The ferry left at six.", "x"]).replace(b"Length: 22", b"Length: " + length)
    with pytest.raises(DamagedFile, match="WARC record 2 "):
        read_all(write(tmp_path / "a.wet", data))


def test_a_length_that_takes_in_a_byte_of_the_records_end_loses_nothing(tmp_path):
    data = wet(["The ferry left at six."] * 2).replace(b"Length: 22", b"Length: 23")
    assert read_all(write(tmp_path / "a.wet", data)).texts == ["The ferry left at six."] * 2


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.arc.gz", gzip.compress(b"filedesc://a.arc 0.0.0.0 2009 text/plain 9\n"), "ARC format"),
        ("a.warc.zst", b"\x5d\x2a\x4d\x18\4\0\0\0\x37\xa4\x30\xec", "dictionary"),
        ("a.cdx.gz", gzip.compress(b"example,site)/ 2024 http://site.example/\n"), "index"),
        ("wat.paths.gz", gzip.compress(b"crawl-data/a.warc.wat.gz\n"), "index"),
    ],
    ids=["ARC", "dictionary", "CDX", "paths"],
)
def test_a_crawls_other_files_are_refused_by_name(tmp_path, name, data, message):
    with pytest.raises(DataError, match=message):
        read_all(write(tmp_path / name, data))


def test_a_folders_indexes_are_passed_over(tmp_path):
    (folder := tmp_path / "crawl").mkdir()
    write(folder / "a.warc.wet.gz", gzip.compress(wet(["one"])))
    for name in "wet.paths.gz", "a.cdx.gz", "cdx-00000.gz":
        write(folder / name, gzip.compress(b"crawl-data/a.warc.wet.gz\n"))
    build(folder, "--out", tmp_path / "out", *BYTES)
    assert built_texts(tmp_path / "out") == ["one"]


@pytest.mark.parametrize(("data", "slow"), [(response(b"<p>a"), True), (wet(["a"]), False)])
def test_pages_start_ray_sooner_than_text(tmp_path, monkeypatch, data, slow):
    monkeypatch.setattr(executor, "needs_ray", asked := Mock(return_value=False))
    build(write(tmp_path / "a.warc", data), "--out", tmp_path / "out", *BYTES)
    assert asked.call_args_list[0].args[-1] is slow


def test_a_length_that_is_one_too_small_loses_nothing(tmp_path):
    data = wet(["ferry", "geese"]).replace(b"Length: 5", b"Length: 4")
    assert read_all(write(tmp_path / "a.wet", data)).texts == ["ferry", "geese"]


def test_a_wacz_file_gives_its_pages_and_not_their_list(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.wacz", "w") as archive:
        archive.writestr("datapackage.json", '{"profile": "data-package"}')
        archive.writestr("pages/pages.jsonl", '{"text": "A title"}\n')
        archive.writestr("archive/data.warc.gz", gzip.compress(response(HTML)))
    build(tmp_path / "a.wacz", "--out", tmp_path / "out", *BYTES)
    assert built_texts(tmp_path / "out") == [SENTENCE]


def test_a_saved_error_page_is_no_crawl(tmp_path):
    with pytest.raises(DamagedFile, match="record 1 does not start"):
        read_all(write(tmp_path / "a.warc.wet.gz", "<Error><Code>SlowDown</Code></Error>"))


def test_a_long_or_misencoded_page_costs_only_itself(tmp_path):
    bodies = [b"a" * 1000, b"a" * 1001, b"caf\xe9", b"a" * 10**6, b"z"]
    data = b"".join(record("conversion", body) for body in bodies)
    found = read_all(write(tmp_path / "a.wet", data), max_record_mb=0.001)
    assert (found.texts, list(found.bad)) == (["a" * 1000, "z"], [2, 3, 4])
    assert "not UTF-8" in found.bad[3]
    assert "--max-record-mb" in found.bad[4]


@pytest.mark.parametrize("settings", [{"format": "text"}, {"separator": "WARC/1.0"}])
def test_a_crawl_can_still_be_read_as_text(tmp_path, settings):
    found = read_all(write(tmp_path / "a.wet", wet(["one"])), **settings)
    assert "WARC-Type: conversion" in found.texts[-1]


def test_a_crawl_has_no_targets(tmp_path):
    with pytest.raises(DataError, match="--target-field"):
        read_all(write(tmp_path / "a.wet", wet(TEXTS)), target_field="url")


RESPONSES = {
    "plain": response(HTML),
    "chunked": response(chunked(HTML), Transfer_Encoding="chunked"),
    "gzip in chunks": response(
        chunked(gzip.compress(HTML)), Transfer_Encoding="Chunked", Content_Encoding="gzip"
    ),
    "zlib": response(zlib.compress(HTML), Content_Encoding="deflate"),
    "bare deflate": response(zlib.compress(HTML, wbits=-15), Content_Encoding="deflate"),
    "brotli": response(brotli.compress(HTML), Content_Encoding="br"),
    "zstd": response(COMPRESS["zst"](HTML), Content_Encoding="zstd"),
    "stale headers": response(
        HTML, Transfer_Encoding="chunked", Content_Encoding="br", Content_Length=9
    ),
    "cut by the crawler": response(chunked(HTML)[:-20], Transfer_Encoding="chunked"),
    "charset in the header": response(
        page(SENTENCE, "<meta charset=utf-8>").encode("koi8-r"),
        Content_Type='Text/HTML; Charset="KOI8-R"',
    ),
    "charset in a tag": response(page(SENTENCE, "<meta charset=cp1251>").encode("cp1251")),
    "unknown charset": response(HTML, Content_Type="text/html; charset=none"),
    "byte order mark": response(
        page(SENTENCE).encode("utf-16"), Content_Type="text/html; charset=latin1"
    ),
    "early hints": record(
        "response",
        b"HTTP/1.1 103\r\nLink: a\r\n\r\nHTTP/2 200\r\ncontent-type: text/html\r\n\r\n" + HTML,
    ),
    "text": response(SENTENCE.encode(), Content_Type="text/plain"),
    "resource": record("resource", HTML, Content_Type="text/html"),
}


@pytest.mark.parametrize("name", RESPONSES)
def test_a_response_gives_the_text_of_its_page(tmp_path, name):
    assert read_all(write(tmp_path / "a.warc", RESPONSES[name])).texts == [SENTENCE]


@pytest.mark.parametrize("text", ["café", "Müller fed the geese.", "It’s fine"])
def test_utf8_that_is_not_declared_is_not_taken_for_another_charset(tmp_path, text):
    assert read_all(write(tmp_path / "a.warc", response(page(text).encode()))).texts == [text]


def test_a_page_nested_too_deep_to_extract_in_time_is_dropped(tmp_path):
    data = response(b"<div>" * 900 + b"a") + response(b"<div>a" * 5000)
    found = read_all(write(tmp_path / "a.warc", data))
    assert (found.texts, found.dropped) == (["a"], {2: "warc.too_deep"})


def test_a_page_that_expands_past_the_limit_is_a_bad_record(tmp_path):
    bomb = response(gzip.compress(b" " * 10**7), Content_Encoding="gzip")
    found = read_all(write(tmp_path / "a.warc", bomb + response(HTML)), max_record_mb=0.1)
    assert (found.texts, list(found.bad)) == ([SENTENCE], [1])


def test_every_page_is_kept_or_dropped_by_name(tmp_path):
    records = [
        record("warcinfo", b"software: none\r\n", None),
        record("request", b"GET / HTTP/1.1\r\n\r\n"),
        record("metadata", b"via: x\r\n"),
        record("resource", b"the log", "metadata://wget/log", Content_Type="text/plain"),
        record("response", b"site.example. IN A", "dns:site.example", Content_Type="text/dns"),
        response(HTML, "404 Not Found"),
        response(HTML, "301 Moved Permanently"),
        response(b"\x89PNG" * 10**5, Content_Type="image/png"),
        response(b"%PDF-1.4", warc={"WARC_Identified_Payload_Type": "application/pdf"}),
        response(b"\x1f\x8b\x08 not gzip at all", Content_Encoding="gzip"),
        record("response", b"no status line"),
        record("revisit", b""),
        response(HTML, warc={"WARC_Segment_Number": 1}),
        response(page("").encode()),
        response(HTML),
    ]
    source, out = write(tmp_path / "a.warc", b"".join(records)), tmp_path / "out"
    counts = build(source, "--out", out, "--max-record-mb", 0.01, *BYTES)["records"]
    assert (counts["read"], built_texts(out)) == (10, [SENTENCE])
    assert counts["dropped"] == {
        "warc.http_status": 2,
        "warc.not_text": 2,
        "warc.undecodable": 2,
        "warc.revisit": 1,
        "warc.segment": 1,
        "empty": 1,
    }
    assert str(prep.open_dataset(out)["train"].origin(0)) == "a.warc, record 15"
    assert "a.warc, record 15" in run_prep("show", out, "--doc", 0).stdout


def test_only_html_needs_the_extra_and_says_so_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "resiliparse", None)
    build(write(tmp_path / "a.wet", wet(TEXTS)), "--out", tmp_path / "wet", *BYTES)
    source = write(tmp_path / "a.warc", record("request", b"") + response(HTML))
    done = run_prep("build", source, "--out", tmp_path / "warc", "--dry-run", *BYTES)
    assert done.returncode == 2
    assert "a.warc needs the extra `html`" in done.stderr


@pytest.mark.slow
def test_a_fuzzed_crawl_is_read_or_refused(tmp_path):
    draw, whole = random.Random(0), wet(TEXTS) + b"".join(RESPONSES.values())
    refused = 0
    for _ in range(200):
        data = bytearray(whole)
        for _ in range(draw.randint(1, 4)):
            data[draw.randrange(len(data))] = draw.choice(b"\0\r\n :09\xff")
        try:
            found = read_all(write(tmp_path / "a.warc", data), whole_records=True)
            assert len(found.texts) >= len(TEXTS) + len(RESPONSES) - 4
        except DataError:
            refused += 1
    assert 0 < refused < 200
