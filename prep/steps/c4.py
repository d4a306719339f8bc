"""Removes boilerplate lines and drops pages, by the rules of C4 (Raffel et al., 2020, 2.2)."""

import sys
from dataclasses import dataclass

import numpy as np

from prep.core.ragged import Texts
from prep.steps.builtin import Count
from prep.steps.word_filter import Judgement, WordFilter, Writing


@dataclass(frozen=True)
class C4(WordFilter):
    min_line_words: Count = 3
    max_word_chars: Count = 1000
    citations: bool = True
    terminal_punctuation: bool = True
    lorem_ipsum: bool = True
    javascript: bool = True
    curly_bracket: bool = True
    policy: bool = True
    min_sentences: Count = 5

    name = "c4"
    rewrites = True

    def judge(self, texts: Texts, writing: Writing, in_full: bool = False) -> Judgement:
        from prep.steps.kernels import boilerplate

        rules = boilerplate.Rules(
            self.min_line_words,
            self.max_word_chars,
            self.citations,
            self.terminal_punctuation and writing.has_full_stops,
            any_script=not writing.is_english,
            marks=self.lorem_ipsum * boilerplate.LOREM_IPSUM
            | self.javascript * boilerplate.JAVASCRIPT
            | self.curly_bracket * boilerplate.CURLY_BRACKET
            | self.policy * boilerplate.POLICY,
        )
        in_words, marks = boilerplate.clean(writing.in_words(texts), rules)
        texts = writing.restored(in_words)
        if writing.has_full_stops:
            enough = sys.maxsize if in_full else self.min_sentences
            sentences = boilerplate.count_sentences(in_words, enough)
        else:  # A space ends a sentence.
            sentences = np.array([len(text.split()) for text in texts], np.int64)
        return {
            "lorem_ipsum": marks == boilerplate.LOREM_IPSUM,
            "curly_bracket": marks == boilerplate.CURLY_BRACKET,
            "too_few_sentences": self.rule("min_sentences", sentences),
        }, texts
