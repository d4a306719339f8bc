"""`prep export`: a dataset as text, or for another trainer. A format is one line in `FORMATS`."""

import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from prep.core.errors import ShardmillError, UsageError
from prep.dataset import Dataset, Mix, Split
from prep.export import card, destination, parquet, text, token_files
from prep.export.job import Job

log = logging.getLogger(__name__)


class Format(NamedTuple):
    write: Callable[[Job, Split, Path], None]  # One split, which is not empty.
    # Refuses a dataset that the format cannot hold, and warns of one that its readers may misread.
    check: Callable[[Job], None] = lambda job: None
    holds: Literal["tokens", "rows", "text"] = "tokens"  # Tokens alone cannot say what is learned.
    describe: Callable[[Dataset | Mix, Path], None] = lambda whole, folder: None


FORMATS = {
    "nanogpt": Format(token_files.write_nanogpt, token_files.check_nanogpt),
    "llmc": Format(token_files.write_llmc, token_files.check_llmc),
    "megatron": Format(token_files.write_megatron),
    "datatrove": Format(token_files.write_datatrove),
    "olmo": Format(token_files.write_olmo, token_files.check_olmo),
    "parquet": Format(parquet.write, parquet.check, holds="rows"),
    "text": Format(text.write, text.check, holds="text", describe=card.write),
}


def export(
    whole: Dataset | Mix, format: str, to: str | os.PathLike[str], **options: Any
) -> dict[str, int]:
    """Replace the folder `to` with the export, or leave it as it was. Returns the files' sizes.

    Each source of a mix gets a subfolder. The options are the other fields of `Job`.
    """
    # Late, since every command loads this module.
    from prep.versions.takedowns import in_force, refuse_if_held
    from prep.versions.version import Version

    version = Version(whole.store, whole.manifest, whole.manifest.to_bytes())
    refuse_if_held(version, in_force(version), "exported")
    datasets = whole.sources if isinstance(whole, Mix) else {"": whole}
    jobs = {name: Job(dataset, format, **options) for name, dataset in datasets.items()}
    for job in jobs.values():
        _check(job)
    about = {"format": format, "version": whole.version, "shuffle": job.shuffle}
    try:
        folder = destination.resolve(to, whole.path)
        with destination.replacing(folder, about) as new:
            for source, job in jobs.items():
                (new / source).mkdir(exist_ok=True)
                for name in job.dataset:
                    if len(job.dataset[name]):
                        FORMATS[format].write(job, job.dataset[name], new / source)
                    else:
                        split = f"{name} split" + f" of {source}" * bool(source)
                        log.warning(f"The {split} is empty, so the export has no files for it.")
            if isinstance(whole, Mix):
                (new / "weights.json").write_text(json.dumps(whole.weights) + "\n")
            FORMATS[format].describe(whole, new)
        return destination.written(folder)
    except OSError as error:
        culprit = f" ({error.filename})" if error.filename else ""
        raise ShardmillError(
            f"Cannot export to {to}: {error.strerror or error}{culprit}. "
            "Any earlier export there is untouched."
        ) from error


def _check(job: Job) -> None:
    dataset, writer = job.dataset, FORMATS[job.format]
    if job.pack and writer.holds != "rows":
        raise UsageError(
            f"The {job.format} format holds documents, not rows. "
            "Leave out --pack and --seq-len, or use --format parquet."
        )
    if dataset.manifest.masked and writer.holds == "tokens":
        raise UsageError(
            f"{dataset.name} holds conversations, and the {job.format} format cannot carry their "
            "loss masks: its trainer would learn the prompts too. Use --format parquet."
        )
    if dataset.manifest.pairs and writer.holds == "tokens":
        raise UsageError(
            f"{dataset.path} holds input/target pairs, and the {job.format} format cannot keep an "
            "input with its target, nor out of the loss. Use --format parquet."
        )
    if not dataset["train"].tokens:
        raise UsageError(f"The train split of {dataset.path} is empty: there is nothing to export.")
    writer.check(job)
