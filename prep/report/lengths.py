"""How long the documents are, from the indexes alone."""

from dataclasses import dataclass

import numpy as np

from prep.dataset import Split
from prep.packing.layout import Array
from prep.report.sampling import sample_lengths

MOST_DOCUMENTS = 20_000_000


@dataclass(frozen=True)
class Lengths:
    """In tokens. Each percentile is a length that at least that share of documents stay within."""

    mean: float
    min: int
    p10: int
    p25: int
    p50: int
    p75: int
    p90: int
    p99: int
    max: int
    estimated: bool  # All but the mean.


def describe_lengths(split: Split) -> Lengths | None:
    if not len(split):
        return None
    lengths = sorted_lengths(split)
    ranks = {f"p{p}": -(-len(lengths) * p // 100) for p in (10, 25, 50, 75, 90, 99)}
    return Lengths(
        mean=split.tokens / len(split),
        min=int(lengths[0]),
        max=int(lengths[-1]),
        estimated=len(lengths) < len(split),
        **{name: int(lengths[rank - 1]) for name, rank in ranks.items()},
    )


def sorted_lengths(split: Split) -> Array:
    lengths = np.concatenate(sample_lengths(split, MOST_DOCUMENTS))
    if split.per_document == 2:
        lengths = lengths[::2] + lengths[1::2]
    lengths.sort()
    return lengths
