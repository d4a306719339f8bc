"""nanoGPT: one headerless uint16 `train.bin` and one `val.bin`."""

import logging
from pathlib import Path

from prep.core.errors import UsageError
from prep.dataset import Split
from prep.export.job import Job, chunks, refuse_pairs

log = logging.getLogger(__name__)

_ASSUMED_VOCAB_SIZE = 50304


def check(job: Job) -> None:
    refuse_pairs(job)
    tokenizer = job.dataset.tokenizer
    if job.dataset.manifest.dtype != "uint16":
        raise UsageError(
            f"nanoGPT reads 16-bit ids, and those of {tokenizer.name} go up to "
            f"{tokenizer.vocab_size - 1:,}. Use another format, or build with a smaller tokenizer."
        )
    if job.shard_tokens is not None:
        raise UsageError("nanoGPT reads one file for each split. Leave out --shard-tokens.")
    if tokenizer.vocab_size > _ASSUMED_VOCAB_SIZE:
        log.warning(
            f"nanoGPT assumes {_ASSUMED_VOCAB_SIZE:,} ids. "
            f"Set its vocab_size to {tokenizer.vocab_size:,} or more."
        )


def write(job: Job, split: Split, folder: Path) -> None:
    with open(folder / f"{split.name}.bin", "wb") as file:
        file.writelines(chunk.ids.data for chunk in chunks(job, split))
