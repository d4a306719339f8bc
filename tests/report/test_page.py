from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.report.page.length_chart import histogram
from tests.support.commands import run_prep
from tests.support.pages import items, page_of


def excerpts(page):
    return [[span.text or "" for span in p.findall("span")] for p in page.findall(".//figure/p")]


def test_the_page_fetches_nothing_and_corpus_markup_stays_text(built):
    text = '</span></p><script>alert(1)</script><img src="x"> &amp; {{ 7*7 }} \x1b[2J\x00\u202e'
    built({"a.jsonl": [text]})
    page = page_of(built({'"><img src=x onerror=y>.jsonl': ["<b>"]}, 'tokenizer.special=["<hr>"]'))

    tags = {element.tag for element in page.iter()}
    assert not tags & {"script", "img", "link", "iframe", "a", "hr"}
    assert not {"src", "href", "onerror"} & {key for node in page.iter() for key in node.attrib}
    assert not any(word in page.find("head/style").text for word in ("url(", "@import"))

    shown = text.replace("\x1b", r"\x1b").replace("\x00", r"\x00").replace("\u202e", r"\u202e")
    assert ["".join(spans[:-1]) for spans in excerpts(page)] == ["<b>", shown]
    for section in ("sources", "samples", "changes"):
        assert '"><img src=x onerror=y>' in "".join(page.find(f".//*[@id='{section}']").itertext())


def test_each_token_of_a_sample_has_a_patch_and_an_id(built):
    page = page_of(built({"a.jsonl": ["hé!", "x" * 149 + "☃" * 20]}, "tokenizer.eos=false"))
    assert excerpts(page) == [["h", "", "é", "!"], ["x"] * 149 + [""]]
    assert [int(span.get("title")) for span in page.find(".//figure/p")] == list("hé!".encode())
    assert page.find(".//figure/p/i").text == "and 59 more"


def test_a_pair_has_two_excerpts(built):
    pair = {"text": "ab", "answer": "c"}
    page = page_of(built({"a.jsonl": [pair]}, "source.target_field=answer"))
    assert [spans[:-1] for spans in excerpts(page)] == [["a", "b"], ["c"]]


def test_commonest_tokens_are_counted(built):
    text = "banana bandana and an ant"
    page = page_of(built({"a.jsonl": [text]}, "tokenizer.eos=false"))
    counts = Counter(text.replace(" ", "␣")).most_common()
    assert items(page, "commonest") == [[token, f"{n / len(text):.1%}"] for token, n in counts]


def test_a_sample_of_tokens_reaches_the_whole_split_and_says_so(built, monkeypatch):
    monkeypatch.setattr("prep.report.page.tokens.MOST_TOKENS", 2000)
    texts = ["a" * 100] * 100 + ["z" * 100] * 300
    page = page_of(built({"a.jsonl": texts}, "tokenizer.eos=false", "shard.source_mb=0.01"))
    assert items(page, "commonest") == [["z", "~75.0%"], ["a", "~25.0%"]]
    assert "a sample of 2,000 tokens" in page.find(".//*[@id='commonest']/p").text


@pytest.mark.parametrize("unit_mb", [128, 0.0002])
def test_each_file_gets_its_share_of_the_tokens(built, unit_mb):
    files = {"a.jsonl": ["x" * 9] * 10, "b.jsonl": [""], "c/d.jsonl": ["y" * 19] * 15}
    page = page_of(built(files, f"shard.source_mb={unit_mb}"))
    assert items(page, "sources") == [["c/d.jsonl", "75.0%"], ["a.jsonl", "25.0%"]]


def test_many_files_are_grouped_by_folder_and_the_smallest_lumped(built):
    files = {f"web/{day}/{n}.jsonl": ["x" * 8] for day in range(3) for n in range(3)}
    files |= {f"note{n:02}.jsonl": ["x"] for n in range(12)}
    files |= {"books/a.jsonl": ["x" * 94]}
    shares = items(page_of(built(files)), "sources")
    assert shares[:3] == [["books/", "47.5%"], ["web/", "40.5%"], ["note00.jsonl", "1.0%"]]
    assert shares[9:] == [["5", "others", "5.0%"]]


def test_a_page_that_cannot_be_written_is_explained(built, tmp_path):
    done = run_prep("inspect", built({"a.jsonl": ["x"]}), "--html", tmp_path)
    assert done.returncode == 1 and "Cannot write" in done.stderr


@given(
    st.lists(st.integers(0, 40) | st.integers(0, 2**31 - 1), min_size=1, max_size=40),
    st.integers(1, 50) | st.integers(1, 2**31 - 1),
)
def test_each_bar_holds_the_documents_that_it_names(lengths, seq_len):
    chart = histogram(np.sort(np.array(lengths, np.int32)), seq_len)
    for bar in chart.bars:
        inside = sum(bar.shortest <= length <= bar.longest for length in lengths)
        assert bar.share == inside / len(lengths)
        assert bar.width > 0 and 0 <= bar.height <= 1
    assert sum(bar.share for bar in chart.bars) == pytest.approx(1)
    assert sum(bar.width for bar in chart.bars) == pytest.approx(1)
    assert chart.too_long == pytest.approx(np.mean(np.array(lengths) > seq_len))
