"""Reads the `SKETCH` column, in which a document's row is its band hashes and then its sketch."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from prep.core import sketches
from prep.select.selector import ShardFile
from prep.select.shuffle import Entries
from prep.store import Mismatch, checked_blocks

Numbers = NDArray[np.int64]  # Of documents, counted through the corpus, and in order.

_READ_BYTES = 8 << 20
CACHED_ROWS = 2048  # Work on so many rows at a time stays in the processor's cache.


def all_rows(file: ShardFile, bands: int) -> Iterator[tuple[Numbers, Entries]]:
    """In blocks. If the file is damaged, `Mismatch` follows the last."""
    width, first, rest = bands + sketches.WORDS, file.first_document, b""
    for block in checked_blocks(file.store, file.checksum):
        data = rest + block
        count = len(data) // (8 * width)
        rest = data[8 * width * count :]
        rows = np.frombuffer(data, "<u8", width * count).reshape(count, width)
        for start in range(0, count, CACHED_ROWS):
            some = rows[start : start + CACHED_ROWS]
            yield np.arange(first, first + len(some)), some
            first += len(some)


def some_rows(
    files: Iterable[ShardFile], bands: int, wanted: Numbers
) -> Iterator[tuple[Numbers, Entries]]:
    """This checks nothing, so it is only for files that this search has read with `all_rows`."""
    row_bytes = 8 * (bands + sketches.WORDS)
    for store, checksum, first, count in files:
        here = wanted[slice(*wanted.searchsorted([first, first + count]))]
        if not len(here):
            continue
        borders = np.flatnonzero(np.diff(here * row_bytes // _READ_BYTES)) + 1
        with store.open(checksum.name) as file:
            for numbers in np.split(here, borders):
                start, length = int(numbers[0] - first), int(numbers[-1] - numbers[0] + 1)
                file.seek(start * row_bytes)
                if len(data := file.read(length * row_bytes)) < length * row_bytes:
                    raise Mismatch(checksum.name, "it was cut short")
                rows = np.frombuffer(data, "<u8").reshape(length, -1)
                yield numbers, rows.take(numbers - numbers[0], axis=0)


def buckets(rows: Entries) -> Entries:
    """For each row, its bands within one system prompt, and a hash of the whole.

    A document meets only the first in a bucket. Where similar ones came first in all its bands, the
    last bucket still brings it together with a copy that has the very same words.
    """
    bands = rows.shape[1] - sketches.WORDS
    sketch, hashes = rows[:, bands:], rows[:, : bands + 1].copy()
    hashes[:, bands] = sketch[:, sketches.NGRAMS] ^ sketch[:, sketches.OPERATORS]
    if sketch[:, sketches.INSTRUCTIONS].any():
        hashes ^= sketch[:, [sketches.INSTRUCTIONS]]
    return hashes
