"""Removes boilerplate lines and drops pages, by the rules of C4 (Raffel et al., 2020, 2.2)."""

from dataclasses import dataclass

from prep.core.documents import Documents
from prep.steps.builtin import CompiledStep, Count


@dataclass(frozen=True)
class C4(CompiledStep):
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

    def apply(self, documents: Documents) -> Documents:
        from prep.steps.kernels import boilerplate

        rules = boilerplate.Rules(
            self.min_line_words,
            self.max_word_chars,
            self.citations,
            self.terminal_punctuation,
            marks=self.lorem_ipsum * boilerplate.LOREM_IPSUM
            | self.javascript * boilerplate.JAVASCRIPT
            | self.curly_bracket * boilerplate.CURLY_BRACKET
            | self.policy * boilerplate.POLICY,
        )
        texts, marks = boilerplate.clean(documents.texts, rules)
        sentences = boilerplate.count_sentences(texts, self.min_sentences)
        broken = {
            "lorem_ipsum": marks == boilerplate.LOREM_IPSUM,
            "curly_bracket": marks == boilerplate.CURLY_BRACKET,
            "too_few_sentences": sentences < self.min_sentences,
        }
        return self.drop_broken(documents, broken, texts)
