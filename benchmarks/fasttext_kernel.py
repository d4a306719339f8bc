"""Our fastText kernel against the library, on a model of the shape of DCLM's quality classifier.

    python -m benchmarks.fasttext_kernel PAGES [--mb N] [--words N]

The model has word bigrams, 2 million buckets, 100 dimensions and random weights. Its vocabulary is
every word of the pages that occurs twice, and made-up words up to `--words`: by default the file is
about 2.4 GB. Each entrant runs in a new process, and loading is not in its speed.
"""

import argparse
import os
import re
import statistics
import struct
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.pages import MB, read_pages
from prep.core.ragged import Texts, gather
from prep.score.fasttext import FastTextScorer
from prep.steps.fasttext_file import Header

BUCKETS, DIM, REPEATS = 2_000_000, 100, 3


def write_model(path: Path, pages: list[bytes], size: int) -> None:
    counts = Counter(word for page in pages for word in page.replace(b"\0", b" ").split())
    words = [b"</s>", *(w for w, n in counts.most_common(size) if n > 1 and w != b"</s>")]
    words += [b"made-up-%d" % number for number in range(size - len(words))]
    shape = {"size": len(words) + 2, "nwords": len(words), "nlabels": 2, "ntokens": len(words)}
    rng, rows = np.random.default_rng(0), len(words) + BUCKETS
    with path.open("wb") as file:
        file.write(struct.pack("<14id3i2q", *Header(word_ngrams=2, bucket=BUCKETS, **shape)))
        file.writelines(word + struct.pack("<xqb", 1, 0) for word in words)
        file.writelines(b"__label__" + n + struct.pack("<xqb", 1, 1) for n in (b"hq", b"cc"))
        for count in rows, 2:
            file.write(struct.pack("<?2q", False, count, DIM))
            for first in range(0, count, 100_000):
                values = rng.random((min(100_000, count - first), DIM), np.float32)
                file.write((4 * values - 2).data)


def library(model: str) -> Any:
    import fasttext

    predict = fasttext.load_model(model).predict

    def score(text: bytes) -> float:
        labels, values = predict(text.decode().replace("\n", " "), k=-1)
        return values[labels.index("__label__hq")]

    return lambda texts: np.array([score(text) for text in texts])


def ours(model: str) -> Any:
    score = FastTextScorer(model, "hq", column="quality").load()
    score(Texts.of([]))  # Compiles.
    return lambda texts: score(texts).values


def measure(load: Any, model: str, pages: list[bytes]) -> tuple[float, float, float, np.ndarray]:
    """CPU seconds to load and to score, the peak of resident memory in MB, and the scores."""
    batches = [Texts.of(batch) for batch in gather(pages, 4 * MB, len)]
    started = time.process_time()
    score = load(model)
    loading, seconds = time.process_time() - started, []
    for _ in range(REPEATS):
        started = time.process_time()
        scores = np.concatenate([score(batch) for batch in batches])
        seconds.append(time.process_time() - started)
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return loading, statistics.median(seconds), peak / MB, scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pages")
    parser.add_argument("--mb", type=int, default=50, help="the most text to score")
    parser.add_argument("--words", type=int, default=3_800_000)
    args = parser.parse_args()

    pages = read_pages(args.pages, args.mb * MB)
    size = sum(map(len, pages)) / MB
    entrants = {"The library": library, "Ours, folding it": ours, "Ours, once folded": ours}
    with tempfile.TemporaryDirectory() as work:
        os.environ["XDG_CACHE_HOME"] = work
        write_model(model := Path(work, "model.bin"), pages, args.words)
        megabytes = model.stat().st_size / MB
        print(f"{len(pages):,} pages, {size:.0f} MB; a model of {megabytes:,.0f} MB\n")
        results = []
        for load in entrants.values():
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                results.append(pool.submit(measure, load, str(model), pages).result())
    print("| | MB a CPU second | Ratio | CPU seconds to load | Peak MB | Largest difference |")
    print("|---" + "|--:" * 5 + "|")
    _, reference_seconds, _, reference = results[0]
    for name, (loading, seconds, peak, scores) in zip(entrants, results, strict=True):
        print(
            f"| {name} | {size / seconds:.0f} | {reference_seconds / seconds:.1f} | {loading:.1f} "
            f"| {peak:,.0f} | {np.abs(scores - reference.clip(max=1)).max():.1e} |"
        )


if __name__ == "__main__":
    main()
