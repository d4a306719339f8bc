"""shardmill against the other ways from JSONL to GPT-2 tokens. `make bench` runs this."""

import argparse
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.harness import Entrant, even_slice, race, repeated, shardmill, size_of

PEERS = Path(__file__).parent / "peers"
SLOW = {
    "datatrove": "datatrove_job.py",
    "datasets.map + tiktoken": "datasets_map.py",
    "tokenizers 0.23 loop": "plain_loop.py",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help='a folder of JSONL files with a "text" field')
    parser.add_argument("--peers", required=True, help="the Python that has the other tools")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--times", type=int, default=1, help="use the corpus so many times over")
    parser.add_argument("--slice-mb", type=float, default=60, help="for slow peers; 0 skips them")
    parser.add_argument("--chart", type=Path, help="draw the result in this file")
    args = parser.parse_args()
    tokenizer = hf_hub_download("openai-community/gpt2", "tokenizer.json")

    def peer(name: str, script: str, corpus: Path) -> Entrant:
        command = [args.peers, PEERS / script, corpus, "{out}", tokenizer]
        return Entrant(name, command, corpus, size_of(corpus), times_itself=script == "limit.py")

    with tempfile.TemporaryDirectory() as work:
        whole = repeated(args.corpus, args.times, Path(work) / "whole")
        entrants = [
            shardmill("shardmill", whole, size_of(whole), "--executor", "ray"),
            peer("bare gigatoken script", "bare.py", whole),
            peer("limit (encoding only)", "limit.py", whole),
        ]
        if args.slice_mb:
            part = even_slice(args.corpus, args.slice_mb * 1e6, Path(work) / "slice")
            entrants += [peer(name, script, part) for name, script in SLOW.items()]
            entrants.append(shardmill("shardmill, on the slice", part, size_of(part)))
        results = race(entrants, args.repeats)

    speeds = {each.name: each.size / 1e6 / results[each.name].seconds for each in entrants}
    print("| | Input, MB | Seconds | MB/s | shardmill's ratio | Largest process, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for each in entrants:
        result, speed = results[each.name], speeds[each.name]
        print(
            f"| {each.name} | {each.size / 1e6:,.0f} | {result.seconds:.1f} | {speed:.1f} "
            f"| {speeds['shardmill'] / speed:.2f} | {result.peak_mb:,.0f} |"
        )
    for corpus in {each.corpus for each in entrants}:
        writers = [e.name for e in entrants if e.corpus == corpus and not e.times_itself]
        if len({results[name].tokens for name in writers}) > 1:
            raise SystemExit(f"The tokens differ: { {n: results[n].tokens for n in writers} }")
    print("\nAll gave the same tokens.")
    if args.slice_mb:
        print("The smaller input is an even slice of the whole corpus.")
    if args.chart:
        speeds.pop("shardmill, on the slice", None)
        draw(speeds, args.chart)


def draw(speeds: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    names = sorted(speeds, key=speeds.__getitem__)
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.subplots()
    colours = ["#2563eb" if name == "shardmill" else "#b6bdc9" for name in names]
    axes.bar_label(
        axes.barh(names, [speeds[n] for n in names], color=colours), fmt="%.1f", padding=3
    )
    axes.set_title("MB of JSONL a second, to GPT-2 tokens", loc="left", fontsize=11)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(left=False, bottom=False, labelbottom=False)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    main()
