"""Folders as other tools leave them: downloaded datasets, Spark's output and Delta tables."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep.core.errors import DataError, UsageError
from prep.recipe.settings import SourceSettings
from prep.sources import list_sources
from prep.sources.split_names import splits_of
from tests.support.commands import build, run_prep
from tests.support.hub import parquet
from tests.support.reading import built_texts, jsonl, listed, write

BYTES = "--tokenizer", "bytes"


def fill(folder, *names):
    """Each file holds its own name, as its one document."""
    for name in names:
        encode = {"parquet": parquet, "jsonl": jsonl}.get(name.rpartition(".")[2], "".join)
        write(folder / name, encode([name]))
    return folder


def splits(*entries, **settings):
    listing = list_sources(SourceSettings(train=tuple(map(str, entries)), **settings), "/nowhere")
    return {split: [file.path for file in files] for split, files in listing.splits.items()}


def paths(*entries, **settings):
    return [file.path for file in listed(*entries, **settings)]


@pytest.mark.slow
def test_split_names_are_those_that_datasets_finds(tmp_path):
    from datasets.data_files import DataFilesDict, get_data_patterns

    chance = random.Random(0)
    words = ["train", "training", "test", "eval", "dev", "val", "valid", "validation"]
    words += ["notes", "latest", "trains", "data", "x"]

    def name():
        return chance.choice("-._ 7x").join(chance.choices(words, k=chance.randint(1, 2)))

    for number in range(60):
        names = {f"{name()}/" * (chance.random() < 0.2) + f"{name()}.jsonl" for _ in range(4)}
        if number % 6 == 0:
            names |= {f"data/{chance.choice(words)}-00000-of-00001.jsonl" for _ in range(2)}
        root = str(fill(tmp_path / str(number), *names))
        theirs = DataFilesDict.from_patterns(get_data_patterns(root), root)
        theirs = {str(s): sorted({f.removeprefix(f"{root}/") for f in theirs[s]}) for s in theirs}
        assert (splits_of(sorted(names)) or {"train": sorted(names)}) == theirs


@pytest.mark.parametrize(
    ("train", "val", "test"),
    [
        [f"data/{split}-00000-of-00001.parquet" for split in ("train", "validation", "test")],
        ["train/a.jsonl", "dev/a.jsonl", "test/a.jsonl"],
        ["train/00.jsonl", "val.jsonl", "test.jsonl"],
        ["train.jsonl", "dev/a.jsonl", "test/a.jsonl"],
        ["wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"],
        ["Train.jsonl", "VAL.jsonl", "Test.jsonl"],
        ["reviewsTrain_raw.jsonl", "devset.jsonl", "TestData.jsonl"],
        ["Train/a.md", "val/a.md", "Test/b.md"],
        [f"split={split}/a.jsonl" for split in ("train", "val", "test")],
        [f"a ({split}).jsonl" for split in ("train", "val", "test")],
        [f"training_data/{split}.jsonl" for split in ("train", "val", "test")],
        [f"train_test_split/{split}.jsonl" for split in ("train", "val", "test")],
        ["train.jsonl", "dev.jsonl", "holdout.jsonl"],
        ["train.jsonl", "dev.jsonl", "testA.jsonl"],
    ],
)
def test_a_downloaded_dataset_keeps_its_splits_apart_and_says_so(tmp_path, train, val, test):
    folder = fill(tmp_path / "clone [1]", train, val, test, "README.md", "vocab.txt")
    if train.endswith(".md"):  # Among documents, these two would be listed as left out.
        for name in "README.md", "vocab.txt":
            (folder / name).unlink()
    done = run_prep("build", folder, "--out", tmp_path / "out", *BYTES)
    assert f"Left out: {test}." in done.stderr
    assert [built_texts(tmp_path / "out", split) for split in ("train", "val")] == [[train], [val]]
    assert splits(folder, val_fraction=0) == splits(f"{folder}/*", val_fraction=0)
    assert splits(folder, val_fraction=0) == {"train": [train]}
    by_suffix = f"{folder}/**/*.{train.rpartition('.')[2]}"
    assert splits(by_suffix) == {"train": [train], "val": [val]}
    assert splits(folder, folder / test, val_fraction=0)["train"] == sorted([train, test])
    assert splits(folder, val=(str(folder / test),))["train"] == [train]


@pytest.mark.parametrize(
    "names",
    [
        ["news.jsonl", "training-manuals.jsonl"],
        ["test-0.jsonl", "test-1.jsonl"],
        ["libc", "libc-dev"],
        ["a-test-of-faith.txt", "emma.txt", "the-train.txt"],
        ["eval.py", "test.py", "train.py"],
        ["eval.txt", "syntax.txt", "testing.txt"],
        ["src/a.py", "test/test_a.py", "tests/data/test.txt", "train/loop.py"],
        ["dev/setup.md", "evaluation.md", "index.md", "training.md"],
    ],
)
def test_names_that_hold_nothing_out_change_nothing(tmp_path, names):
    assert splits(fill(tmp_path, *names)) == {"train": names}


@pytest.mark.parametrize(
    ("names", "held_out"),
    [
        (["news.jsonl"], "more/test.jsonl"),
        (["extra.jsonl", "train.jsonl"], "Test.jsonl"),
        (["other.txt", "a_train.txt"], "a_test.txt"),
        (["corpus.txt"], "test.txt"),
        (["pages/a.md"], "test/b.md"),
    ],
)
def test_held_out_names_beside_unnamed_data_are_refused_with_advice_that_works(
    tmp_path, names, held_out
):
    fill(tmp_path, *names, held_out)
    with pytest.raises(UsageError, match=rf"{held_out}.*{names[0]}.*source\.exclude"):
        splits(tmp_path)
    assert paths(tmp_path, tmp_path / held_out) == sorted([*names, held_out])
    assert paths(tmp_path, val=(str(tmp_path / held_out),)) == sorted(names)
    assert splits(tmp_path, exclude=(held_out.upper(),)) == {"train": sorted(names)}


def test_a_split_name_may_end_a_file_name(tmp_path):
    fill(tmp_path, "eng.train", "eng.valid", "eng.test")
    assert splits(tmp_path) == {"train": ["eng.train"], "val": ["eng.valid"]}


def test_a_script_does_not_hide_the_splits_of_documents(tmp_path):
    fill(tmp_path, "load.py", "train/a.md", "test/b.md")
    with pytest.raises(UsageError, match=r"test/b\.md.*load\.py.*source\.exclude"):
        splits(tmp_path)
    assert splits(tmp_path, exclude=("load.py",)) == {"train": ["train/a.md"]}


def test_a_second_folder_of_nothing_but_test_data_is_refused(tmp_path):
    fill(tmp_path, "one/train/a.jsonl", "two/test/a.jsonl")
    with pytest.raises(UsageError, match="no train split"):
        paths(tmp_path / "one", tmp_path / "two")
    assert len(paths(tmp_path / "one", tmp_path / "two/test")) == 2


CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: data/a-*}
  - {split: validation, path: [data/b.jsonl]}
  - {split: holdout, path: data/c.jsonl}
- config_name: not_downloaded
  data_files: other/*
---
"""


def test_a_card_names_the_splits_of_its_clone(tmp_path, hub):
    names = "data/a-0.jsonl", "data/b.jsonl", "data/c.jsonl", "raw.txt"
    clone = fill(tmp_path / "clone", *names)
    write(clone / "README.md", CARD)
    hub.add("o/data", {name: (clone / name).read_bytes() for name in (*names, "README.md")})
    for entry in clone, clone / "**/*.jsonl", "hf://datasets/o/data":
        assert splits(entry) == {"train": ["data/a-0.jsonl"], "val": ["data/b.jsonl"]}
    assert splits(clone / "data") == {"train": ["a-0.jsonl"], "val": ["b.jsonl"]}
    assert paths(clone, clone / "data/c.jsonl") == ["data/a-0.jsonl", "data/c.jsonl"]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("a.jsonl", "more.zip"),
        ("a.jsonl", "more.7z"),
        ("a.jsonl", "page.rst"),
        ("a.jsonl", "notes.txt"),
        ("a.jsonl", "download_log.txt"),
        ("a.jsonl", "a_program_that_is_longer_than_the_records.py"),
        ("book.txt", "metadata.csv"),
        ("book.raw", "download_log.txt"),
    ],
)
def test_two_kinds_of_data_are_refused_with_advice_that_works(tmp_path, one, other):
    fill(tmp_path, one, other, "README.md", "SHA256SUMS", "logo.png")
    for entry in tmp_path, tmp_path / "*":
        with pytest.raises(UsageError, match=r"source\.exclude") as caught:
            paths(entry)
        assert one in str(caught.value) and other in str(caught.value)
    assert splits(tmp_path, exclude=(other,)) == {"train": [one]}
    assert paths(tmp_path, val=(str(tmp_path / other),)) == [one]
    assert paths(tmp_path, f"{tmp_path}/**/*{other[other.index('.') :]}") == sorted([one, other])


def test_a_script_or_an_empty_file_beside_the_data_is_not_read(tmp_path):
    write(fill(tmp_path, "get.py", "requirements.txt") / "book.txt", "Words. " * 9)
    assert paths(tmp_path) == ["book.txt"]
    write(tmp_path / "book.txt", "")
    write(tmp_path / "a.jsonl", jsonl(["Words. " * 9]))
    assert paths(tmp_path) == ["a.jsonl"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "other", ["test.jsonl", "README_zh.txt", "LICENSE-DATA.txt", "_temporary/0/train.jsonl"]
)
def test_a_version_that_holds_a_file_which_is_not_corpus_is_corrected(tmp_path, other):
    folder = fill(tmp_path / "in", "train-0.jsonl", "train-1.jsonl", other)
    options = "--out", tmp_path / "out", *BYTES, "--val-fraction", 0
    build(*(path for path in folder.rglob("*") if path.is_file()), *options)
    assert other in built_texts(tmp_path / "out")
    build(folder, *options)
    assert built_texts(tmp_path / "out") == ["train-0.jsonl", "train-1.jsonl"]


def test_split_names_that_join_a_folder_do_not_push_out_its_files(tmp_path):
    options = fill(tmp_path / "in", "a.jsonl"), "--out", tmp_path / "out", *BYTES
    build(*options)
    fill(tmp_path / "in", "train.jsonl", "test.jsonl")
    assert "no split name (a.jsonl)" in run_prep("build", *options).stderr
    write(tmp_path / "in/README.md", CARD.replace("data/a-*", "train.*").replace("data/c", "test"))
    assert "holds a.jsonl, which would now be passed over" in run_prep("build", *options).stderr


def test_only_notes_are_taken_for_notes(tmp_path):
    data = ["a.txt", "license_plates.txt", "notice-to-quit.txt"]
    fill(tmp_path, *data, "readme-en.txt", "DATA_LICENSE.txt", "README.zh.txt")
    assert paths(tmp_path) == data
    assert paths(fill(tmp_path / "records", "README_like.jsonl")) == ["README_like.jsonl"]


@pytest.mark.parametrize("entry", ["", "**", "**/*.parquet"])
def test_a_failed_spark_attempt_is_not_data(tmp_path, entry):
    fill(tmp_path, "part-0.parquet", "_SUCCESS", "_temporary/0/attempt/part-0.parquet")
    assert paths(tmp_path / entry) == ["part-0.parquet"]
    assert paths(tmp_path / "_temporary") == ["0/attempt/part-0.parquet"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.old.jsonl", ["a.jsonl", "drafts/b.jsonl", "x [1]/drafts/d.jsonl"]),
        ("DRAFTS", ["a.jsonl", "x [1]/c.old.jsonl"]),
        ("./corpus/drafts/", ["a.jsonl", "x [1]/c.old.jsonl", "x [1]/drafts/d.jsonl"]),
        ("x [1]/**", ["a.jsonl", "drafts/b.jsonl"]),
    ],
)
@pytest.mark.parametrize("entry", ["", "**/*.jsonl"])
def test_exclude_leaves_out_files_and_folders(tmp_path, entry, pattern, expected):
    names = "a.jsonl", "drafts/b.jsonl", "x [1]/c.old.jsonl", "x [1]/drafts/d.jsonl"
    folder = fill(tmp_path / "drafts/corpus", *names)
    assert splits(folder / entry, exclude=(pattern,))["train"] == expected


def test_exclude_reports_a_pattern_that_matches_nothing_or_everything(tmp_path):
    folder = fill(tmp_path / "in", "a.jsonl", "b.jsonl")
    (folder / "broken").symlink_to("nowhere")
    options = "build", folder, "--out", tmp_path / "out", *BYTES, "--set"
    done = run_prep(*options, 'source.exclude=["b*", "typo"]')
    assert "source.exclude: typo matches no file" in done.stderr
    assert built_texts(tmp_path / "out") == ["a.jsonl"]
    assert "source.exclude leaves" in run_prep(*options, "source.exclude=*").stderr


@pytest.mark.parametrize(
    "near", ["private", "privat.jsonl", "old/private.jsonl", "*.json", "draft/"]
)
def test_an_exclude_pattern_that_just_misses_a_file_is_refused(tmp_path, near):
    names = ["drafts/part-1.jsonl", "private.jsonl"]
    with pytest.raises(UsageError, match=r"matches no file, so .* would be read"):
        splits(fill(tmp_path, *names), exclude=(near,))
    for_later = ".git", "*.tmp", "old/*.jsonl", "old/**", "**/spam-*", "part-2.jsonl"
    assert splits(tmp_path, exclude=for_later) == {"train": names}


def test_exclude_does_not_hide_a_folder_that_is_empty(tmp_path):
    (tmp_path / "unmounted").mkdir()
    entries = fill(tmp_path / "in", "a.jsonl"), fill(tmp_path / "drafts", "b.jsonl")
    assert splits(*entries, exclude=("b.*",))["train"] == ["in/a.jsonl"]
    with pytest.raises(DataError, match="unmounted holds no file"):
        splits(*entries, tmp_path / "unmounted", exclude=("b.*",))


def commit(table, version, *, add=(), remove=(), **more):
    actions = [{"add": {"path": path, **more}} for path in add]
    actions += [{"remove": {"path": path}} for path in remove]
    write(table / f"_delta_log/{version:020}.json", "\n".join(map(json.dumps, actions)))


@pytest.fixture
def table(tmp_path):
    names = "day=1/old", "day=1/new one", "day=2/kept", "day=2/uncommitted", "_change_data/x"
    table = fill(tmp_path / "table", *(f"{name}.parquet" for name in names))
    commit(table, 0, add=["day=1/old.parquet", "day=2/kept.parquet"])
    commit(table, 1, add=["day=1/new%20one.parquet"], remove=["day=1/old.parquet"])
    return table


CURRENT = ["day=1/new one.parquet", "day=2/kept.parquet"]


def test_a_delta_table_gives_its_newest_version(table, hub):
    assert paths(table) == paths(table / "*/*.parquet") == CURRENT
    assert paths(table / "day=1") == ["new one.parquet"]
    assert paths(table.parent) == [f"table/{name}" for name in CURRENT]
    files = [path for path in table.rglob("*") if path.is_file()]
    hub.add("o/table", {str(path.relative_to(table)): path.read_bytes() for path in files})
    assert paths("hf://datasets/o/table") == CURRENT


def test_a_delta_table_may_keep_its_files_under_random_prefixes(tmp_path):
    fill(tmp_path, "Xq/old.parquet", "7b/new.parquet")
    commit(tmp_path, 0, add=["Xq/old.parquet"])
    commit(tmp_path, 1, add=["7b/new.parquet"], remove=["Xq/old.parquet"])
    assert paths(tmp_path) == ["7b/new.parquet"]


def test_a_delta_log_may_start_at_a_checkpoint(table):
    (table / f"_delta_log/{0:020}.json").unlink()
    with pytest.raises(DataError, match=r"Delta table .*lacks version 0"):
        paths(table)
    added = [{"path": "day=1/old.parquet"}, {"path": "day=2/kept.parquet"}, None]
    pq.write_table(pa.table({"add": added}), table / f"_delta_log/{0:020}.checkpoint.parquet")
    assert paths(table) == CURRENT


def test_a_delta_table_with_rows_marked_as_deleted_is_refused(table):
    kept = ["day=2/kept.parquet"]
    commit(table, 2, add=kept, remove=kept, deletionVector={"cardinality": 1})
    with pytest.raises(DataError, match="deletion vectors"):
        paths(table)


def test_a_delta_table_that_lacks_a_live_file_is_refused(table, hub):
    (table / "day=2/kept.parquet").unlink()
    files = [path for path in table.rglob("*") if path.is_file()]
    hub.add("o/table", {str(path.relative_to(table)): path.read_bytes() for path in files})
    for entry in table, table / "day=2", table / "*/*.parquet", "hf://datasets/o/table":
        with pytest.raises(DataError, match=r"lacks files .* day=2/kept\.parquet"):
            paths(entry)
    assert splits(table, exclude=("day=2",))["train"] == paths(table / "day=1*") == CURRENT[:1]


@pytest.mark.parametrize("in_checkpoint", [False, True])
@pytest.mark.parametrize(
    ("action", "message"),
    [
        ({"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}, "column mapping"),
        (
            {"protocol": {"minReaderVersion": 3, "readerFeatures": ["timestampNtz", "x"]}},
            "feature x",
        ),
        ({"protocol": {"minReaderVersion": 4}}, "version 4"),
    ],
)
def test_a_delta_table_that_needs_more_of_a_reader_is_refused(
    table, in_checkpoint, action, message
):
    if in_checkpoint:
        checkpoint = pa.Table.from_pylist([action | {"add": {"path": CURRENT[1]}}])
        pq.write_table(checkpoint, table / f"_delta_log/{1:020}.checkpoint.parquet")
    else:
        write(table / f"_delta_log/{2:020}.json", json.dumps(action))
    with pytest.raises(DataError, match=message):
        paths(table)


def test_a_file_name_cannot_forge_a_line(tmp_path):
    folder = tmp_path / "in"
    write(folder / "a\nerror: forged.jsonl", jsonl(["one"]) + b"{\n")
    write(folder / "b\nerror: forged.png", b"\0")
    runs = [run_prep("build", folder, "--out", tmp_path / "out", *BYTES, "--max-bad", 1)]
    runs.append(run_prep("show", tmp_path / "out", "--doc", 0))
    output = "".join(run.stdout + run.stderr for run in runs)
    assert output.count("\\nerror: forged") >= 3
    assert "\nerror: forged" not in output
