"""The formats that are plain files of ids: nanoGPT, llm.c, Megatron, datatrove and OLMo.

Each holds whole documents, which its trainer cuts into rows. They differ in their headers, their
indexes and how a split is divided into files. docs/exporting.md describes each.
"""

import gzip
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from prep.core.errors import UsageError
from prep.dataset import Split
from prep.dataset.index import DTYPES, derived_tables, index_header
from prep.export.job import Chunk, Job, all_chunks, files

log = logging.getLogger(__name__)

_DEFAULT_TOKENS = 500_000_000  # In a file of datatrove's or OLMo's.
BLOCK_SEQUENCES = 1 << 20
_NANOGPT_VOCAB_SIZE = 50304
_LLMC_TOKENS = 100_000_000
_LLMC_HEADER_INTS = 256
_LLMC_MAGIC_AND_VERSION = {"uint16": (20240520, 1), "int32": (20240801, 7)}

# What modded-nanogpt has built in: GPT-2's marker, and room for so many documents in a batch.
_GPT2_MARKER = 50256
_BATCH_DOCUMENTS, _BATCH_TOKENS = 63, 16_384


def check_nanogpt(job: Job) -> None:
    tokenizer = job.dataset.tokenizer
    if job.dataset.manifest.dtype != "uint16":
        raise UsageError(
            f"nanoGPT reads 16-bit ids, and those of {tokenizer.name} go up to "
            f"{tokenizer.vocab_size - 1:,}. Use another format, or build with a smaller tokenizer."
        )
    if job.shard_tokens is not None:
        raise UsageError("nanoGPT reads one file for each split. Leave out --shard-tokens.")
    if tokenizer.vocab_size > _NANOGPT_VOCAB_SIZE:
        log.warning(
            f"nanoGPT assumes {_NANOGPT_VOCAB_SIZE:,} ids. "
            f"Set its vocab_size to {tokenizer.vocab_size:,} or more."
        )


def write_nanogpt(job: Job, split: Split, folder: Path) -> None:
    """One headerless uint16 `train.bin` and one `val.bin`."""
    with open(folder / f"{split.name}.bin", "wb") as file:
        file.writelines(chunk.ids.data for chunk in all_chunks(job, split))


def check_llmc(job: Job) -> None:
    manifest = job.dataset.manifest
    most = (2**31 - 1 - 4 * _LLMC_HEADER_INTS) // DTYPES[manifest.dtype].itemsize
    if job.shard_tokens is not None and job.shard_tokens > most:
        raise UsageError(
            f"llmc files must stay under 2 GiB, which is {most:,} of these tokens. "
            "Lower --shard-tokens."
        )
    tokenizer = manifest.tokenizer
    marker = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    if tokenizer.bos_id is None and not tokenizer.appends_eos:
        _warn_for_modded_nanogpt(
            "the documents have neither BOS nor EOS. Build with --set tokenizer.eos=true"
        )
    elif marker != _GPT2_MARKER:
        _warn_for_modded_nanogpt(
            f"it looks for id {_GPT2_MARKER} before each document, and these have {marker}. "
            "Build with GPT-2's tokenizer and its own EOS, or change BOS_ID in its script"
        )
    if manifest.dtype != "uint16":
        _warn_for_modded_nanogpt(
            "it reads only 16-bit ids. Build with a vocabulary of at most 65,536"
        )
    if len(_llmc_file_sizes(job, job.dataset["train"])) < 2:
        _warn_for_modded_nanogpt(
            "it needs two training files, and there is one. Leave out --shard-tokens"
        )


def _warn_for_modded_nanogpt(problem_and_advice: str) -> None:
    log.warning("modded-nanogpt cannot read this export: %s.", problem_and_advice)


def write_llmc(job: Job, split: Split, folder: Path) -> None:
    """Files of equal size, each a 1 KiB header and then ids."""
    # The readers find their files with a glob, which skips hidden names.
    name = re.sub(r"[^\w-]", "_", job.dataset.name)
    stream = _eos_first(job, split)
    if split.name == "train":
        stream = _warning_of_short_documents(stream)
    ids = np.empty(0, split.dtype)
    for number, size in enumerate(_llmc_file_sizes(job, split)):
        header = np.zeros(_LLMC_HEADER_INTS, "<i4")
        header[:3] = (*_LLMC_MAGIC_AND_VERSION[job.dataset.manifest.dtype], size)
        with open(folder / f"{name}_{split.name}_{number:06d}.bin", "wb") as file:
            file.write(header.data)
            while size > len(ids):
                file.write(ids.data)
                size, ids = size - len(ids), next(stream)
            file.write(ids[:size].data)
            ids = ids[size:]


def _llmc_file_sizes(job: Job, split: Split) -> list[int]:
    """Equal to within a token, since llm.c stops at a file that is too small for one batch."""
    count = -(-split.tokens // (job.shard_tokens or _LLMC_TOKENS))
    if split.name == "train" and job.shard_tokens is None:
        count = max(count, min(2, split.tokens))  # modded-nanogpt loads one file ahead.
    size, longer = divmod(split.tokens, count)
    return [size + 1] * longer + [size] * (count - longer)


def _eos_first(job: Job, split: Split) -> Iterator[NDArray[Any]]:
    """The ids, with each document's EOS moved to its front unless a BOS is there already."""
    tokenizer = job.dataset.tokenizer
    move = tokenizer.appends_eos and tokenizer.bos_id is None
    for chunk in all_chunks(job, split):
        yield np.roll(chunk.ids, 1) if move else chunk.ids


def _warning_of_short_documents(stream: Iterator[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    starts = np.empty(0, np.int64)  # Of the latest documents, counted from this chunk's start.
    for ids in stream:
        starts = np.r_[starts[-_BATCH_DOCUMENTS:], np.flatnonzero(ids == _GPT2_MARKER)]
        too_many = (starts[_BATCH_DOCUMENTS:] - starts[:-_BATCH_DOCUMENTS] < _BATCH_TOKENS).any()
        if too_many:
            _warn_for_modded_nanogpt(
                f"it has room for {_BATCH_DOCUMENTS} documents in {_BATCH_TOKENS:,} tokens, and "
                "these are shorter. Raise max_num_docs in its script"
            )
        yield ids
        if too_many:
            break
        starts -= len(ids)
    yield from stream


def write_megatron(job: Job, split: Split, folder: Path) -> None:
    """Each split merged into one `.bin` and its `.idx`."""
    for number, chunks in files(job, split, job.shard_tokens or split.tokens):
        prefix = split.name if job.shard_tokens is None else f"{split.name}_{number:06d}"
        with (
            open(folder / f"{prefix}.bin", "wb") as ids,
            open(folder / f"{prefix}.idx", "w+b") as index,
        ):
            _write_megatron_files(split, chunks, ids, index)


def _write_megatron_files(
    split: Split, chunks: Iterable[Chunk], ids: BinaryIO, index: BinaryIO
) -> None:
    """Builds the index in its file, since the tables of a billion documents take 20 GB."""
    dtype, per_document = split.dataset.manifest.dtype, 1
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


def write_datatrove(job: Job, split: Split, folder: Path) -> None:
    """A folder for each split, of `.ds` files with their index and metadata."""
    (folder / split.name).mkdir()
    for number, chunks in files(job, split, job.shard_tokens or _DEFAULT_TOKENS):
        path = folder / split.name / f"{number:06d}.ds"
        tokens = 0
        with open(path, "wb") as ids, open(f"{path}.index", "wb") as index:
            for chunk in chunks:
                ids.write(chunk.ids.data)
                index.write((tokens + chunk.ends()).astype("<u8").data)
                tokens += len(chunk.ids)
        Path(f"{path}.metadata").write_text(
            f"{_nanotron_tokenizer(job)}|{split.dtype.itemsize}\n{tokens}\n{_metric_count(tokens)}",
            encoding="utf-8",
        )


def _nanotron_tokenizer(job: Job) -> str:
    """nanotron gives this to `AutoTokenizer`, so it must be a Hub id or a folder."""
    name = job.dataset.tokenizer.name
    return name if "/" in name else str(job.dataset.tokenizer_path.resolve())


def _metric_count(tokens: int) -> str:
    """As datatrove spells it: 1,234,567 is "1.23 MT"."""
    power = (len(str(tokens)) - 1) // 3
    scaled = tokens / 1000**power
    return f"{scaled:.{3 - len(str(int(scaled)))}f} {['', *'kMGTP'][power]}T"


def check_olmo(job: Job) -> None:
    if not job.dataset.tokenizer.appends_eos:
        log.warning(
            "These documents do not end in EOS, by which OLMo finds their ends in local files. "
            "Build with --set tokenizer.eos=true if it should."
        )


def write_olmo(job: Job, split: Split, folder: Path) -> None:
    """A folder for each split, of raw arrays named `.npy` and their documents' borders."""
    (folder / split.name).mkdir()
    for number, chunks in files(job, split, job.shard_tokens or _DEFAULT_TOKENS):
        stem = folder / split.name / f"part-{number:06d}"
        tokens = 0
        with (
            open(f"{stem}.npy", "wb") as ids,
            gzip.GzipFile(f"{stem}.csv.gz", "wb", compresslevel=1, mtime=0) as table,
        ):
            for chunk in chunks:
                ids.write(chunk.ids.data)
                borders = (tokens + np.r_[0, chunk.ends()]).tolist()
                table.write("".join(map("{},{}\n".format, borders, borders[1:])).encode())
                tokens += len(chunk.ids)
