"""Finds exactly where a ranking of all documents reaches some weight, without holding it.

A document's rank is three 64-bit words, and the lowest comes first. Each round, tasks add up the
weights of the candidates by the next 16 bits of their ranks, and the driver keeps only the bucket
in which the limit falls. Once few enough candidates are left, it fetches and sorts them. So a small
corpus takes one round, and a large one two to six.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Mask
from prep.tasks.executor import Executor

MOST_SORTED = 1_000_000  # Candidates that the driver holds at once.
_WORDS, _DIGIT_BITS = 3, 16
_DIGITS_IN_WORD, _BUCKETS = 64 // _DIGIT_BITS, 1 << _DIGIT_BITS

Rank = tuple[int, ...]
Item = TypeVar("Item")


class Ranked(NamedTuple):
    ranks: NDArray[np.uint64]  # A row of three words for each document. No two are equal.
    weights: NDArray[np.int64]


def first_left_out(
    rank: Callable[[Item], Ranked],
    jobs: Sequence[Sequence[Item]],
    documents: int,
    limit: Callable[[int], int],
    executor: Executor,
) -> Rank | None:
    """The rank of the first document that takes the weight over the limit, if any does.

    `rank` runs in tasks, on each item of each job, and gives up to `documents` rows in all.
    `limit` gets the total weight.
    """
    digits, room = list[int](), None
    while documents > MOST_SORTED:
        each = (sums for _, sums in executor.map(_count, (rank, digits), jobs))
        counts, weights = reduce(np.add, each)
        room = limit(int(weights.sum())) if room is None else room
        if (bucket := int(weights.cumsum().searchsorted(room, "right"))) == _BUCKETS:
            return None
        room, documents = room - int(weights[:bucket].sum()), int(counts[bucket])
        digits = [*digits, bucket]
    ranks, weights = _joined(executor.results(_fetch, (rank, digits), jobs))
    room = limit(int(weights.sum())) if room is None else room
    order = np.lexsort(ranks.T[::-1])
    place = weights[order].cumsum().searchsorted(room, "right")
    return tuple(ranks[order[place]].tolist()) if place < len(order) else None


def come_before(ranks: NDArray[np.uint64], border: Rank | None) -> Mask:
    """Which documents are kept, given the first that is left out."""
    before = np.full(len(ranks), border is None)
    for words, word in reversed(list(zip(ranks.T, border or (), strict=False))):
        before = (words < word) | ((words == word) & before)
    return before


_Context = tuple[Callable[[Any], Ranked], list[int]]


def _count(context: _Context, job: Sequence[Any]) -> Any:
    """The number and the weight of the candidates in each bucket."""
    sums = np.zeros((2, _BUCKETS), np.int64)
    for item in job:
        ranks, weights = _candidates(context, item)
        buckets = _digit(ranks, len(context[1]))
        sums[0] += np.bincount(buckets, minlength=_BUCKETS)
        np.add.at(sums[1], buckets, weights)
    return sums


def _fetch(context: _Context, job: Sequence[Any]) -> Ranked:
    return _joined([_candidates(context, item) for item in job])


def _candidates(context: _Context, item: Any) -> Ranked:
    """Those whose ranks start with the digits that are known."""
    ranks, weights = context[0](item)
    for place, digit in enumerate(context[1]):
        same = _digit(ranks, place) == digit
        ranks, weights = ranks.compress(same, axis=0), weights[same]
    return Ranked(ranks, weights)


def _digit(ranks: NDArray[np.uint64], place: int) -> NDArray[np.int64]:
    word, within = divmod(place, _DIGITS_IN_WORD)
    shift = 64 - _DIGIT_BITS * (within + 1)
    return (ranks[:, word] >> shift & _BUCKETS - 1).astype(np.int64)


def _joined(parts: Sequence[Ranked]) -> Ranked:
    ranks = np.concatenate([np.empty((0, _WORDS), np.uint64), *(part.ranks for part in parts)])
    return Ranked(ranks, np.concatenate([np.empty(0, np.int64), *(part.weights for part in parts)]))
