"""The CPU time that `clean.dedup_paragraphs` adds to a build, beside dolma's Rust deduplicator.

    python -m benchmarks.paragraphs CORPUS... --peers PYTHON [--megabytes N]
    python -m benchmarks.paragraphs --millions 20

Each tool runs in one process, on the first megabytes of each corpus. shardmill's time is that of a
build with the setting less that of one without, so it includes cutting and tokenizing again. dolma
only marks the repeats. With --millions, it measures memory on generated documents instead.
"""

import argparse
import json
import os
import shutil
import statistics
import string
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.harness import Entrant, race
from benchmarks.minhash import run
from benchmarks.pages import MB, read_pages

PEER = Path(__file__).with_name("peers") / "dolma_paragraphs.py"
BUILD = sys.executable, "-m", "prep", "build", "--set", "clean.dedup=true"
CUT = "--set", "clean.dedup_paragraphs=true"
PER_FILE, LINES, WORDS, LETTERS = 250_000, 3, 13, 3


def shardmill(corpus: Path, *flags: str) -> tuple[float, int]:
    """CPU seconds, and the bytes of text that are left."""
    with tempfile.TemporaryDirectory() as out:
        before = os.times()
        run(*BUILD, corpus, "--out", out, "--executor", "inline", "--workers", "1", *flags)
        after = os.times()
        splits = json.loads(Path(out, "manifest.json").read_bytes())["splits"].values()
    seconds = after.children_user + after.children_system
    seconds -= before.children_user + before.children_system
    return seconds, sum(split["text_bytes"] for split in splits)


def dolma(corpus: Path, python: str, ngram: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        seconds = float(run(python, PEER, corpus, out, str(ngram)).split()[-1])
    shutil.rmtree(corpus.with_name("attributes"))  # Or the next run would skip the file.
    return seconds


def compare(location: str, work: Path, args: argparse.Namespace) -> None:
    pages, runs = read_pages(location, args.megabytes * MB), defaultdict(list)
    (corpus := work / "documents").mkdir()
    with (corpus / "pages.jsonl").open("w", encoding="utf-8") as file:
        for number, page in enumerate(pages):
            record = {"id": str(number), "text": page.decode()}
            print(json.dumps(record, ensure_ascii=False), file=file)
    shardmill(corpus, *CUT)  # Compiling, and vetting the tokenizer, happen once on a machine.
    for _ in range(args.repeats):
        (without, whole), (with_it, left) = shardmill(corpus), shardmill(corpus, *CUT)
        runs["added"].append(with_it - without)
        for ngram in 13, 0:
            runs[ngram].append(dolma(corpus, args.peers, ngram))
    added, ngrams, lines = map(statistics.median, runs.values())
    print(
        f"| {Path(location).name} | {sum(map(len, pages)) / MB:.0f} | {1 - left / whole:.1%} "
        f"| {added:.1f} | {ngrams:.1f} | {added / ngrams:.2f} | {lines:.1f} |",
        flush=True,
    )


def write_generated(folder: Path, files: int) -> None:
    """Each document has three long lines, and every second one ends in one of 1,000 footers."""
    draw = np.random.default_rng(0)
    letters = np.frombuffer(string.ascii_lowercase.encode(), np.uint8)
    vocabulary = np.full((5000, LETTERS + 2), ord(" "), np.uint8)
    vocabulary[:, :LETTERS] = draw.choice(letters, (len(vocabulary), LETTERS))
    footers = draw.integers(len(vocabulary), size=(1000, WORDS), dtype=np.int16)
    for number in range(files):
        words = draw.integers(len(vocabulary), size=(PER_FILE, LINES, WORDS), dtype=np.int16)
        words[::2, -1] = draw.choice(footers, PER_FILE // 2)
        texts = vocabulary[words]
        texts[:, :, -1, LETTERS:] = np.frombuffer(rb"\n", np.uint8)
        ends = (np.frombuffer(end, np.uint8) for end in (b'{"text":"', b'"}\n'))
        head, tail = (np.tile(end, (PER_FILE, 1)) for end in ends)
        np.hstack([head, texts.reshape(PER_FILE, -1), tail]).tofile(folder / f"{number:04}.jsonl")


def measure_memory(work: Path, millions: float) -> None:
    (corpus := work / "in").mkdir()
    write_generated(corpus, files := max(1, round(millions * 1e6 / PER_FILE)))
    entrant = Entrant("paragraphs", [*BUILD, corpus, "--out", work / "out", *CUT], corpus, 0)
    measured, documents = race([entrant], 1)["paragraphs"], files * PER_FILE
    splits = json.loads((work / "out/manifest.json").read_bytes())["splits"].values()
    lines = sum(split["text_bytes"] for split in splits) / (WORDS * (LETTERS + 2) - 1)
    if lines != (expected := documents * LINES - documents // 2 + 1000):
        raise SystemExit(f"{lines:,} lines are left, and {expected:,} are distinct.")
    print("| Documents | Long lines | Build, s | Largest process, MB |\n|--:|--:|--:|--:|")
    cells = f"{documents:,} | {documents * LINES:,} | {measured.seconds:.0f}"
    print(f"| {cells} | {measured.peak_mb:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpora", nargs="*")
    parser.add_argument("--peers", default=sys.executable, help="the Python that has dolma")
    parser.add_argument("--megabytes", type=float, default=300)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--millions", type=float, help="of generated documents")
    args = parser.parse_args()
    if args.corpora:
        print("| Corpus | Text, MB | Cut | Added, CPU s | dolma, 13-grams | Ratio | dolma, lines |")
        print("|---" + "|--:" * 6 + "|")
    for location in args.corpora:
        with tempfile.TemporaryDirectory() as work:
            compare(location, Path(work), args)
    if args.millions:
        with tempfile.TemporaryDirectory() as work:
            measure_memory(Path(work), args.millions)


if __name__ == "__main__":
    main()
