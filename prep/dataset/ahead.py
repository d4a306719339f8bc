"""Fetching ahead of `Batches`: the order is known, so the shards to come are too.

Each dataset at a URL has a `_Follower`, which holds in the cache the shards of its window, and as
many of those that come next.

The last `concat` row of a shard **spills** into the shard after it, which is seldom in the window.
Only a whole file has a checksum, so the rank that reads the row fetches all of that shard, a few
batches early.
"""

import itertools
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from prep.dataset.fetcher import Cached, Hold, RemoteFile
from prep.dataset.order import Order, Place
from prep.dataset.packing.layout import Array, locate
from prep.dataset.packing.plan import PIECE
from prep.dataset.reader import Rows
from prep.store.cache import gigabytes

log = logging.getLogger(__name__)

_UNSHUFFLED_WINDOW = 2
# Ranks and loader workers are a little apart, and each holds the shards for its own place.
_SLACK_SHARDS, _SLACK_BATCHES = 2, 8
_SPILLS_HELD = 2
_SEARCH_SAMPLES = 8192  # Spills are looked for in this many samples at a time.
_ENDLESS = 2**62


class FetchAhead:
    """Holds each dataset's window of shards in the cache, and as many of those after it."""

    def __init__(
        self,
        sources: Sequence[Rows],
        order: Order,
        global_batch: int,
        positions: bool,
        share: slice,
    ) -> None:
        """`share` is this rank's part of each global batch."""
        self._sources, self._order, self._global_batch = sources, order, global_batch
        self._positions, self._share = positions, share
        self._followers = {
            number: _Follower(rows, cached, order, number, global_batch, positions)
            for number, rows in enumerate(sources)
            if (cached := rows.split.dataset.cached)
            and any(stage.weights[number] for stage in order.stages)
        }
        self._batch = range(0)
        self._searched = range(0)  # The samples whose spills the followers know.
        self._stop: tuple[int | None, Sequence[Place]] = None, ()
        holds = [follower.hold for follower in self._followers.values()]
        caches = {hold.fetcher.cache.folder: hold.fetcher.cache for hold in holds}
        for folder, cache in caches.items():
            size = sum(hold.reserved for hold in holds if hold.fetcher.cache.folder == folder)
            advice = ", or draw from fewer shards with --shuffle-window" * order.shuffle
            cache.require(size, self._purpose(), advice)

    def __reduce__(self) -> tuple[Any, ...]:
        return FetchAhead, (
            self._sources,
            self._order,
            self._global_batch,
            self._positions,
            self._share,
        )

    def _purpose(self) -> str:
        paths = [each.rows.split.dataset.path for each in self._followers.values()]
        data = paths[0] if len(paths) == 1 else f"each of {len(paths)} datasets"
        sizes = [window.size for window in self._order.windows if window]
        if not self._order.shuffle:
            return f"Reading {data} in order"
        if not sizes:
            return f"Shuffling all of {data} at once"
        return f"A window of {sizes[0]:,} shards of {data}, with those that come next,"

    def before(self, start: int, stop: int | None, datasets: Array, draws: Array) -> None:
        """Hold the windows of the batch that starts at sample `start` and has these draws.

        No sample from `stop` on will be read.
        """
        if stop != self._stop[0]:
            self._stop = stop, () if stop is None else self._order.places_at(stop)
        stages = self._order.stages_from(start)
        # Datasets that are not in this batch stay where they were, unless the reader has jumped.
        jumped = start not in self._batch
        places = self._order.places_at(start) if jumped else stages[0].places
        self._batch = range(start, start + 64 * self._global_batch)
        for number, follower in self._followers.items():
            own = draws[datasets == number]
            last = self._stop[1][number].taken if self._stop[1] else _ENDLESS
            if not any(stage.weights[number] for stage in stages):
                follower.release()
            elif len(own) or jumped:
                first = int(own[0]) if len(own) else places[number].taken
                follower.move_to(range(first, last), places[number], in_batch=bool(len(own)))

    def after(self) -> None:
        """Look further ahead. This comes second, so that the first batch has the link to itself."""
        for follower in self._followers.values():
            follower.look_ahead()
        if spilling := {n: each for n, each in self._followers.items() if each.can_spill}:
            start = self._batch.start
            stop = start + _SLACK_BATCHES * self._global_batch
            if start not in self._searched or stop > self._searched.stop:
                self._find_spills(spilling, start, stop)
            for follower in spilling.values():
                follower.hold_spills(range(start, min(stop, self._stop[0] or stop)))

    def _find_spills(self, followers: "dict[int, _Follower]", start: int, stop: int) -> None:
        # A window takes a while to lay out each epoch, so a tiny dataset looks only one ahead.
        stop += min(_SEARCH_SAMPLES, self._order.rows_per_epoch)
        self._searched = range(start, stop)
        datasets, rows = self._order.samples(start, stop)
        in_share = np.zeros(self._global_batch, np.bool_)
        in_share[self._share] = True
        for number, follower in followers.items():
            own = np.flatnonzero((datasets == number) & np.resize(in_share, len(rows)))
            follower.expect(start + own, rows[own])

    def release(self) -> None:
        self._batch = range(0)
        for follower in self._followers.values():
            follower.release()


def hold_if_room(rows: Rows, shards: Sequence[int]) -> Hold | None:
    """Keep shards that are read again and again, as evaluation's are, if the windows leave room."""
    if not (cached := rows.split.dataset.cached):
        return None
    if rows.pack.mode == "concat":  # With those that they spill into.
        shards = sorted({*shards, *(n + 1 for n in shards if n + 1 < len(rows.split.shards))})
    size = int(_shard_sizes(rows)[list(shards)].sum())
    if (lacking := size - cached.fetcher.spare) > 0:
        log.warning(
            f"The cache has no room to keep the {rows.split.name} shards of "
            f"{rows.split.dataset.path}, so each evaluation downloads {gigabytes(size)} GB again. "
            f"--cache-gb {gigabytes(cached.fetcher.cache.limit + lacking)} would keep them."
        )
        return None
    hold = Hold(cached.fetcher, size)
    hold.set(cached.files(rows.split.name, shards, rows.kinds()))
    return hold


def _shard_sizes(rows: Rows) -> Array:
    """For each shard, the most bytes that the rows read of it."""
    files, kinds, sizes = rows.split.dataset.files, rows.kinds(), []
    for shard in rows.split.shards:
        known = files.sizes(shard)
        size = sum(known.get(getattr(shard, kind), 0) for kind in kinds)
        if "plan" in kinds:  # The manifest does not give a plan's size.
            size += (8 + PIECE.itemsize) * (1 + shard.documents + shard.tokens // rows.pack.step)
        sizes.append(size)
    return np.array(sizes, np.int64)


class _Follower:
    """One dataset's place in its order."""

    def __init__(
        self,
        rows: Rows,
        cached: Cached,
        order: Order,
        number: int,
        global_batch: int,
        positions: bool,
    ) -> None:
        self.rows, self._cached, self._kinds = rows, cached, rows.kinds(positions)
        self._window = order.windows[number] if order.windows else None
        self._shuffle = order.shuffle
        everything = len(rows.split.shards) if order.shuffle else _UNSHUFFLED_WINDOW
        self._size = self._window.size if self._window else everything
        # Without a window, the shard after any other is held anyway.
        self.can_spill = bool(self._window) and rows.pack.mode == "concat"
        self._spills: list[tuple[int, int]] = []  # A sample, and the shard that it spills into.
        self._spill_hold = Hold(cached.fetcher)
        self.hold = Hold(cached.fetcher, self._bytes_needed(global_batch))
        self._draws = range(0)  # While reading is within these, the same shards are needed.
        self._stop = 0
        self._coming: list[int] | None = None  # Shards that are not held yet.

    def _bytes_needed(self, global_batch: int) -> int:
        rows, dataset = self.rows, self.rows.split.dataset
        sizes = np.sort(_shard_sizes(rows))[::-1]
        slack = _SLACK_BATCHES * global_batch * int(sizes.sum()) // len(rows)
        held = 2 * self._size + _SLACK_SHARDS + _SPILLS_HELD * self.can_spill
        window = min(sizes[:held].sum() + slack, sizes.sum())
        # Evaluation reads beside the window, a shard or two at a time.
        others = (dataset[name] for name in dataset if name != rows.split.name)
        beside = [sum(dataset.files.sizes(s).values()) for split in others for s in split.shards]
        return int(window) + sum(sorted(beside)[-_SLACK_SHARDS:])

    def move_to(self, draws: range, place: Place, in_batch: bool) -> None:
        forked = self.hold.process != os.getpid()
        if draws.start in self._draws and draws.stop == self._stop and not forked:
            return
        self._draws, shards = self._shards_from(draws, place) if draws else (range(0), ())
        self._stop, self._coming = draws.stop, list(itertools.islice(shards, 2 * self._size))
        if self.hold.files and not forked:
            self.look_ahead()
        elif in_batch:
            self.hold.set(self._files(self._coming[: self._size]))

    def look_ahead(self) -> None:
        if self._coming is not None:
            self.hold.set(self._files(self._coming))
            self._coming = None

    def expect(self, samples: Array, rows: Array) -> None:
        """Note which of these coming samples, which are these rows, spill into another shard."""
        pack, first_tokens = self.rows.pack, self.rows.split.first_tokens
        starts_in = locate(first_tokens, rows * pack.step)[0]
        ends_in = locate(first_tokens, rows * pack.step + pack.seq_len)[0]
        spills = starts_in != ends_in
        self._spills = list(zip(samples[spills].tolist(), ends_in[spills].tolist(), strict=True))

    def hold_spills(self, samples: range) -> None:
        files = self._files([n for sample, n in self._spills if sample in samples][:_SPILLS_HELD])
        if {file.key for file in files} != self._spill_hold.files.keys():
            self._spill_hold.set(files)

    def release(self) -> None:
        self.hold_spills(range(0))
        if self._draws:
            self._draws, self._coming = range(0), None
            self.hold.set(())

    def _files(self, shards: Iterable[int]) -> list[RemoteFile]:
        return self._cached.files(self.rows.split.name, shards, self._kinds)

    def _shards_from(self, draws: range, place: Place) -> tuple[range, Iterable[int]]:
        """The draws that need the same shards as the first, and all the shards in order of need."""
        first_rows, first = self.rows.first_rows, draws.start
        if window := self._window:
            return (
                window.draws_in_phase(first, place.seed, place.number),
                window.shards(first, draws.stop, place.seed, place.number),
            )
        if self._shuffle:
            return range(_ENDLESS), np.flatnonzero(np.diff(first_rows)).tolist()
        shards: list[int] = []
        ends, end = [], first
        while end < draws.stop and len(shards) < 2 * self._size:
            shard, row = map(int, locate(first_rows, np.array(end % len(self.rows))))
            end += int(first_rows[shard + 1] - first_rows[shard]) - row
            shards.append(shard)
            ends.append(end)
        return range(first, ends[0]), shards
