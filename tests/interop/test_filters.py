"""The four filters give datatrove's verdicts and texts."""

import contextlib
import gzip
import json
import random
import re
import sysconfig
from dataclasses import fields
from pathlib import Path

import pytest

from prep.steps.c4 import C4
from prep.steps.fineweb import FineWeb
from prep.steps.gopher_quality import GopherQuality
from prep.steps.gopher_repetition import GopherRepetition
from tests.support.paths import shared
from tests.support.steps import outcomes
from tests.support.web_text import CUT_BY_SPACY

pytestmark = [pytest.mark.interop, pytest.mark.slow]

PAGE_CHARS = 1500
AGREEMENT = 0.995


def installed_prose():
    """Python's manual, and the READMEs and licences of the installed packages, cut into pages."""
    from pydoc_data.topics import topics

    packages = Path(sysconfig.get_path("purelib"))
    files = [*packages.glob("*.dist-info/METADATA"), *packages.glob("*.dist-info/**/LICENSE*")]
    texts = [path.read_text("utf-8", "replace") for path in sorted(files) if path.is_file()]
    pages = {
        text[start : start + PAGE_CHARS]: None
        for text in [*topics.values(), *texts]
        for start in range(0, min(len(text), 10 * PAGE_CHARS), PAGE_CHARS)
    }
    return list(pages)


def oddly_spaced(pages):
    """With CRLF, and now and then a space or a line break of another kind."""
    rng, spaces = random.Random(0), [" "] * 100 + ["  ", "\u200b ", *"\t\f\xa0\u2003\u2028\u3000"]
    return [re.sub(" ", lambda _: rng.choice(spaces), page).replace("\n", "\r\n") for page in pages]


def pages_of(name):
    if name == "installed":
        pages = installed_prose()
        return pages[::2] + oddly_spaced(pages[1::2])
    with gzip.open(shared(name)) as lines:
        return [json.loads(line)["text"] for line in lines]


def by_datatrove(filters, text):
    from datatrove.data import Document

    document = Document(text, "page")
    return document.text if all(one.filter(document) is True for one in filters) else None


@pytest.mark.parametrize(
    "name", ["installed", "crawl/cc-2019-pages.jsonl.gz", "web/c4-sample.json.gz"]
)
def test_pages_get_datatroves_verdict_and_text(name, monkeypatch):
    import spacy
    from datatrove.pipeline import filters

    # This leaves spaCy's cache on, which changes only the speed.
    monkeypatch.setattr(spacy.Language, "memory_zone", lambda _: contextlib.nullcontext())
    repetition = GopherRepetition(), filters.GopherRepetitionFilter()
    quality = GopherQuality(), filters.GopherQualityFilter()
    c4 = C4(), filters.C4QualityFilter()
    lax_c4 = C4(terminal_punctuation=False), filters.C4QualityFilter(filter_no_terminal_punct=False)
    fineweb = FineWeb(), filters.FineWebQualityFilter()
    pipelines = [[repetition], [quality], [c4], [fineweb], [repetition, quality, lax_c4, fineweb]]

    pages = [page for page in pages_of(name) if page.strip()]
    assert len(pages) > 500

    def read_by(pipeline, page):
        """Two of our steps take CRLF for a line end and datatrove's do not, so they get LF."""
        differs = repetition in pipeline or fineweb in pipeline
        return page.replace("\r\n", "\n") if differs else page

    # Page by page, since datatrove remembers the words of the last few texts.
    expected = [
        [by_datatrove([theirs for _, theirs in each], read_by(each, page)) for each in pipelines]
        for page in pages
    ]
    for pipeline, theirs in zip(pipelines, zip(*expected, strict=True), strict=True):
        steps = [ours for ours, _ in pipeline]
        ours = [text for _, text in outcomes(steps, [read_by(pipeline, page) for page in pages])]
        different = [page for page, a, b in zip(pages, ours, theirs, strict=True) if a != b]
        assert len(different) <= (1 - AGREEMENT) * len(pages), (steps, different)
    assert 50 < sum(row[-1] is not None for row in expected) < len(pages) - 50


# For each of our settings, the attribute of datatrove's filter that holds it.
THEIR_NAMES = {
    (GopherRepetition, "GopherRepetitionFilter"): """dup_para_frac dup_para_char_frac dup_line_frac
        dup_line_char_frac top_n_grams dup_n_grams""",
    (GopherQuality, "GopherQualityFilter"): """min_doc_words max_doc_words min_avg_word_length
        max_avg_word_length max_symbol_word_ratio max_symbol_word_ratio max_bullet_lines_ratio
        max_ellipsis_lines_ratio max_non_alpha_words_ratio min_stop_words stop_words""",
    (C4, "C4QualityFilter"): """min_words_per_line max_word_length remove_citations
        filter_no_terminal_punct filter_lorem_ipsum filter_javascript filter_curly_bracket
        filter_policy min_num_sentences""",
    (FineWeb, "FineWebQualityFilter"): """line_punct_thr short_line_threshold short_line_length
        char_duplicates_ratio new_line_ratio""",
}


@pytest.mark.parametrize(("step", "their_step"), THEIR_NAMES)
def test_the_defaults_are_datatroves(step, their_step):
    from datatrove.pipeline import filters

    theirs = getattr(filters, their_step)()
    for field, name in zip(fields(step), THEIR_NAMES[step, their_step].split(), strict=True):
        expected = getattr(theirs, name)
        assert (set(field.default) if name == "stop_words" else field.default) == expected


@pytest.mark.parametrize("expected", CUT_BY_SPACY)
def test_the_examples_of_words_are_spacys(expected):
    from datatrove.utils.text import split_into_words

    assert split_into_words(expected.replace("|", "")) == expected.replace("|", " ").split()
