"""What an export was asked to do, and its documents as chunks, in source order or shuffled."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.core.errors import DataError
from prep.dataset import Dataset, Split
from prep.dataset.packing.layout import locate
from prep.dataset.shuffle import shuffled

BLOCK_DOCUMENTS = 1 << 18
CHUNK_TOKENS = 1 << 23


@dataclass(frozen=True)
class Job:
    dataset: Dataset
    format: str
    shard_tokens: int | None = None  # The most in one file. Unset: the format's own default.
    shuffle: int | None = None  # A seed.
    pack: Mapping[str, Any] = field(default_factory=dict)  # Changes to the recipe's [pack] table.
    progress: Callable[[int], object] = lambda tokens: None


@dataclass(frozen=True)
class Chunk:
    """Some whole documents."""

    ids: NDArray[Any]
    lengths: NDArray[np.int64]

    def ends(self) -> NDArray[np.int64]:
        return np.cumsum(self.lengths)


class Run(NamedTuple):
    """Where some documents are. Each array has an entry for each of them."""

    shards: NDArray[np.int64]
    rows: NDArray[np.int64]  # Within the shard.
    offsets: NDArray[np.int64]  # In bytes.
    tokens: NDArray[np.int64]


def all_chunks(job: Job, split: Split) -> Iterator[Chunk]:
    return (chunk for _, chunk in _numbered_chunks(job, split, split.tokens))


def files(job: Job, split: Split, most_tokens: int) -> Iterator[tuple[int, Iterator[Chunk]]]:
    """Each file's number and chunks. A document longer than `most_tokens` gets a file alone."""
    numbered = _numbered_chunks(job, split, most_tokens)
    for number, group in itertools.groupby(numbered, key=itemgetter(0)):
        yield number, (chunk for _, chunk in group)


def in_order(job: Job, count: int, places: range, block: int) -> Iterator[NDArray[np.int64]]:
    """The document or row, out of `count`, at each of these places, `block` at a time."""
    if job.shuffle is not None and (cached := job.dataset.cached):
        # Each block of a shuffle reads from every shard.
        size = sum(sum(cached.sizes(shard).values()) for shard in cached.manifest.shards())
        purpose = f"Shuffling {job.dataset.path}"
        cached.fetcher.cache.require(size, purpose, ", or leave out --shuffle")
    for start in places[::block]:
        numbers = np.arange(start, min(start + block, places.stop))
        yield numbers if job.shuffle is None else shuffled(numbers, count, job.shuffle)


def _numbered_chunks(job: Job, split: Split, most_tokens: int) -> Iterator[tuple[int, Chunk]]:
    for file, run in numbered_runs(job, split, most_tokens):
        yield file, Chunk(_read(split, run.shards, run.offsets, run.tokens), run.tokens)


def numbered_runs(job: Job, split: Split, most_tokens: int) -> Iterator[tuple[int, Run]]:
    """The split's documents, a few million tokens at a time, each run after its file's number."""
    file, filled = 0, 0
    for documents in in_order(job, len(split), range(len(split)), BLOCK_DOCUMENTS):
        block = _find(split, documents)
        sizes, ends = block.tokens, np.cumsum(block.tokens)
        start = 0
        while start < len(documents):
            if filled and filled + sizes[start] > most_tokens:
                file, filled = file + 1, 0
            reach = ends[start] - sizes[start] + min(CHUNK_TOKENS, most_tokens - filled)
            taken = slice(start, max(start + 1, int(ends.searchsorted(reach, side="right"))))
            yield file, Run(*(each[taken] for each in block))
            job.progress(tokens := int(sizes[taken].sum()))
            start, filled = taken.stop, filled + tokens


def by_shard(shards: NDArray[np.int64]) -> list[NDArray[np.intp]]:
    """For each shard that is in the array, the positions at which it is."""
    order = np.argsort(shards, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(shards[order])) + 1)


def _find(split: Split, documents: NDArray[np.int64]) -> Run:
    shards, rows = locate(split.first_documents, documents)
    offsets, tokens = np.empty((2, len(documents)), np.int64)
    for members in by_shard(shards):
        lengths, starts = split.shard_index(int(shards[members[0]]))
        offsets[members] = starts[rows[members] * split.per_document]
        tokens[members] = lengths.reshape(-1, split.per_document)[rows[members]].sum(axis=1)
    return Run(shards, rows, offsets, tokens)


def _read(
    split: Split, shards: NDArray[np.int64], offsets: NDArray[np.int64], sizes: NDArray[np.int64]
) -> NDArray[Any]:
    """Gather documents, with one read for each run of neighbours.

    Reading through the map would keep the whole split resident, and make the kernel fetch many
    pages around each shuffled document.
    """
    ids = np.empty(sizes.sum(), split.dtype)
    buffer = ids.view(np.uint8).data
    byte_sizes = sizes * split.dtype.itemsize
    apart = (shards[1:] != shards[:-1]) | (offsets[1:] != offsets[:-1] + byte_sizes[:-1])
    firsts = np.flatnonzero(np.r_[True, apart])
    borders = np.r_[0, np.cumsum(np.add.reduceat(byte_sizes, firsts))]
    runs = np.stack([shards[firsts], offsets[firsts], borders[:-1], borders[1:]], axis=1)
    in_disk_order = runs[np.lexsort((runs[:, 1], runs[:, 0]))].tolist()
    for shard, group in itertools.groupby(in_disk_order, key=itemgetter(0)):
        with split.shard_path(shard) as path:
            _fill(buffer, path, group)
    return ids


def _fill(buffer: memoryview, path: str, runs: Iterable[list[int]]) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        for _, offset, start, end in runs:
            while start < end:  # One read gives at most 2 GiB.
                count = os.preadv(descriptor, [buffer[start:end]], offset)
                if not count:
                    raise DataError(f"{path} is shorter than its index says. Run `prep verify`.")
                offset, start = offset + count, start + count
    finally:
        os.close(descriptor)
