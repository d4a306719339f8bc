"""MinHash (Broder, 1997): texts that have most of their word n-grams in common share a hash."""

from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from prep.core.errors import MissingExtra
from prep.core.ragged import Texts
from prep.recipe.settings import MinHashSettings


def require() -> None:
    if not find_spec("numba"):
        raise MissingExtra('clean.dedup = "near"', "curate")


def band_hashes(texts: Texts, settings: MinHashSettings) -> NDArray[np.uint64]:
    """A row for each text and a column for each band. With no texts, this only compiles.

    Two texts whose sets of n-grams have the Jaccard similarity `s` share a band's hash with the
    probability `s ** rows`. A text with no n-gram shares its hashes only with one that differs in
    case, accents or white space. All 64 bits are well mixed, and differ from band to band.
    """
    from prep.steps.kernels import signatures

    return signatures.band_hashes(texts, settings.ngram, settings.bands, settings.rows)
