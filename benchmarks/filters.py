"""The CPU time of the four quality filters beside datatrove's, and how often the two agree.

    python -m benchmarks.filters PAGES [--peers PYTHON] [--megabytes N]

PAGES is a file or folder of web pages, such as WET or JSONL. Both tools get the same even slice, in
memory and on one thread, with the filters set as FineWeb sets them. Neither's start-up is counted.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.pages import MB, every_nth, read_pages
from prep.core.documents import ORIGIN, Documents
from prep.core.ragged import Texts
from prep.steps.c4 import C4
from prep.steps.fineweb import FineWeb
from prep.steps.gopher_quality import GopherQuality
from prep.steps.gopher_repetition import GopherRepetition

REPEATS, SLICE_MB = 9, 5
STEPS = [GopherRepetition(), GopherQuality(), C4(terminal_punctuation=False), FineWeb()]

Outcome = tuple[float, list[str | None]]  # CPU seconds, and what is kept of each page.


def as_documents(texts: list[str]) -> Documents:
    origins = np.array([(0, line) for line in range(len(texts))], ORIGIN)
    return Documents(Texts.of(map(str.encode, texts)), np.ones(len(texts), np.int64), origins)


def shardmill(texts: list[str]) -> Outcome:
    seconds = []  # The first round loads the kernels, and the median leaves it out.
    for _ in range(REPEATS):
        documents, started = as_documents(texts), time.process_time()
        for step in STEPS:
            documents = step.apply(documents)
        seconds.append(time.process_time() - started)
    kept = dict(zip(documents.origins["line"], map(bytes.decode, documents.texts), strict=True))
    return statistics.median(seconds), [kept.get(line) for line in range(len(texts))]


def datatrove(texts: list[str], python: str, *flags: str) -> Outcome:
    command = [python, Path(__file__).with_name("peers") / "datatrove_filters.py", *flags]
    printed = subprocess.check_output(command, input=json.dumps(texts), text=True)
    seconds, kept = json.loads(printed)
    return seconds, kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pages")
    parser.add_argument("--peers", default=sys.executable, help="a Python with datatrove and spaCy")
    parser.add_argument("--megabytes", type=float, default=SLICE_MB, help="of the slice")
    args = parser.parse_args()

    texts = [page.decode() for page in every_nth(read_pages(args.pages), args.megabytes * MB)]
    size = sum(len(text.encode()) for text in texts) / MB
    outcomes = {
        "shardmill": shardmill(texts),
        "datatrove": datatrove(texts, args.peers),
        "datatrove with spaCy's cache on": datatrove(texts, args.peers, "--word-cache"),
    }
    our_seconds, ours = outcomes["shardmill"]
    print(f"{len(texts):,} pages, {size:.1f} MB\n")
    print("| Tool | MB a CPU second | Times shardmill's CPU | Pages kept | Same verdict and text |")
    print("|---|--:|--:|--:|--:|")
    for name, (seconds, kept) in outcomes.items():
        same = sum(a == b for a, b in zip(ours, kept, strict=True))
        print(
            f"| {name} | {size / seconds:.3g} | {seconds / our_seconds:.0f} "
            f"| {len(kept) - kept.count(None):,} | {same:,} ({same / len(texts):.2%}) |"
        )


if __name__ == "__main__":
    main()
