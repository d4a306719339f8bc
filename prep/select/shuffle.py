"""Brings together the entries of each range of keys, through scratch files, as MapReduce does.

An entry is a row of 64-bit words, of which the first is its key. No task holds more than a chunk
of entries, and the driver holds only their places.
"""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import gather
from prep.store import Store
from prep.tasks.executor import Executor

Entries = NDArray[np.uint64]

CHUNK_ENTRIES = 2_000_000  # Sorting this many takes about 200 MB.
# The most parts in one file. Any more partitions take another pass over the entries, so that the
# number of reads grows with the entries, and not with partitions times files.
_FAN_OUT = 128


class Part(NamedTuple):
    """The entries in a scratch file that belong to a run of partitions."""

    partitions: range
    name: str
    start: int
    entries: int


@dataclass(frozen=True)
class Shuffle:
    store: Store
    first_keys: NDArray[np.uint64]  # Of each partition.
    words: int  # In an entry.

    @property
    def chunk_entries(self) -> int:
        """Fewer, if they are wide."""
        return CHUNK_ENTRIES * 3 // max(self.words, 3)

    def write(self, entries: Entries, partitions: range | None = None) -> list[Part]:
        """In a task. Entries of one partition stay in their order."""
        if not len(entries):
            return []
        partitions = partitions or range(len(self.first_keys))
        step = -(-len(partitions) // _FAN_OUT)
        run = self.first_keys[partitions[::step][1:]].searchsorted(entries[:, 0], "right")
        name = f"tmp/{uuid.uuid4().hex}.part"
        order = run.astype(np.uint8).argsort(kind="stable")
        self.store.put_expendable(name, entries.take(order, axis=0).tobytes())
        counts = np.bincount(run).tolist()
        starts = np.cumsum([0, *counts]).tolist()
        return [
            Part(partitions[n * step : (n + 1) * step], name, starts[n], count)
            for n, count in enumerate(counts)
            if count
        ]

    def by_partition(self, parts: list[Part], executor: Executor) -> dict[int, list[Part]]:
        """In the driver. Splits the parts until each is of one partition, keeping their order."""
        while True:
            runs = defaultdict[range, list[Part]](list)
            for part in parts:
                runs[part.partitions].append(part)
            wide = [parts for run, parts in runs.items() if len(run) > 1]
            if not wide:
                return {run.start: parts for run, parts in runs.items()}
            jobs = [chunk for parts in wide for chunk in _chunks(parts, self.chunk_entries)]
            split = executor.results(_split, self, jobs)
            narrow = [part for part in parts if len(part.partitions) == 1]
            spent = {part.name for part in parts} - {part.name for part in narrow}
            self.store.delete(spent)
            parts = narrow + [part for each in split for part in each]

    def read(self, parts: Sequence[Part], chunk_entries: int) -> Iterator[Entries]:
        """In a task. A chunk has this many entries, and at most one part more."""
        entry_bytes = 8 * self.words
        for chunk in _chunks(parts, chunk_entries):
            data = bytearray()
            for part in chunk:
                with self.store.open(part.name) as file:
                    file.seek(part.start * entry_bytes)
                    data += file.read(part.entries * entry_bytes)
            count = sum(part.entries for part in chunk)
            yield np.frombuffer(data, np.uint64).reshape(count, self.words)

    def delete(self, partitions: Iterable[Sequence[Part]]) -> None:
        self.store.delete({part.name for parts in partitions for part in parts})


def _chunks(parts: Sequence[Part], entries: int) -> Iterator[list[Part]]:
    return gather(parts, entries, lambda part: part.entries)


def _split(shuffle: Shuffle, parts: list[Part]) -> list[Part]:
    (entries,) = shuffle.read(parts, shuffle.chunk_entries)
    return shuffle.write(entries, parts[0].partitions)
