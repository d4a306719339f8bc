"""Fetching ahead of `Batches`: the order is known, so the shards to come are too.

Each dataset at a URL has a `_Follower`, which holds in the cache the shards of its window, and as
many of those that come next. The last `concat` row of a shard ends in the shard after it, and only
a whole file has a checksum, so that shard is held too.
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
_ENDLESS = 2**62


class FetchAhead:
    """Holds each dataset's window of shards in the cache, and as many of those after it."""

    def __init__(
        self, sources: Sequence[Rows], order: Order, global_batch: int, positions: bool
    ) -> None:
        self._sources, self._order, self._global_batch = sources, order, global_batch
        self._positions = positions
        self._followers = {
            number: _Follower(rows, cached, order, number, global_batch, positions)
            for number, rows in enumerate(sources)
            if (cached := rows.split.dataset.cached)
            and any(stage.weights[number] for stage in order.stages)
        }
        self._batch = range(0)
        self._stop: tuple[int | None, Sequence[Place]] = None, ()
        holds = [follower.hold for follower in self._followers.values()]
        caches = {hold.fetcher.cache.folder: hold.fetcher.cache for hold in holds}
        for folder, cache in caches.items():
            size = sum(hold.reserved for hold in holds if hold.fetcher.cache.folder == folder)
            advice = ", or draw from fewer shards with --shuffle-window" * order.shuffle
            cache.require(size, self._purpose(), advice)

    def __reduce__(self) -> tuple[Any, ...]:
        return FetchAhead, (self._sources, self._order, self._global_batch, self._positions)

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

    def release(self) -> None:
        self._batch = range(0)
        for follower in self._followers.values():
            follower.release()


def hold_if_room(rows: Rows, shards: Sequence[int]) -> Hold | None:
    """Keep shards that are read again and again, as evaluation's are, if the windows leave room."""
    if not (cached := rows.split.dataset.cached):
        return None
    shards = _shards_read(rows, shards)
    size = int(_shard_sizes(rows)[shards].sum())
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


def _shards_read(rows: Rows, shards: Iterable[int]) -> list[int]:
    """All that the rows which start in these shards are read from."""
    reach, count = 1 + (rows.pack.mode == "concat"), len(rows.split.shards)
    return [*dict.fromkeys(n for shard in shards for n in range(shard, min(shard + reach, count)))]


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
        self.hold = Hold(cached.fetcher, self._bytes_needed(global_batch))
        self._draws = range(0)  # While reading is within these, the same shards are needed.
        self._stop = 0
        self._coming: list[int] | None = None  # Shards that are not held yet.

    def _bytes_needed(self, global_batch: int) -> int:
        rows, dataset = self.rows, self.rows.split.dataset
        sizes = np.sort(_shard_sizes(rows))[::-1]
        slack = _SLACK_BATCHES * global_batch * int(sizes.sum()) // len(rows)
        held = 2 * self._size + _SLACK_SHARDS
        if self._window and rows.pack.mode == "concat":  # In order, the next is held anyway.
            held *= 2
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
            self.hold.set(self._files(_shards_read(self.rows, self._coming)))
            self._coming = None

    def release(self) -> None:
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
