import pyarrow.parquet as pq
import pytest

from prep.export import parquet
from tests.support.by_hand import write_dataset
from tests.support.commands import run_prep

E = 256


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "GROUP_TOKENS", 12)

    def run(train, *flags, val=(), **dataset):
        data, out = write_dataset(tmp_path / "data", train, val, **dataset), tmp_path / "out"
        done = run_prep("export", data, "--format", "parquet", "--to", out, *flags)
        assert done.returncode == 0, done.stderr
        run.stderr = done.stderr
        return {p.name: pq.read_table(p).to_pylist() for p in sorted(out.glob("*.parquet"))}

    return run


def test_rows_follow_the_recipe_with_shifted_targets_and_unshifted_labels(export):
    files = export([[[1, 2, E], [3, E]]], val=[[[4, E]]], pack={"mode": "best_fit", "seq_len": 6})
    assert list(files) == ["train-00000-of-00001.parquet", "validation-00000-of-00001.parquet"]
    [row] = files["train-00000-of-00001.parquet"]
    assert row.pop("position_ids")[:5] == [0, 1, 2, 0, 1]
    assert row == {
        "input_ids": [1, 2, E, 3, E, E],
        "targets": [2, E, -100, E, -100, -100],
        "labels": [1, 2, E, -100, E, -100],
        "attention_mask": [1, 1, 1, 1, 1, 0],
    }


def test_rows_are_cut_into_files_and_shuffled_across_them(export):
    shards = [[list(range(70_000, 70_060))], [list(range(70_060, 70_101))]]
    windows = [list(range(start, start + 4)) for start in range(70_000, 70_100, 4)]
    flags = ("--pack", "concat", "--seq-len", 4, "--shard-tokens", 43)
    wide = {"dtype": "int32", "vocab_size": 80_000, "pack": {"mode": "document", "seq_len": 9}}

    files = export(shards, *flags, **wide)
    assert {name: len(rows) for name, rows in files.items()} == {
        "train-00000-of-00003.parquet": 10,
        "train-00001-of-00003.parquet": 10,
        "train-00002-of-00003.parquet": 5,
    }
    assert [row["input_ids"] for rows in files.values() for row in rows] == windows

    files = export(shards, *flags, "--shuffle", 0, **wide)
    mixed = [row["input_ids"] for rows in files.values() for row in rows]
    assert sorted(mixed) == windows and sorted(mixed[:10]) != windows[:10]


def test_a_causal_pair_has_labels_for_its_target_only(export):
    pack = {"mode": "pairs", "seq_len": 6, "causal": True, "ignore": -1}
    [[row]] = export([[[[1, 2, E], [3, E]]]], pairs=True, pack=pack).values()
    assert row["labels"] == [-100, -100, -100, 3, E, -100]
    assert row["targets"] == [-1, -1, 3, E, -1, -1]


def test_pairs_in_the_concat_layout_need_a_choice(tmp_path):
    data = write_dataset(tmp_path / "old", [[[[1, 2, E], [3, E]]]], pairs=True)
    command = "export", data, "--format", "parquet", "--to", tmp_path / "rows", "--seq-len", 4
    done = run_prep(*command)
    assert done.returncode == 2 and "--pack pairs" in done.stderr
    assert [run_prep(*command, "--pack", mode).returncode for mode in ("pairs", "concat")] == [0, 0]


def test_encoder_decoder_rows_keep_their_two_widths(export):
    pack = {"mode": "pairs", "input_len": 4, "target_len": 2}
    [[row]] = export([[[[1, 2, E], [3, E]]]], pairs=True, pack=pack, pad_id=0).values()
    assert row == {
        "inputs": [1, 2, E, 0],
        "inputs_mask": [1, 1, 1, 0],
        "targets": [3, E],
        "targets_mask": [1, 1],
    }


def test_a_split_too_short_for_a_row_is_reported(export):
    files = export([[list(range(20))]], "--seq-len", 8, val=[[[1, E]]])
    assert list(files) == ["train-00000-of-00001.parquet"]
    assert "val split is shorter than a row" in export.stderr
