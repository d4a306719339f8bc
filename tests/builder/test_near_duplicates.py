import json
import random
import shutil
import textwrap

import pytest

import prep
from prep.recipe.settings import MinHashSettings
from prep.select import shuffle
from prep.steps.minhash import band_hashes
from tests.support.commands import build, run_prep, spawn_prep
from tests.support.corpus import (
    SMALL_UNITS,
    build_small,
    manifest_of,
    published,
    shrink_chunks,
    texts_of,
    write_jsonl,
)
from tests.support.paths import ROOT
from tests.support.steps import as_texts

NEAR = "--set", "clean.dedup=near"
FINEWEB = "--set", "clean.minhash.threshold=0"
TRAIN_ONLY = *NEAR, "--val-fraction", 0
WORDS = ["".join(random.Random(n).choices("abcdefghijklmnop", k=5)) for n in range(2000)]


def page(seed, words=150):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def dropped(out, *flags):
    return list(map(json.loads, run_prep("dropped", out, "--json", *flags).stdout.splitlines()))


def first_of_cluster(texts, settings):
    """For each text, the first one that it is connected with. A plain union-find."""
    parents, seen = list(range(len(texts))), {}

    def root(n):
        return n if parents[n] == n else root(parents[n])

    for n, bands in enumerate(band_hashes(as_texts(texts), settings).tolist()):
        for band in bands:
            first, second = sorted([root(n), root(seen.setdefault(band, n))])
            parents[second] = first
    return [root(n) for n in range(len(texts))]


@pytest.mark.slow
def test_copies_go_and_other_pages_stay(tmp_path):
    copies = [textwrap.fill(page(0).upper(), 60), page(1) + " Share this.", page(2)]
    short = ["yes", "no", "?", "!", "雨が降っています"]
    source = write_jsonl(tmp_path / "in.jsonl", [*map(page, range(4)), *copies, *short])
    done = build_small(source, tmp_path / "out", *TRAIN_ONLY)
    assert texts_of(tmp_path / "out") == [*map(page, range(4)), *short]
    assert done["records"]["funnel"][-1]["dropped"] == {
        "duplicate": {"documents": 1, "bytes": len(copies[2])},
        "near_duplicate": {"documents": 2, "bytes": len(copies[0] + copies[1])},
    }
    shown = run_prep("dropped", tmp_path / "out", "--reason", "near_duplicate", "--limit", 1).stdout
    assert shown.startswith(f"--- near_duplicate: in.jsonl, line 5\n{copies[0][:400]}")
    assert (
        f"+++ kept as train document 0: in.jsonl, line 1 (similarity 1.00)\n{page(0)[:400]}"
        in shown
    )


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "chunk_entries"), [(0, 10**6), (0, 40), (1, 40), (2, 150)])
def test_each_cluster_keeps_its_first_document(tmp_path, monkeypatch, seed, chunk_entries):
    """Texts of two words, each a band, form long chains that wander through the partitions."""
    shrink_chunks(monkeypatch, chunk_entries)
    draw, out = random.Random(seed), tmp_path / "out"
    texts = [" ".join(draw.sample(WORDS[:700], 2)) for _ in range(400)] + ["one page"] * 90
    draw.shuffle(texts)
    val, train = write_jsonl(tmp_path / "v.jsonl", texts[:60]), tmp_path / "t.jsonl"
    flags = "--set", "clean.minhash.ngram=1", "--set", "clean.minhash.rows=1", "--val", val
    flags += *FINEWEB, "--set", "shard.source_mb=5e-4"
    build_small(write_jsonl(train, texts[60:]), out, *NEAR, *flags)

    firsts = first_of_cluster(texts, MinHashSettings(ngram=1, rows=1))
    kept = [text for n, text in enumerate(texts) if firsts[n] == n]
    assert 50 < len(kept) < 250
    assert texts_of(out, "val") + texts_of(out) == kept

    def number(origin):
        return origin["number"] - 1 + 60 * (origin["path"] == "t.jsonl")

    listed = dropped(out)
    links = {number(entry["origin"]): number(entry["kept"]["origin"]) for entry in listed}
    assert links == {n: first for n, first in enumerate(firsts) if first != n}
    for entry in listed:
        n = number(entry["origin"])
        assert (entry["text"], entry["kept"]["text"]) == (texts[n], texts[firsts[n]])
        assert (entry["reason"] == "near_duplicate") == (texts[n] not in texts[:n])
    assert not list(out.glob("tmp/*"))


@pytest.mark.slow
def test_no_task_reads_more_parts_as_the_corpus_grows(tmp_path, monkeypatch):
    """With one pass, each of 40 partitions would read from each of 40 files."""
    shrink_chunks(monkeypatch, 50)
    read, most = shuffle.Shuffle.read, []
    monkeypatch.setattr(shuffle.Shuffle, "read", lambda *a: most.append(len(a[1])) or read(*a))
    source = write_jsonl(tmp_path / "in.jsonl", [f"text {n}" for n in range(2000)])
    flags = "--set", "clean.dedup=true", "--set", "shard.source_mb=0.001"
    assert build_small(source, tmp_path / "out", *flags)["records"]["kept"] == 2000
    assert 0 < max(most) <= 10


def test_a_new_file_alone_is_signed_and_removing_one_brings_back_what_it_displaced(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    later = [page(0).title(), page(5)]
    write_jsonl(source / "b.jsonl", later)
    build_small(source, out, *TRAIN_ONLY)
    before, signed = published(out), {p: p.stat().st_ino for p in out.glob("signatures/*")}

    write_jsonl(source / "a.jsonl", [page(0), page(1)])
    assert build_small(source, out, *TRAIN_ONLY)["units"] == {"built": 1, "reused": 1}
    assert texts_of(out) == [page(0), page(1), page(5)]
    assert (
        signed and signed.items() < {p: p.stat().st_ino for p in out.glob("signatures/*")}.items()
    )

    run_prep("gc", out, "--keep", 1)
    assert len(dropped(out)) == 1
    (source / "a.jsonl").unlink()
    assert build_small(source, out, *TRAIN_ONLY)["units"]["built"] == 0
    assert published(out) == before


def test_a_pair_is_compared_as_a_whole(tmp_path):
    pairs = [(page(0), page(1)), (page(0), page(2)), (page(0).upper(), page(1))]
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": a, "to": b} for a, b in pairs])
    build_small(source, tmp_path / "out", *TRAIN_ONLY, "--target-field", "to")
    assert texts_of(tmp_path / "out") == [*pairs[0], *pairs[1]]


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["signatures/*", "shards/*.bin", "shards/*.docs"])
def test_verify_finds_a_damaged_signature_or_original_and_a_build_mends_it(tmp_path, pattern):
    source, out = write_jsonl(tmp_path / "in.jsonl", [page(0), page(0).upper()]), tmp_path / "out"
    build_small(source, out, *TRAIN_ONLY)
    assert run_prep("verify", out).returncode == 0
    (path,) = set(out.glob(pattern)) - {out / name for name in published(out)}
    sound = path.read_bytes()
    path.write_bytes(sound[:-2] + b"X\0")
    done = run_prep("verify", out)
    assert (done.returncode, path.name in done.stdout + done.stderr) == (1, True)
    build_small(source, out, *TRAIN_ONLY)
    assert (path.read_bytes(), run_prep("verify", out).returncode) == (sound, 0)


def test_a_damaged_signature_decides_nothing(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    write_jsonl(source / "a.jsonl", [page(0), page(1)])
    build_small(source, out, *TRAIN_ONLY)
    (path,) = out.glob("signatures/*")
    path.write_bytes(bytes(path.stat().st_size))
    write_jsonl(source / "b.jsonl", [page(2), page(3)])
    done = run_prep("build", source, "--out", out, *SMALL_UNITS, *TRAIN_ONLY)
    assert (done.returncode, path.name in done.stderr) == (1, True)
    assert build_small(source, out, *TRAIN_ONLY)["records"]["kept"] == 4


@pytest.mark.slow
def test_ray_gives_the_same_bytes(tmp_path):
    texts = [page(n % 25) + " again" * (n % 3) for n in range(60)]
    source = write_jsonl(tmp_path / "in.jsonl", texts)
    build_small(source, tmp_path / "one", *NEAR, "--workers", 1)
    build_small(source, tmp_path / "ray", *NEAR, "--executor", "ray", run=spawn_prep)
    assert published(tmp_path / "ray") == published(tmp_path / "one")
    assert manifest_of(tmp_path / "ray")["records"]["kept"] == 25


def test_settings_for_minhash_need_near(tmp_path):
    with pytest.raises(prep.UsageError, match='dedup = "near"'):
        prep.build(write_jsonl(tmp_path / "in.jsonl", ["a"]), set={"clean.minhash.bands": 9})


@pytest.fixture
def released(tmp_path):
    """A folder of an earlier release, and its recipe, with a near copy added to the source."""
    out = shutil.copytree(ROOT / "tests/upgrade/b6177c9/near", tmp_path / "out")
    source = shutil.copytree(ROOT / "tests/upgrade/b6177c9/source", tmp_path / "source")
    first = json.loads((source / "logs/a.jsonl").read_text().splitlines()[0])["text"]
    write_jsonl(source / "logs/c.jsonl", [first.upper()])
    return source / "near.toml", out


@pytest.mark.slow
def test_the_signatures_of_an_earlier_release_still_displace_a_new_copy(released, tmp_path):
    recipe, out = released
    done = build(recipe, *FINEWEB, "--out", out)
    assert (done["units"]["built"], done["records"]["dropped"]["near_duplicate"]) == (1, 3)
    assert done["version"] == build(recipe, *FINEWEB, "--out", tmp_path / "clean")["version"]


@pytest.mark.slow
def test_a_cache_that_lost_its_signatures_stops_the_build(released):
    recipe, out = released
    for path in out.glob("cache/*.cache"):
        path.write_bytes(path.read_bytes().replace(b'"signatures":', b'"signaturez":'))
    refused = run_prep("build", recipe, *FINEWEB, "--out", out)
    assert refused.returncode == 1 and f"Delete {out}/cache" in refused.stderr
    shutil.rmtree(out / "cache")
    assert build(recipe, "--out", out)["records"]["dropped"]["near_duplicate"] == 3
