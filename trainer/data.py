"""Rows and batches as tensors."""

import operator
import os
import sys
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from prep.core.errors import ShardmillError, UsageError
from prep.core.interrupts import thread_pool
from prep.dataset import Batches, Rows
from prep.dataset.batches import (
    Weights,
    check_enough_rows,
    ending_at,
    fetch_ahead,
    list_sources,
    make_order,
    read_samples,
    release_shards,
)
from prep.dataset.opening import MixedRows
from prep.dataset.packing.layout import Batch

Tensors = dict[str, Tensor]

_HF_IGNORE = -100
_READ_AHEAD = 2
_LOADER_ROWS = 64  # A guess at a batch, since `RowDataset` is not told.


class RowDataset(Dataset[Tensors]):
    """A map-style dataset. With `labels`, each item is what a Hugging Face model takes.

    Of one dataset, item n is row n. Of a mix or a list, or with a `length` or a window, it is
    sample n of `Batches` with the same arguments. By default there are as many items as rows.
    """

    def __init__(
        self,
        rows: Rows | Sequence[Rows] | MixedRows,
        labels: bool = False,
        *,
        weights: Weights | None = None,
        length: int | None = None,
        seed: int = 0,
        shuffle_window: int | None = None,
    ) -> None:
        self.rows = rows
        self.labels = labels
        self._sources = list_sources(rows)
        self._last_sample = sys.maxsize
        _row_datasets.add(self)
        if isinstance(rows, Rows) and weights is None and length is None and not shuffle_window:
            self._order, self._ahead, self._length = None, None, len(rows)
        else:
            check_enough_rows(self._sources, 1)
            self._order = make_order(rows, weights, {}, seed, True, shuffle_window)
            self._ahead = fetch_ahead(self._sources, self._order, _LOADER_ROWS)
            self._length = self._order.rows_per_epoch if length is None else operator.index(length)
            if self._length < 1:
                raise UsageError(f"length is {length}; it must be 1 or more.")

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: int) -> Tensors:
        return self.__getitems__([row])[0]

    def __getitems__(self, indices: list[int]) -> list[Tensors]:
        if self._order is None:
            batch = self._sources[0].batch(indices)
        else:
            samples = [range(self._length)[index] for index in indices]
            datasets, rows, draws = np.hstack(
                [self._order.samples_and_draws(n, n + 1) for n in samples]
            )
            ahead = self._ahead if self._ahead and self._moves_forward(samples) else None
            if ahead:
                ahead.before(samples[0], self._length, datasets, draws)
            batch = read_samples(self._sources, datasets, rows, positions=True)
            if ahead:
                ahead.after()
        if self.labels:
            batch = _with_labels(batch, self._sources)
        return [
            {name: torch.from_numpy(array[place]) for name, array in batch.items()}
            for place in range(len(indices))
        ]

    def _moves_forward(self, samples: list[int]) -> bool:
        """A sampler that jumps about gives no clue to the shards that come next."""
        steps = np.diff(samples if len(samples) > 1 else [self._last_sample, *samples])
        self._last_sample = samples[-1]
        return bool(((steps > 0) & (steps <= _LOADER_ROWS)).all())

    def __getstate__(self) -> dict[str, object]:
        _release_shards_of([self])
        return vars(self)


def _release_shards_of(datasets: Iterable[RowDataset]) -> None:
    """Workers are about to take over, and this process would otherwise hold its place for good."""
    for dataset in datasets:
        if dataset._ahead:
            dataset._ahead.release()


_row_datasets = weakref.WeakSet[RowDataset]()
os.register_at_fork(before=lambda: _release_shards_of(_row_datasets))


def _as_tensors(batch: Batch) -> Tensors:
    return {name: torch.from_numpy(array) for name, array in batch.items()}


def prefetch(
    batches: Batches, start: int, stop: int, device: torch.device | str = "cpu", workers: int = 0
) -> Generator[Tensors, None, None]:
    """Batches `start` to `stop` on `device`, read ahead by a thread or by `workers` processes."""
    device = torch.device(device)
    numbers, batches = range(start, stop), ending_at(batches, stop)
    loaded = _in_processes(batches, numbers, workers) if workers else _in_thread(batches, numbers)
    with closing(loaded):
        if device.type == "cuda":
            yield from _copy_to_gpu(loaded, device)
        elif device.type == "cpu":
            yield from loaded
        else:
            for batch in loaded:
                yield {name: tensor.to(device) for name, tensor in batch.items()}


def _in_thread(batches: Batches, numbers: range) -> Generator[Tensors, None, None]:
    with thread_pool(1, "prefetch") as pool:
        pending = deque(
            pool.submit(batches.__getitem__, number) for number in numbers[:_READ_AHEAD]
        )
        for number in numbers:
            batch = _as_tensors(pending.popleft().result())
            # Last, or the thread would take the interpreter's lock while the caller is waiting.
            if number + _READ_AHEAD in numbers:
                pending.append(pool.submit(batches.__getitem__, number + _READ_AHEAD))
            yield batch


class _BatchDataset(Dataset[Tensors | ShardmillError]):
    def __init__(self, batches: Batches) -> None:
        self.batches = batches

    def __getitem__(self, number: int) -> Tensors | ShardmillError:
        try:
            return _as_tensors(self.batches[number])
        except ShardmillError as error:
            return error  # If it were raised, DataLoader would add a traceback to its message.


def _in_processes(batches: Batches, numbers: range, workers: int) -> Generator[Tensors, None, None]:
    release_shards(batches)  # The workers hold their own, and move on.
    # Without its own generator, DataLoader would disturb the caller's random numbers.
    loader = DataLoader(
        _BatchDataset(batches),
        None,
        sampler=numbers,
        num_workers=workers,
        generator=torch.Generator(),
    )
    for batch in cast(Iterable[Tensors | ShardmillError], loader):
        if isinstance(batch, ShardmillError):
            raise batch
        yield batch


def _copy_to_gpu(loaded: Iterable[Tensors], device: torch.device) -> Iterator[Tensors]:
    """Copy on a side stream, so that a batch travels while the GPU works on the one before."""
    side = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    copying: deque[tuple[Tensors, torch.cuda.Event]] = deque()

    def arrived() -> Tensors:
        batch, copied = copying.popleft()
        stream = torch.cuda.current_stream(device)
        stream.wait_event(copied)
        for tensor in batch.values():
            tensor.record_stream(stream)  # Or its memory could be reused while still being read.
        return batch

    for batch in loaded:
        with torch.cuda.stream(side):
            moved = {n: t.pin_memory().to(device, non_blocking=True) for n, t in batch.items()}
            copying.append((moved, side.record_event()))
        if len(copying) > 1:
            yield arrived()
    if copying:
        yield arrived()


def _with_labels(batch: Batch, sources: Sequence[Rows]) -> Batch:
    """`batch` as transformers takes it: unshifted `labels` in place of `targets`."""
    if not sources[0].causal:
        labels = np.where(batch["targets_mask"], batch["targets"], _HF_IGNORE)
        arrays = {"input_ids": batch["inputs"], "attention_mask": batch["inputs_mask"]}
    else:
        learned = batch["targets"] != sources[0].pack.ignore
        learned[:, 1:] = learned[:, :-1]
        labels = np.where(learned, batch["input_ids"], _HF_IGNORE)
        # transformers keeps packed documents apart only when given positions and no mask.
        packed = any(rows.pack.mode == "best_fit" for rows in sources)
        extra = "position_ids" if packed else "attention_mask"
        arrays = {"input_ids": batch["input_ids"], extra: batch[extra]}
    return {name: array.astype(np.int64) for name, array in (arrays | {"labels": labels}).items()}
