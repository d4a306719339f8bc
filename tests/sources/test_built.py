"""A built dataset as a source."""

import shutil

import pytest

import prep
from tests.dataset.test_text import lossy  # noqa: F401 (a fixture)
from tests.support.commands import run_prep
from tests.support.corpus import files_holding, sentences, texts_of, write_jsonl
from tests.support.served import files_of, serve
from tests.support.takedowns import SECRET, hash_of

TEXTS = [*sentences(100), SECRET, *sentences(100, 1)]
POOL = {"source.val_fraction": 0.2, "shard.source_mb": 0.004, "source.keep_fields": "edu,site"}
ANY_STEP = {"clean.min_chars": 1}  # With a step, the text is decoded. With none, files are copied.
either_way = pytest.mark.parametrize("keys", [{}, ANY_STEP], ids=["copied", "decoded"])


def records(texts):
    return [
        {"text": t, "edu": n % 5, "site": "ab"[n % 2] if n % 7 else None}
        for n, t in enumerate(texts)
    ]


class Pool:
    def __init__(self, folder):
        self.raw, self.path, self.out = folder / "raw", folder / "pool", folder / "derived"
        self.list = folder / "takedowns.txt"
        write_jsonl(self.raw / "a.jsonl", records(TEXTS))

    def build(self, keys=None, tokenizer="bytes", **options):
        return prep.build(
            self.raw, self.path, tokenizer=tokenizer, set=POOL | (keys or {}), **options
        )

    def derive(self, keys=None, source=None, **options):
        return prep.build(source or self.path, self.out, set=keys, **options)

    def excluding(self, text):
        self.list.write_text(hash_of(text))
        return {"clean.exclude": self.list}


@pytest.fixture
def pool(tmp_path):
    return Pool(tmp_path)


def contents(folder):
    """By split: each document's ids, origin and columns."""
    dataset = prep.open_dataset(folder)
    return {
        name: [
            (split[n].tolist(), str(split.origin(n)), row)
            for n, row in enumerate(split.table().to_pylist())
        ]
        for name, split in ((name, dataset[name]) for name in dataset)
    }


def all_texts(folder):
    return texts_of(folder) + texts_of(folder, "val")


@either_way
def test_it_keeps_its_ids_splits_origins_columns_and_tokenizer(pool, keys, monkeypatch):
    pool.build({"tokenizer.eos": False, "tokenizer.bos": "<s>", "clean.lowercase": True})
    monkeypatch.setattr("prep.steps.markers.encode", None)
    result = pool.derive(keys)
    assert contents(pool.out) == contents(pool.path) and result.records["read"] == len(TEXTS)
    assert prep.open_dataset(pool.out).tokenizer == prep.open_dataset(pool.path).tokenizer
    assert pool.derive(keys).status == "unchanged"


def test_another_tokenizer_gives_what_a_build_from_the_files_gives(pool, tmp_path):
    write_jsonl(pool.raw / "b.jsonl", records(["a quoted <|endoftext|> stays text"]))
    cleaning = {"clean.template": "{text}<|endoftext|>!", "clean.lowercase": True}
    pool.build(cleaning)
    other = {"tokenizer.bos": "<s>"}
    pool.derive(other, tokenizer="bytes")
    prep.build(pool.raw, tmp_path / "direct", tokenizer="bytes", set=POOL | cleaning | other)
    assert contents(pool.out) == contents(tmp_path / "direct")


def test_columns_are_the_fields_of_its_records(pool, tmp_path):
    pool.build()
    (tmp_path / "f.py").write_text(
        "def f(text, record):\n    return record['site'] + record['text']\n"
    )
    where = [["edu", ">=", 3], ["site", "=", "a"], ["tokens", ">", 1]]
    pool.derive({"clean.where": where, "clean.function": f"{tmp_path}/f.py:f"})
    wanted = {"a" + r["text"] for r in records(TEXTS) if r["edu"] >= 3 and r["site"] == "a"}
    assert set(all_texts(pool.out)) == wanted
    assert {text[1:] for text in texts_of(pool.out, "val")} <= set(texts_of(pool.path, "val"))
    dropped = run_prep("dropped", pool.out).stdout
    assert "a.jsonl, line " in dropped and "kettle" in dropped
    with pytest.raises(prep.DataError, match=r'"score".*found: edu, site'):
        pool.derive({"clean.where": [["score", ">", 1]]})


def test_a_pool_that_gains_a_file_or_moves_costs_only_its_new_shards(pool, tmp_path):
    first = pool.build()
    derived = pool.derive()
    write_jsonl(pool.raw / "0.jsonl", records(sentences(30, 2)))
    pool.build()
    assert pool.derive().units == {"built": 2, "reused": derived.units["built"]}
    assert contents(pool.out) == contents(pool.path)
    shutil.move(pool.path, tmp_path / "moved")
    again = pool.derive(source=f"{tmp_path}/moved@{first.version[:6]}")
    assert (again.version, again.units["built"]) == (derived.version, 0)


def test_buckets_of_one_pool_make_a_mix_that_never_trains_on_its_validation(pool, tmp_path):
    (tmp_path / "s.py").write_text("def f(texts):\n    return [len(t) % 5 for t in texts]\n")
    pool.build({"score.q.function": f"{tmp_path}/s.py:f", "tokenizer.pad": "<pad>"})
    (tmp_path / "s.py").unlink()
    (recipe := tmp_path / "mix.toml").write_text("""
        sources.best = { train = ["pool"], select.where = [["q", ">=", 4]], weight = 3 }
        sources.rest = { train = ["pool"], select.where = [["q", "<", 4]], weight = 1 }
        sources.raw = { train = ["raw"], val_fraction = 0, weight = 1 }""")
    prep.build(recipe, pool.out)
    assert prep.open_dataset(pool.out).weights == {"best": 3, "rest": 1, "raw": 1}
    for split in "train", "val":
        texts = texts_of(pool.path, split)
        assert texts_of(pool.out / "best", split) == [t for t in texts if len(t) % 5 >= 4]
        assert texts_of(pool.out / "rest", split) == [t for t in texts if len(t) % 5 < 4]
    assert texts_of(pool.out / "raw") == texts_of(pool.path)

    pool.build(pool.excluding(SECRET) | {"source.keep_fields": "q=edu"})
    prep.build(recipe, pool.out)
    assert run_prep("gc", pool.out, "--purge").returncode == 0
    assert not files_holding(pool.out, SECRET)


@either_way
def test_validation_documents_stay_out_of_training_whatever_the_fraction(pool, keys):
    pool.build()
    pool.derive(keys | {"source.val_fraction": 0})
    assert (texts_of(pool.out), texts_of(pool.out, "val")) == (texts_of(pool.path), [])
    with pytest.raises(prep.UsageError, match="stays as it is"):
        pool.derive(keys | {"source.val_fraction": 0.1})
    held_out = texts_of(pool.path, "val")
    pool.build({"source.val_fraction": 0})
    assert pool.derive(keys).splits["val"]["documents"] == 0
    pool.derive(keys | {"source.val_fraction": 0.2})
    assert texts_of(pool.out, "val") == held_out
    pool.derive(keys | {"source.limit": 70}, allow_shrink=True)
    assert texts_of(pool.out) == TEXTS[:70]


@either_way
@pytest.mark.parametrize("listed_in", ["pool", "pool, not yet rebuilt", "derived"])
def test_a_takedown_by_the_text_as_read_reaches_a_pinned_version(pool, keys, listed_in, caplog):
    pool.list.touch()
    cleaning = {"clean.lowercase": True} | (
        {} if listed_in == "derived" else {"clean.exclude": pool.list}
    )
    pinned = f"{pool.path}@{pool.build(cleaning).version}"
    pool.derive(keys, pinned)
    assert files_holding(pool.out, SECRET.lower())
    listing = pool.excluding(SECRET)
    if listed_in == "pool":
        pool.build(cleaning)
    result = pool.derive(keys | (listing if listed_in == "derived" else {}), pinned)
    assert (result.records["dropped"]["excluded"], result.units["built"]) == (1, 1)
    assert run_prep("gc", pool.out, "--purge").returncode == 0
    assert not files_holding(pool.out, SECRET.lower())
    assert sorted(all_texts(pool.out)) == sorted(t.lower() for t in TEXTS if t != SECRET)
    pool.derive(keys)
    assert SECRET.lower() not in all_texts(pool.out) and "no document" not in caplog.text


def test_a_takedown_here_holds_when_the_pool_cleans_its_text_in_another_way(pool):
    pool.build({"clean.lowercase": True})
    pool.derive()
    pool.build({"clean.template": "> {text}"})
    pool.derive(pool.excluding(SECRET.lower()))
    assert sorted(all_texts(pool.out)) == sorted(f"> {t}" for t in TEXTS if t != SECRET)


def test_a_barred_version_of_a_copy_without_its_takedowns_is_refused(pool):
    old = pool.build().version
    pool.build(pool.excluding(SECRET))
    (pool.path / "exclusions").unlink()
    with pytest.raises(prep.DataError, match="holds the excluded document"):
        pool.derive(source=f"{pool.path}@{old}")


def test_a_version_builds_into_a_folder_of_its_own_by_default(pool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    version = pool.build().version
    assert prep.build(f"pool@{version}").path == str(tmp_path / f"data/pool-{version}")


def test_gc_of_the_pool_leaves_the_version_that_is_being_read(pool, tmp_path):
    old = pool.build()
    pool.build({"clean.lowercase": True})
    gc = ["-m", "prep", "gc", str(pool.path), "--keep=1"]
    (tmp_path / "f.py").write_text(f"""import subprocess, sys
done = []
def f(text, record):
    if not done:
        done.append(subprocess.run([sys.executable, *{gc}], check=True))
    return text""")
    pool.derive({"clean.function": f"{tmp_path}/f.py:f"}, f"{pool.path}@{old.version}")
    assert sorted(all_texts(pool.out)) == sorted(TEXTS)
    run_prep("gc", pool.path, "--keep=1")
    assert not (pool.path / f"versions/{old.version}.json").exists()


@either_way
def test_a_url_gives_the_same_version_and_a_lost_file_is_the_sources_fault(
    pool, keys, hub, tmp_path
):
    pool.build()
    assert pool.derive(keys, serve(hub, pool.path)).version == pool.derive(keys).version
    hub.add("me/pools", {f"pool/{name}": data for name, data in files_of(pool.path).items()})
    assert pool.derive(keys, "hf://datasets/me/pools/pool").units["built"] == 0
    assert prep.build("hf://datasets/me/pools/pool", tmp_path / "hub", set=keys).units["built"]
    shard = pool.path / prep.open_dataset(pool.path)["train"].shards[1].bin
    shard.unlink(), shard.write_bytes(b"damaged!")
    with pytest.raises(prep.DataError, match=r"The source .*pool is damaged"):
        prep.build(pool.path, tmp_path / "other", set=keys)


def test_ids_that_do_not_decode_are_copied_but_give_no_text_unless_it_was_kept(pool, lossy):  # noqa: F811
    pool.build(tokenizer=lossy[1])
    result = pool.derive(pool.excluding(SECRET))
    for split, documents in contents(pool.path).items():
        assert contents(pool.out)[split] == [d for d in documents if d[1] != "a.jsonl, line 101"]
    assert result.records["dropped"]["excluded"] == 1
    with pytest.raises(prep.UsageError, match=r"The source .*shard\.keep_text"):
        pool.derive(tokenizer="bytes")
    pool.build({"shard.keep_text": True}, tokenizer=lossy[1])
    pool.derive(tokenizer="bytes")
    assert sorted(all_texts(pool.out)) == sorted(t for t in TEXTS if t != SECRET)


def test_what_cannot_be_a_source_is_refused(pool, tmp_path):
    version = pool.build().version
    (tmp_path / "link").symlink_to(pool.path)
    pairs = {"source.target_field": "text", "source.val_fraction": 0}
    prep.build(pool.raw, tmp_path / "pairs", tokenizer="bytes", set=pairs)
    (recipe := tmp_path / "mix.toml").write_text('sources.a = { train = "pool", weight = 1 }')
    prep.build(recipe, tmp_path / "mix")
    for source, out, keys, message in [
        (f"{pool.path}@{version}", tmp_path / "link", {}, "output of this build"),
        (recipe, tmp_path / "mix", {"sources.a.train": tmp_path / "mix/a"}, "output of this build"),
        ([pool.path, pool.raw], pool.out, {}, "Give it alone"),
        (pool.raw, pool.out, {"source.val": pool.path}, "Give it alone"),
        (pool.path, pool.out, {"source.text_field": "site"}, "source.text_field is set"),
        (tmp_path / "pairs", pool.out, {}, "holds pairs"),
        (tmp_path / "mix", pool.out, {}, "mix/a@"),
        (f"{pool.path}@0123", pool.out, {}, "has no version"),
    ]:
        with pytest.raises(prep.UsageError, match=message):
            prep.build(source, out, set=keys)
    assert not pool.out.exists()


@pytest.mark.parametrize("pattern", ["", "/*", "/**", "/**/*.jsonl", "/**/*.json*"])
def test_a_dataset_inside_a_corpus_is_not_read(pool, pattern):
    prep.build(iter(sentences(50, 9)), pool.raw / "inner", tokenizer="bytes")
    prep.build(f"{pool.raw}{pattern}", pool.out, tokenizer="bytes")
    assert sorted(all_texts(pool.out)) == sorted(TEXTS)
