"""Which source gives each sample, so that every source stays within a row of its share.

A source with share w may give its draw c (from 0) once c / w samples have gone by, and must have
given it after (c + 1) / w. Of the draws that may be given, the one due soonest goes first.
Checkpoints depend on this rule, so it is part of the format.
"""

import heapq
import math
from array import array
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real

import numpy as np

from prep.errors import UsageError
from prep.packing.layout import Array

_RAREST = 1_000_000


class Mix:
    def __init__(self, weights: Sequence[float]) -> None:
        if not all(isinstance(weight, Real) and 0 < weight < math.inf for weight in weights):
            raise UsageError(f"The weights are {list(weights)}; each must be a number above 0.")
        # Through text, so that 0.7 and 0.3 mix exactly as 7 and 3 do.
        exact = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._parts = [int(weight * scale) for weight in exact]
        self._whole = sum(self._parts)
        # The longest that a draw can wait between being allowed and being due.
        self.memory = -(-self._whole // min(self._parts)) + 1
        if self.memory > _RAREST + 1:
            raise UsageError(
                f"The weights are {list(weights)}, so one dataset would give less than one row in "
                f"{_RAREST:,}. Raise its weight, or leave it out."
            )

    def draws(self, start: int, stop: int) -> tuple[Array, Array]:
        """For each sample from `start` to `stop`: its source, and how many that gave before it."""
        if len(self._parts) == 1:
            return np.zeros(stop - start, np.int64), np.arange(start, stop)
        # A guess is wrong only about draws then waiting, and all those are due within `memory`.
        first = max(0, start - self.memory)
        counts = self._guess_counts(first)
        early = sorted(
            (self._allowed(source, count), source) for source, count in enumerate(counts)
        )
        ready: list[tuple[int, int]] = []
        given = array("q")
        for sample in range(first, stop):
            while early and early[0][0] <= sample:
                _, source = heapq.heappop(early)
                heapq.heappush(ready, (self._due(source, counts[source]), source))
            _, source = heapq.heappop(ready)
            given.extend((source, counts[source]))
            counts[source] += 1
            heapq.heappush(early, (self._allowed(source, counts[source]), source))
        sources, draws = np.array(given[2 * (start - first) :], np.int64).reshape(-1, 2).T
        return sources, draws

    def _guess_counts(self, samples: int) -> list[int]:
        """Every draw that is due by now, then as many of the most urgent as there is room for."""
        counts = [samples * part // self._whole for part in self._parts]
        waiting = sorted(
            (self._due(source, count), source)
            for source, count in enumerate(counts)
            if self._allowed(source, count) < samples
        )
        for _, source in waiting[: samples - sum(counts)]:
            counts[source] += 1
        return counts

    def _allowed(self, source: int, draw: int) -> int:
        return draw * self._whole // self._parts[source]

    def _due(self, source: int, draw: int) -> int:
        return -(-(draw + 1) * self._whole // self._parts[source])
