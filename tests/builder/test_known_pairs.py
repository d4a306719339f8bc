"""After a small change, near deduplication searches only the documents that it affects."""

import random

import numpy as np
import pytest

from prep.select import near_copies
from tests.builder.test_near_copies import drifting, kept_instead, templated
from tests.builder.test_near_duplicates import TRAIN_ONLY, page
from tests.support.commands import run_prep
from tests.support.corpus import build_small, published, shrink_chunks, texts_of, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture
def searched(monkeypatch):
    """Gains the number of documents that each build searches."""
    link, counts = near_copies.link_entries, []

    def counting(corpus, inputs, count_of, *rest):
        counts.append(sum(map(count_of, inputs)) // 15)
        return link(corpus, inputs, count_of, *rest)

    monkeypatch.setattr(near_copies, "link_entries", counting)
    return counts


def pairs_of(out):
    files = out.glob("cache/*.pairs")
    return sorted(pair for file in files for pair in np.fromfile(file, "<u8,<u8").tolist())


@pytest.mark.parametrize(("seed", "chunk_entries"), [(0, 10**6), (1, 100)])
def test_any_history_gives_the_pairs_of_a_clean_build(
    tmp_path, monkeypatch, searched, seed, chunk_entries
):
    shrink_chunks(monkeypatch, chunk_entries)
    draw, source, out = random.Random(seed), tmp_path / "in", tmp_path / "out"
    pool = [*drifting(0, 40), *drifting(1, 40), *templated(30), *map(page, range(2, 60))]
    flags = *TRAIN_ONLY, "--set", "shard.source_mb=0.02"
    files = {name: draw.choices(pool, k=14) for name in "bdfhjlnp"}
    # A file is added first, last and between, and then removed, edited and moved.
    for step, change in enumerate(["", "+a", "+z", "+g", "-b", "+f", "-a", "d>y", "-z +c"]):
        for word in change.split():
            if word[0] == "+":
                files[word[1]] = draw.choices(pool, k=14)
            else:
                texts = files.pop(name := word.lstrip("-")[0])
                (source / f"{name}.jsonl").unlink()
                files |= {word[2]: texts} if ">" in word else {}
        for name, texts in files.items():
            write_jsonl(source / f"{name}.jsonl", texts)
        build_small(source, out, *flags)
        texts = [text for name in sorted(files) for text in files[name]]
        assert texts_of(out) == [texts[n] for n, k in enumerate(kept_instead(texts)) if k == n]
        assert (searched[-1] < len(texts)) == bool(change)
        build_small(source, clean := tmp_path / f"clean-{step}", *flags)
        assert pairs_of(out) and pairs_of(out) == pairs_of(clean)
        assert published(out) == published(clean)
        assert not list(out.glob("tmp/*"))


@pytest.mark.parametrize("damaged", [None, "cache/pairs", "cache/*.pairs"])
def test_the_pairs_outlive_gc_and_their_loss_costs_only_time(tmp_path, searched, damaged):
    source, out = tmp_path / "in", tmp_path / "out"
    write_jsonl(source / "b.jsonl", [*map(page, range(20)), page(0).upper()])
    build_small(source, out, *TRAIN_ONLY)
    assert run_prep("gc", out, "--keep", 1).returncode == 0
    if damaged:
        (file,) = out.glob(damaged)
        file.write_bytes(bytes(file.stat().st_size))
    write_jsonl(source / "a.jsonl", [page(1).upper()])
    build_small(source, out, *TRAIN_ONLY)
    assert texts_of(out) == [page(1).upper(), page(0), *map(page, range(2, 20))]
    assert searched == [21, 22 if damaged else 2]

    build_small(source, out, "--val-fraction", 0, "--set", "clean.dedup=true", "--keep", 1)
    assert not pairs_of(out)
