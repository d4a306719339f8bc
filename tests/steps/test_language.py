import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.core.errors import UsageError
from prep.core.ragged import Texts
from prep.steps.builtin import excerpts
from prep.steps.language import Language
from tests.support.steps import outcomes, reason

ENGLISH = "The ferry leaves the harbour shortly after seven, and most people bring a bicycle. "
GERMAN = "Die Fähre verlässt den Hafen kurz nach sieben, und die meisten bringen ein Fahrrad mit. "
HEBREW = "המעבורת יוצאת מהנמל מעט אחרי שבע, ורוב האנשים מביאים איתם אופניים. "
TRADITIONAL_CHINESE = "渡輪在七點過後不久離開港口，大多數乘客都會帶著自己的腳踏車上船。"


def test_english_is_kept_by_default():
    assert outcomes([Language()], [GERMAN, ENGLISH, "12345 !!!"]) == [
        ("language.other", None),
        (None, ENGLISH),
        ("language.unknown", None),
    ]


@pytest.mark.parametrize(
    ("code", "text"), [("de", GERMAN), ("he", HEBREW), ("zh", TRADITIONAL_CHINESE)]
)
def test_a_language_goes_by_its_iso_code(code, text):
    step = Language(keep=(code,))
    step.prepare()
    assert (reason(step, text * 50), reason(step, ENGLISH)) == (None, "language.other")


def test_the_score_is_the_share_of_the_text_in_the_kept_languages():
    mixed = ENGLISH * 7 + HEBREW * 2
    assert reason(Language(min_score=0.9), mixed) == "language.low_score"
    assert reason(Language(min_score=0.5), mixed) is None
    assert reason(Language(keep=("en", "he"), min_score=0.9), mixed) is None
    assert reason(Language(keep=("de",), min_score=0), mixed) == "language.other"


def test_a_long_page_is_not_judged_by_its_menus():
    assert reason(Language(), GERMAN * 20 + ENGLISH * 400 + GERMAN * 20) is None


def test_an_unknown_code_is_refused_with_the_known_ones():
    with pytest.raises(UsageError, match=r"'english', which is none of: .* de .* en "):
        Language(keep=("english",)).prepare()


@pytest.mark.slow
def test_no_character_is_refused():
    characters = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    texts = ["".join(characters[start : start + 200]) for start in range(0, len(characters), 200)]
    assert len(outcomes([Language()], texts)) == len(texts)
    assert reason(Language(), f"\x00\x85{ENGLISH}\uffff") is None


@pytest.mark.slow
@given(st.lists(st.text(min_size=90, max_size=300), max_size=4), st.integers(100, 400))
def test_an_excerpt_is_the_whole_of_a_short_text_and_four_windows_of_a_long_one(texts, size):
    def plainly(text):
        quarter, width = len(text) // 4, size // 4
        starts = [n * quarter + (quarter - width) // 2 for n in range(4)]
        windows = b" ".join(text[start : start + width] for start in starts)
        return text if len(text) <= size else windows.decode(errors="ignore").encode()

    texts = [text.encode() for text in texts]
    assert list(excerpts(Texts.of(texts), size)) == list(map(plainly, texts))


def test_the_excerpt_grows_with_the_text():
    """English stands just where an excerpt of 1 kB is taken."""
    text = (GERMAN * 50 + ENGLISH * 5 + GERMAN * 50) * 4
    assert reason(Language(keep=("de",), excerpt_bytes=1024), text) == "language.other"
    assert reason(Language(keep=("de",)), text) is None
