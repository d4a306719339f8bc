"""The scores on the page. Each document here is a number, which is also its score."""

import json

import pytest

from tests.support.commands import build, run_prep
from tests.support.corpus import manifest_of
from tests.support.pages import page_of, quotes, text_of
from tests.support.served import serve
from tests.support.takedowns import hash_of

SCORERS = """
def value(texts):
    return [None if text == "none" else float(text.split()[0]) for text in texts]

def parity(texts):
    return [text != "none" and int(text.split()[0]) % 2 for text in texts]
"""
TEXTS = [*(f"{n * 37 % 100} <b>" for n in range(100)), "none"]


@pytest.fixture
def scored(built, tmp_path):
    (code := tmp_path / "mine.py").write_text(SCORERS)
    scores = [f'score.{name}={{function="{code}:{name}"}}' for name in ("value", "parity")]
    return lambda *more: built({"a.jsonl": TEXTS}, *scores, "shard.source_mb=0.0005", *more)


def section(page, name="value"):
    return next(each for each in page.iter("section") if each.findtext("h2") == name)


def quoted(score):
    """Checks that each quote is labelled with its own score."""
    sides = quotes(score)
    assert all(text == f"{label.split()[-1]} <b>" for side in sides for label, text in side)
    return [[int(text.split()[0]) for _, text in side] for side in sides]


def test_a_score_is_drawn_from_before_select_with_its_cutoff(scored):
    score = section(page_of(data := scored("select.top={value=0.2}")))
    lowest = 100 - manifest_of(data)["splits"]["train"]["documents"]
    assert score.findtext(".//*[@class='limit']/i") == str(lowest)
    assert quoted(score) == [[lowest - 1, lowest - 2], [lowest, lowest + 1]]
    assert f"{lowest:.1f}% dropped" in text_of(score) and "0.99% are null" in text_of(score)
    bars = [bar.get("title") for bar in score.findall(".//*[@class='histogram']/div")]
    assert sum(float(title.split()[-1][:-1]) for title in bars) == pytest.approx(100)


def test_only_what_a_cutoff_itself_dropped_is_quoted_beside_it(scored):
    page = page_of(scored('select.where=[["value","<",50],["parity","=",1]]'))
    assert quoted(section(page)) == [[50, 51], [49, 47]]
    assert "select.where keeps = 1" in text_of(section(page, "parity"))


def test_without_a_cutoff_documents_come_from_along_the_scale(scored):
    assert quoted(section(page_of(scored()))) == [[9, 49], [89, 98]]


def test_a_url_shows_the_same_and_a_copy_only_what_was_kept(scored, hub, tmp_path):
    data, cache = scored('select.where=[["value",">",60]]'), ("--cache-dir", tmp_path / "cache")
    here = text_of(section(page_of(data)))
    assert text_of(section(page_of(data, *cache, where=serve(hub, data)))) == here

    assert run_prep("sync", data, tmp_path / "copy").returncode == 0
    url = serve(hub, tmp_path / "copy")
    hub.fail(r".*\.log", 403, times=9)
    score = section(page_of(data, *cache, where=url))
    assert "Only the kept documents" in text_of(score) and min(quoted(score)[0]) > 60
    local, remote = (run_prep("inspect", each, "--json", *cache) for each in (data, url))
    assert json.loads(local.stdout)["columns"] == json.loads(remote.stdout)["columns"]


def test_an_earlier_version_whose_candidates_are_gone_says_so(scored):
    before = manifest_of(data := scored('select.where=[["value",">",60]]'))["version"]
    # Other ids share the files of the scores. Other documents share nothing.
    changes = {"tokenizer.eos=false": "no longer has their text", "clean.min_chars=6": "Only the"}
    for change, note in changes.items():
        scored('select.where=[["value",">",70]]', change)
        assert run_prep("gc", data, "--keep", 3).returncode == 0
        assert note in text_of(section(page_of(data, where=f"{data}@{before}")))


def test_each_source_of_a_mix_has_its_columns_and_its_page(scored, tmp_path):
    pool, mix = scored(), tmp_path / "mix"
    (recipe := tmp_path / "mix.toml").write_text(
        f'[sources.low]\nweight = 1\ntrain = ["{pool}"]\nselect.where = [["value", "<", 10]]\n'
        f'[sources.high]\nweight = 1\ntrain = ["{pool}"]\nselect.where = [["value", ">=", 90]]\n'
    )
    build(recipe, "--out", mix, "--executor", "inline")
    sources = json.loads(run_prep("inspect", mix, "--json").stdout)["sources"]
    assert [each["dataset"]["columns"]["value"]["p50"] for each in sources.values()] == [4, 94]
    assert quoted(section(page_of(mix, "--source", "high"))) == [[89, 88], [90, 91]]


def test_a_takedown_reaches_the_scores_and_what_was_built_from_them(scored, tmp_path):
    (listed := tmp_path / "takedowns.txt").write_text("")
    settings = f"clean.exclude={listed}", 'select.where=[["value",">",60]]'
    data, second = scored(*settings), tmp_path / "second"
    build(data, "--out", second, "--executor", "inline", "--set", 'select.where=[["value",">",61]]')
    assert all("61 <b>" in text_of(page_of(each)) for each in (data, second))

    listed.write_text(f"{hash_of('60 <b>')}\n{hash_of('61 <b>')}")
    assert not any("<b>" in text_of(page_of(each)) for each in (data, second))
    assert quoted(section(page_of(scored(*settings)))) == [[59, 58], [62, 63]]
    build(data, "--out", second, "--executor", "inline", "--set", 'select.where=[["value",">",63]]')
    assert quoted(section(page_of(second))) == [[63, 62], [64, 65]]
