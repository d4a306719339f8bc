"""The difference in bits a byte between two datasets, and its 95% interval.

Two things would come out otherwise in a repeat of the experiment, and each gives a margin:

- The seeds. Runs with one seed start from the same weights, so their differences are paired.
- The held-out documents. Both sides read the same ones, so these are paired too. Bits a byte is a
  ratio of two sums, and gets the standard error of a ratio.

The margins are added in quadrature, each with the t for its own sample size (Banerjee, 1961).
Noise that belongs to one seed on one document is in both, so the interval errs on the wide side.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.float64]  # (seeds, documents)


@dataclass(frozen=True)
class Difference:
    mean: float
    margin: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.mean - self.margin, self.mean + self.margin

    @property
    def verdict(self) -> str:
        if abs(self.mean) <= self.margin:
            return "unclear"
        return "better" if self.mean < 0 else "worse"


def difference(first: Bits, other: Bits, sizes: NDArray[np.int64]) -> Difference:
    """`other` less `first`. `sizes` has each document's bytes."""
    extra_bits = other - first
    by_seed = extra_bits.sum(1) / sizes.sum()
    mean = float(by_seed.mean())
    by_document = (extra_bits.mean(0) - mean * sizes) / sizes.mean()
    return Difference(mean, math.hypot(_margin(by_seed), _margin(by_document)))


def _margin(sample: NDArray[np.float64]) -> float:
    """Half the width of the t interval for its mean."""
    return critical_t(len(sample) - 1) * float(sample.std(ddof=1)) / math.sqrt(len(sample))


@cache
def critical_t(freedom: int) -> float:
    """The value that Student's t exceeds in size 5% of the time. It saves installing SciPy."""
    freedom = min(freedom, 10_000)
    # With t = sqrt(freedom) tan(angle), the density of the angle is cos(angle) ** (freedom - 1).
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
