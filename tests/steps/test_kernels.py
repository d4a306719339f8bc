"""Each kernel against its rule in plain Python, with numba's bounds checks on."""

import random
import re
import unicodedata
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prep.core.ragged import Texts
from prep.steps.kernels import boilerplate, quality, repetition
from prep.steps.kernels.compiling import Kernel
from prep.steps.kernels.hashing import MAX_ENTRIES, hash_words
from prep.steps.kernels.words import MAX_RUN, new_word_buffer, read_words
from tests.support.plain_words import is_content, is_letter, is_punctuation, unicode_class, words_of
from tests.support.steps import as_texts
from tests.support.web_text import CUT_BY_SPACY, PIECES, batches

pytestmark = pytest.mark.slow

NO_LIMITS = np.full(4 + 2 * 9, 1e9)  # Up to 10-grams.


@Kernel
def _read_all(values, offsets, buffer, count):
    count[0] = len(read_words(values, 0, buffer)[0])


def kernel_words(text):
    buffer, count = new_word_buffer(len(text) + 1), np.zeros(1, np.int64)
    _read_all(as_texts([text]), buffer, count)
    found, unspaced = buffer.words[: count[0]], "".join(text.split())
    ends = found["chars"].cumsum()
    words = [unspaced[end - chars : end] for end, chars in zip(ends, found["chars"], strict=True)]
    assert found["hash"].tolist() == hash_words(words).tolist()
    return words


def test_bounds_are_checked_here():
    cut_inside_a_character = Texts.of(["中".encode()[:1]])
    with pytest.raises(IndexError):
        _read_all(cut_inside_a_character, new_word_buffer(1), np.zeros(1, np.int64))


@pytest.mark.skipif(unicodedata.unidata_version != "14.0.0", reason="needs Python 3.11's tables")
def test_the_pinned_classes_are_those_of_unicode_14():
    by_class = {
        "l": "Ll", "u": "Lu Lt", "o": "Lo Lm", "m": "Mn Mc Me", "n": "Nd", "y": "Sc", "s": "So",
        "q": "Ps Pe Pi Pf", "h": "Pd Pc", "p": "Po",
    }  # fmt: skip
    classes = {category: name for name in by_class for category in by_class[name].split()}
    for character in map(chr, range(0x40000)):
        expected = classes.get(unicodedata.category(character), "x")
        assert unicode_class(character).replace("t", "p") == expected


@pytest.mark.parametrize("expected", CUT_BY_SPACY)
def test_words_are_cut_as_spacy_cuts_them(expected):
    assert kernel_words(expected.replace("|", "")) == expected.replace("|", " ").split()


@given(batches)
def test_words(texts):
    for text in texts:
        assert kernel_words(text) == words_of(text)


def test_words_in_many_short_runs():
    rng = random.Random(0)
    for _ in range(100):
        runs = ["".join(rng.choices(PIECES, k=rng.randint(1, 5))) for _ in range(200)]
        assert kernel_words(" ".join(runs)) == words_of(" ".join(runs))


def test_words_in_runs_that_are_simple_or_nearly():
    rng, marks = random.Random(0), [*"([\"“«$#)],.:;-…'’%", "", "", ""]
    words = [piece for piece in PIECES if piece.isalnum()] + ["8", "D", "b", "US"]
    for _ in range(100):
        runs = [
            rng.choice(marks)
            + "-".join(rng.choices(words, k=rng.choice([1, 1, 1, 2, 3, 9])))
            + "".join(rng.choices(marks, k=rng.choice([1, 2, 3, 20])))
            for _ in range(100)
        ]
        assert kernel_words(" ".join(runs)) == words_of(" ".join(runs))


def test_a_run_is_cut_up_to_the_limit_and_no_further():
    assert kernel_words("(" * MAX_RUN) == ["("] * MAX_RUN
    assert kernel_words("a" * MAX_RUN + ",") == ["a" * MAX_RUN + ","]
    assert kernel_words("a " + "(" * (MAX_RUN + 1)) == ["a", "(" * (MAX_RUN + 1)]
    assert (
        quality.gopher_counts(as_texts(["a " * 63 + "!" * MAX_RUN]), (), 0)["words"] == 63 + MAX_RUN
    )


def repeats(pieces):
    return list((Counter(pieces) - Counter(set(pieces))).elements())


def plain_repetition(text):
    for pieces in re.split("\n\n+", text.strip()), re.split("\n+", text):
        yield len(repeats(pieces)) / len(pieces)
        yield len("".join(repeats(pieces))) / len(text)
    words = words_of(text)
    for n in range(2, 11):
        ngrams = [tuple(words[first : first + n]) for first in range(len(words) - n + 1)]
        top = [count * len(" ".join(ngram)) for ngram, count in Counter(ngrams).most_common(1)]
        yield sum(top) / len(text)
        seen, chars, resume = set(), 0, 0
        for first, ngram in enumerate(ngrams):
            if first >= resume:
                if ngram in seen:
                    chars, resume = chars + len("".join(ngram)), first + n
                seen.add(ngram)
        yield chars / len(text)


@given(batches)
def test_repetition(texts):
    shares = repetition.measure(as_texts(texts), NO_LIMITS)
    assert shares.tolist() == [list(plain_repetition(text)) for text in texts]


@given(batches, st.lists(st.sampled_from([0.1, 0.5, np.inf]), min_size=22, max_size=22))
def test_stopping_early_finds_the_same_first_broken_limit(texts, limits):
    limits = np.array(limits)
    stopped, whole = (repetition.measure(as_texts(texts), x) > limits for x in (limits, NO_LIMITS))
    assert stopped.any(axis=1).tolist() == whole.any(axis=1).tolist()
    assert stopped.argmax(axis=1).tolist() == whole.argmax(axis=1).tolist()


def test_ngrams_are_sought_among_the_first_words_of_a_huge_text():
    text = "ab " * MAX_ENTRIES + "and something else " * 100_000
    top_2_gram = repetition.measure(as_texts([text]), NO_LIMITS[:6])[0, 4]
    assert top_2_gram == (MAX_ENTRIES - 1) * len("ab ab") / (MAX_ENTRIES * len("ab "))


def test_more_lines_than_the_table_holds_are_not_taken_for_repeats():
    text = "\n".join(map(str, range(2 * MAX_ENTRIES + 10_000)))
    assert repetition.measure(as_texts([text]), NO_LIMITS[:4]).tolist() == [[0, 0, 0, 0]]


@given(batches, st.integers(0, 4))
def test_quality(texts, enough):
    stop_words = ("the", "of", "é", "'s", "the")
    for text, found in zip(
        texts, quality.gopher_counts(as_texts(texts), stop_words, enough), strict=True
    ):
        words, lines = words_of(text), [line.strip() for line in text.splitlines()]
        content = [word for word in words if any(map(is_content, word))]
        counts = dict(zip(found.dtype.names, found.tolist(), strict=True))
        assert min(counts.pop("stop_words"), enough) == min(len({*words} & {*stop_words}), enough)
        assert counts == {
            "words": len(words),
            "content_words": len(content),
            "content_chars": len("".join(content)),
            "alphabetic_words": sum(any(map(is_letter, word)) for word in words),
            "lines": len(lines),
            "bullet_lines": sum(line.startswith(("•", "-")) for line in lines),
            "ellipsis_lines": sum(line.endswith(("...", "…")) for line in lines),
            "hashes": text.count("#"),
            "ellipses": text.count("...") + text.count("…"),
        }


@given(batches, st.integers(0, 12), st.floats(0, 1))
def test_line_shapes(texts, short, ratio):
    for text, found in zip(
        texts, quality.fineweb_counts(as_texts(texts), short, ratio), strict=True
    ):
        lines, newlines = [line for line in text.split("\n") if line.strip()], text.count("\n")
        counts = dict(zip(found.dtype.names, found.tolist(), strict=True))
        assert (newlines / counts.pop("words") > ratio) == (newlines / len(words_of(text)) > ratio)
        assert counts == {
            "lines": len(lines),
            "punctuated_lines": sum(unicode_class(line[-1]) == "t" for line in lines),
            "short_lines": sum(len(line) <= short for line in lines),
            "repeated_chars": len("".join(repeats(lines))),
            "chars": len(text) - newlines,
            "newlines": newlines,
        }


def plain_sentences(line):
    """A full stop, any punctuation, and then a word."""
    roles = [
        "." if len(word) == 1 and unicode_class(word) == "t" else "w"
        for word in words_of(line)
        if not all(map(is_punctuation, word)) or (len(word) == 1 and unicode_class(word) == "t")
    ]
    return 1 + "".join(roles).count(".w")


@given(batches, st.integers(0, 30))
def test_sentences(texts, enough):
    counts = np.minimum(boilerplate.count_sentences(as_texts(texts), enough), enough)
    lines = [text.removesuffix("\n").split("\n") for text in texts]
    assert counts.tolist() == [min(sum(map(plain_sentences, one)), enough) for one in lines]


def without_citations(line):
    def replace(found):
        is_number = all(unicode_class(character) == "n" for character in found[1])
        return "" if is_number or found[1] in ("edit", "citation needed") else found[0]

    return re.sub(r"\[([^][]*)]", replace, line)


def plain_boilerplate(text, rules):
    kept = []
    for line in map(str.strip, text.splitlines()):
        lengths = [len(word) for word in line.split()]
        if len(lengths) < rules.min_words or max(lengths, default=0) > rules.max_word_chars:
            continue
        line = without_citations(line) if rules.remove_citations else line
        if rules.terminal_punctuation and (line[-1:] not in list(".!?\"'") or line[-3:] == "..."):
            continue
        patterns = {
            boilerplate.LOREM_IPSUM: "lorem ipsum",
            boilerplate.JAVASCRIPT: "javascript",
            boilerplate.CURLY_BRACKET: "{",
            boilerplate.POLICY: "(use|uses|use of) cookies|(cookie|privacy) policy|terms of use",
        }
        marks = [m for m in patterns if m & rules.marks and re.search(f"(?ai){patterns[m]}", line)]
        if not marks:
            kept.append(line)
        elif marks[0] in (boilerplate.LOREM_IPSUM, boilerplate.CURLY_BRACKET):
            return "", marks[0]
    return "\n".join(kept).strip(), 0


RULES = st.builds(
    boilerplate.Rules,
    *(st.integers(0, 3), st.sampled_from([0, 5, 12, 1000])),
    *(st.booleans(), st.booleans(), st.just(False), st.integers(0, 15)),
)


@settings(max_examples=200)
@given(batches, RULES)
def test_boilerplate(texts, rules):
    left, marks = boilerplate.clean(as_texts(texts), rules)
    found = list(zip(map(bytes.decode, left), marks.tolist(), strict=True))
    assert found == [plain_boilerplate(text, rules) for text in texts]
