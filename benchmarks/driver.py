"""The driver's own cost: a build with nothing to do, and 100,000 simulated units.

The simulation swaps out the source's files, the unit task and the shard files. Planning, the
cache, accounting and publishing are the real ones, on a real disk.
"""

import argparse
import hashlib
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import prep
from prep.builder.unit_task import Built
from prep.dataset.manifest import Shard
from prep.readers import ReadOptions, Survey
from prep.sources import Listing, SourceFile
from prep.tasks.cache import Cache, Job
from prep.tasks.results import TaskResult

UNIT = 100_000_000


def nothing_to_do(folder: Path) -> float:
    (folder / "in").mkdir()
    for number in range(1000):
        lines = (json.dumps({"text": f"Line {n} of file {number}."}) + "\n" for n in range(200))
        (folder / f"in/{number}.jsonl").write_text("".join(lines))
    time.sleep(3)  # Until then, the files are too fresh for their signatures to be trusted.
    command = [sys.executable, "-m", "prep", "build", folder / "in", "--out", folder / "out"]
    seconds = []
    for _ in range(6):
        started = time.perf_counter()
        subprocess.run([*command, "--quiet"], check=True)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def simulated_unit(context: object, job: Job) -> Built:
    (file_range,) = job.input.ranges

    def shard(split: str, documents: int) -> Shard:
        name = hashlib.sha256(f"{file_range.name}{split}".encode()).hexdigest()
        files = [f"shards/{name[:32]}.{suffix}" for suffix in ("bin", "idx", "docs")]
        return Shard(*files, documents, 1000 * documents, name, 4000 * documents, 0)

    shards = {"train": [shard("train", 24_750)], "val": [shard("val", 250)]}
    return Built(
        TaskResult(shards, lines=(25_000,), read=25_000),
        {file_range.name: file_range.file_key},
        "simulated",
    )


def simulate(folder: Path, units: int) -> None:
    paths = (f"{folder}/crawl/{n // 1000:03}/part-{n:06}.jsonl" for n in range(units))
    files = [SourceFile(path, path[-21:], path, UNIT, path[-40:], False, True) for path in paths]
    with (
        mock.patch(
            "prep.builder.pipeline.list_sources", lambda *_, **__: Listing({"train": files}, None)
        ),
        mock.patch("prep.readers.survey", lambda *_: Survey(ReadOptions("jsonl", UNIT), (0, UNIT))),
        mock.patch("prep.builder.unit_stage.is_unchanged", lambda file: True),
        mock.patch("prep.builder.unit_stage.build_unit", simulated_unit),
        mock.patch.object(Cache, "is_whole", lambda self, name, size: name.startswith("shards/")),
    ):
        for _ in range(2):
            done = prep.build(folder / "crawl", folder / "big", executor="inline")
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"{done.status}: {done.units} in {done.seconds:.0f} s; peak {peak:,.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as work:
        print(f"Nothing to do, 1,000 files: {nothing_to_do(Path(work)):.2f} s")
        simulate(Path(work), parser.parse_args().units)
