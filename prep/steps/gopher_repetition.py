"""Drops text that repeats itself, by the rules of Gopher (Rae et al., 2021, table A1)."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from prep.core import keys
from prep.core.ragged import Texts
from prep.recipe.settings import between
from prep.steps.builtin import Share
from prep.steps.step import Measure
from prep.steps.word_filter import Judgement, WordFilter, Writing, with_plain_line_ends

NgramLimits = Annotated[
    tuple[tuple[Annotated[int, between(2, 32)], Share], ...],
    Meta(description="pairs of an n from 2 to 32 and a share of the characters from 0 to 1"),
]


@dataclass(frozen=True)
class GopherRepetition(WordFilter):
    max_repeated_paragraphs: Share = 0.3
    max_repeated_paragraph_chars: Share = 0.2
    max_repeated_lines: Share = 0.3
    max_repeated_line_chars: Share = 0.2
    max_top_ngram_chars: NgramLimits = ((2, 0.2), (3, 0.18), (4, 0.16))
    max_repeated_ngram_chars: NgramLimits = (
        *((5, 0.15), (6, 0.14), (7, 0.13)),
        *((8, 0.12), (9, 0.11), (10, 0.1)),
    )

    name = "gopher_repetition"

    def __post_init__(self) -> None:
        for key in "max_top_ngram_chars", "max_repeated_ngram_chars":
            pairs = getattr(self, key)
            self.require(len(dict(pairs)) == len(pairs), key, "have one share for each n")

    def key(self) -> dict[str, object]:
        return keys.corrected(super().key())  # Earlier releases took blank CRLF lines for repeats.

    def judge(self, texts: Texts, writing: Writing, in_full: bool = False) -> Judgement:
        from prep.steps.kernels import repetition

        limits = {  # In the order in which the kernel measures.
            name: (f"max_{name}", getattr(self, f"max_{name}"))
            for piece in ("paragraph", "line")
            for name in (f"repeated_{piece}s", f"repeated_{piece}_chars")
        }
        top, repeated = dict(self.max_top_ngram_chars), dict(self.max_repeated_ngram_chars)
        for n in range(2, max([0, *top, *repeated]) + 1):
            limits[f"top_{n}_gram"] = "max_top_ngram_chars", top.get(n, np.inf)
            limits[f"repeated_{n}_grams"] = "max_repeated_ngram_chars", repeated.get(n, np.inf)
        in_order = np.array([limit for _, limit in limits.values()], np.float64)
        shares = repetition.measure(writing.in_words(with_plain_line_ends(texts)), in_order)
        return {
            name: Measure(setting, values, limit)
            for (name, (setting, limit)), values in zip(limits.items(), shares.T, strict=True)
        }, None
