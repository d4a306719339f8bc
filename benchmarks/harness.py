"""Times whole commands in alternating repeats, and checks the tokens that they wrote."""

import contextlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import psutil
import xxhash

import prep

GPT2_EOS = 50256


@dataclass(frozen=True)
class Entrant:
    name: str
    command: Sequence[str | Path]  # "{out}" stands for an empty folder.
    corpus: Path
    size: int  # The bytes that its speed is counted in.
    times_itself: bool = False
    check: Callable[[Path], tuple[int, int]] | None = None  # In place of `fingerprint`.


@dataclass(frozen=True)
class Measured:
    seconds: float
    cores: float  # Kept busy, on average.
    peak_mb: float  # The largest process's resident memory.
    tokens: tuple[int, int]  # See `fingerprint`.


def shardmill(name: str, corpus: Path, size: int, *args: str, python: str = "") -> Entrant:
    command = [python or sys.executable, "-m", "prep", "build", corpus, "--out", "{out}", *args]
    return Entrant(name, command, corpus, size)


def race(
    entrants: Sequence[Entrant], repeats: int, before_round: Callable[[], None] = lambda: None
) -> dict[str, Measured]:
    """Medians. Each round runs every entrant once, so that drift falls on all alike."""
    runs: dict[int, list[Measured]] = defaultdict(list)
    for repeat in range(repeats):
        before_round()
        for number, entrant in enumerate(entrants):
            runs[number].append(_run(entrant, check=repeat == 0))
            print(f"{entrant.name}: {runs[number][-1].seconds:.2f} s", file=sys.stderr)
    return {
        entrants[number].name: Measured(
            statistics.median(run.seconds for run in measured),
            statistics.median(run.cores for run in measured),
            max(run.peak_mb for run in measured),
            measured[0].tokens,
        )
        for number, measured in runs.items()
    }


def _run(entrant: Entrant, check: bool) -> Measured:
    os.sync()  # Nobody pays for the writes of the one before.
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile() as log:
        command = [str(part).replace("{out}", out) for part in entrant.command]
        busy, started = _busy_seconds(), time.perf_counter()
        with psutil.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
            with ThreadPoolExecutor(1) as pool:
                watching = pool.submit(_peak_bytes, process)
                printed, _ = process.communicate()
                seconds, busy = time.perf_counter() - started, _busy_seconds() - busy
            peak = watching.result()
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{entrant.name} failed:\n{log.read().decode()[-3000:]}")
        tokens = (entrant.check or fingerprint)(Path(out)) if check else (0, 0)
    return Measured(
        float(printed) if entrant.times_itself else seconds, busy / seconds, peak / 1e6, tokens
    )


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def _peak_bytes(process: psutil.Process) -> int:
    """The kernel's own high-water mark, so that looking twice a second misses little."""
    peak = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        while True:
            for member in [process, *process.children(recursive=True)]:
                with contextlib.suppress(OSError, TypeError):
                    status = Path(f"/proc/{member.pid}/status").read_text()
                    peak = max(peak, int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024)
            time.sleep(0.5)
    return peak


def fingerprint(folder: Path) -> tuple[int, int]:
    """The token count, and a sum of each document's hash, which no order or sharding changes."""
    files = [*folder.glob("*.bin"), *folder.glob("*.ds")]
    if (folder / "manifest.json").exists():
        files = [folder / shard.bin for shard in prep.open_dataset(folder).manifest.shards()]
    tokens = total = 0
    for file in files:
        ids = np.asarray(np.memmap(file, "<u2", "r"))
        ends = (np.flatnonzero(ids == GPT2_EOS) + 1).tolist()
        total += sum(
            xxhash.xxh3_64_intdigest(ids[a:b]) for a, b in pairwise([0, *ends, len(ids)]) if a < b
        )
        tokens += len(ids)
    return tokens, total % 2**64


def jsonl_files(corpus: Path) -> list[Path]:
    files = sorted(corpus.rglob("*.jsonl"))
    if not files:
        raise SystemExit(f'{corpus} holds no .jsonl file. Give a folder of {{"text": ...}} lines.')
    return files


def size_of(corpus: Path) -> int:
    return sum(file.stat().st_size for file in jsonl_files(corpus))


def lines_of(corpus: Path) -> Iterator[bytes]:
    for file in jsonl_files(corpus):
        with file.open("rb") as lines:
            yield from (line.rstrip(b"\n") + b"\n" for line in lines if line.strip())


def repeated(corpus: Path, times: int, folder: Path) -> Path:
    """The corpus's JSONL files so many times over. Copies, so that each is read for itself."""
    folder.mkdir()
    for copy in range(times):
        for number, file in enumerate(jsonl_files(corpus)):
            shutil.copyfile(file, folder / f"{copy:02}-{number:05}.jsonl")
    return folder


def even_slice(corpus: Path, size: float, folder: Path, files: int = 8) -> Path:
    """Every n-th document of the whole corpus, dealt into files of like size."""
    folder.mkdir()
    step = max(1, round(size_of(corpus) / size))
    taken = list(islice(lines_of(corpus), 0, None, step))
    for number in range(files):
        (folder / f"{number}.jsonl").write_bytes(b"".join(taken[number::files]))
    return folder
