"""MinHash against plain Python, against its theory, and against the values that caches hold."""

import hashlib
import random
import subprocess
import sys
import textwrap
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.core import sketches
from prep.core.errors import MissingExtra
from prep.recipe.settings import MinHashSettings
from prep.steps import minhash
from prep.steps.kernels.ngrams import BREAK, MAX_FOLDED, WORDS_AT_ONCE, folding
from tests.support.plain_ngrams import any_text, folded, ngrams_of
from tests.support.steps import as_texts

pytestmark = pytest.mark.slow

ALL_BITS = 2**64 - 1
WORDS = [f"w{number}" for number in range(50_000)]
HAN = [chr(0x4E00 + number) for number in range(3000)]


def band_hashes(texts, **settings):
    return minhash.band_hashes(as_texts(texts), MinHashSettings(**settings))


def shared_bands(a, b, **settings):
    return np.equal(*band_hashes([a, b], **settings)).sum()


def plain_hash(values):
    state = 0x243F6A8885A308D3
    for value in values:
        state = (state ^ value) * 0x9E3779B97F4A7C15 & ALL_BITS
    return state


def splitmix(value):
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & ALL_BITS
    value = (value ^ value >> 27) * 0x94D049BB133111EB & ALL_BITS
    return value ^ value >> 31


def plain_band_hashes(text, ngram, bands, rows):
    hashes = [
        sum(plain_hash(map(ord, w)) * 0xD1342543DE82EF95**i for i, w in enumerate(words[::-1]))
        for words in ngrams_of(text, ngram)
    ]
    whole = "".join(c if folded(c) == " " else folded(c) for c in text)
    hashes = hashes or [plain_hash(map(ord, "".join(whole.split())))]
    halves = [divmod(splitmix(value & ALL_BITS), 2**32) for value in hashes]
    multipliers = np.frombuffer(hashlib.shake_128(b"minhash").digest(4 * bands * rows), "<u4")
    least = [min((low * (int(m) | 1) + high) % 2**32 for high, low in halves) for m in multipliers]
    return [splitmix(plain_hash([b, *least[b * rows : (b + 1) * rows]])) for b in range(bands)]


@given(st.lists(any_text, max_size=3), st.integers(1, 6), st.integers(1, 4), st.integers(1, 5))
def test_hashes_are_those_of_plain_python(texts, ngram, bands, rows):
    found = band_hashes(texts, ngram=ngram, bands=bands, rows=rows)
    assert found.shape == (len(texts), bands)
    assert found.tolist() == [plain_band_hashes(text, ngram, bands, rows) for text in texts]


@pytest.mark.parametrize("words", [WORDS_AT_ONCE + 4, WORDS_AT_ONCE + 5, 3 * WORDS_AT_ONCE])
@pytest.mark.parametrize("word", ["a ", "中", "aヿ"])
def test_no_ngram_is_lost_where_the_buffer_fills(word, words):
    text = word * (words - 7) + "b c d e f g h . "
    assert band_hashes([text]).tolist() == [plain_band_hashes(text, 5, 14, 8)]


def test_every_character_is_folded_as_in_plain_python():
    starts, codes = folding().starts.tolist(), folding().codes.tolist()
    shown = [" " if c == BREAK else chr(c) if c > 0 else f" {chr(-c)} " for c in codes]
    for code in range(len(starts) - 1):
        assert "".join(shown[starts[code] : starts[code + 1]]) == folded(chr(code))
    assert np.diff(starts).max() <= MAX_FOLDED


def test_cached_hashes_stay_valid():
    """On any Python. To change one of these is to change every dataset that has been built."""
    table = folding()
    assert (
        hashlib.sha256(table.starts.tobytes() + table.codes.tobytes()).hexdigest()[:16]
        == "f4ed11891755d578"
    )
    texts = [
        "The café on the corner opens at 7, and shuts late.",
        "今日は雨が降っています。",
        "Hi!",
        "",
    ]
    combined = np.bitwise_xor.reduce(band_hashes(texts), axis=1)
    assert [f"{value:016x}" for value in combined] == [
        "088e8830bf63ce8d",
        "8d4f00a1c2f506e8",
        "631f9e85012e649b",
        "908c50247c44eafc",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "Die Straße zum Café war gestern überfüllt, sagte er; ırmak ΟΔΌΣ 12.",
        "今日は朝から雨が降っていますが、午後には晴れるでしょう。",
        "วันนี้ฝนตกตั้งแต่เช้าแต่ตอนบ่ายอากาศจะดี",
        "오늘은 아침부터 비가 오지만 오후에는 맑겠습니다",
        "Déjà vu!",
    ],
)
def test_case_wrapping_and_unicode_forms_make_no_difference(text):
    wrapped = textwrap.fill(text, 12).replace("\n", "\r\n  ")
    for copy in text.upper(), text.lower(), wrapped, unicodedata.normalize("NFD", text):
        assert shared_bands(text, copy) == 14


def test_punctuation_makes_no_difference_but_numbers_do():
    assert shared_bands("It's 3 + 4, isn't it?", "“It’s 3+4 — isn’t it”") == 14
    assert shared_bands("what is 12 times 7", "what is 15 times 9") == 0


def test_short_texts_stay_apart_and_bits_are_even():
    texts = ["", "!", "?", "😀", "🎉", "C++", "C#", "a b", "b a", "中", "文", "कि", "का", *WORDS]
    texts += [f"one two three four {word}" for word in WORDS]
    hashes = band_hashes(texts).ravel()
    assert len(np.unique(hashes)) == len(hashes)
    for byte in hashes.view(np.uint8).reshape(-1, 8).T:
        assert np.bincount(byte) == pytest.approx(len(hashes) / 256, rel=0.08)


@pytest.mark.parametrize(("vocabulary", "space"), [(WORDS, " "), (HAN, "")])
@pytest.mark.parametrize("similarity", [0.35, 0.6, 0.75, 0.9])
def test_copies_are_found_as_often_as_theory_says(vocabulary, space, similarity):
    rng, pairs, union = random.Random(0), 1000, 200
    own = round(union * (1 - similarity) / 2)  # The 5-grams that each has and the other lacks.
    wholes = [rng.choices(vocabulary, k=union + 4) for _ in range(pairs)]
    firsts = band_hashes([space.join(words[own:]) for words in wholes])
    seconds = band_hashes([space.join(words[:-own]) for words in wholes])
    expected = 1 - (1 - similarity**8) ** 14
    deviation = (expected * (1 - expected) / pairs) ** 0.5
    found = (firsts == seconds).any(axis=1).mean()
    assert found == pytest.approx(expected, abs=3.5 * deviation)


def sketches_of(texts):
    return minhash.sketched(as_texts(texts), MinHashSettings())[:, 14:]


@given(st.lists(any_text, max_size=3))
def test_a_sketch_follows_the_same_bands_and_is_like_itself(texts):
    rows = minhash.sketched(as_texts(texts), MinHashSettings())
    assert rows[:, :14].tolist() == band_hashes(texts).tolist()
    assert (sketches.similarity(rows[:, 14:], rows[:, 14:]) == 1000).all()


@pytest.mark.parametrize("union", [20, 200, 3000])
@pytest.mark.parametrize("similarity", [0.3, 0.6, 0.8, 0.9])
def test_sketches_estimate_the_similarity(union, similarity):
    rng, own = random.Random(0), round(union * (1 - similarity) / 2)
    wholes = [rng.choices(WORDS, k=union + 4) for _ in range(200)]
    firsts = sketches_of([" ".join(words[own:]) for words in wholes])
    seconds = sketches_of([" ".join(words[:-own]) for words in wholes])
    estimates = sketches.similarity(firsts, seconds) / 1000
    assert estimates.mean() == pytest.approx(similarity, abs=0.008)
    assert estimates.std() < 0.036


@pytest.mark.parametrize(
    ("one", "other", "apart"),
    [
        ("It's 3 + 4, isn't it?", "“IT’S 3+4 — ISN’T IT”", False),
        ("a well-known covid-19 test (new)", "a well known covid-\n19 test, new!", False),
        ("so the total is price * tax", "so the total is price / tax", True),
        ("the square root of -4 is", "the square root of 4 is", True),
        ("请计算3＋4的结果", "请计算3－4的结果", True),
    ],
)
def test_operators_tell_the_same_words_apart(one, other, apart):
    assert sketches.are_told_apart(sketches_of([one]), sketches_of([other])) == [apart]


def test_cached_sketches_stay_valid():
    texts = ["The café opens at 7 - 1 (or 2 × 3), and shuts late.", "Hi!", "", " ".join(WORDS)]
    assert hashlib.sha256(sketches_of(texts).tobytes()).hexdigest()[:16] == "6c2b6c7e2a14a163"


def test_numba_is_required_but_not_imported(monkeypatch):
    load = "m.MinHash(m.MinHashSettings()).load()"
    program = f"import sys, prep.steps.minhash as m; {load}; print('numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
    monkeypatch.setitem(sys.modules, "numba", None)
    with pytest.raises(MissingExtra, match="curate"):
        minhash.MinHash(MinHashSettings()).load()
