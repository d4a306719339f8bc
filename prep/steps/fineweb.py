"""Drops pages that are lists or menus, by the rules of FineWeb (Penedo et al., 2024, 3.6)."""

from dataclasses import dataclass

from prep.core import keys
from prep.core.ragged import Texts
from prep.steps.builtin import Count, Number, Share
from prep.steps.word_filter import Judgement, WordFilter, Writing, with_plain_line_ends


@dataclass(frozen=True)
class FineWeb(WordFilter):
    min_punctuated_lines: Share = 0.12
    max_short_lines: Share = 0.67
    short_line_chars: Count = 30
    max_repeated_line_chars: Share = 0.01
    max_newlines_per_word: Number = 0.3

    name = "fineweb"

    def key(self) -> dict[str, object]:
        return keys.corrected(super().key())  # Earlier releases saw no full stop before a CRLF.

    def judge(self, texts: Texts, writing: Writing, in_full: bool = False) -> Judgement:
        from prep.steps.kernels import quality

        texts = with_plain_line_ends(texts)
        short = self.short_line_chars // writing.letters_per_char
        count_until = -1 if in_full else self.max_newlines_per_word
        counts = words = quality.fineweb_counts(texts, short, count_until)
        if not writing.has_spaces:
            words = quality.fineweb_counts(writing.in_words(texts), short, count_until)
        rule, lines = self.rule, counts["lines"]
        punctuated = counts["punctuated_lines"] / lines
        repeated = counts["repeated_chars"] / counts["chars"]
        return {
            "few_punctuated_lines": rule(
                "min_punctuated_lines", punctuated, writing.has_full_stops
            ),
            "short_lines": rule("max_short_lines", counts["short_lines"] / lines),
            "repeated_line_chars": rule("max_repeated_line_chars", repeated),
            "newlines": rule("max_newlines_per_word", counts["newlines"] / words["words"]),
        }, None
