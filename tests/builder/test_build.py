import gzip
import hashlib
import json
import struct
from itertools import accumulate

import numpy as np
import pytest
import xxhash

import prep
from prep.core.cpus import usable_cpus
from tests.support.commands import build, run_prep, spawn_prep
from tests.support.corpus import (
    EOS,
    build_small,
    jsonl,
    manifest_of,
    published,
    sentences,
    texts_of,
    write_jsonl,
)


def test_files_are_laid_out_as_format_1_says(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", ["ab", " ", "é"])
    out = tmp_path / "out"
    build(source, "--out", out, "--tokenizer", "bytes", "--val-fraction", 0)

    manifest = manifest_of(out)
    (shard,) = manifest["splits"]["train"]["shards"]
    ids = struct.pack("<6H", 97, 98, EOS, 0xC3, 0xA9, EOS)
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 3, 3, 0, 6, 0, 1, 2)
    docs = xxhash.xxh3_128_digest(b"ab") + struct.pack("<QII", 0, 0, 2)
    docs += xxhash.xxh3_128_digest("é".encode()) + struct.pack("<QII", 2, 0, 2)
    assert [(out / shard[key]).read_bytes() for key in ("bin", "idx", "docs")] == [ids, index, docs]
    assert shard["sha256"] == hashlib.sha256(ids).hexdigest()
    stem = hashlib.sha256(shard["sha256"].encode() + index).hexdigest()[:32]
    assert (shard["bin"], shard["idx"]) == (f"shards/{stem}.bin", f"shards/{stem}.idx")
    assert json.loads((out / manifest["origins"]).read_bytes()) == [[["in.jsonl", 1, "line"]]]
    assert manifest["records"] == {"read": 3, "kept": 2, "dropped": {"empty": 1}, "repaired": 0}
    assert manifest["splits"]["val"]["shards"] == []
    unsealed = (out / "manifest.json").read_bytes().replace(manifest["version"].encode(), b"")
    assert manifest["version"] == hashlib.sha256(unsealed).hexdigest()[:16]


@pytest.mark.parametrize("per_document", [1, 2], ids=["texts", "pairs"])
def test_the_index_of_many_documents_is_whole(tmp_path, per_document):
    """It is written in parts. The last of these holds only the entry that ends the table."""
    count = 1 << 17
    records = [{"text": str(n), "answer": "yes"} for n in range(count)]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    out, pairs = tmp_path / "out", ["--target-field", "answer"] if per_document == 2 else []
    build(source, "--out", out, "--tokenizer", "bytes", "--val-fraction", 0, *pairs)

    lengths = [len(text) + 1 for each in records for text in [*each.values()][:per_document]]
    offsets = [2 * end for end in accumulate(lengths[:-1], initial=0)]
    firsts = range(0, len(lengths) + 1, per_document)
    layout = f"<QBQQ{len(lengths)}i{len(offsets)}q{count + 1}q"
    tables = struct.pack(layout, 1, 8, len(lengths), count + 1, *lengths, *offsets, *firsts)
    (shard,) = manifest_of(out)["splits"]["train"]["shards"]
    assert (out / shard["idx"]).read_bytes() == b"MMIDIDX\0\0" + tables
    assert run_prep("verify", out).returncode == 0


@pytest.mark.slow
def test_result_is_the_same_inline_and_on_one_or_two_ray_workers(tmp_path):
    texts = sentences(500)
    write_jsonl(tmp_path / "in/a.jsonl", texts[:300])
    (tmp_path / "in/b.jsonl.gz").write_bytes(gzip.compress(jsonl(texts[250:])))
    # Ray would put this folder first on its workers' path, ahead of the real package.
    (tmp_path / "in/prep.py").write_text("raise SystemExit('an old one-off script')")
    results = []
    for executor, workers in (("inline", 1), ("ray", 1), ("ray", 2)):
        out = tmp_path / f"{executor}{workers}"
        done = build_small(
            *("*.jsonl*", out, "--executor", executor, "--workers", workers),
            *("--val-fraction", 0.1, "--set", "clean.dedup=true", "--set", "pack.mode=best_fit"),
            run=spawn_prep,
            cwd=tmp_path / "in",
        )
        assert done["executor"] == executor
        assert done["units"]["built"] > 4
        assert sorted(texts_of(out) + texts_of(out, "val")) == sorted(texts)
        results.append(published(out))
    assert results[0] == results[1] == results[2]


def test_auto_stays_in_process_for_little_work(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", sentences(300))
    assert build_small(source, tmp_path / "out")["executor"] == "inline"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "threshold", "clean", "executor"),
    [
        ("in.jsonl", 1, "", "ray"),
        ("in.jsonl", 2, "", "inline"),
        ("in.jsonl.gz", 2, "", "ray"),
        ("in.jsonl", 2, 'steps = ["language"]\nlowercase = true', "inline"),
        ("in.jsonl", 9, 'function = "keep.py:keep"', "ray"),
    ],
)
def test_auto_goes_by_the_size_of_the_text_and_by_whether_threads_can_share_the_steps(
    tmp_path, monkeypatch, name, threshold, clean, executor
):
    """`threshold` is in multiples of the size of the files."""
    data = jsonl(sentences(100))
    data = gzip.compress(data) if name.endswith(".gz") else data
    size = sum((tmp_path / f"{copy}{name}").write_bytes(data) for copy in "ab")
    (tmp_path / "keep.py").write_text("def keep(text, record): return text")
    (recipe := tmp_path / "recipe.toml").write_text(f'source.train = "?{name}"\n[clean]\n{clean}')
    monkeypatch.setattr("prep.tasks.executor.RAY_FROM_BYTES", threshold * size)
    assert build_small(recipe, tmp_path / "out", "--workers", 2)["executor"] == executor


def test_every_document_knows_its_true_line(tmp_path):
    lines = [text if n % 7 else " " for n, text in enumerate(sentences(400))]
    write_jsonl(tmp_path / "in/deep/big.jsonl", lines)
    for n in range(20):
        write_jsonl(tmp_path / f"in/small{n}.jsonl", ["", f"small {n}"])
    build_small(tmp_path / "in", tmp_path / "out", "--val-fraction", 0.2)

    dataset, seen = prep.open_dataset(tmp_path / "out"), 0
    for split in (dataset["train"], dataset["val"]):
        for number, ids in enumerate(split):
            origin = split.origin(number)
            line = (tmp_path / "in" / origin.path).read_text().split("\n")[origin.number - 1]
            assert json.loads(line)["text"].encode() == bytes(ids[:-1].tolist())
            seen += 1
    assert seen == 20 + sum(line != " " for line in lines)


def test_validation_is_chosen_by_the_hash_of_the_text(tmp_path):
    texts = sentences(2000)
    source = write_jsonl(tmp_path / "in.jsonl", texts + texts[:100])
    build(source, "--out", tmp_path / "out", "--tokenizer", "bytes", "--val-fraction", 0.25)

    def in_val(text):
        return int.from_bytes(xxhash.xxh3_128_digest(text.encode())[:8], "little") < 2**62

    assert texts_of(tmp_path / "out", "val") == list(filter(in_val, texts + texts[:100]))
    assert 430 < sum(map(in_val, texts)) < 570


def test_a_validation_file_inside_the_source_folder_is_not_trained_on(tmp_path):
    write_jsonl(tmp_path / "in/train.jsonl", ["a", "b"])
    val = write_jsonl(tmp_path / "in/val.jsonl", ["c"])
    build_small(tmp_path / "in", tmp_path / "out", "--val", val)
    assert (texts_of(tmp_path / "out"), texts_of(tmp_path / "out", "val")) == (["a", "b"], ["c"])


def test_a_long_compressed_file_is_one_unit_with_several_shards(tmp_path):
    texts = sentences(400)
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress(jsonl(texts)))
    done = build_small(tmp_path / "in.jsonl.gz", tmp_path / "out", "--val-fraction", 0)

    sizes = [s["text_bytes"] for s in manifest_of(tmp_path / "out")["splits"]["train"]["shards"]]
    assert done["units"]["built"] == 1
    assert len(sizes) > 3
    assert all(4000 <= size < 4100 for size in sizes[:-1])
    assert texts_of(tmp_path / "out") == texts


def test_pairs_are_two_marked_sequences_and_need_both_texts(tmp_path):
    records = [{"q": "a", "a": "bc"}, {"q": "d", "a": " "}, {"q": "ef", "a": "g"}]
    settings = {"source.text_field": "q", "source.target_field": "a", "source.val_fraction": 0}
    settings |= {"tokenizer.name": "bytes", "tokenizer.bos": "<s>"}
    done = prep.build(write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "out", set=settings)

    train = prep.open_dataset(tmp_path / "out")["train"]
    assert [ids.tolist() for ids in train] == [
        [257, 97, EOS, 257, 98, 99, EOS],
        [257, 101, 102, EOS, 257, 103, EOS],
    ]
    assert done.records["dropped"] == {"empty": 1}


@pytest.mark.parametrize("length", [3, 3000])
def test_markers_surround_short_and_long_documents(tmp_path, length):
    texts = [letter * length for letter in "abc"]
    source = write_jsonl(tmp_path / "in.jsonl", texts)
    flags = ("--tokenizer", "bytes", "--set", "tokenizer.bos=<s>", "--val-fraction", 0)
    build(source, "--out", tmp_path / "out", *flags)
    documents = [ids.tolist() for ids in prep.open_dataset(tmp_path / "out")["train"]]
    assert documents == [[257, *text.encode(), EOS] for text in texts]


def test_texts_that_give_no_tokens_are_dropped_and_counted(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", ["hello", "\u200b\x00", "world"])
    tokenizer = ("--tokenizer", "sentence-transformers/all-MiniLM-L6-v2")
    settings = ("--set", "tokenizer.eos=[SEP]", "--val-fraction", 0)
    done = build(source, "--out", tmp_path / "out", *tokenizer, *settings)
    train = prep.open_dataset(tmp_path / "out")["train"]
    assert done["records"]["dropped"] == {"empty": 0, "no_tokens": 1}
    assert [ids.tolist() for ids in train] == [[7592, 102], [2088, 102]]
    assert train.origin(1).number == 3


@pytest.mark.parametrize("limit", [1, 40, 130])
def test_limit_takes_the_first_documents_and_looks_no_further(tmp_path, monkeypatch, limit):
    monkeypatch.chdir(tmp_path)
    texts = sentences(200)
    write_jsonl(tmp_path / "in/a.jsonl", [part for text in texts for part in (" ", text)])
    with open("in/a.jsonl", "a") as file:
        file.write("not JSON\n")
    write_jsonl(tmp_path / "in/b.jsonl", [{"other": text} for text in texts])
    flags = ("--tokenizer", "bytes", "--set", "shard.source_mb=0.004", "--val-fraction", 0)
    done = build("in", "--limit", limit, *flags)
    assert texts_of(tmp_path / f"data/in-first-{limit}") == texts[:limit]
    assert done["records"]["read"] == 2 * limit


def test_a_larger_budget_publishes_without_tokenizing_again(tmp_path):
    source, out = tmp_path / "in.jsonl", tmp_path / "out"
    source.write_bytes(jsonl(sentences(198)) + b"{broken\n[1]\n")
    flags = (source, "--out", out, "--tokenizer", "bytes", "--set", "shard.source_mb=0.004")

    refused = run_prep("build", *flags, "--max-bad", "0.9%")
    assert refused.returncode == 1
    assert "line 199" in refused.stderr
    assert not (out / "manifest.json").exists()
    rejects = [json.loads(line) for line in (out / "rejects.jsonl").read_text().splitlines()]
    assert [reject["line"] for reject in rejects] == [199, 200]
    assert build(*flags, "--max-bad", "1%")["units"]["built"] == 0
    assert run_prep("build", *flags).returncode == 1, "the budget holds when nothing has changed"


@pytest.mark.slow
def test_a_skipped_damaged_file_is_dropped_whole(tmp_path):
    good, lost = sentences(5), sentences(20_000, seed=1)
    write_jsonl(tmp_path / "in/a.jsonl", good)
    (tmp_path / "in/b.jsonl.gz").write_bytes(gzip.compress(jsonl(lost))[:-50])
    flags = (tmp_path / "in", "--out", tmp_path / "out", "--tokenizer", "bytes")

    refused = run_prep("build", *flags)
    assert (refused.returncode, "--skip-damaged" in refused.stderr) == (1, True)
    done = build(*flags, "--skip-damaged", "--val-fraction", 0)
    assert texts_of(tmp_path / "out") == good
    assert (done["skipped_files"], done["records"]["read"]) == (["b.jsonl.gz"], 5)
    assert run_prep("build", *flags, "--val-fraction", 0).returncode == 1


def test_a_folder_that_holds_something_else_is_refused(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", ["a"])
    (tmp_path / "out").mkdir()
    (tmp_path / "out/manifest.json").write_text('{"name": "a web app"}')
    done = run_prep("build", source, "--out", tmp_path / "out", "--tokenizer", "bytes")
    assert done.returncode == 2
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["manifest.json"]


def test_a_trained_tokenizer_keeps_its_ids_as_the_corpus_grows(tmp_path):
    recipe = tmp_path / "news.toml"
    recipe.write_text(
        'out = "out"\n[source]\ntrain = "in"\nval_fraction = 0\n'
        '[tokenizer.train]\nvocab_size = 300\nsave = "models/news.model"\n'
    )
    write_jsonl(tmp_path / "in/a.jsonl", sentences(300))
    assert build(recipe, "--dry-run")["units"] == {"built": 1, "reused": 0}
    build(recipe)
    model = (tmp_path / "models/news.model").read_bytes()
    first = np.array(prep.open_dataset(tmp_path / "out")["train"][0])

    write_jsonl(tmp_path / "in/b.jsonl", ["quite other words " * 50] * 100)
    build(recipe)
    assert (tmp_path / "models/news.model").read_bytes() == model
    assert np.array_equal(prep.open_dataset(tmp_path / "out")["train"][0], first)


def test_the_tokenizer_sample_is_bounded_seeded_and_spread(tmp_path):
    from prep.builder.tokenizer_training import _sample
    from prep.recipe.mix import load_any_recipe
    from prep.sources import list_sources

    for n in range(10):
        write_jsonl(tmp_path / f"{n}.jsonl", sentences(1000, seed=n))

    def sample(seed):
        keys = {"vocab_size": 300, "sample_mb": 0.02, "seed": seed}
        recipe = load_any_recipe(
            [str(tmp_path)], {f"tokenizer.train.{k}": v for k, v in keys.items()}
        )
        files = list_sources(recipe.source, exclude=recipe.out).splits["train"]
        return list(_sample(recipe, recipe.tokenizer.train, files))

    assert sample(1) == sample(1) != sample(2)
    assert 19_000 < sum(map(len, sample(1))) <= 20_000
    assert {text[:1] for text in sample(1)} == {b"%d" % n for n in range(10)}


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "100000 100000\n"},
        {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"},
    ],
)
def test_a_container_quota_caps_the_workers(tmp_path, files):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == 1
