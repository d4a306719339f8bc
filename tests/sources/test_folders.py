"""Folders as other tools leave them: downloaded datasets, Spark's output and Delta tables."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep.core.errors import DataError, UsageError
from prep.recipe.settings import SourceSettings
from prep.sources import list_sources
from prep.sources.folders import splits_of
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
    words += ["Test", "latest", "trains", "data", "x"]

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
    ],
)
def test_a_downloaded_dataset_keeps_its_splits_apart_and_says_so(tmp_path, train, val, test):
    folder = fill(tmp_path / "clone [1]", train, val, test, "README.md")
    done = run_prep("build", folder, "--out", tmp_path / "out", *BYTES)
    assert f"Left out: {test}." in done.stderr
    assert [built_texts(tmp_path / "out", split) for split in ("train", "val")] == [[train], [val]]
    assert splits(folder, val_fraction=0) == splits(f"{folder}/*", val_fraction=0)
    assert splits(folder, val_fraction=0) == {"train": [train]}
    assert splits(folder, val=(str(folder / test),))["train"] == [train]


@pytest.mark.parametrize(
    "names",
    [
        ["news.jsonl", "training-manuals.jsonl"],
        ["test-0.jsonl", "test-1.jsonl"],
        ["a-test-of-faith.txt", "emma.txt", "the-train.txt"],
        ["eval.py", "test.py", "train.py"],
    ],
)
def test_names_that_hold_nothing_out_change_nothing(tmp_path, names):
    assert splits(fill(tmp_path, *names)) == {"train": names}


@pytest.mark.parametrize(
    "names", [["Test.jsonl", "Train.jsonl"], ["test.txt", "train.txt", "vocab.txt"]]
)
def test_names_that_may_be_splits_get_a_warning_whose_advice_works(tmp_path, caplog, names):
    assert splits(fill(tmp_path, *names)) == {"train": names}
    assert f"trained on, including {names[0]}." in caplog.text
    caplog.clear()
    assert splits(tmp_path, exclude=(names[0],)) == {"train": names[1:]}
    assert splits(tmp_path, val=(str(tmp_path / names[0]),))["train"] == names[1:]
    assert not caplog.text


def test_held_out_names_with_no_train_split_are_refused_with_advice_that_works(tmp_path):
    fill(tmp_path, "news.jsonl", "more/test.jsonl")
    with pytest.raises(UsageError, match=r"more/test\.jsonl.*source\.exclude") as caught:
        splits(tmp_path)
    assert paths(str(caught.value).split("'")[-2]) == ["more/test.jsonl", "news.jsonl"]
    assert paths(tmp_path, val=(str(tmp_path / "more"),)) == ["news.jsonl"]
    assert splits(tmp_path, exclude=("test.*",)) == {"train": ["news.jsonl"]}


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
    assert "holds a.jsonl, which would now be passed over" in run_prep("build", *options).stderr


def test_only_notes_are_taken_for_notes(tmp_path):
    data = ["README_like.jsonl", "a.txt", "license_plates.txt", "notice-to-quit.txt"]
    fill(tmp_path, *data, "readme-en.txt", "DATA_LICENSE.txt", "README.zh.txt")
    assert paths(tmp_path) == data


@pytest.mark.parametrize("entry", ["", "**", "**/*.parquet"])
def test_a_failed_spark_attempt_is_not_data(tmp_path, entry):
    fill(tmp_path, "part-0.parquet", "_SUCCESS", "_temporary/0/attempt/part-0.parquet")
    assert paths(tmp_path / entry) == ["part-0.parquet"]
    assert paths(tmp_path / "_temporary") == ["0/attempt/part-0.parquet"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.old.jsonl", ["a.jsonl", "drafts/b.jsonl", "x [1]/drafts/d.jsonl"]),
        ("drafts", ["a.jsonl", "x [1]/c.old.jsonl"]),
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


def test_a_file_name_cannot_forge_a_line(tmp_path):
    folder = tmp_path / "in"
    write(folder / "a\nerror: forged.jsonl", jsonl(["one"]) + b"{\n")
    write(folder / "b\nerror: forged.png", b"\0")
    runs = [run_prep("build", folder, "--out", tmp_path / "out", *BYTES, "--max-bad", 1)]
    runs.append(run_prep("show", tmp_path / "out", "--doc", 0))
    output = "".join(run.stdout + run.stderr for run in runs)
    assert output.count("\\nerror: forged") >= 3
    assert "\nerror: forged" not in output
