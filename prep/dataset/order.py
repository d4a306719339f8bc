"""The order of samples, which is computed and never stored. See docs/format.md.

A sample's stage says which dataset gives it, and how many rows that dataset gave before: its draw.
The dataset's own shuffle then turns the draw into a row. Neither half knows of the other.

Checkpoints depend on these numbers, so they are part of the format.
"""

import heapq
import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from numbers import Integral, Real

import numpy as np

from prep.core.errors import UsageError
from prep.dataset.packing.layout import Array
from prep.dataset.shuffle import Window, shuffled

_RAREST = 1_000_000


@dataclass(frozen=True)
class Place:
    """How far a dataset is through its own order. `seed` and `number` choose that order."""

    seed: int
    number: int
    taken: int = 0  # Rows, over all epochs.


class Stage:
    """From sample `start` on, datasets are mixed by `weights`, each going on from its place.

    A dataset with weight 0 waits where it is.
    """

    def __init__(self, start: int, weights: Sequence[float], places: Sequence[Place]) -> None:
        if len(weights) != len(places):
            raise UsageError(f"Got {len(weights)} weights for {len(places)} datasets.")
        self.start, self.weights, self.places = start, tuple(weights), tuple(places)
        self._active = np.flatnonzero([weight != 0 for weight in weights])
        if not len(self._active):
            raise UsageError(f"The weights are {list(weights)}; at least one must be above 0.")
        self.interleave = Interleave([self.weights[dataset] for dataset in self._active])

    def draws(self, start: int, stop: int) -> tuple[Array, Array]:
        """For each sample from `start` to `stop`: its dataset, and that one's draw."""
        chosen, draws = self.interleave.draws(start - self.start, stop - self.start)
        datasets = self._active[chosen]
        return datasets, draws + np.array([place.taken for place in self.places])[datasets]

    def places_at(self, sample: int) -> tuple[Place, ...]:
        """Where each dataset is once every sample before `sample` has been read."""
        given = dict(
            zip(self._active.tolist(), self.interleave.counts(sample - self.start), strict=True)
        )
        return tuple(
            replace(place, taken=place.taken + given.get(dataset, 0))
            for dataset, place in enumerate(self.places)
        )


def chain_stages(
    places: Sequence[Place], weights: Sequence[float], later: Mapping[int, Sequence[float]]
) -> list[Stage]:
    """A stage with `weights`, then one from each sample that `later` names."""
    stages = [Stage(0, weights, places)]
    for start, next_weights in later.items():
        if not isinstance(start, Integral) or start <= stages[-1].start:
            raise UsageError(
                f"The stages start at samples {list(later)}. Each must be a whole number above 0, "
                "and above the one before it."
            )
        stages.append(Stage(int(start), next_weights, stages[-1].places_at(int(start))))
    return stages


@dataclass(frozen=True)
class Order:
    """The dataset and the row of every sample from the first stage's start on."""

    sizes: Sequence[int]  # Each dataset's rows.
    stages: Sequence[Stage]
    shuffle: bool = True
    windows: Sequence[Window | None] = ()  # For each dataset. None shuffles all its rows at once.

    @property
    def rows_per_epoch(self) -> int:
        """The rows of the datasets that any stage reads."""
        weights = zip(*(stage.weights for stage in self.stages), strict=True)
        return sum(size for size, own in zip(self.sizes, weights, strict=True) if any(own))

    def samples(self, start: int, stop: int) -> Array:
        """Shape (2, stop - start): each sample's dataset, and its row."""
        return self.samples_and_draws(start, stop)[:2]

    def samples_and_draws(self, start: int, stop: int) -> Array:
        """Shape (3, stop - start): each sample's dataset, row and draw."""
        if start < self.stages[0].start:
            raise IndexError(f"this order starts at sample {self.stages[0].start}, not {start}")
        parts = []
        ends = [*(stage.start for stage in self.stages[1:]), stop]
        for stage, end in zip(self.stages, ends, strict=True):
            first, last = max(start, stage.start), min(stop, end)
            if first < last:
                datasets, draws = stage.draws(first, last)
                rows = np.empty_like(draws)
                for dataset in np.flatnonzero(np.bincount(datasets)).tolist():
                    own = datasets == dataset
                    rows[own] = self._rows(dataset, stage.places[dataset], draws[own])
                parts.append(np.stack([datasets, rows, draws]))
        return np.concatenate(parts, axis=1)

    def places_at(self, sample: int) -> tuple[Place, ...]:
        return self.stages_from(sample)[0].places_at(sample)

    def stages_from(self, sample: int) -> Sequence[Stage]:
        """The stage that holds this sample, and those after it."""
        return self.stages[sum(stage.start <= sample for stage in self.stages[1:]) :]

    def _rows(self, dataset: int, place: Place, draws: Array) -> Array:
        """`draws` are consecutive."""
        if self.windows and (window := self.windows[dataset]):
            return window.rows(int(draws[0]), int(draws[-1]) + 1, place.seed, place.number)
        size = self.sizes[dataset]
        return shuffled(draws, size, place.seed, place.number) if self.shuffle else draws % size


class Interleave:
    """Which dataset gives each sample, so that every dataset stays within a row of its share.

    A dataset with share w may give its draw c (from 0) once c / w samples have gone by, and must
    have given it after (c + 1) / w. Of the draws that may be given, the one due soonest goes first.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        if not all(isinstance(weight, Real) and 0 < weight < math.inf for weight in weights):
            raise UsageError(f"The weights are {list(weights)}; each must be a number above 0.")
        # Via str(), so that 0.7 and 0.3 mix exactly as 7 and 3 do.
        exact = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._shares = [int(weight * scale) for weight in exact]
        self._total = sum(self._shares)
        # The longest that a draw can wait between being allowed and being due.
        self.lookback = -(-self._total // min(self._shares)) + 1
        if self.lookback > _RAREST + 1:
            raise UsageError(
                f"The weights are {list(weights)}, so one dataset would give less than one row in "
                f"{_RAREST:,}. Raise its weight, or leave it out."
            )

    def draws(self, start: int, stop: int) -> tuple[Array, Array]:
        """For each sample from `start` to `stop`: its dataset, and that one's draws so far."""
        if len(self._shares) == 1:
            return np.zeros(stop - start, np.int64), np.arange(start, stop)
        given, _ = self._run(start, stop)
        datasets, draws = np.array(given, np.int64).reshape(-1, 2).T
        return datasets, draws

    def counts(self, samples: int) -> list[int]:
        """How many of the first `samples` samples each dataset gives."""
        return self._run(samples, samples)[1]

    def _run(self, start: int, stop: int) -> tuple[Sequence[int], list[int]]:
        """Each sample's dataset and draw, in one flat list, and the counts at `stop`."""
        # Start from estimated counts. Their errors die out within `lookback` samples.
        first = max(0, start - self.lookback)
        counts = self._guess_counts(first)
        early = sorted(
            (self._allowed(dataset, count), dataset) for dataset, count in enumerate(counts)
        )
        ready: list[tuple[int, int]] = []
        given = array("q")
        for sample in range(first, stop):
            while early and early[0][0] <= sample:
                _, dataset = heapq.heappop(early)
                heapq.heappush(ready, (self._due(dataset, counts[dataset]), dataset))
            _, dataset = heapq.heappop(ready)
            given.extend((dataset, counts[dataset]))
            counts[dataset] += 1
            heapq.heappush(early, (self._allowed(dataset, counts[dataset]), dataset))
        return given[2 * (start - first) :], counts

    def _guess_counts(self, samples: int) -> list[int]:
        """Every draw that is due by now, then as many of the most urgent as there is room for."""
        counts = [samples * share // self._total for share in self._shares]
        waiting = sorted(
            (self._due(dataset, count), dataset)
            for dataset, count in enumerate(counts)
            if self._allowed(dataset, count) < samples
        )
        for _, dataset in waiting[: samples - sum(counts)]:
            counts[dataset] += 1
        return counts

    def _allowed(self, dataset: int, draw: int) -> int:
        return draw * self._total // self._shares[dataset]

    def _due(self, dataset: int, draw: int) -> int:
        return -(-(draw + 1) * self._total // self._shares[dataset])
