"""The layouts that need a plan of which pieces each row of a shard holds. See docs/format.md.

A piece is as much of one document as goes in one row. In `best_fit`, pieces share rows, placed by
best-fit-decreasing. In `document`, with long ones split or covered by windows, each has its own.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from prep.core.errors import DataError
from prep.dataset.packing.layout import (
    Array,
    Batch,
    SplitShards,
    causal_rows,
    count_within,
    gather,
    learned_targets,
    length_mask,
    locate,
)
from prep.dataset.packing.settings import PackSettings

# `start` is a token's number in the shard, and `rest` counts from it to its document's end.
PIECE = np.dtype([("start", "<u8"), ("document", "<u4"), ("rest", "<u4")])


@dataclass(frozen=True)
class Plan:
    firsts: Array  # Each row's first piece, and a last entry for the end.
    pieces: Array

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def __getitem__(self, row: int) -> Array:
        return self.pieces[self.firsts[row] : self.firsts[row + 1]]

    def to_bytes(self) -> bytes:
        return self.firsts.astype("<u8").tobytes() + self.pieces.tobytes()

    @classmethod
    def parse(cls, data: Array, rows: int, where: object) -> "Plan":
        border = 8 * (rows + 1)
        if len(data) >= border:
            firsts = data[:border].view("<u8")
            if len(data) == border + PIECE.itemsize * int(firsts[-1]):
                return cls(firsts, data[border:].view(PIECE))
        raise DataError(f"{where} is not a whole row plan. Run `prep verify`, then build again.")


def cut(lengths: Array, pack: PackSettings, kept: Array | None) -> Array:
    """Each document as pieces that start `pack.step` apart, until one reaches its end.

    With `kept`, only that many tokens of each count.
    """
    starts, lengths = np.cumsum(lengths) - lengths, lengths if kept is None else kept
    beyond = np.maximum(lengths - pack.seq_len, 0)
    counts = (lengths > 0) + -(-beyond // pack.step)
    documents = np.repeat(np.arange(len(lengths)), counts)
    skipped = count_within(counts) * pack.step
    pieces = np.empty(len(documents), PIECE)
    pieces["start"] = starts[documents] + skipped
    pieces["document"] = documents
    pieces["rest"] = lengths[documents] - skipped
    return pieces


def piece_lengths(pieces: Array, pack: PackSettings) -> Array:
    lengths: Array = np.minimum(pieces["rest"].astype(np.int64), pack.seq_len)
    return lengths


def one_piece_a_row(lengths: Array, pack: PackSettings, kept: Array | None = None) -> Plan:
    pieces = cut(lengths, pack, kept)
    return Plan(np.arange(len(pieces) + 1), pieces)


def best_fit(lengths: Array, pack: PackSettings, kept: Array | None = None) -> Plan:
    pieces = cut(lengths, pack, kept)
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


class Planned:
    """The rows of each shard's plan, shard after shard."""

    def __init__(
        self,
        split: SplitShards,
        pack: PackSettings,
        rows: Sequence[int],
        plan: Callable[[int], Plan],
    ) -> None:
        self._split = split
        self._pack = pack
        self.first_rows = np.cumsum([0, *rows])
        self._plan = plan

    def __len__(self) -> int:
        return int(self.first_rows[-1])

    def batch(self, rows: Array, positions: bool) -> Batch:
        split, pack = self._split, self._pack
        shards, numbers = locate(self.first_rows, rows)
        places = zip(shards.tolist(), numbers.tolist(), strict=True)
        by_row = [self._plan(shard)[row].tobytes() for shard, row in places]
        counts = np.array([len(row) for row in by_row]) // PIECE.itemsize
        pieces = np.frombuffer(b"".join(by_row), PIECE)
        shards, starts = np.repeat(shards, counts), pieces["start"].astype(np.int64)
        lengths = piece_lengths(pieces, pack)

        last_targets = np.full(len(pieces), pack.ignore)
        unfinished = np.flatnonzero(pieces["rest"] > pack.seq_len)
        if len(unfinished):
            after = starts[unfinished] + pack.seq_len
            last_targets[unfinished] = gather(split, shards[unfinished], after, np.ones_like(after))

        ids = gather(split, shards, starts, lengths)
        mask = length_mask(np.add.reduceat(lengths, np.cumsum(counts) - counts), pack.seq_len)
        learned = learned_targets(split, shards, starts, lengths)
        return causal_rows(
            ids, lengths, last_targets, mask, split.pad_id, pack.ignore, positions, learned
        )

    def documents(self, row: int) -> list[int]:
        shard, number = map(int, locate(self.first_rows, np.array(row)))
        first = int(self._split.first_documents[shard])
        return [first + document for document in self._plan(shard)[number]["document"].tolist()]
