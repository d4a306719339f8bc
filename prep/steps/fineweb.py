"""Drops pages that are lists or menus, by the rules of FineWeb (Penedo et al., 2024, 3.6)."""

from dataclasses import dataclass

from prep.core.documents import Documents
from prep.steps.builtin import CompiledStep, Count, Number, Share


@dataclass(frozen=True)
class FineWeb(CompiledStep):
    min_punctuated_lines: Share = 0.12
    max_short_lines: Share = 0.67
    short_line_chars: Count = 30
    max_repeated_line_chars: Share = 0.01
    max_newlines_per_word: Number = 0.3

    name = "fineweb"

    def apply(self, documents: Documents) -> Documents:
        from prep.steps.kernels import quality

        counts = quality.fineweb_counts(
            documents.texts, self.short_line_chars, self.max_newlines_per_word
        )
        lines, chars = counts["lines"], counts["chars"]
        broken = {
            "few_punctuated_lines": counts["punctuated_lines"] / lines < self.min_punctuated_lines,
            "short_lines": counts["short_lines"] / lines > self.max_short_lines,
            "repeated_line_chars": counts["repeated_chars"] / chars > self.max_repeated_line_chars,
            "newlines": counts["newlines"] / counts["words"] > self.max_newlines_per_word,
        }
        return self.drop_broken(documents, broken)
