"""What a change of [select] costs beside the first build, and the memory of `top`.

    python -m benchmarks.selecting PAGES [--megabytes N] [--millions N]

PAGES is a file or folder of web pages. They are written out as WET, with altered copies if there
are too few. The score is a cheap function, so a real model would only make the first build dearer.
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

from benchmarks import crawl, duplicates, filters
from benchmarks.harness import Entrant, Measured, race
from benchmarks.pages import MB, enlarged, read_pages, write_wet

SCORE = "from zlib import crc32\ndef score(texts): return [crc32(t.encode()) % 1000 for t in texts]"
RECIPE = 'source.train = ["in"]\nout = "out"\nscore.quality.function = "mine.py:score"\n'


def build(work: Path, name: str, *settings: str) -> tuple[Measured, int]:
    """And the training documents that it leaves."""
    flags = [f"--set={setting}" for setting in settings]
    command = [sys.executable, "-m", "prep", "build", work / "recipe.toml", *flags]
    measured = race([Entrant(name, command, work, 0)], 1)[name]
    manifest = json.loads((work / "out/manifest.json").read_bytes())
    return measured, manifest["splits"]["train"]["documents"]


def compare(work: Path, cleaning: str) -> None:
    (work / "mine.py").write_text(SCORE)
    (work / "recipe.toml").write_text(RECIPE + cleaning)
    rows = {
        "First build": [],
        "`top`, a tenth": ["select.top.quality=0.1"],
        "`where`, a tenth": ["select.where=[['quality', '<', 100]]"],
        "`top`, a half, and `tokens`": ["select.top.quality=0.5", "select.tokens=1e7"],
    }
    results = {name: build(work, name, *settings) for name, settings in rows.items()}
    (first, everything), (_, tenth), *_ = results.values()
    if tenth != math.ceil(everything / 10):
        raise SystemExit(f"`top` kept {tenth:,} of {everything:,} documents.")
    print("| | Training documents | Seconds | Of the first build | Largest process, MB |")
    print("|---|--:|--:|--:|--:|")
    for name, (result, documents) in results.items():
        cells = (
            f"{result.seconds:.1f} | {result.seconds / first.seconds:.1%} | {result.peak_mb:,.0f}"
        )
        print(f"| {name} | {documents:,} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pages")
    parser.add_argument("--megabytes", type=float, default=1000, help="of pages; 0 for none")
    parser.add_argument("--millions", type=float, default=20, help="of short documents; 0 for none")
    args = parser.parse_args()

    if size := args.megabytes * MB:
        for step in filters.STEPS:  # Compiling happens once on a machine, and is not counted.
            step.prepare()
        with tempfile.TemporaryDirectory() as work:
            pages = enlarged(read_pages(args.pages, size), size)
            size = sum(map(len, pages))
            write_wet(pages, Path(work, "in"), files=1 + size // crawl.FILE_BYTES)
            print(f"\n{size / MB:,.0f} MB of pages, through FineWeb's steps\n")
            del pages
            compare(Path(work), f"clean.steps = [{crawl.OURS['shardmill']}]\nclean.dedup = true\n")
    if documents := int(args.millions * 1_000_000):
        with tempfile.TemporaryDirectory() as work:
            Path(work, "in").mkdir()
            generator = duplicates.Generator()
            for number in range(documents // duplicates.PER_FILE):
                generator.write(Path(work, f"in/{number:04}.jsonl"), duplicates.PER_FILE)
            print(f"\n{documents:,} short documents\n")
            compare(Path(work), "")


if __name__ == "__main__":
    main()
