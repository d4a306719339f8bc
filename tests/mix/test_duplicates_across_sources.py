import random
import shutil
from collections import Counter

import pytest

from prep.recipe.settings import MinHashSettings
from prep.select import signatures
from tests.builder.test_near_copies import drifting, kept_instead
from tests.builder.test_near_duplicates import WORDS, first_of_cluster, page
from tests.support.commands import run_prep
from tests.support.corpus import sentences, shrink_chunks

NEAR = 'clean.dedup = "near"'


def test_the_source_written_first_keeps_the_copy(empty):
    empty.add("web", ["one", "two", "two"])
    empty.add("code", ["three", "two", "three"], "clean.dedup = true")
    empty.add("books", ["one", "three"])
    empty.build()
    assert empty.texts() == {
        "web": ["one", "two", "two"],
        "code": ["three"],
        "books": ["one", "three"],
    }
    across, within = (entry["kept"] for entry in empty.json_lines("dropped"))
    assert (across["source"], across["document"], across["text"]) == ("web", 1, "two")
    assert (within["source"], within["document"]) == (None, 0)
    assert empty.run("dropped", "--limit", 1).stdout == (
        "--- duplicate in code: code.jsonl, line 2\ntwo\n"
        f"+++ kept as train document 1 in web@{across['version']}: web.jsonl, line 2\ntwo\n\n"
    )


def test_a_copy_comes_back_when_the_earlier_source_loses_it(project):
    web, code = sentences(120, seed=1), sentences(40, seed=2)
    project.shared.append("clean.dedup = true")
    project.write("web", web + code[:3])
    project.build()
    assert project.texts()["code"] == code[3:]
    project.write("web", web + code[:1])
    assert project.build()["sources"]["code"]["units"]["built"] == 0
    assert project.texts()["code"] == code[1:]
    project.sources = dict(reversed(project.sources.items()))
    assert project.build()["units"]["built"] == 0
    assert project.texts() == {"code": code, "web": web}


def test_no_text_is_in_validation_in_one_source_and_in_training_in_another(empty):
    empty.shared = ["clean.dedup = true"]
    empty.write("web-val", ["held by web"])
    empty.write("code-val", ["trained by web", "held by code"])
    empty.add("web", ["trained by web"], 'val = ["web-val.jsonl"]')
    empty.add("code", ["held by web", "held by code", "new"], 'val = ["code-val.jsonl"]')
    dropped = empty.build()["records"]["dropped"]
    assert (dropped["duplicate"], dropped["in_validation"]) == (1, 2)
    assert empty.texts() == {"web": ["trained by web"], "code": ["new"]}
    assert empty.texts("val") == {"web": ["held by web"], "code": ["held by code"]}


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "chunk_entries"), [(0, 10**6), (1, 40), (2, 150)])
def test_near_duplicates_match_a_plain_union_find(empty, monkeypatch, seed, chunk_entries):
    shrink_chunks(monkeypatch, chunk_entries)
    draw, names = random.Random(seed), ["a", "b", "c"]
    texts = [" ".join(draw.sample(WORDS[:600], 2)) for _ in range(240)] + ["one page"] * 30
    draw.shuffle(texts)
    empty.shared = [NEAR, "clean.minhash = { ngram = 1, rows = 1, threshold = 0 }"]
    for n, name in enumerate(names):
        empty.write(f"{name}-val", texts[90 * n :][:15])
        empty.add(name, texts[90 * n :][15:90], f'val = ["{name}-val.jsonl"]')
    empty.build("--set", "shard.source_mb=5e-4")

    # A source is judged with those before it, and never by those after it.
    settings, val, train = MinHashSettings(ngram=1, rows=1), empty.texts("val"), empty.texts()
    for n, name in enumerate(names):
        firsts = first_of_cluster(texts[: 90 * (n + 1)], settings)
        kept = [texts[k] for k in range(90 * n, 90 * (n + 1)) if firsts[k] == k]
        assert val[name] + train[name] == kept
    clusters = dict(zip(texts, firsts, strict=True))
    listed = empty.json_lines("dropped")
    assert {entry["kept"]["source"] for entry in listed} == {"a", "b", None}
    for entry in listed:
        kept = entry["kept"]
        split = {"val": val, "train": train}[kept["split"]][kept["source"] or entry["source"]]
        assert split[kept["document"]] == kept["text"]
        assert clusters[kept["text"]] == clusters[entry["text"]]


@pytest.mark.slow
@pytest.mark.parametrize("chunk_entries", [10**6, 50])
def test_only_what_an_earlier_source_keeps_displaces_a_copy(empty, monkeypatch, chunk_entries):
    shrink_chunks(monkeypatch, chunk_entries)
    texts, empty.shared = random.Random(0).sample(drifting(0, 90), 90), [NEAR]
    for n, name in enumerate("abc"):
        empty.add(name, texts[30 * n :][:30])
    empty.build()
    instead = kept_instead(texts)
    kept = [text for n, text in enumerate(texts) if instead[n] == n]
    assert [text for its in empty.texts().values() for text in its] == kept
    pairs = [(entry["text"], entry["kept"]["text"]) for entry in empty.json_lines("dropped")]
    assert pairs == [(texts[n], texts[k]) for n, k in enumerate(instead) if k != n]


@pytest.mark.slow
def test_the_sources_share_one_search(empty, monkeypatch):
    read, checked_blocks = Counter(), signatures.checked_blocks
    monkeypatch.setattr(
        signatures, "checked_blocks", lambda *a: read.update([a[1].name]) or checked_blocks(*a)
    )
    texts = {name: [page(name), page(0) + f" {name}"] for name in "abcdef"}
    for name, dedup in zip(texts, ['"near"', '"near"', "true"] * 2, strict=True):
        empty.add(name, texts[name], f"clean.dedup = {dedup}")
    empty.build()
    assert list(read.values()) == [1] * 4
    assert [len(its) for its in empty.texts().values()] == [2, 1, 2, 1, 1, 2]

    read.clear()
    empty.write("a", [page("a"), page("other")])
    empty.build()
    assert list(read.values()) == [1] * 4
    assert [len(its) for its in empty.texts().values()] == [2, 2, 2, 1, 1, 2]
    assert not list(empty.out.glob("*/tmp/*"))


def test_a_source_without_signatures_displaces_only_exact_copies(empty):
    empty.add("books", [page(0), page(1)])
    empty.add("web", [page(0), page(1) + " Share this.", page(0) + " Share this."], NEAR)
    empty.build()
    assert empty.texts()["web"] == [page(1) + " Share this."]
    assert [entry["kept"]["text"] for entry in empty.json_lines("dropped")] == [page(0)] * 2


def test_a_source_that_was_moved_away_still_lists_its_duplicates(empty, tmp_path):
    empty.add("web", ["one"])
    empty.add("code", ["one", "two"], "clean.dedup = true")
    empty.build()
    moved = shutil.copytree(empty.out / "code", tmp_path / "moved")
    done = run_prep("dropped", moved)
    assert (done.returncode, "+++ kept in web@" in done.stdout) == (0, True)
    assert "is gone" in done.stderr


def test_damage_in_an_earlier_source_is_mended_by_the_next_build(empty):
    empty.add("web", ["one"])
    empty.add("code", ["one", "two"])
    empty.build()
    (docs,) = empty.out.glob("web/shards/*.docs")
    docs.write_bytes(bytes(docs.stat().st_size))
    empty.sources["code"].append("clean.dedup = true")
    assert "The next build writes it again" in empty.try_build().stderr
    empty.build()
    assert empty.texts() == {"web": ["one"], "code": ["two"]}


def test_a_source_may_lose_most_of_its_documents_to_a_new_order_but_not_to_new_input(empty):
    texts = sentences(60, seed=1)
    empty.shared.append("clean.dedup = true")
    empty.add("best", texts[:20])
    empty.add("web", texts[8:])
    empty.build()

    empty.sources = dict(reversed(empty.sources.items()))
    done = empty.try_build()
    assert done.returncode == 0, done.stderr
    assert "The changed recipe keeps 8 documents" in done.stderr
    assert empty.texts() == {"web": texts[8:], "best": texts[:8]}

    empty.write("web", texts[1:])
    done = empty.try_build()
    assert done.returncode == 1
    assert "The same recipe now keeps 1 documents" in done.stderr
