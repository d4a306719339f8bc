"""llm.c and modded-nanogpt: files of equal size, each a 1 KiB header and then ids."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.core.errors import UsageError
from prep.dataset import Split
from prep.dataset.index import DTYPES
from prep.export.job import Job, chunks, refuse_pairs

log = logging.getLogger(__name__)

_DEFAULT_TOKENS = 100_000_000
_HEADER_INTS = 256
_MAGIC_AND_VERSION = {"uint16": (20240520, 1), "int32": (20240801, 7)}

# What modded-nanogpt has built in: GPT-2's marker, and room for so many documents in a batch.
_GPT2_MARKER = 50256
_BATCH_DOCUMENTS, _BATCH_TOKENS = 63, 16_384


def check(job: Job) -> None:
    refuse_pairs(job)
    manifest = job.dataset.manifest
    most = (2**31 - 1 - 4 * _HEADER_INTS) // DTYPES[manifest.dtype].itemsize
    if job.shard_tokens is not None and job.shard_tokens > most:
        raise UsageError(
            f"llmc files must stay under 2 GiB, which is {most:,} of these tokens. "
            "Lower --shard-tokens."
        )
    tokenizer = manifest.tokenizer
    marker = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    if tokenizer.bos_id is None and not tokenizer.appends_eos:
        _warn("the documents have neither BOS nor EOS. Build with --set tokenizer.eos=true")
    elif marker != _GPT2_MARKER:
        _warn(
            f"it looks for id {_GPT2_MARKER} before each document, and these have {marker}. "
            "Build with GPT-2's tokenizer and its own EOS, or change BOS_ID in its script"
        )
    if manifest.dtype != "uint16":
        _warn("it reads only 16-bit ids. Build with a vocabulary of at most 65,536")
    if len(_file_sizes(job, job.dataset["train"])) < 2:
        _warn("it needs two training files, and there is one. Leave out --shard-tokens")


def _warn(problem_and_advice: str) -> None:
    log.warning("modded-nanogpt cannot read this export: %s.", problem_and_advice)


def write(job: Job, split: Split, folder: Path) -> None:
    # The readers find their files with a glob, which skips hidden names.
    name = re.sub(r"[^\w-]", "_", job.dataset.name)
    stream = _eos_first(job, split)
    if split.name == "train":
        stream = _warning_of_short_documents(stream)
    ids = np.empty(0, split.dtype)
    for number, size in enumerate(_file_sizes(job, split)):
        header = np.zeros(_HEADER_INTS, "<i4")
        header[:3] = (*_MAGIC_AND_VERSION[job.dataset.manifest.dtype], size)
        with open(folder / f"{name}_{split.name}_{number:06d}.bin", "wb") as file:
            file.write(header.data)
            while size > len(ids):
                file.write(ids.data)
                size, ids = size - len(ids), next(stream)
            file.write(ids[:size].data)
            ids = ids[size:]


def _file_sizes(job: Job, split: Split) -> list[int]:
    """Equal to within a token, since llm.c stops at a file that is too small for one batch."""
    count = -(-split.tokens // (job.shard_tokens or _DEFAULT_TOKENS))
    if split.name == "train" and job.shard_tokens is None:
        count = max(count, min(2, split.tokens))  # modded-nanogpt loads one file ahead.
    size, longer = divmod(split.tokens, count)
    return [size + 1] * longer + [size] * (count - longer)


def _eos_first(job: Job, split: Split) -> Iterator[NDArray[Any]]:
    """The ids, with each document's EOS moved to its front unless a BOS is there already."""
    tokenizer = job.dataset.tokenizer
    move = tokenizer.appends_eos and tokenizer.bos_id is None
    for chunk in chunks(job, split):
        yield np.roll(chunk.ids, 1) if move else chunk.ids


def _warning_of_short_documents(stream: Iterator[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    starts = np.empty(0, np.int64)  # Of the latest documents, counted from this chunk's start.
    for ids in stream:
        starts = np.r_[starts[-_BATCH_DOCUMENTS:], np.flatnonzero(ids == _GPT2_MARKER)]
        too_many = (starts[_BATCH_DOCUMENTS:] - starts[:-_BATCH_DOCUMENTS] < _BATCH_TOKENS).any()
        if too_many:
            _warn(
                f"it has room for {_BATCH_DOCUMENTS} documents in {_BATCH_TOKENS:,} tokens, and "
                "these are shorter. Raise max_num_docs in its script"
            )
        yield ids
        if too_many:
            break
        starts -= len(ids)
    yield from stream
