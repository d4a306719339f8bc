"""Drops text that does not read like prose, by the rules of Gopher (Rae et al., 2021, A.1.1)."""

from dataclasses import dataclass

import numpy as np

from prep.core.documents import Documents
from prep.steps.builtin import CompiledStep, Count, Number, Share


@dataclass(frozen=True)
class GopherQuality(CompiledStep):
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
    stop_words: tuple[str, ...] = ("the", "be", "to", "of", "and", "that", "have", "with")

    name = "gopher_quality"

    def __post_init__(self) -> None:
        self.require_order("min_words", "max_words")
        self.require_order("min_mean_word_chars", "max_mean_word_chars")
        listed = len(set(self.stop_words))
        must = f"be at most the number of stop_words ({listed})"
        self.require(self.min_stop_words <= listed, "min_stop_words", must)

    def apply(self, documents: Documents) -> Documents:
        from prep.steps.kernels import quality

        counts = quality.gopher_counts(documents.texts, self.stop_words, self.min_stop_words)
        words, lines = counts["words"], counts["lines"]
        with np.errstate(invalid="ignore"):  # Punctuation alone has no mean, and breaks no limit.
            mean_chars = counts["content_chars"] / counts["content_words"]
        broken = {
            "too_few_words": counts["content_words"] < self.min_words,
            "too_many_words": counts["content_words"] > self.max_words,
            "short_words": mean_chars < self.min_mean_word_chars,
            "long_words": mean_chars > self.max_mean_word_chars,
            "hashes": counts["hashes"] / words > self.max_hashes_per_word,
            "ellipses": counts["ellipses"] / words > self.max_ellipses_per_word,
            "bullet_lines": counts["bullet_lines"] / lines > self.max_bullet_lines,
            "ellipsis_lines": counts["ellipsis_lines"] / lines > self.max_ellipsis_lines,
            "few_alphabetic_words": counts["alphabetic_words"] / words < self.min_alphabetic_words,
            "few_stop_words": counts["stop_words"] < self.min_stop_words,
        }
        return self.drop_broken(documents, broken)
