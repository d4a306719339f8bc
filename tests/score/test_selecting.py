"""[select], held against plain Python over the same texts."""

import json
import math
from collections import Counter
from zlib import crc32

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from prep.select import threshold
from prep.tasks.executor import Executor
from tests.support.commands import run_prep
from tests.support.corpus import manifest_of, sentences, texts_of

TIES = "score.quality.args.levels=5"


def quality(text, levels=2**32):
    return crc32(text.encode()) % levels


def tie_break(text):
    return int.from_bytes(xxhash.xxh3_128_digest(text.encode())[8:], "little")


def splits_of(folder):
    return texts_of(folder), texts_of(folder, "val")


def dropped(folder, *flags):
    done = run_prep("dropped", folder, "--json", *flags)
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


@given(
    st.lists(st.tuples(*[st.sampled_from([0, 1, 2**16, 2**63, 2**64 - 1])] * 2, st.integers(1, 5))),
    st.integers(0, 40),
)
@settings(max_examples=60)
def test_the_border_is_where_sorting_puts_it(rows, limit):
    ranks = [(first, second, n) for n, (first, second, _) in enumerate(rows)]
    total, expected = 0, None
    for rank in sorted(ranks):
        if (total := total + rows[rank[2]][2]) > limit:
            expected = rank
            break

    def ranked(n):
        return threshold.Ranked(np.array([ranks[n]], np.uint64), np.array([rows[n][2]]))

    jobs, executor = [range(n, len(rows), 2) for n in (0, 1)], Executor("inline", 1, None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threshold, "MOST_SORTED", 2)
        found = threshold.first_left_out(ranked, jobs, len(rows), lambda _: limit, executor)
    assert found == expected
    before = threshold.come_before(np.array(ranks, np.uint64).reshape(-1, 3), found)
    assert before.tolist() == [found is None or rank < found for rank in ranks]


@pytest.mark.parametrize("most_sorted", [40, 1000])
@pytest.mark.parametrize("levels", [5, 2**32])
def test_top_is_exact_and_validation_meets_its_cut_off(site, monkeypatch, levels, most_sorted):
    monkeypatch.setattr(threshold, "MOST_SORTED", most_sorted)
    site.define(
        "def signed(texts, levels):\n"
        "    return [(q - levels // 2) / 8 if q % 7 else None for q in quality(texts, levels)]"
    )
    score = f"score.quality={{function='mine.py:signed', args.levels={levels}}}"
    site.build(score)
    (train, val), values = splits_of(site.out), site.column()
    for share in 0.1, 0.7, 1:
        done = site.build(
            score, "select.where=[['tokens', '>', 50]]", f"select.top.quality={share}"
        )
        long = [text for text in train if len(text.encode()) + 1 > 50]
        known = (text for text in long if values[text] is not None)
        best = sorted(known, key=lambda text: (-values[text], tie_break(text)))
        best = best[: math.ceil(round(share * len(long), 6))]
        cutoff = values[best[-1]]
        passing = [t for t in val if len(t.encode()) >= 50 and values[t] is not None]
        assert splits_of(site.out) == (
            [text for text in train if text in best],
            [text for text in passing if values[text] >= cutoff],
        )
        assert (done["cutoffs"], done["scored"]) == ({"quality": cutoff}, {"quality": 0})
        assert done["units"]["built"] == 0


def test_top_is_exact_among_copies_of_one_text(site):
    site.write("a.jsonl", [site.texts[0]] * 300)
    done = site.build("source.val_fraction=0", "select.top.quality=0.07")
    assert done["splits"]["train"]["documents"] == 21


def test_a_smaller_budget_gives_a_subset_and_spares_validation(site):
    site.build()
    larger, val = splits_of(site.out)
    for budget in 10**6, 9000, 3000, 500:
        tokens = site.build(f"select.tokens={budget}")["splits"]["train"]["tokens"]
        train = texts_of(site.out)
        assert set(train) <= set(larger) and texts_of(site.out, "val") == val
        assert budget - 100 < tokens <= budget or train == larger
        larger = train


def test_the_budget_does_not_favour_the_winners_of_ties(site):
    site.write("a.jsonl", sentences(2000))
    keys = "shard.source_mb=1", "score.quality.args.levels=2", "select.top.quality=0.6"
    site.build(*keys, "select.tokens=20000")
    counts = Counter(quality(text, 2) for text in texts_of(site.out))
    assert 0.08 < counts[0] / counts.total() < 0.25  # A sixth of what `top` keeps.


@pytest.mark.parametrize(
    "where, meets",
    [
        ("[['n', '!=', 4]]", lambda n: n % 5 and n != 4),
        ("[['n', 'not in', [1, 2.0]], ['n', '<', 7.5]]", lambda n: n in (3, 4, 6, 7)),
        ("[[['kind', '=', 'k1']], [['n', '>', 280]]]", lambda n: n % 3 == 1 or (n > 280 and n % 5)),
        ("[['kind', 'not in', ['k1']]]", lambda n: n % 3 == 2),
        ("[['day', '>=', 2024-01-20]]", lambda n: n % 28 >= 19),
        ("[['odd', '==', true]]", lambda n: n % 2),
    ],
)
def test_where_reads_kept_fields_and_a_null_meets_nothing(site, where, meets):
    def record(n, text):
        kind, day = f"k{n % 3}" if n % 3 else None, f"2024-01-{n % 28 + 1:02}"
        return {"text": text, "n": n if n % 5 else None, "kind": kind, "day": day, "odd": n % 2 > 0}

    site.write("a.jsonl", [record(*each) for each in enumerate(site.texts)])
    site.build("score.quality=", "source.keep_fields=n,kind,day,odd", f"select.where={where}")
    train, val = splits_of(site.out)
    assert {*train, *val} == {text for n, text in enumerate(site.texts) if meets(n)}


def test_its_drops_are_accounted_for_like_all_others(site):
    site.write("b.jsonl", site.texts[:40])
    keys = TIES, "clean.dedup=true", "select.where=[['quality', '>', 0]]", "select.tokens=4000"
    site.build()  # The shrink guard must let the next one pass.
    done = site.run(*keys, "select.top.quality=0.5")
    assert done.returncode == 0 and "cut-off quality >= " in done.stdout
    records = site.build(*keys, "select.top.quality=0.5")["records"]
    listed, kept = dropped(site.out), dict(zip(["train", "val"], splits_of(site.out), strict=True))
    assert Counter(each["reason"] for each in listed) == +Counter(records["dropped"])
    assert [stage["step"] for stage in records["funnel"]] == ["read", "dedup", "select"]
    left = [*kept["train"], *kept["val"]]
    last = records["funnel"][-1]
    assert (last["documents"], last["bytes"]) == (len(left), len("".join(left).encode()))
    unwanted = [each["text"] for each in dropped(site.out, "--reason", "select.where")]
    assert unwanted == [text for text in site.texts if quality(text, 5) == 0]
    reasons = {each["text"]: each["reason"] for each in dropped(site.out, "--reason", "select")}
    assert sorted([*reasons, *left]) == sorted(site.texts)
    for copy in dropped(site.out, "--reason", "duplicate"):
        first = copy["kept"]
        assert site.texts[first["origin"]["number"] - 1] == copy["text"]
        assert first.get("dropped_as") == reasons.get(copy["text"])
        assert "dropped_as" in first or kept[first["split"]][first["document"]] == copy["text"]


def test_after_gc_a_looser_selection_still_costs_nothing(site):
    site.build("clean.dedup=true", "select.top.quality=0.1", flags=["--keep", "1"])
    done = site.build("clean.dedup=true", "select.top.quality=0.9")
    assert (done["units"]["built"], done["scored"]) == (0, {"quality": 0})
    site.recipe.write_text(site.recipe.read_text() + "select = { top.quality = 0.1, tokens = 99 }")
    assert site.build("select=")["records"]["kept"] == 300


def test_verify_finds_damage_to_a_shard_that_only_a_looser_selection_needs(site):
    site.build()
    whole = site.out / manifest_of(site.out)["splits"]["train"]["shards"][0]["bin"]
    site.build("select.top.quality=0.1")
    whole.write_bytes(bytes(whole.stat().st_size))
    assert run_prep("verify", site.out).returncode == 1
    done = site.build("select.top.quality=0.9")
    assert (done["units"]["built"], done["scored"]) == (1, {"quality": 0})


def test_a_copy_of_a_validation_document_never_returns_to_training(site):
    site.write("../val.jsonl", [{"text": text, "n": 0} for text in site.texts[:20]])
    site.write("a.jsonl", [{"text": text, "n": 1} for text in site.texts])
    held_out = "source.val=val.jsonl", "source.keep_fields=n", "select.where=[['n', '=', 1]]"
    site.build(*held_out)
    assert splits_of(site.out) == (site.texts[20:], [])


@pytest.mark.parametrize("dedup", ["false", "true", "near"])
def test_two_buckets_of_one_pool_lose_nothing_to_each_other(site, dedup):
    site.write("b.jsonl", site.texts[:40])
    site.recipe.write_text(
        site.recipe.read_text().replace('train = ["in"], ', "")
        + 'sources.best = { train = ["in"], weight = 3, select.where = [["quality", ">=", 3]] }\n'
        + 'sources.rest = { train = ["in"], weight = 1, select.where = [["quality", ">=", 1]] }\n'
    )
    done = site.build(TIES, f"clean.dedup={dedup}")
    assert site.scored() == sorted(site.texts)
    levels = {
        name: sorted({text for split in splits_of(site.out / name) for text in split})
        for name in done["sources"]
    }
    wanted = {"best": {3, 4}, "rest": {1, 2, 3, 4} if dedup == "false" else {1, 2}}
    assert levels == {
        name: sorted(text for text in site.texts if quality(text, 5) in wanted[name])
        for name in wanted
    }
    across = [each for each in dropped(site.out) if (each.get("kept") or {}).get("source")]
    assert all(each["kept"]["text"] == each["text"] for each in across)
    assert bool(across) == (dedup != "false")
    # The second source all but empties, and that is no reason for the shrink guard to stop it.
    site.build(TIES, f"clean.dedup={dedup}", "sources.best.select.where=[['tokens', '>', 50]]")


def test_a_new_or_renamed_source_uses_the_scores_and_commit_of_the_others(site, monkeypatch):
    latest, commits = iter("abcd"), set()

    def pinned(scorer, pin):  # As if the model on the Hub changed all the time.
        commits.add(pin("model@main", latest.__next__))
        return scorer

    monkeypatch.setattr("prep.score.function.FunctionScorer.pinned", pinned)
    shared = site.recipe.read_text().replace('train = ["in"], ', "")
    for names in ["old"], ["first", "old"], ["renamed"]:
        sources = (f'sources.{name} = {{ train = ["in"], weight = 1 }}\n' for name in names)
        site.recipe.write_text(shared + "".join(sources))
        site.build()
        assert site.column(out=site.out / names[0]) == {t: quality(t) for t in site.texts}
    assert site.scored() == sorted(site.texts) and commits == {"a"}


@pytest.mark.parametrize(
    "setting, message, scored",
    [
        ("select.top.qualty=0.1", "no column 'qualty'. Did you mean quality?", 0),
        ("select.where=[['copies', '>', 1]]", "Set clean.dedup", 0),
        ("select.where=[['tokens', '>', '1']]", "holds numbers", 0),
        ("select.where=[['tokens', '~', 1]]", "select.where: '~' is none of", 0),
        ("select.top.quality=10", "a share, above 0 and up to 1", 0),
        ("select.tokens=0", "a number of tokens", 0),
        ("select.where=[['quality', '=', 'high']]", "holds numbers", 60),
    ],
)
def test_a_mistake_is_found_before_any_long_work(site, setting, message, scored):
    done = site.run(setting)
    assert done.returncode == 2 and message in done.stderr
    assert len(site.scored()) <= scored and (scored or not list(site.out.glob("shards/*")))


def test_a_score_of_nothing_but_nulls_meets_no_condition_on_text(site):
    site.define("def quality(texts): return [None] * len(texts)")
    done = site.run("select.where=[['quality', '>=', 'b']]")
    assert done.returncode == 1 and "[select] leaves no documents" in done.stderr


def test_a_selection_that_keeps_nothing_is_not_published(site):
    done = site.run("select.where=[['quality', '<', 0]]")
    assert done.returncode == 1 and "[select] leaves no documents" in done.stderr
    assert len(dropped(site.out)) == 300
