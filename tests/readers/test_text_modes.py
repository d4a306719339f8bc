"""How .txt files are cut when no setting says, and how a few long ones get a validation split."""

import gzip
import random
import textwrap

import pytest

from tests.support.archives import zipped
from tests.support.commands import build, run_prep
from tests.support.paths import shared
from tests.support.reading import built_texts, jsonl, read_all, write

SENTENCE = "the ferry left at six while Zoë fed geese and rain fell on a long grey pier"
WORDS = SENTENCE.split()


def passages(count, seed=0):
    draw = random.Random(seed)

    def sentence():
        return " ".join(draw.choices(WORDS, k=draw.randint(4, 16))).capitalize() + "."

    return [" ".join(sentence() for _ in range(draw.randint(1, 9))) for _ in range(count)]


def book(seed=0, width=72, between="\n\n"):
    return between.join(textwrap.fill(each, width) for each in passages(60, seed)) + "\n"


def unwrapped(count, seed=0):
    return "\n".join(passages(count, seed)) + "\n"


@pytest.fixture
def options(tmp_path):
    return "--out", tmp_path / "out", "--tokenizer", "bytes"


def fill(folder, texts):
    for number, text in enumerate(texts):
        write(folder / f"{number:02}.txt", text)
    return folder


@pytest.mark.parametrize("between", ["\n\n", "\n"])
@pytest.mark.parametrize("width", [40, 72, 120])
def test_wrapped_text_is_one_document(tmp_path, width, between):
    text = book(width=width, between=between)
    assert read_all(write(tmp_path / "a.txt", text.replace("\n", "\r\n"))).texts == [text]


def test_verse_is_one_document():
    path = shared("tinyshakespeare.txt")
    assert read_all(path).texts == [path.read_text()]


@pytest.mark.parametrize("lines", [passages(50), WORDS, " ".join(passages(50)).split(". ")])
def test_a_lone_file_of_unwrapped_lines_has_a_document_on_each(tmp_path, lines):
    assert read_all(write(tmp_path / "a.txt", "\n".join(lines))).texts == lines


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "texts",
    [[book(n) for n in range(8)], [unwrapped(6, n) for n in range(60)]],
    ids=["books", "articles"],
)
def test_books_and_articles_are_a_document_a_file(tmp_path, options, texts, packed):
    source = fill(tmp_path / "in", texts)
    if packed:
        files = {path.name: path.read_bytes() for path in sorted(source.iterdir())}
        source = write(tmp_path / "a.zip", zipped(files))
    build(source, *options, "--val-fraction", 0)
    assert built_texts(tmp_path / "out") == texts


def test_a_few_large_files_have_a_document_on_each_line(tmp_path, options):
    source = fill(tmp_path / "in", [unwrapped(400, n) for n in range(3)])
    build(source, *options, "--val-fraction", 0)
    assert built_texts(tmp_path / "out") == [text for n in range(3) for text in passages(400, n)]


@pytest.mark.parametrize(
    "texts",
    [[unwrapped(6, n) for n in range(5)], ["each line is as long as the next, with no stop\n" * 9]],
    ids=["a few small files", "full lines"],
)
def test_text_that_could_be_either_needs_the_setting(tmp_path, options, texts):
    arguments = fill(tmp_path / "in", texts), *options, "--val-fraction", 0
    done = run_prep("build", *arguments)
    assert (done.returncode, "--text-mode file" in done.stderr) == (2, True)
    build(*arguments, "--text-mode", "file")
    assert built_texts(tmp_path / "out") == texts


def test_a_cached_file_is_cut_again_when_others_join_it(tmp_path, options, monkeypatch):
    monkeypatch.setattr("prep.sources.local._SETTLING_NS", 0)
    texts = [unwrapped(6, n) for n in range(20)]
    arguments = fill(tmp_path / "in", texts[:1]), *options, "--val-fraction", 0
    build(*arguments, "--set", "shard.source_mb=0.0005")
    for number, text in enumerate(texts[1:], 1):
        write(tmp_path / f"in/{number:02}.txt", text)
    build(*arguments, "--set", "shard.source_mb=0.0005")
    assert built_texts(tmp_path / "out") == texts


@pytest.mark.parametrize(("text", "built"), [(book(), 1), (unwrapped(9), 0)], ids=["book", "lines"])
def test_an_upgrade_rebuilds_only_an_archive_that_was_cut_wrongly(
    tmp_path, options, monkeypatch, text, built
):
    source = write(tmp_path / "a.zip", zipped({"a.txt": text.encode()}))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("prep.readers.text.is_wrapped", lambda _: False)
        build(source, *options, "--val-fraction", 0)
    for path in (tmp_path / "out/cache").glob("*.cache"):
        path.write_bytes(path.read_bytes().replace(b',"members_checked":true', b""))
    assert build(source, *options, "--val-fraction", 0)["units"]["built"] == built
    assert built_texts(tmp_path / "out") == ([text] if built else passages(9))


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.txt", str.encode),
        ("a.md.gz", lambda text: gzip.compress(text.encode())),
        ("a.jsonl", lambda text: jsonl([text, ""])),
    ],
)
@pytest.mark.parametrize("text", [book(), "雨" * 3001], ids=["book", "unbroken"])
def test_one_long_document_gives_its_end_to_validation(tmp_path, options, name, encode, text):
    source = write(tmp_path / name, encode(text))
    done = build(source, *options)
    (start,), (end,) = (built_texts(tmp_path / "out", split) for split in ("train", "val"))
    assert start + end == text
    assert 0.09 < len(end) / len(text) < 0.13
    assert done["records"]["read"] == 2 + (name == "a.jsonl")
    again = build(source, *options)
    assert (again["status"], again["units"]["built"]) == ("unchanged", 0)


def test_a_function_sees_only_its_part_of_a_long_document(tmp_path, options):
    code = write(tmp_path / "f.py", "def whole(text, record):\n    return record['text']\n")
    source = write(tmp_path / "a.txt", book())
    build(source, *options, "--set", f"clean.function={code}:whole")
    assert built_texts(tmp_path / "out")[0] + built_texts(tmp_path / "out", "val")[0] == book()


@pytest.mark.slow
def test_a_takedown_of_part_of_a_long_document_outlasts_the_cut(tmp_path, options):
    source, listed = fill(tmp_path / "in", [book(0) + "Jane Doe.\n", book(1)]), tmp_path / "gone"
    build(source, *options)
    write(listed, run_prep("search", tmp_path / "out", "Jane Doe").stdout)
    for more in (), ("--val-fraction", 0):
        build(source, *options, "--set", f"clean.exclude={listed}", *more)
        texts = built_texts(tmp_path / "out") + built_texts(tmp_path / "out", "val")
        assert "".join(texts) == book(1)


def test_a_separator_that_no_file_has_stops_the_build(tmp_path):
    first = "word " * 20_000  # Longer than a survey sees.
    write(tmp_path / "in/a.txt", f"{first}\n===\nsecond\n")
    write(tmp_path / "in/b.txt", "third\n")
    options = tmp_path / "in", "--out", tmp_path / "out", "--tokenizer=bytes", "--val-fraction=0"
    done = run_prep("build", *options, "--separator", "====")
    assert done.returncode == 2 and "--separator" in done.stderr
    build(*options, "--separator", "===")
    assert built_texts(tmp_path / "out") == [first, "second", "third"]
