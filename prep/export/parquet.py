"""Parquet: packed rows, in files that `datasets.load_dataset` takes for its splits."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from prep.core.errors import UsageError
from prep.dataset import Rows, Split
from prep.dataset.packing.layout import Array, Batch
from prep.export.job import Job, in_order

log = logging.getLogger(__name__)

GROUP_TOKENS = 1 << 20
DEFAULT_TOKENS = 100_000_000

_HF_IGNORE = -100
_HF_SPLITS = {"val": "validation"}


def check(job: Job) -> None:
    manifest = job.dataset.manifest
    # This was once the default, so the recipe may never have asked for it.
    if manifest.pairs and manifest.pack["mode"] == "concat" and "mode" not in job.pack:
        raise UsageError(
            f"{job.dataset.path} holds pairs in the concat layout, whose rows learn the inputs "
            "too. Pass --pack pairs to learn only the targets, or --pack concat to learn both."
        )


def write(job: Job, split: Split, folder: Path) -> None:
    rows = split.rows(**job.pack)
    if not len(rows) and split.name == "train":
        raise UsageError(
            f"The train split's {split.tokens:,} tokens do not fill a row of "
            f"{rows.pack.seq_len:,}, so there is nothing to export. Lower --seq-len."
        )
    if not len(rows):
        log.warning(f"The {split.name} split is shorter than a row, so it has no files.")
        return
    first = rows[0]
    width = rows.pack.seq_len if rows.causal else len(first["inputs"]) + len(first["targets"])
    per_file = max(1, (job.shard_tokens or DEFAULT_TOKENS) // width)
    per_group = max(1, GROUP_TOKENS // width)
    starts = range(0, len(rows), per_file)
    for number, start in enumerate(starts):
        places = range(start, min(start + per_file, len(rows)))
        groups = in_order(job, len(rows), places, per_group)
        _write_file(job, rows, groups, folder / file_name(split.name, number, len(starts)))


def split_name(split: str) -> str:
    return _HF_SPLITS.get(split, split)


def file_name(split: str, number: int, count: int) -> str:
    return f"{split_name(split)}-{number:05d}-of-{count:05d}.parquet"


def _write_file(job: Job, rows: Rows, groups: Iterable[Array], path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def table(numbers: Array) -> pa.Table:
        return pa.table(
            {
                name: pa.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])
                for name, column in _columns(rows, numbers).items()
            }
        )

    schema = table(np.array([0])).schema
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
    with open(path, "wb") as file, pq.ParquetWriter(file, schema, **options) as writer:
        for numbers in groups:
            writer.write_table(table(numbers))
            job.progress(rows.split.tokens * len(numbers) // len(rows))


def _columns(rows: Rows, numbers: Array) -> Batch:
    batch = rows.batch(numbers)
    if rows.causal:
        learned = batch["targets"] != rows.pack.ignore
        learned[:, 1:] = learned[:, :-1]
        batch["labels"] = np.where(learned, batch["input_ids"], _HF_IGNORE)
    return {
        name: column.astype(np.int8 if name.endswith("_mask") else np.int32)
        for name, column in batch.items()
    }
