"""Megatron: each split merged into one `.bin` and its `.idx`."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from prep.dataset import Split
from prep.dataset.index import derived_tables, index_header
from prep.export.job import Chunk, Job, files

log = logging.getLogger(__name__)

BLOCK_SEQUENCES = 1 << 20


def check(job: Job) -> None:
    if job.dataset.manifest.pairs:
        log.warning(
            "Each pair is one document of two sequences. Megatron's GPTDataset shuffles sequences, "
            "which would separate them: read this export by document."
        )


def write(job: Job, split: Split, folder: Path) -> None:
    for number, chunks in files(job, split, job.shard_tokens or split.tokens):
        prefix = split.name if job.shard_tokens is None else f"{split.name}_{number:06d}"
        with (
            open(folder / f"{prefix}.bin", "wb") as ids,
            open(folder / f"{prefix}.idx", "w+b") as index,
        ):
            _write_files(split, chunks, ids, index)


def _write_files(split: Split, chunks: Iterable[Chunk], ids: BinaryIO, index: BinaryIO) -> None:
    """Builds the index in its file, since the tables of a billion documents take 20 GB."""
    dtype, per_document = split.dataset.manifest.dtype, split.per_document
    lengths_at = index.write(index_header(0, dtype, per_document))  # Until the count is known.
    sequences = 0
    for chunk in chunks:
        ids.write(chunk.ids.data)
        index.write(chunk.lengths.astype("<i4").data)
        sequences += chunk.lengths.size

    for part in derived_tables(_read_back(index, lengths_at, sequences), dtype, per_document):
        index.write(part)
    index.seek(0)
    index.write(index_header(sequences, dtype, per_document))


def _read_back(index: BinaryIO, lengths_at: int, sequences: int) -> Iterator[NDArray[np.int32]]:
    """The lengths already in the index, in blocks, leaving its position as it was."""
    for start in range(0, sequences, BLOCK_SEQUENCES):
        position = index.tell()
        index.seek(lengths_at + 4 * start)
        lengths = np.frombuffer(index.read(4 * min(BLOCK_SEQUENCES, sequences - start)), "<i4")
        index.seek(position)
        yield lengths
