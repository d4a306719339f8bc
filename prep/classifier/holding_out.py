"""Chooses the examples to measure on. Near duplicates stay together, or they would flatter it."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from prep.core import sketches
from prep.core.errors import DataError
from prep.core.ragged import Mask, Texts
from prep.recipe.settings import MinHashSettings
from prep.steps.minhash import sketched

_ONE_IN = 5


def hold_out(texts: Texts, is_good: Mask) -> Mask:
    """A fifth of each label's clusters. The texts come in a random order."""
    clusters = _clusters(texts)
    _, firsts, sizes = np.unique(clusters, return_index=True, return_counts=True)
    by_size = np.argsort(-sizes, kind="stable")  # So that the very largest are trained on.
    held = np.zeros(len(sizes), bool)
    for label, name in (True, "good"), (False, "bad"):
        its = by_size[is_good[firsts[by_size]] == label]
        if len(its) < _ONE_IN:
            raise DataError(
                f"Only {len(its)} of the {name} examples are not duplicates or near duplicates. "
                f"Training needs at least {_ONE_IN}, and a useful classifier thousands."
            )
        held[its[_ONE_IN - 1 :: _ONE_IN]] = True
    return held[clusters]


def _clusters(texts: Texts) -> NDArray[np.int32]:
    """A number for each text. Texts are linked as `dedup = "near"` links them, and links chain."""
    settings, links = MinHashSettings(), []
    bands, sketch = np.hsplit(sketched(texts, settings), [settings.bands])
    for band in bands.T:
        _, firsts, buckets = np.unique(band, return_index=True, return_inverse=True)
        rows = np.flatnonzero(firsts[buckets] != np.arange(len(texts)))
        others = firsts[buckets[rows]]
        similarity = sketches.similarity(sketch[rows], sketch[others]) / sketches.SCALE
        links.append(np.stack([rows, others])[:, similarity >= settings.threshold])
    ends = np.concatenate(links, axis=1)
    graph = sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(texts),) * 2)
    clusters: NDArray[np.int32] = sparse.csgraph.connected_components(graph, directed=False)[1]
    return clusters
