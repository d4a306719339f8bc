"""Whole builds from gzipped WARC through FineWeb's steps to GPT-2 tokens, beside datatrove.

    python -m benchmarks.warc HTML --peers PYTHON [--megabytes N] [--slice-mb N]

HTML is a folder of web pages in UTF-8, as .html or .html.gz files. They are written out as WARC,
with altered copies if there are too few. The sides that use trafilatura get the first slice of
those. Sizes count the HTML.
"""

import argparse
import gzip
import os
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks import filters
from benchmarks.crawl import OURS, PEER
from benchmarks.harness import Entrant, race, shardmill
from benchmarks.pages import MB, enlarged, write_warc


def read_html(folder: Path) -> list[bytes]:
    pages = [file.read_bytes() for file in sorted(folder.rglob("*.html"))]
    pages += (gzip.decompress(file.read_bytes()) for file in sorted(folder.rglob("*.html.gz")))
    if not pages:
        raise SystemExit(f"{folder} holds no .html or .html.gz file.")
    return pages


def entrants(pages: list[bytes], slice_mb: float, work: Path, python: str) -> list[Entrant]:
    size, cores = sum(map(len, pages)), len(os.sched_getaffinity(0))
    few = pages[: round(len(pages) * slice_mb * MB / size)]
    few_size = sum(map(len, few))
    whole, part = write_warc(pages, work / "whole", 4 * cores), write_warc(few, work / "few", cores)

    def ours(name: str, folder: Path, size: int, extractor: str) -> Entrant:
        recipe = work / f"{extractor}.toml"
        recipe.write_text(
            f'source.train = ["{folder}"]\nsource.extractor = "{extractor}"\n'
            f"clean.steps = [{OURS['shardmill']}]\n"
        )
        return shardmill(name, recipe, size)

    tokenizer = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    theirs = [python, PEER, part, "{out}", tokenizer, "--html"]
    return [
        ours("shardmill", whole, size, "resiliparse"),
        ours("shardmill with trafilatura", part, few_size, "trafilatura"),
        Entrant("datatrove with trafilatura", theirs, part, few_size),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("html", type=Path)
    parser.add_argument("--peers", default=sys.executable, help="the Python that has datatrove")
    parser.add_argument("--megabytes", type=float, default=2000)
    parser.add_argument("--slice-mb", type=float, default=200, help="for trafilatura")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    pages = enlarged(read_html(args.html), args.megabytes * MB)
    for step in filters.STEPS:  # Compiling happens once on a machine, and is not counted.
        step.prepare()
    with tempfile.TemporaryDirectory() as work:
        sides = entrants(pages, args.slice_mb, Path(work), args.peers)
        results = race(sides, args.repeats)

    print("| | HTML, MB | Seconds | MB/s | Times datatrove | Tokens a kB | Largest process, MB |")
    print("|---" + "|--:" * 6 + "|")
    speeds = [each.size / MB / results[each.name].seconds for each in sides]
    for each, speed in zip(sides, speeds, strict=True):
        result = results[each.name]
        print(
            f"| {each.name} | {each.size / MB:.0f} | {result.seconds:.1f} | {speed:.3g} "
            f"| {speed / speeds[-1]:.1f} | {result.tokens[0] / each.size * 1000:.1f} "
            f"| {result.peak_mb:,.0f} |"
        )


if __name__ == "__main__":
    main()
