"""Batches for training and evaluation, divided among ranks. See docs/loading.md."""

import copy
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral

import numpy as np

from prep.core.errors import DataError, UsageError
from prep.core.printable import some_of
from prep.dataset.ahead import FetchAhead
from prep.dataset.opening import MixedRows
from prep.dataset.order import Order, Place, Stage, chain_stages
from prep.dataset.packing import concat, padded
from prep.dataset.packing.layout import Array, Batch, blank_rows, locate
from prep.dataset.reader import Rows
from prep.dataset.shuffle import DEFAULT_WINDOW, window_over

Weights = Sequence[float] | Mapping[str, float]  # By name only for a mix.

# The order is worked out this many samples at a time, which spreads NumPy's cost per call.
_BLOCK_SAMPLES = 8192
_WHOLE_BATCH = slice(None)
_NO_BLOCK = (0, np.empty((3, 0), np.int64))


class PlacedStages(tuple[Stage, ...]):
    """Private. For `stages`, and in place of `weights`: a resumed run's, with their places."""


class Batches:
    """An endless run of samples, cut into global batches. `batches[k]` is this rank's share.

    Sample n depends on the rows, the weights, the stages, the window, the seed and n, and on
    nothing else. Without `weights`, a mix has its own, and a list is mixed in proportion to its
    rows. `stages` maps a sample's number to the weights from there on. `shuffle_window` is how many
    shards of each dataset to draw from at a time: 0 is all, the default unless one is at a URL.
    """

    def __init__(
        self,
        rows: Rows | Sequence[Rows] | MixedRows,
        global_batch: int,
        *,
        weights: Weights | None = None,
        stages: Mapping[int, Weights] | PlacedStages | None = None,
        seed: int = 0,
        shuffle: bool = True,
        shuffle_window: int | None = None,
        positions: bool = True,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.sources = list_sources(rows)
        _check_rank(rank, world_size)
        if global_batch < world_size:
            raise UsageError(
                f"A global batch of {global_batch} rows leaves some of {world_size} ranks with "
                f"none. Make it at least {world_size}."
            )
        check_enough_rows(self.sources, global_batch)
        self._order = make_order(rows, weights, stages or {}, seed, shuffle, shuffle_window)
        self.global_batch = global_batch
        self.rows_per_epoch = self._order.rows_per_epoch
        self.batches_per_epoch = self.rows_per_epoch // global_batch
        self._positions = positions
        self._share = slice(*(global_batch * r // world_size for r in (rank, rank + 1)))
        self._ahead = fetch_ahead(self.sources, self._order, global_batch, positions, self._share)
        self._first_sample = 0
        self._stop_sample: int | None = None  # Nothing from here on is worth fetching ahead.
        self._block = _NO_BLOCK

    def __getitem__(self, batch: int) -> Batch:
        start, (sources, rows, draws) = self._samples(batch)
        if self._ahead:
            stop = self._stop_sample
            self._ahead.before(start, stop if stop and start < stop else None, sources, draws)
        arrays = read_samples(
            self.sources, sources[self._share], rows[self._share], self._positions
        )
        if self._ahead:
            self._ahead.after()
        return arrays

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, itertools.count())

    def at(self, position: int) -> "Batches":
        """The same samples, with batch 0 starting at sample `position`."""
        if position < 0:
            raise UsageError(f"The position is {position}; samples are counted from 0.")
        moved = copy.copy(self)
        moved._first_sample, moved._stop_sample = operator.index(position), None
        return moved

    def epoch(self, number: int) -> Iterator[Batch]:
        """One pass, counted from 0, with the last partial batch dropped."""
        batches = ending_at(self.at(number * self.rows_per_epoch), self.batches_per_epoch)
        return itertools.islice(batches, self.batches_per_epoch)

    def samples(self, batch: int) -> tuple[Array, Array]:
        """The dataset and the row of each sample in the whole global batch."""
        sources, rows, _ = self._samples(batch)[1].copy()
        return sources, rows

    def _samples(self, batch: int) -> tuple[int, Array]:
        """The batch's first sample, and each sample's dataset, row and draw."""
        if batch < 0:
            raise IndexError(f"batches have no end, so there is no batch {batch}")
        start = self._first_sample + operator.index(batch) * self.global_batch
        first, block = self._block
        if not first <= start <= first + block.shape[1] - self.global_batch:
            lookback = max(stage.interleave.lookback for stage in self._order.stages)
            # A window takes a while to lay out each epoch, and a tiny dataset has many in a block.
            most = self.rows_per_epoch if any(self._order.windows) else _BLOCK_SAMPLES
            size = max(min(_BLOCK_SAMPLES, most), self.global_batch, lookback)
            first, block = self._block = start, self._order.samples_and_draws(start, start + size)
        return start, block[:, start - first : start - first + self.global_batch]


def ending_at(batches: Batches, stop: int) -> Batches:
    """`batches` for a reader that stops before batch `stop`, so that no later shard is fetched."""
    ending = copy.copy(batches)
    ending._stop_sample = batches._first_sample + stop * batches.global_batch
    return ending


def release_shards(batches: Batches) -> None:
    """Let the cache evict the shards that this process has been holding for `batches`."""
    if batches._ahead:
        batches._ahead.release()


def fetch_ahead(
    sources: Sequence[Rows],
    order: Order,
    global_batch: int,
    positions: bool = True,
    share: slice = _WHOLE_BATCH,
) -> FetchAhead | None:
    if not _in_a_store(sources):
        return None
    return FetchAhead(sources, order, global_batch, positions, share)


def _in_a_store(sources: Sequence[Rows]) -> bool:
    return any(rows.split.dataset.cached for rows in sources)


def list_sources(rows: Rows | Sequence[Rows] | MixedRows) -> tuple[Rows, ...]:
    """Each dataset's rows, which must be fit to share a batch."""
    if isinstance(rows, MixedRows):
        rows = list(rows.sources.values())
    sources = tuple(rows) if isinstance(rows, Sequence) else (rows,)
    _check_compatible(sources)
    return sources


def make_order(
    rows: Rows | Sequence[Rows] | MixedRows,
    weights: Weights | None,
    stages: Mapping[int, Weights] | PlacedStages,
    seed: int,
    shuffle: bool,
    window: int | None,
) -> Order:
    """The order that these arguments of `Batches` describe."""
    sources = list_sources(rows)
    sizes = [len(source) for source in sources]
    if window is None:
        window = DEFAULT_WINDOW if shuffle and _in_a_store(sources) else 0
    if isinstance(window, bool) or not isinstance(window, Integral) or window < 0:
        raise UsageError(
            f"shuffle_window is {window!r}; it must be a number of shards, or 0 for all."
        )
    if window and not shuffle:
        raise UsageError("Without shuffling there is no window. Leave out shuffle_window.")
    windows = [window_over(source.first_rows, int(window)) for source in sources] if window else []
    if isinstance(stages, PlacedStages):
        return Order(sizes, stages, shuffle, windows)
    names = list(rows.sources) if isinstance(rows, MixedRows) else []
    if not isinstance(stages, Mapping):
        raise UsageError("stages maps a first sample to weights, as in {8000: [0.3, 0.7]}.")
    if weights is None:
        weights = rows.weights if isinstance(rows, MixedRows) else sizes
    first = _in_order(weights, names)
    if 0 in first and not (names or stages):
        raise UsageError(f"The weights are {first}; without stages, each must be above 0.")
    places = [Place(operator.index(seed), number) for number in range(len(sizes))]
    later = {start: _in_order(each, names) for start, each in stages.items()}
    return Order(sizes, chain_stages(places, first, later), shuffle, windows)


def _in_order(weights: Weights, names: Sequence[str]) -> list[float]:
    if not isinstance(weights, Mapping):
        return list(weights)
    if unknown := [str(name) for name in weights if name not in names]:
        advice = f"Choose from {some_of(names, 20)}" if names else "Give a list of weights"
        raise UsageError(f"There is no source named {some_of(unknown)}. {advice}.")
    return [weights.get(name, 0) for name in names]


def read_samples(sources: Sequence[Rows], datasets: Array, rows: Array, positions: bool) -> Batch:
    """Row `rows[i]` of `sources[datasets[i]]` for each i, stacked."""
    if len(sources) == 1:
        return sources[0].batch(rows, positions=positions)
    mixed: Batch = {}
    for dataset in set(datasets.tolist()):
        own = datasets == dataset
        part = sources[dataset].batch(rows[own], positions=positions)
        mixed = mixed or _blank_like(part, len(rows))
        for name, array in part.items():
            mixed[name][own] = array
    return mixed


def each_row_once(
    rows: Rows, batch_rows: int, rank: int = 0, world_size: int = 1, limit: int | None = None
) -> Iterator[Batch]:
    """For evaluation: the same number of batches on every rank, each of `batch_rows` rows.

    Rows whose targets are all ignored fill the last. `limit` takes that many rows, spread
    evenly over the split.
    """
    return each_row_once_in(
        rows, range(len(rows.split.shards)), batch_rows, rank, world_size, limit
    )


def each_row_once_in(
    rows: Rows,
    shards: Sequence[int],
    batch_rows: int,
    rank: int,
    world_size: int,
    limit: int | None,
) -> Iterator[Batch]:
    """`each_row_once`, for the rows that start in these shards."""
    _check_rank(rank, world_size)
    if batch_rows < 1 or (limit is not None and limit < 1):
        raise UsageError(
            "An evaluation needs at least one row in a batch, and at least one in all."
        )
    firsts, counts = rows.first_rows[list(shards)], np.diff(rows.first_rows)[list(shards)]
    before, total = np.cumsum([0, *counts]), int(counts.sum())
    count = min(total, limit or total)

    def batch(first: int) -> Batch:
        places = range(first + rank * batch_rows, first + (rank + 1) * batch_rows)
        spread = np.array([min(place, count - 1) * total // count for place in places])
        chosen, within = locate(before, spread)
        arrays = rows.batch(firsts[chosen] + within)
        filler = np.array(places) >= count
        arrays["targets"][filler] = rows.pack.ignore if rows.causal else rows.split.pad_id
        if not rows.causal:
            arrays["targets_mask"][filler] = False
        return arrays

    return map(batch, range(0, count, batch_rows * world_size))


def _blank_like(part: Batch, rows: int) -> Batch:
    if "input_ids" in part:
        mask = np.empty((rows, part["input_ids"].shape[1]), np.bool_)
        return blank_rows(mask, "position_ids" in part)
    return {name: np.empty((rows, array.shape[1]), array.dtype) for name, array in part.items()}


def _check_rank(rank: int, world_size: int) -> None:
    if not 0 <= rank < world_size:
        raise UsageError(f"There is no rank {rank} in a world of {world_size}; they count from 0.")


def _check_compatible(sources: Sequence[Rows]) -> None:
    if not sources or not all(isinstance(rows, Rows) for rows in sources):
        raise UsageError('Batches are made from `dataset["train"].rows()`, or a list of those.')
    first = sources[0]
    for other in sources[1:]:
        one, two = first.split.dataset, other.split.dataset
        if one.tokenizer.identity != two.tokenizer.identity:
            for_chats = " For the chat markers, give plain text `tokenizer.chat_template = true`."
            raise UsageError(
                f"Cannot mix {one.path} ({one.tokenizer.name}) with {two.path} "
                f"({two.tokenizer.name}): their tokenizers, added tokens included, give ids "
                "different meanings. Build both with the same [tokenizer] table."
                + for_chats
                * (one.manifest.masked != two.manifest.masked)
            )
        if _row_format(first) != _row_format(other):
            raise UsageError(
                f"Cannot mix {one.path} ({_row_format(first)}) with {two.path} "
                f"({_row_format(other)}). Ask both for the same kind of row."
            )


def _row_format(rows: Rows) -> str:
    if rows.causal:
        return f"seq_len {rows.pack.seq_len}, ignore {rows.pack.ignore}"
    return "input_len {}, target_len {}".format(*padded.pair_limits(rows.pack))


def check_enough_rows(sources: Sequence[Rows], global_batch: int) -> None:
    # In a mix a small dataset just repeats more often, so a single row is enough.
    needed = global_batch if len(sources) == 1 else 1
    for rows in sources:
        if len(rows) < needed:
            split, pack = rows.split, rows.pack
            tokens = f" ({concat.tokens_needed(needed, pack):,} tokens)" * (pack.mode == "concat")
            raise DataError(
                f"{split.name} in {split.dataset.path} makes {len(rows):,} rows from its "
                f"{split.tokens:,} tokens, and one batch needs {needed:,}{tokens}. "
                "Add data, or lower the batch size or the row length."
            )
    if (total := sum(map(len, sources))) < global_batch:
        raise DataError(
            f"These datasets make {total:,} rows in all, and one batch needs {global_batch:,}. "
            "Add data, or lower the batch size or the row length."
        )
