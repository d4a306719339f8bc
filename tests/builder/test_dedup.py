import random

import pytest

import prep
from prep.select import rewrite
from tests.support.commands import run_prep
from tests.support.corpus import (
    SMALL_UNITS,
    build_small,
    manifest_of,
    published,
    sentences,
    shrink_chunks,
    texts_of,
    write_jsonl,
)

DEDUP = ("--set", "clean.dedup=true")


@pytest.mark.slow
@pytest.mark.parametrize("chunk_entries", [70, 10**6])
def test_keeps_the_first_copy_and_what_validation_lacks(tmp_path, monkeypatch, chunk_entries):
    shrink_chunks(monkeypatch, chunk_entries)
    monkeypatch.setattr(rewrite, "_COPY_TOKENS", 500)
    draw, pool, out = random.Random(0), sentences(400), tmp_path / "out"
    train, val = draw.choices(pool, k=600), draw.choices(pool, k=80)
    sources = write_jsonl(tmp_path / "t.jsonl", train), write_jsonl(tmp_path / "v.jsonl", val)
    done = build_small(sources[0], out, "--val", sources[1], *DEDUP)

    expected = [text for text in dict.fromkeys(train) if text not in val]
    assert (texts_of(out), texts_of(out, "val")) == (expected, list(dict.fromkeys(val)))
    leaked = sum(text in val for text in train)
    repeated = 680 - len(expected) - len(set(val)) - leaked
    assert done["records"]["dropped"] == {
        "duplicate": repeated,
        "empty": 0,
        "in_validation": leaked,
    }
    split = prep.open_dataset(out)["train"]
    assert split.text_bytes == sum(len(text.encode()) for text in expected)
    lines = [split.origin(n).number for n in range(len(split))]
    assert lines == [train.index(text) + 1 for text in expected]


def test_removing_the_first_copy_brings_back_the_second(tmp_path):
    texts, source, out = sentences(50), tmp_path / "in", tmp_path / "out"
    write_jsonl(source / "a.jsonl", texts[:20])
    write_jsonl(source / "b.jsonl", texts[::-1])
    build_small(source, out, *DEDUP, "--val-fraction", 0)
    assert texts_of(out) == texts[:20] + texts[:19:-1]

    (source / "a.jsonl").unlink()
    assert build_small(source, out, *DEDUP, "--val-fraction", 0)["units"]["built"] == 0
    assert texts_of(out) == texts[::-1]


def test_a_shard_that_loses_everything_is_not_published(tmp_path):
    for name in "ab":
        write_jsonl(tmp_path / f"in/{name}.jsonl", sentences(20))
    build_small(tmp_path / "in", tmp_path / "out", *DEDUP, "--val-fraction", 0)
    shards = manifest_of(tmp_path / "out")["splits"]["train"]["shards"]
    assert [shard["documents"] for shard in shards] == [20]


def test_texts_are_compared_after_cleaning_and_pairs_as_a_whole(tmp_path):
    records = [{"text": q, "to": a} for q, a in [("A", "bc"), ("a", "BC"), ("ab", "c"), ("a", "d")]]
    source = write_jsonl(tmp_path / "in.jsonl", records)
    flags = ("--target-field", "to", "--set", "clean.lowercase=true", "--val-fraction", 0)
    build_small(source, tmp_path / "out", *DEDUP, *flags)
    assert texts_of(tmp_path / "out") == ["a", "bc", "ab", "c", "a", "d"]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["bin", "idx", "docs"])
def test_a_damaged_original_is_never_copied_under_a_fresh_checksum(tmp_path, suffix):
    texts, source, out = sentences(50), tmp_path / "in", tmp_path / "out"
    flags = (*DEDUP, "--val-fraction", 0)
    write_jsonl(source / "a.jsonl", texts[:30])
    write_jsonl(source / "b.jsonl", texts[20:])
    build_small(source, out, *flags)
    (original,) = set(out.glob(f"shards/*.{suffix}")) - {out / name for name in published(out)}
    original.write_bytes(original.read_bytes()[:-4] + b"X\0X\0")

    write_jsonl(source / "a.jsonl", texts[:25])
    done = run_prep("build", source, "--out", out, *SMALL_UNITS, *flags)
    assert (done.returncode, original.name in done.stderr) == (1, True)
    build_small(source, out, *flags)
    assert texts_of(out) == texts


def test_a_new_unknown_token_is_counted_in_filtered_copies_too(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", ["a?", "a?", "b??"])
    build_small(source, tmp_path / "out", *DEDUP, "--val-fraction", 0)
    unknown = "--set", "tokenizer.unk=?", "--set", "tokenizer.max_unknown=1"
    build_small(source, tmp_path / "out", *DEDUP, "--val-fraction", 0, *unknown)
    assert manifest_of(tmp_path / "out")["splits"]["train"]["shards"][0]["unknown_tokens"] == 3
