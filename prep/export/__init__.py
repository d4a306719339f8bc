"""A dataset in another trainer's format. Each format is one module, and one line in `FORMATS`."""

import json
import logging
import os
from dataclasses import replace

from prep.core.errors import ShardmillError, UsageError
from prep.dataset import Dataset, Mix
from prep.export import datatrove, destination, llmc, megatron, nanogpt, olmo, parquet
from prep.export.job import Format, Job

__all__ = ["FORMATS", "Job", "export", "export_mix"]

log = logging.getLogger(__name__)

FORMATS: dict[str, Format] = {
    "nanogpt": nanogpt,
    "llmc": llmc,
    "megatron": megatron,
    "datatrove": datatrove,
    "olmo": olmo,
    "parquet": parquet,
}


def export(job: Job, to: str | os.PathLike[str]) -> dict[str, int]:
    """Replace the folder `to` with the export, or leave it as it was. Returns the files' sizes."""
    return _export({"": job}, job.dataset, to)


def export_mix(mix: Mix, job: Job, to: str | os.PathLike[str]) -> dict[str, int]:
    """As `export`, with the job done for each source into a subfolder."""
    jobs = {name: replace(job, dataset=dataset) for name, dataset in mix.sources.items()}
    return _export(jobs, mix, to)


def _export(
    jobs: dict[str, Job], whole: Dataset | Mix, to: str | os.PathLike[str]
) -> dict[str, int]:
    for job in jobs.values():
        _check(job)
    about = {"format": job.format, "version": whole.version, "shuffle": job.shuffle}
    try:
        folder = destination.resolve(to, whole.path)
        with destination.replacing(folder, about) as new:
            for source, job in jobs.items():
                (new / source).mkdir(exist_ok=True)
                for name in job.dataset:
                    if len(job.dataset[name]):
                        FORMATS[job.format].write(job, job.dataset[name], new / source)
                    else:
                        split = f"{name} split" + f" of {source}" * bool(source)
                        log.warning(f"The {split} is empty, so the export has no files for it.")
            if isinstance(whole, Mix):
                (new / "weights.json").write_text(json.dumps(whole.weights) + "\n")
        return destination.written(folder)
    except OSError as error:
        culprit = f" ({error.filename})" if error.filename else ""
        raise ShardmillError(
            f"Cannot export to {to}: {error.strerror or error}{culprit}. "
            "Any earlier export there is untouched."
        ) from error


def _check(job: Job) -> None:
    dataset, writer = job.dataset, FORMATS[job.format]
    if job.pack and writer is not parquet:
        raise UsageError(
            f"The {job.format} format holds documents, which its trainer cuts into rows. "
            "Leave out --pack and --seq-len, or use --format parquet."
        )
    if dataset.manifest.masked and writer is not parquet:
        raise UsageError(
            f"{dataset.name} holds conversations, and the {job.format} format cannot carry their "
            "loss masks: its trainer would learn the prompts too. Use --format parquet."
        )
    if not dataset["train"].tokens:
        raise UsageError(f"The train split of {dataset.path} is empty: there is nothing to export.")
    writer.check(job)
