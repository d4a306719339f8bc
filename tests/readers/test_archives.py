import gzip
import json
import random
import stat
import struct
import tarfile
import tracemalloc
import zipfile

import pytest

import prep
from prep import readers
from prep.core.documents import WHOLE_RECORD
from prep.core.errors import DamagedFile, DataError, UsageError
from prep.readers import archive, archive_members, compression
from prep.recipe.settings import SourceSettings
from tests.support.archives import PACK, tar, zipped
from tests.support.commands import build, run_prep
from tests.support.crawls import wet
from tests.support.hub import StandInHub, parquet
from tests.support.reading import built_texts, jsonl, listed, write

BYTES = ["--tokenizer", "bytes", "--val-fraction", 0]
RECORDS = {
    "README.md": b"About the data.",
    "data/.hidden.jsonl": jsonl(["hidden"]),
    "data/a.jsonl": jsonl(["one", "two"]),
    "data/b.jsonl.gz": gzip.compress(jsonl(["three"])),
    "data/c.csv": "id;text\r\n1;f\u00fcnf\r\n".encode("utf-16"),
    "data/d.parquet": parquet(["six", "seven"], 1),
    "data/e.json": b'["eight", "nine"]',
    "data/empty.jsonl": b"",
    "data/f.warc.wet": wet(["ten"]),
    "data/g": jsonl(["eleven"]),
    "logo.png": b"\x89PNG\0",
}
CODE = {
    "src/.git/config": b"[core]",
    "src/Makefile": b"all:\n",
    "src/README.md": b"\xef\xbb\xbf# Geese\r\n",
    "src/__init__.py": b"",
    "src/a.out": b"\x7fELF\0\0",
    f"src/{'deep/' * 30}caf\u00e9.py": "print('\u00e9')\n".encode("utf-16"),
    "src/notes.txt": b"first\nsecond\n",
    "src/old.c": b"int a;\rint b;\r",
    "src/package.json": b'{"name": "x"}',
    "src/z.py": b"pass\n",
}
TWO = {"a.md": b"The ferry left at six. " * 5, "b.md": b"Rain fell on the pier."}


def read(path, fields=(), **settings):
    """Each document's member, line and text."""
    (file,) = listed(path)
    survey, found = readers.survey(file, SourceSettings(**settings), 100), []
    with readers.open_range(file, survey.options, *survey.borders) as reader:
        for batch in readers.read(reader, fields):
            values = batch.fields[fields[0]] if fields else map(bytes.decode, batch.texts)
            for (member, line), value in zip(batch.origins.tolist(), values, strict=True):
                found.append((reader.members[member][0], line + 1, value))
    return found


def texts(path, **settings):
    return [text for _, _, text in read(path, **settings)]


def origins(out):
    split = prep.open_dataset(out)["train"]
    return [str(split.origin(number)) for number in range(len(split))]


@pytest.mark.slow
@pytest.mark.parametrize("name", PACK)
@pytest.mark.parametrize("files", [RECORDS, CODE], ids=["records", "code"])
def test_an_archive_gives_what_its_folder_would(tmp_path, name, files):
    for path, data in files.items():
        write(tmp_path / "folder" / path, data)
    expected = build(tmp_path / "folder", "--out", tmp_path / "unpacked", *BYTES)
    done = build(write(tmp_path / name, PACK[name](files)), "--out", tmp_path / "out", *BYTES)
    assert done["records"] == expected["records"]
    assert done["records"]["kept"] == (10 if files is RECORDS else 6)
    assert built_texts(tmp_path / "out") == built_texts(tmp_path / "unpacked")
    assert origins(tmp_path / "out") == [f"{name}/{o}" for o in origins(tmp_path / "unpacked")]


@pytest.mark.parametrize("name", ["a.tar", "a.tgz", "a.zip"])
def test_members_come_as_stored_and_the_archive_needs_no_suffix(tmp_path, name):
    path = write(tmp_path / "download", PACK[name]({"b.md": b"first", "a.md": b"second"}))
    assert read(path, [WHOLE_RECORD]) == [
        ("b.md", 1, {"path": "download/b.md", "text": "first"}),
        ("a.md", 1, {"path": "download/a.md", "text": "second"}),
    ]


def test_the_reading_settings_apply_to_the_members(tmp_path):
    files = {"a.csv": "q|a\ncaf\u00e9|x\n".encode("cp1252"), "b.csv": b"q|a\n\xfc|y\n"}
    path = write(tmp_path / "a.zip", zipped(files))
    assert texts(path, text_field="q", encoding="cp1252") == ["caf\u00e9", "\u00fc"]
    assert texts(path, format="text", text_mode="line", encoding="cp1252")[0] == "q|a"
    with pytest.raises(DataError, match=r"a\.zip/a\.csv"):
        texts(path, text_field="body")


def test_origins_stay_right_when_archives_share_a_unit_with_other_files(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    paths = [
        write(
            source / "a.tar", tar({"x.jsonl": jsonl(["a", ""]), "y.jsonl": b'{"text": "b"}\n{\n'})
        ),
        write(source / "b.jsonl", jsonl(["c"])),
        write(source / "c.zip", zipped({})),
        write(source / "d.zip", zipped({"x.md": b"d", "y.md": b"caf\xe9", "z.md": b"e"})),
    ]
    done = build(*paths, "--out", out, "--max-bad", 2, "--set", "clean.min_chars=1", *BYTES)
    assert done["units"]["built"] == 1
    assert origins(out) == [
        f"{name}, line 1"
        for name in ("a.tar/x.jsonl", "a.tar/y.jsonl", "b.jsonl", "d.zip/x.md", "d.zip/z.md")
    ]
    rejects = map(json.loads, (out / "rejects.jsonl").read_text().splitlines())
    assert [(bad["file"].split("/in/")[1], bad["line"]) for bad in rejects] == [
        ("a.tar/y.jsonl", 2),
        ("d.zip/y.md", 1),
    ]
    assert "d.zip/z.md, line 1" in run_prep("show", out, "--doc", 4).stdout


def test_a_dropped_member_is_read_back(tmp_path):
    source, out = write(tmp_path / "a.tgz", tar(TWO, codec="gz")), tmp_path / "out"
    build(source, "--out", out, "--set", "clean.min_chars=50", *BYTES)
    listing = run_prep("dropped", out).stdout
    assert "a.tgz/b.md" in listing
    assert "Rain fell on the pier." in listing


def test_a_limit_stops_between_members(tmp_path):
    source = write(tmp_path / "a.tar", tar({f"{n}.md": b"%d" % n for n in range(9)}))
    build(source, "--out", tmp_path / "out", "--limit", 3, *BYTES)
    assert built_texts(tmp_path / "out") == ["0", "1", "2"]


def test_an_archive_is_read_alone_but_refused_beside_other_data(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    write(source / "a.tar.gz", tar({"a.md": b"packed"}, codec="gz"))
    write(source / "README.md", "About the data.")
    build(source, "--out", out, *BYTES)
    assert built_texts(out) == ["packed"]
    write(source / "b.jsonl", jsonl(["loose"]))
    done = run_prep("build", source, "--out", out, *BYTES)
    assert "record files (b.jsonl) and archives (a.tar.gz)" in done.stderr
    build(source, "--out", out, "--set", "source.exclude=*.TAR.gz", *BYTES)
    assert built_texts(out) == ["loose"]


@pytest.mark.parametrize("inner", ["old/b.zip", "old/b.txt"])
def test_an_inner_archive_is_refused_by_name_until_it_is_excluded(tmp_path, monkeypatch, inner):
    monkeypatch.setattr("prep.sources.local._SETTLING_NS", 0)  # So that surveys are cached.
    source = write(tmp_path / "a.tar", tar({"a.txt": b"kept", inner: zipped(TWO)}))
    arguments = [source, "--out", tmp_path / "out", *BYTES]
    done = run_prep("build", *arguments)
    assert done.returncode == 1
    assert f"a.tar/{inner} is an archive inside an archive" in done.stderr
    done = run_prep("build", *arguments, "--set", "source.exclude=a.tar/old")
    assert "matches no file" not in done.stderr
    assert built_texts(tmp_path / "out") == ["kept"]
    assert build(*arguments, "--set", "source.exclude=a.tar/old")["units"]["built"] == 0


def test_copies_that_datasets_cached_are_passed_over(tmp_path):
    files = {"d/a.jsonl": jsonl(["a"]), "d/cache-0123456789abcdef.arrow": b"never opened"}
    assert texts(write(tmp_path / "a.zip", zipped(files))) == ["a"]


def test_held_out_members_are_not_trained_on(tmp_path):
    files = {f"wiki/wiki.{split}.raw": split.encode() for split in ("test", "train", "valid")}
    assert texts(write(tmp_path / "a.zip", zipped(files))) == ["train"]
    files = {"pages.jsonl": jsonl(["a"]), "test.jsonl": jsonl(["b"])}
    with pytest.raises(UsageError, match=r"source\.exclude"):
        texts(write(tmp_path / "b.zip", zipped(files)))
    assert texts(tmp_path / "b.zip", exclude=("test.jsonl",)) == ["a"]


def test_a_second_archive_of_nothing_but_test_data_is_refused(tmp_path):
    write(tmp_path / "in/1.zip", zipped({"train/a.md": b"learned"}))
    second = write(tmp_path / "in/2.zip", zipped({"test/a.md": b"held out"}))
    options = "--out", tmp_path / "out", "--tokenizer", "bytes"
    for _ in "read", "cached":
        done = run_prep("build", tmp_path / "in", *options)
        assert (done.returncode, "2.zip is named as held-out" in done.stderr) == (2, True)
    build(tmp_path / "in", "--val", second, *options)
    assert [built_texts(tmp_path / "out", s) for s in ("train", "val")] == [
        ["learned"],
        ["held out"],
    ]
    build(second, *options)


@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
def test_members_whose_names_differ_only_outside_the_archive_are_all_read(tmp_path, name):
    files = {"../x.md": b"0", "x.md": b"1", "/x.md": b"2", "2/x.md": b"3"}
    assert texts(write(tmp_path / name, PACK[name](files))) == list("0123")


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_names_are_those_that_unpacking_would_give(tmp_path, format):
    long = "folder/" * 20 + "a.md"
    names = ["./a.md", "/etc//b.md", "../../c.md", "caf\udce9.md", "a\x1b[2J\n.md", long, "a.md"]
    source = tar([(name, b"%d" % n) for n, name in enumerate(names)], format)
    assert [(name, text) for name, _, text in read(write(tmp_path / "a.tar", source))] == [
        *(("etc/b.md", "1"), ("c.md", "2"), ("caf\\xe9.md", "3")),
        *(("a\x1b[2J\n.md", "4"), (long, "5"), ("a.md", "6")),
    ]
    build(tmp_path / "a.tar", "--out", tmp_path / "out", *BYTES)
    title = run_prep("show", tmp_path / "out", "--doc", 3).stdout.splitlines()[0]
    assert r"a.tar/a\x1b[2J\n.md, line 1" in title


def test_zip_names_from_windows_and_macos(tmp_path):
    data = zipped({"d\\a.md": b"a", "cafXX.md": b"b", "__MACOSX/d/._a.md": b"\0", "d/": b""})
    found = read(write(tmp_path / "a.zip", data.replace(b"XX", "\u00e9".encode())))
    assert [name for name, _, _ in found] == ["d/a.md", "caf\u00e9.md"]


def test_links_are_passed_over_by_name(tmp_path, caplog):
    outside, entries = write(tmp_path / "outside.md", "outside"), [("a.md", b"kept")]
    for kind in tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE, tarfile.DIRTYPE:
        entries.append(entry := tarfile.TarInfo(f"{kind.decode()}.md"))
        entry.type, entry.linkname = kind, str(outside)
    link = zipfile.ZipInfo("link.md")
    link.external_attr = stat.S_IFLNK << 16
    assert texts(write(tmp_path / "a.tar", tar(entries))) == ["kept"]
    assert texts(write(tmp_path / "a.zip", zipped({link: b"a.md", "a.md": b"kept"}))) == ["kept"]
    assert all(name in caplog.text for name in ("a.tar/1.md", "a.tar/2.md", "a.zip/link.md"))


def patched_zip(offset, value):
    """With a field of the first entry of its directory changed."""
    data = bytearray(zipped(TWO))
    at = data.index(b"PK\x01\x02") + offset
    data[at : at + len(value)] = value
    return bytes(data)


def sparse_tar():
    entry = tarfile.TarInfo("a.md")
    entry.pax_headers = {"GNU.sparse.major": "1"}
    return tar([entry], tarfile.PAX_FORMAT)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.zip", patched_zip(8, b"\1"), r"a\.zip/a\.md is encrypted"),
        ("a.zip", patched_zip(10, b"\x09"), r"a\.zip/a\.md is compressed by zip's method 9"),
        ("a.csv", zipped({"[Content_Types].xml": b"<Types/>"}), "workbook"),
        ("a.zip", b"7z\xbc\xaf\x27\x1c", "7z"),
        ("a.zip.gz", gzip.compress(zipped(TWO)), "Decompress it first"),
        ("a.tar", sparse_tar(), "sparse"),
        ("a.tar", tar({"t/_delta_log/0.json": b"{}"}), "Delta table"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_and_is_not_damage(tmp_path, name, data, message):
    with pytest.raises(DataError, match=message) as refusal:
        texts(write(tmp_path / name, data))
    assert not isinstance(refusal.value, DamagedFile)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.tar", "pax.tar", "a.tgz", "a.tar.zst", "a.zip", "stored.ZIP"])
def test_an_archive_cut_anywhere_is_damaged(tmp_path, name):
    files = TWO | {"\u00e9.md": b"x", "inner.jar": zipped({"a.md": b"inner"})}
    data = PACK[name](files)
    if name.endswith(".tar"):  # Without the padding after the end mark.
        data = data[: -(-len(data.rstrip(b"\0")) // 512) * 512 + 1024]
    assert len(texts(write(tmp_path / name, data))) == 3
    for size in range(0, len(data), 32 if name.endswith(".tar") else 1):
        with pytest.raises(DamagedFile):
            texts(write(tmp_path / name, data[:size]))
    with pytest.raises(DamagedFile):  # The tar was cut before it was compressed.
        texts(write(tmp_path / "b.tgz", gzip.compress(tar(TWO)[:1024])))


@pytest.mark.parametrize(
    "data",
    [
        tar(TWO).replace(b"b.md", b"c.md"),
        tar(TWO) * 2,
        tar(TWO, codec="gz")[:-8] + bytes(8),
        zipped(TWO, zipfile.ZIP_STORED).replace(b"Rain", b"Pain"),
        patched_zip(24, bytes(4)),
        patched_zip(24, struct.pack("<I", 5)),
        patched_zip(20, struct.pack("<I", 90)),
        patched_zip(28, b"\x36"),
        patched_zip(32, b"\x32"),
    ],
    ids=["header", "joined", "gzip sum", "crc", "size 0", "size 5", "overlap", "name", "comment"],
)
def test_a_corrupt_archive_is_damaged(tmp_path, data):
    with pytest.raises(DamagedFile):
        texts(write(tmp_path / "download", data))


def test_a_damaged_archive_is_skipped_whole_on_request(tmp_path):
    write(tmp_path / "in/a.tar", tar({"a.jsonl": jsonl(["lost"]), "b.jsonl.gz": b"\x1f\x8b" * 9}))
    write(tmp_path / "in/b.zip", zipped({"a.md": b"kept"}))
    done = run_prep("build", tmp_path / "in", "--out", tmp_path / "out", "--skip-damaged", *BYTES)
    assert "a.tar/b.jsonl.gz" in done.stderr
    assert built_texts(tmp_path / "out") == ["kept"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.tar", "pax.tar", "a.tgz", "a.zip", "lzma.zip", "bzip2.zip"])
def test_a_fuzzed_archive_is_read_whole_or_refused(tmp_path, name):
    files = {"a.md": b"one", "\u00e9" * 60 + ".md": b"two", "c.md": b"three"}
    draw, whole, refused = random.Random(0), PACK[name](files), 0
    # No checksum covers a name in a zip or a long one in a tar, nor a plain tar's content.
    unchecked = [*map(str.encode, files), *(files.values() if name.endswith(".tar") else ())]
    for _ in range(150):
        data = bytearray(whole)
        data[draw.randrange(len(whole.rstrip(b"\0")))] = draw.choice(b"\0\1 7\x80\xff")
        if any(data.count(part) < whole.count(part) for part in unchecked):
            continue
        try:
            assert texts(write(tmp_path / name, data)) == ["one", "two", "three"]
        except DataError:
            refused += 1
    assert refused


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.tgz", "a.zip", "bzip2.zip"])
def test_a_bomb_meets_the_record_limit_in_bounded_memory(tmp_path, name):
    source = write(tmp_path / name, PACK[name]({"a.md": b"a" * 150_000_000, "b.md": b"kept"}))
    tracemalloc.start()
    try:
        assert texts(source, max_record_mb=1) == ["kept"]
        assert tracemalloc.get_traced_memory()[1] < 60_000_000
    finally:
        tracemalloc.stop()


def test_too_many_members_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_MOST_MEMBERS", 1)
    with pytest.raises(DataError, match="several archives"):
        texts(write(tmp_path / "a.tar", tar(TWO)))


def test_a_zip_of_too_many_members_is_refused_before_its_directory_is_read(tmp_path):
    end = struct.pack("<4sQ2H2L4Q", b"PK\6\6", 44, 45, 45, 0, 0, 1_100_000, 1_100_000, 0, 0)
    end += struct.pack("<4sLQL", b"PK\6\7", 0, 4, 1) + b"PK\5\6" + bytes(18)
    with pytest.raises(DataError, match="several archives"):
        texts(write(tmp_path / "a.zip", b"PK\3\4" + end))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.tgz", "a.zip"])
def test_large_parquet_members_cost_a_few_passes_however_many(tmp_path, monkeypatch, name):
    draw, expanded, decompress = random.Random(0), [], compression.decompress

    def in_small_chunks(read, codec, size, shown):
        for chunk in decompress(read, codec, 4096, shown):
            expanded.append(len(chunk))
            yield chunk

    monkeypatch.setattr(compression, "decompress", in_small_chunks)
    monkeypatch.setattr(archive_members, "_WINDOW_BYTES", 100_000)
    pages = [[draw.randbytes(2000).hex() for _ in range(80)] for _ in range(12)]
    files = {f"{n}.parquet": parquet(rows, 10) for n, rows in enumerate(pages)}
    assert texts(write(tmp_path / name, PACK[name](files))) == [p for rows in pages for p in rows]
    assert sum(expanded) < 3.5 * sum(map(len, files.values()))


def test_replayed_reads_match_the_bytes(monkeypatch):
    monkeypatch.setattr(archive_members, "_WINDOW_BYTES", 50)
    draw = random.Random(0)
    data = draw.randbytes(2000)
    read_at = archive_members._Replayed(lambda: (data[at : at + 17] for at in range(0, 2000, 17)))
    for _ in range(2000):
        offset, size = draw.randrange(2100), draw.choice([0, 1, 17, 300])
        assert read_at(offset, size) == data[offset : offset + size]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["a.tar", "a.tgz", "a.zip"])
def test_a_remote_archive_is_read_like_a_local_one(tmp_path, name, ranges):
    data = PACK[name](RECORDS)
    with StandInHub() as server:
        assert read(server.put(name, data, ranges=ranges)) == read(write(tmp_path / name, data))
