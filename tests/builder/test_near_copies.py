"""The default near deduplication, which drops a document only for a similar one that is kept."""

import random
import shutil

import numpy as np
import pytest

from prep.core import sketches
from prep.recipe.settings import MinHashSettings
from prep.steps.minhash import sketched
from tests.builder.test_near_duplicates import FINEWEB, NEAR, TRAIN_ONLY, dropped, page
from tests.support.chats import build_chats, chat
from tests.support.commands import run_prep
from tests.support.corpus import build_small, published, shrink_chunks, texts_of, write_jsonl
from tests.support.paths import ROOT
from tests.support.plain_ngrams import jaccard
from tests.support.steps import as_texts
from tests.support.takedowns import hash_of

pytestmark = pytest.mark.slow

LARGE_UNITS = "--set", "shard.source_mb=1"


def templated(count):
    """Any two have a similarity of 0.6."""
    return [f"{page('header', 300)} {page(n, 100)}" for n in range(count)]


def with_other_end(text, seed):
    """A copy of a templated page, with a similarity of 0.9."""
    return " ".join([*text.split()[:-20], page(f"end {seed}", 20)])


def drifting(seed, count):
    """Each is 0.88 like the next, and 0.68 like the third after it."""
    words = page(seed, 150 + 9 * count).split()
    return [" ".join(words[9 * n :][:150]) for n in range(count)]


def kept_instead(texts):
    """For each text, itself or the one that displaces it. One walk, with all in memory."""
    rows, firsts, result = sketched(as_texts(texts), MinHashSettings()), {}, []
    for n, row in enumerate(rows):
        met = {firsts.setdefault(bucket, n) for bucket in [*row[:14].tolist(), texts[n]]} - {n}
        similar = (k for k in met if sketches.similarity(row[14:], rows[k, 14:]) >= 800)
        result.append(min((k for k in similar if result[k] == k), default=n))
    return result


def test_a_shared_template_loses_nothing_and_hides_no_copy(tmp_path):
    pages = templated(1000)
    copies = [with_other_end(text, n) for n, text in enumerate(pages[500:])]
    assert jaccard(pages[0], pages[1]) == pytest.approx(0.6, abs=0.01)
    assert jaccard(pages[500], copies[0]) == pytest.approx(0.9, abs=0.01)
    source = write_jsonl(tmp_path / "in.jsonl", pages + copies)
    build_small(source, tmp_path / "out", *TRAIN_ONLY, *LARGE_UNITS)
    kept = set(texts_of(tmp_path / "out"))
    assert kept.issuperset(pages)
    assert len(kept.intersection(copies)) <= 0.03 * len(copies)
    for entry in dropped(tmp_path / "out", "--limit", 40):
        true = jaccard(entry["text"], entry["kept"]["text"])
        assert entry["similarity"] == pytest.approx(true, abs=0.05)

    build_small(source, tmp_path / "fineweb", *TRAIN_ONLY, *LARGE_UNITS, *FINEWEB)
    assert len(texts_of(tmp_path / "fineweb")) < 500
    assert "similarity" not in dropped(tmp_path / "fineweb", "--limit", 1)[0]


def test_a_dropped_document_displaces_no_other(tmp_path):
    texts = drifting(0, 60)
    build_small(write_jsonl(tmp_path / "in.jsonl", texts), tmp_path / "out", *TRAIN_ONLY)
    kept = texts_of(tmp_path / "out")
    assert 20 <= len(kept) <= 35
    for entry in dropped(tmp_path / "out"):
        assert entry["kept"]["text"] in kept and entry["similarity"] >= 0.8
        assert jaccard(entry["text"], entry["kept"]["text"]) > 0.75


@pytest.mark.parametrize(("threshold", "kept"), [(0.8, 1), (0.95, 2), (1, 2)])
def test_the_threshold_is_a_setting(tmp_path, threshold, kept):
    first, second = drifting(0, 2)
    source = write_jsonl(tmp_path / "in.jsonl", [first, second, first.upper()])
    build_small(source, tmp_path / "out", *TRAIN_ONLY)
    flag = f"clean.minhash.threshold={threshold}"
    build_small(source, tmp_path / "out", *TRAIN_ONLY, "--set", flag)
    assert texts_of(tmp_path / "out") == [first, second][:kept]


@pytest.mark.parametrize(("seed", "chunk_entries"), [(0, 10**6), (0, 40), (1, 150)])
def test_partitions_give_the_result_of_one_walk(tmp_path, monkeypatch, seed, chunk_entries):
    shrink_chunks(monkeypatch, chunk_entries)
    texts = [*drifting(seed, 60), *drifting(seed + 1, 40) * 2]
    random.Random(seed).shuffle(texts)
    val, out = write_jsonl(tmp_path / "v.jsonl", texts[:20]), tmp_path / "out"
    build_small(write_jsonl(tmp_path / "t.jsonl", texts[20:]), out, *NEAR, "--val", val)
    instead = kept_instead(texts)
    kept = [text for n, text in enumerate(texts) if instead[n] == n]
    assert texts_of(out, "val") + texts_of(out) == kept
    pairs = [(entry["text"], entry["kept"]["text"]) for entry in dropped(out)]
    assert sorted(pairs) == sorted((texts[n], texts[k]) for n, k in enumerate(instead) if k != n)
    assert not list(out.glob("tmp/*"))


def test_sums_that_differ_in_their_operators_stay(tmp_path):
    sums = [f"12 {sign} 7" for sign in "+-*/^<>\xd7\xf7\u2212"]
    sums += ["(1 + 2) * 3", "1 + 2 * 3", "x - y + z", "x + y - z", "f(x) = x", "f(x) = -x"]
    texts = [f"What is the value of {each}?" for each in sums]
    texts += [f"{page(0)} Work out {each}." for each in sums[:10]]
    numbers = np.random.default_rng(0).integers(1000, size=(40, 2))
    for title, sign in ("Add", "+"), ("Subtract", "-"):
        texts.append("\n".join([title, *(f"{a} {sign} {b} =" for a, b in numbers)]))
    copy = "WHAT IS THE VALUE OF 12-7"
    source = write_jsonl(tmp_path / "in.jsonl", [*texts, copy])
    build_small(source, tmp_path / "out", *TRAIN_ONLY)
    (entry,) = dropped(tmp_path / "out")
    assert (entry["text"], entry["kept"]["text"]) == (copy, "What is the value of 12 - 7?")


def test_conversations_that_differ_in_their_system_prompt_stay(tmp_path):
    prompts = [None, "Be brief.", "Be kind.", page(2), f"{page(2)} Never."]
    chats = [chat(page(0), page(1), system=prompt) for prompt in prompts]
    build_chats(tmp_path, [*chats, chat(page(0), f"{page(1)} Bye.", system="Be kind.")], *NEAR)
    (entry,) = dropped(tmp_path / "data")
    assert (entry["origin"]["number"], entry["kept"]["document"]) == (6, 2)


@pytest.mark.parametrize("before", [None, (), FINEWEB], ids=["new", "built", "built-as-fineweb"])
def test_a_takedown_takes_true_copies_and_not_the_whole_template(tmp_path, before):
    pages, out, listed = templated(300), tmp_path / "out", tmp_path / "takedowns.txt"
    source = write_jsonl(tmp_path / "in.jsonl", [with_other_end(pages[5], 0), *pages])
    if before is not None:
        build_small(source, out, *TRAIN_ONLY, *LARGE_UNITS, *before)
    listed.write_text("\n".join(map(hash_of, pages[:10])))
    flags = *TRAIN_ONLY, *LARGE_UNITS, "--set", f"clean.exclude={listed}"
    build_small(source, out, *flags)
    assert texts_of(out) == pages[10:]
    build_small(source, tmp_path / "clean", *flags)
    assert published(out) == published(tmp_path / "clean")

    listed.write_text("\n".join(map(hash_of, pages[1:10])))
    assert run_prep("restore", out, hash_of(pages[0])).returncode == 0
    build_small(source, out, *flags)
    assert texts_of(out) == [pages[0], *pages[10:]]


def test_a_document_that_left_before_it_had_a_sketch_still_takes_its_copies(tmp_path):
    source, listed = write_jsonl(tmp_path / "in.jsonl", [page(0), page(1)]), tmp_path / "list.txt"
    build_small(source, tmp_path / "out", *TRAIN_ONLY, *FINEWEB)
    write_jsonl(source, [page(1), f"{page(0)} Share this."])
    listed.write_text(hash_of(page(0)))
    build_small(source, tmp_path / "out", *TRAIN_ONLY, "--set", f"clean.exclude={listed}")
    assert texts_of(tmp_path / "out") == [page(1)]


def test_a_frozen_record_of_a_takedown_still_takes_a_near_copy(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [f"{page(0)} Share this.", page(1)])
    build_small(source, tmp_path / "out", *TRAIN_ONLY)
    shutil.copy(ROOT / "tests/format_2/sketched/exclusions", tmp_path / "out")  # Of page 0.
    build_small(source, tmp_path / "out", *TRAIN_ONLY, "--allow-shrink")
    assert texts_of(tmp_path / "out") == [page(1)]
