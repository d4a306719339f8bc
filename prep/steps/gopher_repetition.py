"""Drops text that repeats itself, by the rules of Gopher (Rae et al., 2021, table A1)."""

from dataclasses import dataclass

import numpy as np

from prep.core.documents import Documents
from prep.steps.builtin import CompiledStep

NgramLimits = tuple[tuple[int, float], ...]  # Pairs of n and a share of the characters.

_LONGEST_NGRAM = 32


@dataclass(frozen=True)
class GopherRepetition(CompiledStep):
    max_repeated_paragraphs: float = 0.3
    max_repeated_paragraph_chars: float = 0.2
    max_repeated_lines: float = 0.3
    max_repeated_line_chars: float = 0.2
    max_top_ngram_chars: NgramLimits = ((2, 0.2), (3, 0.18), (4, 0.16))
    max_repeated_ngram_chars: NgramLimits = (
        *((5, 0.15), (6, 0.14), (7, 0.13)),
        *((8, 0.12), (9, 0.11), (10, 0.1)),
    )

    FROZEN_FIELDS = """max_repeated_paragraphs max_repeated_paragraph_chars max_repeated_lines
        max_repeated_line_chars max_top_ngram_chars max_repeated_ngram_chars"""
    name = "gopher_repetition"
    shares = (
        "max_repeated_paragraphs",
        "max_repeated_paragraph_chars",
        "max_repeated_lines",
        "max_repeated_line_chars",
    )
    cost = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in "max_top_ngram_chars", "max_repeated_ngram_chars":
            pairs = getattr(self, key)
            in_range = all(2 <= n <= _LONGEST_NGRAM and 0 <= share <= 1 for n, share in pairs)
            must = f"pair each n from 2 to {_LONGEST_NGRAM} with one share from 0 to 1"
            self.require(in_range and len(dict(pairs)) == len(pairs), key, must)

    def apply(self, documents: Documents) -> Documents:
        from prep.steps.kernels import repetition

        limits = {  # In the order in which the kernel measures.
            "repeated_paragraphs": self.max_repeated_paragraphs,
            "repeated_paragraph_chars": self.max_repeated_paragraph_chars,
            "repeated_lines": self.max_repeated_lines,
            "repeated_line_chars": self.max_repeated_line_chars,
        }
        top, repeated = dict(self.max_top_ngram_chars), dict(self.max_repeated_ngram_chars)
        for n in range(2, max([0, *top, *repeated]) + 1):
            limits[f"top_{n}_gram"] = top.get(n, np.inf)
            limits[f"repeated_{n}_grams"] = repeated.get(n, np.inf)
        in_order = np.array(list(limits.values()), np.float64)
        exceeded = repetition.measure(documents.texts, in_order) > in_order
        return self.drop_broken(documents, dict(zip(limits, exceeded.T, strict=True)))
