"""`best_fit`: whole documents share rows, placed by best-fit-decreasing."""

from bisect import bisect_left, insort

import numpy as np

from prep.dataset.packing.layout import Array, count_within
from prep.dataset.packing.plan import Plan, cut, piece_lengths
from prep.dataset.packing.settings import PackSettings


def plan(lengths: Array, pack: PackSettings) -> Plan:
    pieces = cut(lengths, pack)
    rows = _place(piece_lengths(pieces, pack), pack.seq_len)
    # Rows were filled longest piece first. Sorting by first piece restores the source's order.
    first_pieces = np.full(len(pieces), len(pieces))
    np.minimum.at(first_pieces, rows, np.arange(len(pieces)))
    first_pieces = first_pieces[rows]
    sizes = np.bincount(first_pieces)
    firsts = np.concatenate([[0], np.cumsum(sizes[sizes > 0])])
    return Plan(firsts, pieces[np.argsort(first_pieces, kind="stable")])


def _place(lengths: Array, width: int) -> Array:
    """The row of each piece: longest first, each in the earliest of the fullest rows it fits.

    Each step places many pieces of one length in a run of rows with equal room, so the time
    depends on the number of distinct lengths and not on the number of documents.
    """
    unfilled: list[tuple[int, int, int]] = []  # Sorted (room, first row, rows).
    steps: list[tuple[int, int, int]] = []  # (first row, rows, pieces in each).
    opened = 0
    distinct, counts = np.unique(lengths, return_counts=True)
    for length, left in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            best = bisect_left(unfilled, (length,))
            fits = best < len(unfilled)
            room, first, rows = unfilled.pop(best) if fits else (width, opened, left)
            each = min(room // length, left)
            used = min(rows, left // each)
            steps.append((first, used, each))
            left -= used * each
            if not fits:
                opened += used
            elif used < rows:
                insort(unfilled, (room, first + used, rows - used))
            if room > each * length:
                insort(unfilled, (room - each * length, first, used))

    firsts, spans, repeats = np.array(steps, np.int64).reshape(-1, 3).T
    visited = np.repeat(firsts, spans) + count_within(spans)
    placed = np.empty(len(lengths), np.int64)
    placed[np.argsort(-lengths, kind="stable")] = np.repeat(visited, np.repeat(repeats, spans))
    return placed
