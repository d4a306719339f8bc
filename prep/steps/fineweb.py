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

    def judge(self, texts: Texts, writing: Writing) -> Judgement:
        from prep.steps.kernels import quality

        texts, short = (
            with_plain_line_ends(texts),
            self.short_line_chars // writing.letters_per_char,
        )
        counts = words = quality.fineweb_counts(texts, short, self.max_newlines_per_word)
        if not writing.has_spaces:
            words = quality.fineweb_counts(
                writing.in_words(texts), short, self.max_newlines_per_word
            )
        least_punctuated = self.min_punctuated_lines * writing.has_full_stops
        lines, chars = counts["lines"], counts["chars"]
        broken = {
            "few_punctuated_lines": counts["punctuated_lines"] / lines < least_punctuated,
            "short_lines": counts["short_lines"] / lines > self.max_short_lines,
            "repeated_line_chars": counts["repeated_chars"] / chars > self.max_repeated_line_chars,
            "newlines": counts["newlines"] / words["words"] > self.max_newlines_per_word,
        }
        return broken, None
