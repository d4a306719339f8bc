"""The column `copies`, which has the size of each kept document's cluster."""

import random
from collections import Counter

import numpy as np
import pytest

import prep
from tests.builder.test_near_copies import drifting, kept_instead
from tests.builder.test_near_duplicates import NEAR, TRAIN_ONLY, page
from tests.support.commands import run_prep
from tests.support.corpus import build_small, manifest_of, shrink_chunks, texts_of, write_jsonl

EXACT = "--set", "clean.dedup=true", "--val-fraction", 0
COLUMNS = "--set", "shard.keep_text=true"


def copies_of(folder, split="train"):
    shards = manifest_of(folder)["splits"][split]["shards"]
    counts = [n for s in shards for n in np.fromfile(folder / s["columns"]["copies"], "<i4")]
    return dict(zip(texts_of(folder, split), counts, strict=True))


def test_exact_copies_are_counted_once_a_recipe_asks_for_columns(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    write_jsonl(source / "b.jsonl", ["one", "two", "one", "three", "one", "two"])
    plain = build_small(source, out, *EXACT)["version"]
    assert "copies" not in str(manifest_of(out)["splits"])
    assert build_small(source, out, *EXACT, *COLUMNS)["units"]["built"] == 0
    assert copies_of(out) == {"one": 3, "two": 2, "three": 1}
    assert build_small(source, out, *EXACT)["version"] == plain

    write_jsonl(source / "c.jsonl", ["three"])  # All of its shard goes, and no other changes.
    build_small(source, out, *EXACT, *COLUMNS, "--keep", 1)
    assert copies_of(out) == {"one": 3, "two": 2, "three": 2}
    assert run_prep("verify", out).returncode == 0


def test_a_selection_sees_them_and_a_second_deduplication_adds_them_up(tmp_path):
    first, second, out = tmp_path / "first", tmp_path / "second", tmp_path / "out"
    texts = [page(0), page(1), page(0).upper(), page(2), page(0).upper(), page(1), page(0)]
    build_small(write_jsonl(tmp_path / "in.jsonl", texts), first, *EXACT, *COLUMNS)
    assert prep.open_dataset(first)["train"].table()["copies"].to_pylist() == [2, 2, 2, 1]
    build_small(first, second, *NEAR)
    assert copies_of(second) == {page(0): 4, page(1): 2, page(2): 1}
    where = "--set", 'select.where=[["copies", "<", 4]]'
    build_small(tmp_path / "in.jsonl", out, *TRAIN_ONLY, *where)
    assert copies_of(out) == {page(1): 2, page(2): 1}


def test_whoever_asks_a_dataset_without_them_is_told_how_to_get_them(tmp_path):
    source, pool = write_jsonl(tmp_path / "in.jsonl", ["one", "two", "one"]), tmp_path / "pool"
    build_small(source, pool, *EXACT)
    advice, rare = "--set shard.keep_text=true", {"select.where": [["copies", "<", 2]]}
    assert advice in run_prep("inspect", pool).stdout
    assert advice in run_prep("export", pool, "--format", "text", "--to", tmp_path / "to").stderr
    for dedup in False, True:
        with pytest.raises(prep.UsageError, match=advice):
            prep.build(pool, tmp_path / "out", set=rare | {"clean.dedup": dedup})
    build_small(source, pool, *EXACT, *advice.split())
    prep.build(pool, tmp_path / "out", set=rare)
    assert copies_of(tmp_path / "out") == {"two": 1}


def test_documents_that_a_cut_leaves_equal_are_counted(tmp_path):
    one, two, body = "one " * 13 + "\n", "two " * 13 + "\n", "a short line\n" * 9
    texts, out = [one + two, one + body, two + body, two + body], tmp_path / "out"
    source = write_jsonl(tmp_path / "in.jsonl", texts)
    for _ in "first", "from the cache":
        build_small(source, out, *EXACT, "--set", "clean.dedup_paragraphs=true", "--keep", 1)
        assert copies_of(out) == {one + two: 1, body: 3}
    assert run_prep("verify", out).returncode == 0


@pytest.mark.slow
def test_near_copies_and_their_exact_copies_count_for_the_one_that_is_kept(tmp_path, monkeypatch):
    shrink_chunks(monkeypatch, 100)
    texts = [*drifting(0, 30), *drifting(1, 20) * 3]
    random.Random(0).shuffle(texts)
    val, out = write_jsonl(tmp_path / "v.jsonl", texts[:10]), tmp_path / "out"
    build_small(write_jsonl(tmp_path / "t.jsonl", texts[10:]), out, *NEAR, *COLUMNS, "--val", val)
    expected = Counter(texts[kept] for kept in kept_instead(texts))
    assert copies_of(out, "val") | copies_of(out) == expected
