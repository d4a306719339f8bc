"""MinHash (Broder, 1997): texts that have most of their word n-grams in common share a hash."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from prep.core import keys, sketches
from prep.core.columns import MINHASH, SKETCH, Numbers
from prep.core.documents import Documents
from prep.core.errors import MissingExtra
from prep.core.ragged import Texts
from prep.recipe.settings import MinHashSettings
from prep.steps.step import Step


@dataclass(frozen=True)
class MinHash(Step):
    """Adds the column from which near duplicates are found: band hashes, and a sketch if needed."""

    settings: MinHashSettings

    name = "minhash"
    replayable = True
    thread_safe = True

    def load(self) -> Self:
        if not find_spec("numba"):
            raise MissingExtra('clean.dedup = "near"', "curate")
        return self

    def prepare(self) -> None:
        band_hashes(Texts.of([]), self.settings)

    def key(self) -> dict[str, object]:
        return keys.minhash_step(self.settings)

    def apply(self, documents: Documents) -> Documents:
        texts = documents.whole_texts()
        if not self.settings.threshold:
            return documents.with_column(MINHASH, Numbers(band_hashes(texts, self.settings)))
        rows = sketched(texts, self.settings)
        for row, prompt in documents.instructions():
            rows[row, self.settings.bands + sketches.INSTRUCTIONS] = xxhash.xxh3_64_intdigest(
                prompt
            )
        return documents.with_column(SKETCH, Numbers(rows))


def band_hashes(texts: Texts, settings: MinHashSettings) -> NDArray[np.uint64]:
    """A row for each text and a column for each band. With no texts, this only compiles.

    Two texts whose sets of n-grams have the Jaccard similarity `s` share a band's hash with the
    probability `s ** rows`. A text with no n-gram shares its hashes only with one that differs in
    case, accents or white space. All 64 bits are well mixed, and differ from band to band.
    """
    from prep.steps.kernels import signatures

    return signatures.sign(texts, settings.ngram, settings.bands, settings.rows, sketched=False)


def sketched(texts: Texts, settings: MinHashSettings) -> NDArray[np.uint64]:
    """`band_hashes`, with each text's sketch at the end of its row."""
    from prep.steps.kernels import signatures

    rows = signatures.sign(texts, settings.ngram, settings.bands, settings.rows, sketched=True)
    # A takedown compares stored sketches with no recipe at hand.
    least = np.ceil(round(settings.threshold * sketches.SCALE, 6))
    rows[:, settings.bands + sketches.THRESHOLD] = least
    return rows
