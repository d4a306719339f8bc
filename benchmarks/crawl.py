"""Whole builds from gzipped WET to GPT-2 tokens, beside datatrove.

    python -m benchmarks.crawl PAGES --peers PYTHON [--megabytes N] [--slice-mb N]

PAGES is a file or folder of web pages, such as WET or JSONL. They are written out as WET, with
altered copies if there are too few. datatrove gets an even slice. Sizes count the text alone.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks import filters
from benchmarks.harness import Entrant, race, shardmill
from benchmarks.pages import MB, enlarged, every_nth, read_pages, write_wet

PEER = Path(__file__).with_name("peers") / "datatrove_crawl.py"
FOUR_FILTERS = """"gopher_repetition", "gopher_quality",
    { step = "c4", terminal_punctuation = false }, "fineweb" """
OURS = {"shardmill": f'"language", {FOUR_FILTERS}, "pii"', "The four filters only": FOUR_FILTERS}
THEIRS = {"datatrove": [], "datatrove with spaCy's cache on": ["--word-cache"]}
FILE_BYTES = 80 * MB  # Less than in Common Crawl's files, so that 300 MB are several.


def builds(pages: list[bytes], work: Path) -> list[Entrant]:
    size, entrants = sum(map(len, pages)), []
    folder = write_wet(pages, work / "whole", files=1 + size // FILE_BYTES)
    for name, steps in OURS.items():
        recipe = work / f"{len(entrants)}.toml"
        recipe.write_text(f'source.train = ["{folder}"]\nclean.steps = [{steps}]\n')
        entrants.append(shardmill(name, recipe, size))
    return entrants


def peers(pages: list[bytes], work: Path, python: str) -> list[Entrant]:
    folder = write_wet(pages, work / "slice", files=len(os.sched_getaffinity(0)))
    tokenizer = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    command, size = [python, PEER, folder, "{out}", tokenizer], sum(map(len, pages))
    return [Entrant(name, [*command, *flags], folder, size) for name, flags in THEIRS.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pages")
    parser.add_argument("--peers", default=sys.executable, help="the Python that has datatrove")
    parser.add_argument("--megabytes", type=float, default=300)
    parser.add_argument("--slice-mb", type=float, default=30, help="for datatrove")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    given = read_pages(args.pages, args.megabytes * MB)
    pages = enlarged(given, args.megabytes * MB)
    for step in filters.STEPS:  # Compiling happens once on a machine, and is not counted.
        step.prepare()
    with tempfile.TemporaryDirectory() as work:
        ours = builds(pages, Path(work))
        entrants = ours + peers(every_nth(pages, args.slice_mb * MB), Path(work), args.peers)
        sample = [page.decode() for page in every_nth(pages, filters.SLICE_MB * MB)]
        filter_seconds = []

        def time_filters() -> None:
            filter_seconds.append(filters.datatrove(sample, args.peers)[0])

        results = race(entrants, args.repeats, before_round=time_filters)

    print(f"{len(pages):,} pages, of which {len(pages) - len(given):,} are altered copies\n")
    print("| | Text, MB | Seconds | MB/s | shardmill's ratio | Tokens a kB | Largest process, MB |")
    print("|---" + "|--:" * 6 + "|")
    speeds = {each.name: each.size / MB / results[each.name].seconds for each in entrants}
    for each in entrants:
        result, speed = results[each.name], speeds[each.name]
        ratio = f"{speeds['shardmill'] / speed:.0f}" if each.name in THEIRS else ""
        print(
            f"| {each.name} | {each.size / MB:.0f} | {result.seconds:.1f} | {speed:.3g} | {ratio} "
            f"| {result.tokens[0] / each.size * 1000:.0f} | {result.peak_mb:,.0f} |"
        )

    their_speed = len("".join(sample).encode()) / MB / statistics.median(filter_seconds)
    our_speed = speeds[ours[1].name] / results[ours[1].name].cores
    print(
        f"\nThe whole build with the four filters does {our_speed:.3g} MB a CPU second: "
        f"{our_speed / their_speed:.0f} times the {their_speed:.3g} of datatrove's filters alone."
    )


if __name__ == "__main__":
    main()
