"""Each rule of the four filters drops what it names, and each setting moves its rule."""

import pickle
import subprocess
import sys
from dataclasses import fields, replace

import msgspec
import pytest

from prep.core.errors import UsageError
from prep.steps.by_name import parse_step
from prep.steps.c4 import C4
from prep.steps.fineweb import FineWeb
from prep.steps.gopher_quality import GopherQuality
from prep.steps.gopher_repetition import GopherRepetition
from prep.steps.language import Language
from prep.steps.pii import Pii
from tests.support.steps import as_documents, as_pairs, kept, outcomes, reason

LINES = [
    "The ferry leaves the harbour shortly after seven each morning.",
    "Most passengers bring bicycles with them and ride across the island.",
    "A narrow road climbs from the landing towards an old lighthouse.",
    "Visitors who reach its gallery can see three counties in clear weather.",
    "Tea is served inside the former keeper's cottage until dusk.",
    "Anyone missing that last boat must sleep at the village inn.",
]
PAGE = "\n".join(LINES)
PARAGRAPHS = "\n\n".join(LINES)
SENTENCE = " ".join(LINES[:2])
FILTERS = [GopherRepetition(), GopherQuality(), C4(), FineWeb()]

# A step, a text, the rule that it breaks, and settings under which it does not.
BROKEN = [
    (0, PARAGRAPHS + "\n\nMore" * 5, "repeated_paragraphs", {"max_repeated_paragraphs": 0.4}),
    (
        0,
        PARAGRAPHS + f"\n\n{SENTENCE}" * 3,
        "repeated_paragraph_chars",
        {"max_repeated_paragraph_chars": 0.4},
    ),
    (0, PAGE + "\nMore" * 5, "repeated_lines", {"max_repeated_lines": 0.4}),
    (0, f"{PAGE}\n{SENTENCE}\n{SENTENCE}", "repeated_line_chars", {"max_repeated_line_chars": 0.3}),
    (0, PAGE + " buy now" * 16, "top_2_gram", {"max_top_ngram_chars": ((2, 0.3),)}),
    (0, f"{PAGE} {SENTENCE}", "repeated_5_grams", {"max_repeated_ngram_chars": ((6, 0.1),)}),
    (1, SENTENCE, "too_few_words", {"min_words": 21}),
    (1, "the word " * 50_001, "too_many_words", {"max_words": 100_002}),
    (1, "to be " * 30, "short_words", {"min_mean_word_chars": 2}),
    (1, "internationalization " * 50, "long_words", {"max_mean_word_chars": 20}),
    (1, PAGE + " #tag" * 10, "hashes", {"max_hashes_per_word": 0.2}),
    (1, PAGE + " well…" * 10, "ellipses", {"max_ellipses_per_word": 0.2}),
    (1, "\n".join(f" • {line}" for line in LINES), "bullet_lines", {"max_bullet_lines": 1}),
    (1, PAGE.replace(".", "...", 2), "ellipsis_lines", {"max_ellipsis_lines": 0.4}),
    (1, PAGE + " 2024" * 15, "few_alphabetic_words", {"min_alphabetic_words": 0.7}),
    (1, "der Hund und the " * 20, "few_stop_words", {"stop_words": ("der", "und")}),
    (1, "der Hund und the " * 20, "few_stop_words", {"min_stop_words": 1}),
    (2, f"{PAGE}\nLorem ipsum dolor sit.", "lorem_ipsum", {"lorem_ipsum": False}),
    (2, PAGE + "\nThe set {1} is small.", "curly_bracket", {"curly_bracket": False}),
    (2, " ".join(LINES[:4]), "too_few_sentences", {"min_sentences": 4}),
    (3, PAGE.replace(".", ""), "few_punctuated_lines", {"min_punctuated_lines": 0}),
    (3, "Home page.\nAbout us.\nContact us.", "short_lines", {"max_short_lines": 1}),
    (3, "Home page.\nAbout us.\nContact us.", "short_lines", {"short_line_chars": 9}),
    (3, PAGE + "\nMore" * 3, "repeated_line_chars", {"max_repeated_line_chars": 0.1}),
    (3, PAGE + "\n" * 20, "newlines", {"max_newlines_per_word": 0.4}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "text", "rule", "eased"), BROKEN, ids=[b[2] for b in BROKEN])
def test_a_rule_drops_a_page_until_its_setting_is_eased(number, text, rule, eased):
    step = FILTERS[number]
    assert outcomes([step], [PAGE, text]) == [(None, PAGE), (f"{step.name}.{rule}", None)]
    assert reason(replace(step, **eased), text) != f"{step.name}.{rule}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "eased"),
    [
        ("Sign in.", {"min_line_words": 2}),
        ("It is " + "é" * 1000 + ".", {"max_word_chars": 1001}),
        ("Back to the top", {"terminal_punctuation": False}),
        ("Click to read more...", {"terminal_punctuation": False}),
        ("Please enable JavaScript.", {"javascript": False}),
        ("This site uses cookies.", {"policy": False}),
    ],
)
def test_c4_removes_a_line_until_its_setting_is_eased(line, eased):
    assert kept(C4(), f"{line}\r\n{PAGE}") == PAGE
    assert kept(C4(**eased), f"{line}\r\n{PAGE}") == f"{line}\n{PAGE}"


@pytest.mark.slow
def test_c4_removes_citation_marks():
    cited = PAGE.replace("island.", "island.[12][citation needed]")
    assert kept(C4(), cited) == PAGE
    assert kept(C4(citations=False, terminal_punctuation=False), cited) == cited


@pytest.mark.slow
@pytest.mark.parametrize("step", [*FILTERS, Language()], ids=lambda step: step.name)
def test_a_pair_is_judged_by_its_input_and_dropped_whole(step):
    junk = "\n".join(["# 1"] * 9)
    pairs = as_pairs([(junk, PAGE), (PAGE, junk)])
    left = step.apply(pairs)
    assert list(map(bytes.decode, left.segments)) == [PAGE, junk]
    assert [drops.origins["line"].tolist() for drops in left.drops] == [[0]]


@pytest.mark.slow
@pytest.mark.parametrize("step", [*FILTERS, Language(), Pii()], ids=lambda step: step.name)
def test_a_step_travels_to_a_worker_and_takes_an_empty_batch(step):
    step = step.load()
    step.prepare()
    assert len(pickle.loads(pickle.dumps(step)).apply(as_documents([]))) == 0


@pytest.mark.parametrize("step", [*FILTERS, Language(), Pii()], ids=lambda step: step.name)
def test_the_key_holds_every_setting_as_a_recipe_would(step):
    assert [name for name in step.key() if name != "revision"] == [
        field.name for field in fields(step)
    ]
    assert msgspec.json.decode(msgspec.json.encode(step.key()), type=type(step)) == step


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        (GopherRepetition, "max_repeated_lines", 30),
        (GopherRepetition, "max_top_ngram_chars", ((1, 0.2),)),
        (GopherRepetition, "max_top_ngram_chars", ((2, 0.2), (2, 0.3))),
        (GopherRepetition, "max_repeated_ngram_chars", ((5, 15),)),
        (GopherQuality, "min_words", -1),
        (GopherQuality, "min_words", 200_000),
        (GopherQuality, "min_stop_words", 9),
        (GopherQuality, "max_hashes_per_word", float("nan")),
        (C4, "max_word_chars", 2**63),
        (FineWeb, "max_newlines_per_word", float("inf")),
        (Language, "keep", ()),
        (Language, "excerpt_bytes", 3),
    ],
)
def test_a_setting_out_of_range_is_refused_by_name(kind, key, value):
    with pytest.raises(UsageError, match=f"{kind.name}: {key} .*must") as refusal:
        parse_step({"step": kind.name, key: value})
    assert repr(value) in str(refusal.value)


@pytest.mark.slow
def test_a_build_with_nothing_to_do_imports_no_heavy_library():
    program = """if True:
        import sys
        from prep.steps import c4, fasttext, fineweb, gopher_quality, gopher_repetition
        from prep.steps import language, pii

        model = fasttext.FastText(c4.__file__, "any")
        steps = [c4.C4(), fineweb.FineWeb(), gopher_quality.GopherQuality(), model, pii.Pii()]
        for step in [*steps, gopher_repetition.GopherRepetition(), language.Language()]:
            step.load().key()
        print({"numba", "pyarrow", "pycld2", "fasttext", "requests"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
