"""The funnel and the filter rules on the page."""

import json
import math
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.dataset import open_dataset
from prep.report.page.cut_chart import Limit, cut_chart
from prep.select.drop_log import DropLog
from tests.support.commands import build, run_prep
from tests.support.corpus import sentences
from tests.support.fasttext_model import classifier
from tests.support.pages import items, page_of, quotes, text_of
from tests.support.takedowns import hash_of

ONLY_WORDS = '{step="gopher_quality",min_words=10,min_stop_words=0}'


def words(count, word="kettle"):
    return " ".join([word] * count)


def steps(*tables):
    return f"clean.steps=[{','.join(tables)}]"


def rules(page):
    return {rule.findtext("summary/span"): rule for rule in page.findall(".//*[@class='rule']")}


def test_the_funnel_draws_what_is_left_and_what_went(built):
    texts = ["a" * 50, "b" * 5, "mail ann@kettle.org" + "!" * 26]
    page = page_of(
        built(
            {"a.jsonl": texts}, steps('{step="pii",email_replacement="@@@@"}'), "clean.min_chars=9"
        )
    )
    assert page.findtext(".//*[@id='funnel']/h2") == "What is left after each step"
    assert items(page, "funnel") == [
        ["read", "3", "docs", "100", "B", "100%"],
        ["pii", "3", "docs", "90", "B", "90.0%"],
        ["length", "2", "docs", "85", "B", "85.0%"],
    ]
    stacks = page.findall(".//*[@id='funnel']//*[@class='stack']")
    widths = [[float(part.get("style")[7:-1]) for part in stack] for stack in stacks]
    assert widths == [[100, 0, 0], [90, 0, 10], [85, 5, 0]]  # Left, dropped and cut.


@pytest.mark.parametrize("unit_mb", [128, 0.0005])
def test_a_rule_shows_its_limit_and_the_nearest_documents_on_either_side(built, unit_mb):
    texts = ["", *(words(n) for n in (30, 2, 9, 12, 7, 10, 40)), words(20, "is")]
    data = built({"a.jsonl": texts}, steps(ONLY_WORDS), f"shard.source_mb={unit_mb}")
    found = rules(page_of(data))
    few, short = found["gopher_quality.too_few_words"], found["gopher_quality.short_words"]
    assert list(found)[:2] == ["gopher_quality.too_few_words", "gopher_quality.short_words"]
    assert text_of(few.find("summary")).endswith("min_words = 10 3")
    assert "gets 8 and drops 3" in text_of(few) and "gets 5 and drops 1" in text_of(short)
    assert quotes(few) == [[(str(n), words(n)) for n in side] for side in [(9, 7), (10, 12)]]
    assert quotes(short)[0] == [("2", words(20, "is"))]


def test_values_are_counted_in_full_and_on_the_text_that_the_step_got(built):
    sentence = "The cat and the dog have to be with that man of ours."
    texts = ["\n".join(["Menu", *[sentence] * n]) for n in (2, 9)]
    tables = (
        '"c4"',
        '{step="gopher_quality",min_words=1}',
        '{step="fineweb",max_repeated_line_chars=1}',
    )
    found = rules(page_of(built({"a.jsonl": texts}, steps(*tables))))
    assert [side[0][0] for side in quotes(found["c4.too_few_sentences"])] == ["2", "9"]
    assert quotes(found["gopher_quality.few_stop_words"]) == [[("8", "\n".join([sentence] * 9))]]
    # A full stop counts as a word here.
    assert quotes(found["fineweb.newlines"])[0][0][0] == f"{8 / (9 * 14):.4g}"


def test_a_classifier_step_is_charted_while_its_model_is_there(built, tmp_path):
    model = tmp_path / "model.bin"
    model.write_bytes(classifier({"good": {"tea": math.log(3)}, "bad": {"spam": math.log(4)}}))
    step = f'{{step="fasttext",model="{model}",label="good"}}'
    data = built({"a.jsonl": ["tea", "spam"]}, steps(step))
    low, high = quotes(rules(page_of(data))["fasttext.low_score"])
    assert [(float(label), text) for label, text in low + high] == [(0.2, "spam"), (0.75, "tea")]
    model.unlink()
    page = page_of(data)
    assert quotes(rules(page)["fasttext.low_score"]) == [[(None, "spam")]]
    assert "no chart" in text_of(page) and "model.bin" in text_of(page)


def test_the_sample_is_bounded_and_keeps_to_what_the_build_read(built, monkeypatch):
    files = {"a.jsonl": ["x" * n for n in range(1, 41)]}
    page = page_of(built(files, "clean.min_chars=5", "source.limit=6"))
    assert "gets 10 and drops 4" in text_of(rules(page)["too_short"])
    monkeypatch.setattr("prep.report.page.source_sample.MOST_RECORDS", 8)
    page = page_of(built(files, "clean.min_chars=11"))
    assert "gets 8 and drops 8" in text_of(rules(page)["too_short"])
    assert text_of(rules(page)["too_short"].find("summary")).endswith("min_chars = 11 10")


def test_plain_keys_keep_their_counts_in_a_funnel_that_has_no_row_for_them(built):
    settings = "clean.strip=true", "clean.min_chars=3", 'select.where=[["tokens","<",9]]'
    page = page_of(built({"a.jsonl": ["a", " b ", "cdef", "x" * 50]}, *settings))
    assert [text_of(rule.find("summary")) for rule in rules(page).values()] == [
        "too_short min_chars = 3 2"
    ]
    assert [row[:2] for row in items(page, "funnel")] == [["usable", "2"], ["select", "1"]]


def test_the_most_repeated_lines_are_listed_until_a_takedown(built, tmp_path):
    (listed := tmp_path / "takedowns.txt").write_text("")
    footer = "<hr> " + " ".join(f"notice{n}" for n in range(20))
    texts = [f"{' '.join(sentences(6, seed))}\n{footer}" for seed in range(4)]
    data = built({"a.jsonl": texts}, "clean.dedup_paragraphs=true", f"clean.exclude={listed}")
    assert items(page_of(data), "repeated") == [[*footer.split(), "3"]]
    listed.write_text(hash_of(texts[0]))
    assert "notice" not in text_of(page_of(data)) + run_prep("inspect", data).stdout


def test_a_takedown_hides_the_values_of_a_dataset_and_of_a_plain_copy(built, tmp_path):
    (listed := tmp_path / "takedowns.txt").write_text("")
    settings = f"clean.exclude={listed}", 'source.keep_fields=["again=text"]'
    data, second = built({"a.jsonl": ["Jane", "Ann"]}, *settings), tmp_path / "second"
    build(data, "--out", second, "--executor", "inline")
    assert "Jane" in run_prep("inspect", second).stdout
    listed.write_text(hash_of("Jane"))
    shown = run_prep("inspect", data, "--json").stdout + run_prep("inspect", second).stdout
    assert '"commonest": null' in shown and "second, version" in shown
    assert "Jane" not in shown + text_of(page_of(second))


def test_dropped_text_stays_text_and_is_masked_as_the_recipe_asks(built):
    text = "<script>x</script> ann@kettle.org"
    page = page_of(built({"a.jsonl": [text, words(20)]}, steps(ONLY_WORDS, '"pii"')))
    assert "script" not in {element.tag for element in page.iter()}
    assert "ann@" not in text_of(page)
    shown = quotes(rules(page)["gopher_quality.too_few_words"])[0][0][1]
    assert shown == "<script>x</script> email@example.com"


@pytest.mark.parametrize("rewrites", [False, True])
def test_a_function_is_neither_run_nor_recorded(built, tmp_path, rewrites):
    code = tmp_path / "mine.py"
    body = f"None if 'boat' in text else text + ' more' * {rewrites}"
    code.write_text(f"def mine(text, record, key):\n    return {body}\n")
    function = f'{{step="function",function="{code}:mine",args={{key="s3cret"}}}}'
    data = built({"a.jsonl": ["boat", words(3), words(20)]}, steps(function, ONLY_WORDS))
    code.write_text("raise SystemExit")
    page = page_of(data)
    dropped, few = list(rules(page).values())[:2]
    assert quotes(dropped) == [[(None, "boat")]] and quotes(few)[0][0][1] == words(3)
    assert ("gets 2 and drops 1" in text_of(few)) != rewrites
    assert ("step function rewrites the text" in text_of(page)) == rewrites
    assert "s3cret" not in repr(DropLog.load(open_dataset(data).store, open_dataset(data).version))


def test_a_step_that_now_judges_otherwise_gets_no_chart(built, monkeypatch):
    data = built({"a.jsonl": ["ab", "abcdef"]}, "clean.min_chars=3")
    monkeypatch.setattr("prep.steps.plain.Length.apply", lambda self, documents: documents)
    page = page_of(data)
    assert "no longer drops" in text_of(page) and page.find(".//*[@class='chart']") is None


def test_without_the_source_the_counts_remain(built, tmp_path):
    data = built({"a.jsonl": ["gone for good", "x" * 50]}, "clean.min_chars=20")
    assert not any(b"gone for" in path.read_bytes() for path in data.rglob("*") if path.is_file())
    shutil.rmtree(tmp_path / "corpus")
    page = page_of(data)
    assert "a.jsonl has changed or moved" in text_of(page) and "gone for" not in text_of(page)
    assert text_of(rules(page)["too_short"].find("summary")) == "too_short 1"


def test_taken_down_text_never_shows(built, tmp_path):
    secret = f"Jane lives at Quay Road. {' '.join(sentences(8))}"
    near_copy, others = f"{secret} Bye.", [words(300), "An ordinary short page"]
    listed = tmp_path / "takedowns.txt"
    listed.write_text("")
    files = {"a.jsonl": [f" {secret}", near_copy, *others]}
    settings = f"clean.exclude={listed}", "clean.strip=true", "clean.dedup=near"
    data = built(files, *settings, "clean.min_chars=30")
    before = json.loads((data / "manifest.json").read_text())["version"]
    assert "Jane" in text_of(page_of(data))

    listed.write_text(hash_of(secret))
    page = text_of(page_of(data))  # No build has seen the hash yet.
    assert "Jane" not in page and "before the last takedown" in page
    for least in 30, 1000:  # Excluded by the build, and then dropped before the build would look.
        page = text_of(page_of(built(files, *settings, f"clean.min_chars={least}")))
        assert "Jane" not in page and "An ordinary" in page
    assert "Jane" not in text_of(page_of(data, where=f"{data}@{before}"))


def test_a_takedown_that_no_build_has_met_may_be_any_dropped_document(built, tmp_path):
    (listed := tmp_path / "takedowns.txt").write_text(hash_of("<Jane>"))
    settings = f"clean.exclude={listed}", "clean.min_chars=9", "clean.template=<{text}>"
    page = text_of(page_of(built({"a.jsonl": ["Jane", words(9)]}, *settings)))
    assert "Jane" not in page and "never matched" in page and "gets 2 and drops 1" in page


_numbers = st.integers(0, 12) | st.integers(-(10**9), 10**9) | st.floats(-1e6, 1e6, width=32)


@given(st.lists(_numbers, min_size=1, max_size=60), _numbers, st.booleans())
def test_a_chart_holds_every_value_on_its_own_side_of_the_limit(values, limit, is_lower):
    values = np.array(values, float)
    dropped = values < limit if is_lower else values > limit
    chart = cut_chart(values, dropped, [Limit(limit, equal_is_above=is_lower)])
    border = round(chart.limits[0][1] * len(chart.bars))
    below = sum(bar.share for bar in chart.bars[:border])
    assert below == pytest.approx(np.mean(dropped if is_lower else ~dropped))
    assert sum(bar.share for bar in chart.bars) == pytest.approx(1) and len(chart.bars) < 40
    assert all(-1e-6 <= place <= 1 + 1e-6 for _, place in chart.ticks + chart.limits)
