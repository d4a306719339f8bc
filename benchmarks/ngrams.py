"""The CPU time of MinHash signatures and of decontamination, on web pages and on hostile text.

    python -m benchmarks.ngrams PAGES [--ngrams N]

The benchmark to look for is made up: items of words drawn at random from the pages, and the middle
of every hundredth page. Start-up is not counted.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

from benchmarks.filters import as_documents
from benchmarks.hostile import TEXTS
from benchmarks.pages import MB, enlarged, read_pages
from prep.core.documents import Documents
from prep.recipe.settings import MinHashSettings
from prep.steps.decontaminate import Decontaminate
from prep.steps.minhash import sketched

ITEM_WORDS, PAGES_MB, HOSTILE_MB = 100, 100, 50

Work = Callable[[Documents], object]


def write_benchmark(path: Path, pages: list[str], ngrams: int) -> None:
    rng, words = random.Random(0), [w for page in pages for w in page.split() if w.isalpha()]
    items = [" ".join(rng.choices(words, k=ITEM_WORDS)) for _ in range(ngrams // (ITEM_WORDS - 12))]
    items += [page[len(page) // 2 :][:300] for page in pages[::100]]
    path.write_text("".join(json.dumps({"question": item}) + "\n" for item in items))


def cpu_seconds(work: Work, documents: Documents) -> float:
    started = time.process_time()
    work(documents)
    return time.process_time() - started


def worst_case(work: Work) -> tuple[float, float, float]:
    """The most CPU seconds on any hostile text, the same at a tenth of the size, and peak kB."""
    seconds, peak = [], 0
    for make in TEXTS.values():
        large, small = (as_documents([make(HOSTILE_MB * MB // part)]) for part in (1, 10))
        tracemalloc.start()
        seconds.append((cpu_seconds(work, large), cpu_seconds(work, small)))
        peak = max(peak, tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return *max(seconds), peak / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pages")
    parser.add_argument("--ngrams", type=int, default=5_000_000)
    args = parser.parse_args()

    given = read_pages(args.pages, PAGES_MB * MB)
    documents = as_documents([page.decode() for page in enlarged(given, PAGES_MB * MB)])
    with tempfile.TemporaryDirectory() as work:
        path, pages = Path(work, "made-up.jsonl"), [page.decode() for page in given]
        write_benchmark(path, pages, 0)
        Decontaminate((str(path),)).load().prepare()  # Compiles.
        write_benchmark(path, pages, args.ngrams)
        started, step = time.process_time(), Decontaminate((str(path),)).load()
        step.prepare()
        indexing = time.process_time() - started
    works: dict[str, Work] = {
        "MinHash signatures": lambda batch: sketched(batch.texts, MinHashSettings()),
        f"`decontaminate` against {args.ngrams:,} n-grams": step.apply,
    }
    size = len(documents.texts.values) / MB
    print(f"{len(documents):,} pages, {size:.0f} MB\n")
    print(f"| | MB a CPU second | Worst {HOSTILE_MB} MB text, seconds | At a tenth | Scratch, kB |")
    print("|---" + "|--:" * 4 + "|")
    for name, work in works.items():
        speed = size / statistics.median(cpu_seconds(work, documents) for _ in range(5))
        large, small, peak = worst_case(work)
        print(f"| {name} | {speed:.0f} | {large:.2f} | {small:.2f} | {peak:.0f} |")
    dropped = len(documents) - len(step.apply(documents))
    print(f"\nIndexing took {indexing:.1f} CPU seconds. The step dropped {dropped:,} pages.")


if __name__ == "__main__":
    main()
