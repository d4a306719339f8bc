"""Time and memory of deduplication on millions of short, generated documents.

One in twenty is the same page, and one in ten is another document in capitals. After the first
build, a file of 1% is added at the end of the order, and then another at its start. Their copies
are of documents all over the corpus, so the second displaces some in every shard.
"""

import argparse
import json
import shutil
import string
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Entrant, race

PER_FILE = 500_000
WORDS, LETTERS = 12, 5


class Generator:
    def __init__(self) -> None:
        self._draw = np.random.default_rng(0)
        letters = np.frombuffer(string.ascii_lowercase.encode(), np.uint8)
        self._vocabulary = np.full((20_000, LETTERS + 1), ord(" "), np.uint8)
        self._vocabulary[:, :LETTERS] = self._draw.choice(letters, (20_000, LETTERS))
        self._originals = np.empty((0, WORDS), np.int16)

    def write(self, path: Path, documents: int) -> int:
        """Returns how many of them are new, but for the page that all files have."""
        words = self._draw.integers(len(self._vocabulary), size=(documents, WORDS), dtype=np.int16)
        words[::20] = np.arange(WORDS)
        self._originals = np.concatenate([self._originals, words[1::10]])
        words[2::10] = self._draw.choice(self._originals, documents // 10, replace=False)
        texts = self._vocabulary[words].reshape(documents, -1)
        texts[2::10] -= (texts[2::10] != ord(" ")) * np.uint8(ord("a") - ord("A"))
        head, tail = (
            np.tile(np.frombuffer(part, np.uint8), (documents, 1))
            for part in (b'{"text":"', b'"}\n')
        )
        np.hstack([head, texts, tail]).tofile(path)
        return documents * 17 // 20


def measure(work: Path, documents: int, kinds: list[str]) -> None:
    corpus, out, generator = work / "in", work / "out", Generator()
    corpus.mkdir()
    files = range(1, documents // PER_FILE + 1)
    distinct = 1 + sum(generator.write(corpus / f"{n:04}.jsonl", PER_FILE) for n in files)
    added = ["9999.jsonl", "0000.jsonl"]
    distinct += sum(generator.write(work / name, documents // 100) for name in added)
    command = [sys.executable, "-m", "prep", "build", corpus, "--out", out]
    for dedup in kinds:
        entrant = Entrant(dedup, [*command, "--set", f"clean.dedup={dedup}"], corpus, 0)
        runs = [race([entrant], 1)[dedup]]
        for name in added:
            shutil.copy(work / name, corpus)
            runs.append(race([entrant], 1)[dedup])
        kept = json.loads((out / "manifest.json").read_bytes())["records"]["kept"]
        if dedup == "near" and not 0.9999 * distinct <= kept <= distinct:
            raise SystemExit(f"{kept:,} documents were kept, and {distinct:,} are distinct.")
        first, *again = (run.seconds for run in runs)
        cells = [f"{documents:,}", f"`{dedup}`", f"{first:.1f}"]
        cells += (f"{seconds:.1f} ({seconds / first:.0%})" for seconds in again)
        print("|", " | ".join(cells), f"| {max(run.peak_mb for run in runs):,.0f} |", flush=True)
        shutil.rmtree(out)
        for name in added:
            (corpus / name).unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[2, 20])
    parser.add_argument("--dedup", nargs="+", default=["false", "true", "near"])
    args = parser.parse_args()
    print(
        "| Documents | `dedup` | Build, s | 1% more, last | 1% more, first | Largest process, MB |"
    )
    print("|--:|---|--:|--:|--:|--:|")
    for millions in args.millions:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), millions * 1_000_000, args.dedup)
