"""Drops text that does not read like prose, by the rules of Gopher (Rae et al., 2021, A.1.1)."""

from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import islice

import numpy as np

from prep.core.errors import MissingExtra
from prep.core.ragged import Texts
from prep.steps.builtin import Count, Number, Share
from prep.steps.word_filter import Judgement, WordFilter, Writing

_ENGLISH_STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")


@dataclass(frozen=True)
class GopherQuality(WordFilter):
    min_words: Count = 50
    max_words: Count = 100_000
    min_mean_word_chars: Number = 3.0
    max_mean_word_chars: Number = 10.0
    max_hashes_per_word: Number = 0.1
    max_ellipses_per_word: Number = 0.1
    max_bullet_lines: Share = 0.9
    max_ellipsis_lines: Share = 0.3
    min_alphabetic_words: Share = 0.8
    min_stop_words: Count = 2
    stop_words: tuple[str, ...] = _ENGLISH_STOP_WORDS

    name = "gopher_quality"

    def __post_init__(self) -> None:
        self.require_order("min_words", "max_words")
        self.require_order("min_mean_word_chars", "max_mean_word_chars")
        listed = len(set(self.stop_words))
        must = f"be at most the number of stop_words ({listed})"
        self.require(self.min_stop_words <= listed, "min_stop_words", must)

    def judge(self, texts: Texts, writing: Writing, in_full: bool = False) -> Judgement:
        from prep.steps.kernels import quality

        is_own = writing.is_english or self.stop_words != _ENGLISH_STOP_WORDS
        stop_words = self.stop_words if is_own else _stop_words(writing.code)
        least = min(self.min_stop_words, len(stop_words))
        enough = len(stop_words) if in_full else least
        # Without spaces, or with particles as in Korean, a stop word may stand anywhere.
        is_plain = writing.has_spaces and writing.letters_per_char == 1
        counts = quality.gopher_counts(writing.in_words(texts), stop_words * is_plain, enough)
        if not is_plain:
            counts["stop_words"] = [_occurring(stop_words, text.decode(), enough) for text in texts]
        words, lines = counts["words"], counts["lines"]
        with np.errstate(invalid="ignore"):  # Punctuation alone has no mean, and breaks no limit.
            mean_chars = counts["content_chars"] / counts["content_words"]
        rule, content_words = self.rule, counts["content_words"]
        # A language whose list is too short for the limit passes with all of that list.
        found = counts["stop_words"] + (self.min_stop_words - least)
        return {
            "too_few_words": rule("min_words", content_words),
            "too_many_words": rule("max_words", content_words),
            "short_words": rule("min_mean_word_chars", mean_chars, is_plain),
            "long_words": rule("max_mean_word_chars", mean_chars),
            "hashes": rule("max_hashes_per_word", counts["hashes"] / words),
            "ellipses": rule("max_ellipses_per_word", counts["ellipses"] / words),
            "bullet_lines": rule("max_bullet_lines", counts["bullet_lines"] / lines),
            "ellipsis_lines": rule("max_ellipsis_lines", counts["ellipsis_lines"] / lines),
            "few_alphabetic_words": rule(
                "min_alphabetic_words", counts["alphabetic_words"] / words
            ),
            "few_stop_words": rule("min_stop_words", found, bool(stop_words)),
        }, None


@cache
def _stop_words(language: str) -> tuple[str, ...]:
    """None for a language that has no list. The lists hold stray letters, digits and marks too."""
    if not find_spec("stopwordsiso"):
        raise MissingExtra("Step gopher_quality", "curate")
    from stopwordsiso import stopwords

    words = (word for word in stopwords(language) if word[0].isalpha())
    return tuple(sorted(word for word in words if len(word) > 1 or not word.isascii()))


def _occurring(words: tuple[str, ...], text: str, enough: int) -> int:
    return len(list(islice(filter(text.__contains__, dict.fromkeys(words)), enough)))
