"""CPU time and peak memory of each step on one huge document that is made to hurt it.

    python -m benchmarks.hostile [--megabytes N] [--only WORD]

Each text is tried at a tenth of the size too. Time is linear if the larger takes about ten times
as long. The peak is that of a process which runs every step, and includes the text.
"""

import argparse
import itertools
import multiprocessing
import resource
import time
from collections.abc import Callable

from benchmarks.filters import STEPS, as_documents
from benchmarks.pages import MB
from prep.steps.language import Language
from prep.steps.pii import Pii

ALL_STEPS = [Language(), *STEPS, Pii()]


def repeated(piece: str) -> Callable[[int], str]:
    return lambda size: "A" + piece * (size // len(piece.encode())) + "."


def numbered(separator: str) -> Callable[[int], str]:
    def text(size: int) -> str:
        blocks = (range(start, start + 1000) for start in itertools.count(0x100000, 1000))
        parts = ("".join(f"{n:x}{separator}" for n in block) for block in blocks)
        return "".join(itertools.islice(parts, size // 7000))

    return text


TEXTS = {
    "one endless word": repeated("a"),
    "one word repeated": repeated("a "),
    "empty lines": repeated("\n"),
    "no word twice": numbered(" "),
    "no line twice": numbered("\n"),
    "long runs of brackets": repeated("([" * 30_000 + " "),
    "long runs that are nearly URLs": repeated("a.b-c@" * 10_000 + " "),
    "Chinese with no spaces": repeated("没有空格，"),
    "digits and periods": repeated("1."),
    "e-mail addresses": repeated("jane@example.org "),
    "IP addresses": repeated(" 93.184.216.34"),
}


def measure(name: str, size: int) -> tuple[list[float], float]:
    """CPU seconds for each step, and peak resident MB."""
    documents, seconds = as_documents([TEXTS[name](size)]), []
    for step in ALL_STEPS:
        step.apply(as_documents([]))  # Loads its kernels.
        started = time.process_time()
        step.apply(documents)
        seconds.append(time.process_time() - started)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / MB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=int, default=50)
    parser.add_argument("--only", default="", help="run the texts whose name holds this")
    args = parser.parse_args()

    size, names = args.megabytes * MB, " | ".join(step.name for step in ALL_STEPS)
    print(f"| Text | {names} | All, in seconds | At a tenth | Peak MB |")
    print("|---" + "|--:" * (len(ALL_STEPS) + 3) + "|")
    with multiprocessing.Pool(1, maxtasksperchild=1) as pool:
        for name in (name for name in TEXTS if args.only in name):
            tenth, _ = pool.apply(measure, (name, size // 10))
            seconds, peak = pool.apply(measure, (name, size))
            cells = " | ".join(f"{one:.2f}" for one in [*seconds, sum(seconds), sum(tenth)])
            print(f"| {name} | {cells} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
