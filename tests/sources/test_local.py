import os
import pickle
import shutil
import time
from pydoc_data.topics import topics

import pytest

from prep.core.errors import DataError, UsageError
from prep.recipe.settings import SourceSettings
from prep.sources import is_unchanged, list_sources
from tests.support.reading import jsonl, listed, read_all, write

RECORDS = jsonl(["one", "two"])


def fill(folder, *names, data=RECORDS):
    for name in names:
        write(folder / name, data)


def paths(*entries, **settings):
    return [file.path for file in listed(*entries, **settings)]


def test_a_folder_gives_its_data_in_order_and_reports_the_rest(tmp_path, caplog):
    data = ["B.JSONL", "a/x.jsonl.gz", "part-00000"]
    others = ["README.md", "a/get.py", "logo.png", "manifest.json", "next.jsonl.part"]
    fill(tmp_path, *data, *others, ".hidden.jsonl", ".git/x.jsonl", "out/rejects.jsonl")
    assert paths(tmp_path, exclude=tmp_path / "out") == data
    assert [name for name in others if name not in caplog.text] == []
    assert "hidden" not in caplog.text


def test_a_source_tree_gives_its_documents(tmp_path, caplog):
    documents = ["Makefile", "README.md", "docs/a.md", "src/a.py", "src/b.py"]
    fill(tmp_path, *documents, data="Some text that is long enough.\n")
    write(tmp_path / "package.json", '{"name": "a"}')
    write(tmp_path / "program", b"\x7fELF\0\0")
    assert paths(tmp_path) == documents
    assert "package.json" in caplog.text
    assert "package.json" in paths(tmp_path, format="text")


def test_paths_do_not_depend_on_where_the_corpus_lies(tmp_path):
    fill(tmp_path / "here", "news/a.jsonl", "books/a.jsonl")
    shutil.copytree(tmp_path / "here", tmp_path / "far" / "away")
    for root in tmp_path / "here", tmp_path / "far" / "away":
        entries = root / "news", root / "books" / "*.jsonl", root / "news" / "a.jsonl"
        assert paths(*entries) == ["books/a.jsonl", "news/a.jsonl"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.jsonl", ["1.jsonl", "2.jsonl", "[1].jsonl"]),
        ("[12].jsonl", ["1.jsonl", "2.jsonl"]),
        ("[1].jsonl", ["[1].jsonl"]),
        ("**/3.jsonl", ["sub [x]/3.jsonl"]),
        ("* [x]/*.jsonl", ["sub [x]/3.jsonl"]),
        ("sub*", ["sub [x]/3.jsonl"]),
        ("*.md", ["README.md"]),
    ],
)
def test_patterns_work_under_a_folder_with_brackets(tmp_path, pattern, expected):
    root = tmp_path / "données [2024]"
    fill(root, "1.jsonl", "2.jsonl", "[1].jsonl", "sub [x]/3.jsonl", "README.md", ".4.jsonl")
    assert paths(root / pattern) == expected


@pytest.mark.parametrize(("entry", "message"), [("a.jsonl", "not exist"), ("*.csv", "no file")])
def test_each_entry_must_match(tmp_path, entry, message):
    fill(tmp_path, "b.jsonl")
    with pytest.raises(UsageError, match=message):
        listed(tmp_path / "b.jsonl", tmp_path / entry)


def test_links_are_followed_but_not_in_circles(tmp_path):
    fill(tmp_path, "elsewhere/a.jsonl", "corpus/b.jsonl")
    (tmp_path / "corpus" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "corpus" / "loop").symlink_to(tmp_path / "corpus")
    assert paths(tmp_path / "corpus") == ["b.jsonl", "linked/a.jsonl"]
    (tmp_path / "corpus" / "c.jsonl").symlink_to(tmp_path / "unmounted")
    with pytest.raises(DataError, match=r"c\.jsonl is a broken link"):
        listed(tmp_path / "corpus")


def test_a_pipe_is_refused_without_being_opened(tmp_path):
    os.mkfifo(tmp_path / "a.jsonl")
    with pytest.raises(UsageError, match="not a regular file"):
        listed(tmp_path / "a.jsonl")


def test_validation_files_are_left_out_of_training(tmp_path):
    fill(tmp_path, "a.jsonl", "val.jsonl")
    settings = SourceSettings(train=(str(tmp_path),), val=(str(tmp_path / "val.jsonl"),))
    splits = list_sources(settings, "/nowhere").splits
    assert {name: [file.path for file in files] for name, files in splits.items()} == {
        "train": ["a.jsonl"],
        "val": ["val.jsonl"],
    }


def test_a_saved_dataset_keeps_its_splits_apart(tmp_path):
    from datasets import Dataset, DatasetDict, load_from_disk

    names = "train", "validation", "test"
    saved = DatasetDict({name: Dataset.from_dict({"text": [name]}) for name in names})
    saved.save_to_disk(tmp_path)
    load_from_disk(tmp_path).map(lambda row: {"text": "a cached copy"})
    assert list(tmp_path.glob("train/cache-*.arrow"))

    splits = list_sources(SourceSettings(train=(str(tmp_path),)), "/nowhere").splits
    texts = {name: [read_all(file.url).texts for file in files] for name, files in splits.items()}
    assert texts == {"train": [["train"]], "val": [["validation"]]}


def test_an_edit_that_keeps_size_and_mtime_is_noticed(tmp_path):
    path = write(tmp_path / "a.txt", "one")
    (file,) = pickle.loads(pickle.dumps(listed(path)))
    assert is_unchanged(file)
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # Until the clock has ticked.
        os.utime(write(path, "two"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not is_unchanged(file)
    path.unlink()
    assert not is_unchanged(file)


@pytest.mark.parametrize(("age_s", "settled"), [(1, False), (3, True)])
def test_a_file_settles_two_seconds_after_it_changed(tmp_path, monkeypatch, age_s, settled):
    path = write(tmp_path / "a.txt", "one")
    monkeypatch.setattr(time, "time_ns", lambda: path.stat().st_ctime_ns + age_s * 10**9)
    assert listed(path)[0].settled == settled


def test_the_demo_corpus_is_real_text_that_stays_put(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (first,), (second,) = listed(builtin="python"), listed(builtin="python")
    assert first.signature == second.signature
    text = "".join(read_all(first.url).texts)
    assert topics["return"] in text
    assert "class ArgumentParser" in text
    assert 2e6 < len(text) < 2e7
