"""The two shuffles. Both are seeded permutations, computed for each number and never stored.

`shuffled` permutes all the rows. `Window` draws from a moving window of shards, so that a cache
need hold only those.

Each epoch lines the shards up, and slides the window along the line, one shard at a time:

    line        c a e d b f
    phase 0     c a e            A shard's rows are spread evenly over the phases that hold it,
    phase 1       a e d          and the rows of a phase are shuffled together.
    phase 2         e d b
    phase 3           d b f

Neighbouring shards often hold one topic. So the split is cut into as many stretches as the window
has places, and the line takes a shard from each stretch in turn. Every window spans the corpus.

Checkpoints depend on these numbers, so they are part of the format. See docs/format.md.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from prep.dataset.packing.layout import Array

DEFAULT_WINDOW = 32  # For data in a store.

_ROUNDS = 8
_FEWEST_BITS = 6  # Halves narrower than three bits shuffle unevenly.
_GOLDEN = 0x9E3779B97F4A7C15

# Each permutation has a key of its own, derived from the epoch's.
_STRETCHES, _SHARDS_OF_STRETCH, _ROWS_OF_PHASE, _ROWS_OF_SHARD = _KINDS = range(4)


def shuffled(draws: Array, size: int, seed: int, dataset: int = 0) -> Array:
    """The row of each draw. Every `size` draws are an epoch: all the rows, in a new order."""
    epochs, places = np.divmod(draws.astype(np.uint64), np.uint64(size))
    return permuted(places, size, epoch_keys(epochs, seed, dataset))


def epoch_keys(epochs: Array, seed: int, dataset: int) -> Array:
    key = int.from_bytes(hashlib.sha256(f"{seed}/{dataset}".encode()).digest()[:8], "little")
    return _scramble(epochs.astype(np.uint64) + np.uint64(key))


def derived_keys(key: Array, numbers: Array) -> Array:
    """A key for each number, unrelated to `key` and to one another."""
    return _scramble(key + numbers.astype(np.uint64) * np.uint64(_GOLDEN))


def permuted(places: Array, sizes: Array | int, keys: Array) -> Array:
    """Where each place goes in the permutation of `range(size)` that its key chooses."""
    bit_lengths = np.frexp(sizes - 1)[1]
    bits = np.maximum(bit_lengths, _FEWEST_BITS).astype(np.uint64)
    sizes, keys = (np.broadcast_to(each, places.shape) for each in (sizes, keys))

    # Cycle walking: permuting again until a result is in range permutes the numbers below `size`.
    results = _feistel(places.astype(np.uint64), keys, bits)
    outside = np.flatnonzero(results >= sizes)
    while len(outside):
        their_bits = bits[outside] if bits.size > 1 else bits  # One for all is much quicker.
        results[outside] = _feistel(results[outside], keys[outside], their_bits)
        outside = outside[results[outside] >= sizes[outside]]
    return results.astype(np.int64)


def _feistel(numbers: Array, keys: Array, bits: Array) -> Array:
    high_bits, low_bits = bits - bits // 2, bits // 2
    high, low = numbers >> low_bits, numbers & ((1 << low_bits) - 1)
    for round_ in range(1, _ROUNDS + 1):
        noise = _scramble(low + keys + (round_ * _GOLDEN) % 2**64)
        high, low = low, high ^ (noise >> (64 - high_bits))
        high_bits, low_bits = low_bits, high_bits
    results: Array = (high << low_bits) | low
    return results


def _scramble(numbers: Array) -> Array:
    """SplitMix64's finalizer."""
    numbers = (numbers ^ (numbers >> 30)) * 0xBF58476D1CE4E5B9
    numbers = (numbers ^ (numbers >> 27)) * 0x94D049BB133111EB
    scrambled: Array = numbers ^ (numbers >> 31)
    return scrambled


class Window:
    """The windowed order of one dataset. It has more than `size` shards in which a row starts."""

    def __init__(self, first_rows: Array, size: int) -> None:
        self.first_rows, self.size = first_rows, size
        self._rows = int(first_rows[-1])
        self._recent: dict[tuple[int, int, int], _Epoch] = {}

    def rows(self, first: int, stop: int, seed: int, dataset: int) -> Array:
        """The row of each draw from `first` up to `stop`."""
        parts = [epoch.rows(*span) for epoch, *span in self._spans(first, stop, seed, dataset)]
        return np.concatenate(parts)

    def shards(self, first: int, stop: int, seed: int, dataset: int) -> Iterator[int]:
        """The shards that those draws come from, in the order that they enter the window."""
        for epoch, start, end in self._spans(first, stop, seed, dataset):
            places = slice(epoch.phase_of(start), epoch.phase_of(end - 1) + self.size)
            yield from map(int, epoch.line[places])

    def draws_in_phase(self, draw: int, seed: int, dataset: int) -> range:
        """The draws that come from the same window of shards as this one."""
        epoch, start, _ = next(self._spans(draw, draw + 1, seed, dataset))
        phase = epoch.phase_of(start)
        return range(*(draw - start + epoch.first_draw(each) for each in (phase, phase + 1)))

    def _spans(
        self, first: int, stop: int, seed: int, dataset: int
    ) -> Iterator[tuple["_Epoch", int, int]]:
        """Each epoch that the draws fall in, and their range within it."""
        for number in range(first // self._rows, -(-stop // self._rows)):
            if (epoch := self._recent.get((number, seed, dataset))) is None:
                key = epoch_keys(np.array([number]), seed, dataset)
                epoch = _Epoch(self.first_rows, self.size, key)
                self._recent = dict([*self._recent.items()][-1:]) | {(number, seed, dataset): epoch}
            before = number * self._rows
            yield epoch, max(first - before, 0), min(stop - before, self._rows)


def window_over(first_rows: Array, size: int) -> Window | None:
    """None for size 0, or for a window that holds every shard: both are the global shuffle."""
    return Window(first_rows, size) if 0 < size < np.count_nonzero(np.diff(first_rows)) else None


class _Epoch:
    def __init__(self, first_rows: Array, size: int, key: Array) -> None:
        self._size, self._key = size, key
        shards = np.flatnonzero(np.diff(first_rows))
        self.line = shards[self._line_up(len(shards))]
        # The rest are by place in the line.
        self._first_rows, self._counts = first_rows[self.line], np.diff(first_rows)[self.line]
        self._rows_before = np.cumsum(np.append(0, self._counts))

        # A phase lasts one tick, but the first and last take half a window's worth. Otherwise the
        # shards at the ends of the line would have to give all their rows in a tick or two.
        self._phases = len(shards) - size + 1
        ticks = np.ones(self._phases, np.int64)
        ticks[[0, -1]] = -(-size // 2)
        self._starts = np.cumsum(np.append(0, ticks))
        places = np.arange(len(shards))
        self._enters = self._starts[np.maximum(places - size + 1, 0)]
        self._stays = self._starts[np.minimum(places + 1, self._phases)] - self._enters

    def _line_up(self, count: int) -> Array:
        rounds, turns = np.divmod(np.arange(count), self._size)
        stretch_of_turn = self._permuted(turns[: self._size], self._size, _STRETCHES, np.array([0]))
        stretches = stretch_of_turn[turns]
        lengths = np.bincount(stretches)
        within = self._permuted(rounds, lengths[stretches], _SHARDS_OF_STRETCH, stretches)
        line: Array = (np.cumsum(lengths) - lengths)[stretches] + within
        return line

    def first_draw(self, phase: int) -> int:
        return int(self._rows_before[phase] + self._given(phase, phase).sum())

    def phase_of(self, draw: int) -> int:
        return bisect_right(range(self._phases), draw, key=self.first_draw) - 1

    def rows(self, first: int, stop: int) -> Array:
        # Shape (phases, window): the rows that each shard gave before each phase, and gives in it.
        phases = range(self.phase_of(first), self.phase_of(stop - 1) + 1)
        before = np.stack([self._given(phase, phase) for phase in phases])
        gives = np.stack([self._given(phase, phase + 1) for phase in phases]) - before

        # Lay those rows end to end, and let each draw pick one from within its phase.
        totals = gives.sum(axis=1)
        draws = np.arange(first, stop) - self.first_draw(phases[0])
        phase, within = _find(totals, draws)
        picks = self._permuted(within, totals[phase], _ROWS_OF_PHASE, phases[0] + phase)
        cell, within = _find(gives.ravel(), draws - within + picks)

        places = phases[0] + phase + cell % self._size
        taken = before.ravel()[cell] + within
        local = self._permuted(taken, self._counts[places], _ROWS_OF_SHARD, self.line[places])
        rows: Array = self._first_rows[places] + local
        return rows

    def _given(self, window: int, until: int) -> Array:
        """The rows that each shard of phase `window` has given when phase `until` starts."""
        own = slice(window, window + self._size)
        elapsed = self._starts[until] - self._enters[own]
        given: Array = self._counts[own] * elapsed // self._stays[own]
        return given

    def _permuted(self, places: Array, sizes: Array | int, kind: int, numbers: Array) -> Array:
        return permuted(places, sizes, derived_keys(self._key, numbers * len(_KINDS) + kind))


def _find(lengths: Array, places: Array) -> tuple[Array, Array]:
    """For runs of these lengths, end to end: the run that holds each place, and the place in it."""
    ends = np.cumsum(lengths)
    runs = ends.searchsorted(places, side="right")
    return runs, places - (ends - lengths)[runs]
