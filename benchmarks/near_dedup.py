"""What near deduplication adds to a build, beside Daft; and its cost in a mix and for 1% more.

    python -m benchmarks.near_dedup CORPUS --peers PYTHON [--slice-mb N] [--before CHECKOUT]

CORPUS is a folder of JSON Lines. Every figure is the CPU time of a whole process, without Ray.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from itertools import islice
from pathlib import Path

from benchmarks.harness import lines_of, size_of
from benchmarks.minhash import run
from benchmarks.pages import MB

DAFT = Path(__file__).with_name("peers") / "daft_minhash.py"
FILES = 100  # The mixes deal these out to their sources, so that all have the same units.
NEAR, UNVERIFIED = "clean.dedup=near", "clean.minhash.threshold=0"


def timed(*command: str | Path) -> tuple[float, str]:
    before, printed, after = os.times(), run(*command), os.times()
    seconds = after.children_user + after.children_system
    return seconds - before.children_user - before.children_system, printed


def build(source: Path, out: Path, *settings: str, checkout: Path | None = None):
    """CPU seconds, and the result."""
    flags = [flag for setting in settings for flag in ("--set", setting)]
    command = [sys.executable, "-m", "prep", "build", source, "--out", out, "--json", *flags]
    elsewhere = ["env", "-C", checkout, f"PYTHONPATH={checkout}"] if checkout else []
    seconds, printed = timed(*elsewhere, *command, "--executor", "inline")
    return seconds, json.loads(printed)


def deal(corpus: Path, size: float, folder: Path) -> tuple[Path, bytes]:
    """Runs of 100 documents from all over the corpus: 99 go to the files, and one is held back."""
    lines = lines_of(corpus)
    runs = iter(lambda: list(islice(lines, 100)), [])
    taken = list(islice(runs, 0, None, max(1, round(size_of(corpus) / size))))
    held = [each.pop() for each in taken]
    documents = [line for each in taken for line in each]
    folder.mkdir()
    for n in range(FILES):
        part = documents[n * len(documents) // FILES : (n + 1) * len(documents) // FILES]
        (folder / f"{n:03}.jsonl").write_bytes(b"".join(part))
    return folder, b"".join(held)


def added_to_a_build(corpus: Path, out: Path, args: argparse.Namespace) -> None:
    entrants = {"shardmill": (None, [NEAR]), "With `threshold = 0`": (None, [NEAR, UNVERIFIED])}
    if args.before:
        entrants["The earlier release"] = args.before.resolve(), [NEAR]
    plain, near, kept = defaultdict(list), defaultdict(list), {}
    checkouts = {checkout for checkout, _ in entrants.values()}
    for checkout in checkouts:  # Compiling, and vetting the tokenizer, happen once on a machine.
        build(corpus, out, NEAR, checkout=checkout)
        shutil.rmtree(out)
    for _ in range(args.repeats):
        for checkout in checkouts:
            plain[checkout].append(build(corpus, out, checkout=checkout)[0])
            shutil.rmtree(out)
        for name, (checkout, settings) in entrants.items():
            seconds, result = build(corpus, out, *settings, checkout=checkout)
            near[name].append(seconds)
            kept[name] = result["records"]["kept"]
            shutil.rmtree(out)
        seconds, printed = timed(args.peers, DAFT, corpus, out)
        near["Daft"].append(seconds)
        kept["Daft"] = int(printed)
        shutil.rmtree(out)

    print(f"{size_of(corpus) / MB:,.0f} MB, {result['records']['read']:,} documents\n")
    print("| | Whole job, CPU s | Of that, deduplication | shardmill's over this | Kept |")
    print("|---" + "|--:" * 4 + "|")
    costs = {}
    for name, times in near.items():
        whole = statistics.median(times)
        rest = statistics.median(plain[entrants[name][0]]) if name in entrants else 0
        costs[name] = whole - rest
        ratio = costs["shardmill"] / costs[name]
        print(f"| {name} | {whole:.1f} | {costs[name]:.1f} | {ratio:.2f} | {kept[name]:,} |")


def one_percent_more(corpus: Path, held: bytes, out: Path) -> None:
    """A small file has its whole group read again, which can be much of a small corpus."""
    print("\n| 1% more | First build, CPU s | The next | Share | Share of the corpus read |")
    print("|---" + "|--:" * 4 + "|")
    build(corpus, out, NEAR)  # Compiling, and vetting the tokenizer, happen once on a machine.
    shutil.rmtree(out)
    for place, name in ("Last", "999.jsonl"), ("First", "0.jsonl"):
        first, _ = build(corpus, out, NEAR)
        (corpus / name).write_bytes(held)
        again, result = build(corpus, out, NEAR)
        shutil.rmtree(out)
        if result["version"] != build(corpus, out, NEAR)[1]["version"]:
            raise SystemExit("A clean build gave another version.")
        read = result["source_bytes"] / size_of(corpus)
        print(f"| {place} | {first:.1f} | {again:.1f} | {again / first:.0%} | {read:.0%} |")
        shutil.rmtree(out)
        (corpus / name).unlink()


def in_a_mix(corpus: Path, out: Path) -> None:
    print("\n| Sources | No `dedup`, CPU s | Near adds | One more line: no `dedup` | Near |")
    print("|--:" * 5 + "|")
    files, recipe = sorted(map(str, corpus.iterdir())), out.with_suffix(".toml")
    original, kept = Path(files[0]).read_bytes(), set()
    for sources in 1, 10, FILES:
        lines, each = ["source.val_fraction = 0"], FILES // sources
        for n in range(sources):
            lines += [f"[sources.s{n}]", f"train = {json.dumps(files[n * each :][:each])}"]
            lines += ["weight = 1"]
        recipe.write_text("\n".join(lines))
        seconds = []
        for settings in [], [NEAR]:
            for data in original, original + b'{"text": "One more document."}\n':
                Path(files[0]).write_bytes(data)
                cost, result = build(recipe, out, *settings)
                seconds.append(cost)
            shutil.rmtree(out)
        kept.add(result["records"]["kept"])
        plain, plain_again, near, again = seconds
        print(f"| {sources} | {plain:.1f} | {near - plain:.1f} | {plain_again:.1f} | {again:.1f} |")
    if len(kept) > 1:
        raise SystemExit(f"The mixes kept different numbers of documents: {kept}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--peers", default=sys.executable, help="the Python that has Daft")
    parser.add_argument("--megabytes", type=float, default=1200, help="for 1%% more")
    parser.add_argument("--slice-mb", type=float, default=300, help="for Daft and the mixes")
    parser.add_argument("--before", type=Path, help="a checkout of an earlier release")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["added", "more", "mix"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        corpus, _ = deal(args.corpus, args.slice_mb * MB, Path(work, "slice"))
        out = Path(work, "out")
        if args.only in (None, "added"):
            added_to_a_build(corpus, out, args)
        if args.only in (None, "more"):
            one_percent_more(*deal(args.corpus, args.megabytes * MB, Path(work, "all")), out)
        if args.only in (None, "mix"):
            in_a_mix(corpus, out)


if __name__ == "__main__":
    main()
