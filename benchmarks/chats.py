"""shardmill against `datasets.map` over `apply_chat_template`, on conversations cut from text."""

import argparse
import json
import random
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

import prep
from benchmarks.harness import Entrant, even_slice, lines_of, race, shardmill, size_of

PEER = Path(__file__).parent / "peers" / "datasets_chats.py"
FILES = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help='a folder of JSONL files with a "text" field')
    parser.add_argument("--peers", required=True, help="a Python with datasets and transformers")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mb", type=float, default=250, help="of the corpus to use")
    parser.add_argument("--answer-chars", type=int, default=1000, help="in the average answer")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as work:
        text, chats = (
            even_slice(args.corpus, args.mb * 1e6, Path(work, "text")),
            Path(work, "chats"),
        )
        count = write_conversations(text, chats, args.answer_chars)
        size = size_of(chats)
        flags = ["--messages-field", "messages", "--val-fraction", "0"]
        entrants = [
            shardmill("shardmill", chats, size, *flags, "--tokenizer", args.tokenizer),
            Entrant(
                "datasets.map", [args.peers, PEER, chats, "{out}", args.tokenizer], chats, size
            ),
        ]
        results = race([replace(each, check=ids_in_order) for each in entrants], args.repeats)

    ours = results["shardmill"]
    print(f"{count:,} conversations, {size / 1e6:,.0f} MB, {ours.tokens[0]:,} tokens\n")
    print("| | Seconds | MB/s | shardmill's ratio | Largest process, MB |")
    print("|---|--:|--:|--:|--:|")
    for name, result in results.items():
        print(
            f"| {name} | {result.seconds:.1f} | {size / 1e6 / result.seconds:.1f} "
            f"| {result.seconds / ours.seconds:.1f} | {result.peak_mb:,.0f} |"
        )
    if len({result.tokens for result in results.values()}) > 1:
        raise SystemExit(f"The ids differ: { {n: each.tokens for n, each in results.items()} }")
    print("\nBoth gave the same ids.")


def write_conversations(corpus: Path, folder: Path, answer_chars: int) -> int:
    lines = [json.dumps({"messages": each}) + "\n" for each in conversations(corpus, answer_chars)]
    folder.mkdir()
    for number in range(FILES):
        (folder / f"{number}.jsonl").write_text("".join(lines[number::FILES]))
    return len(lines)


def conversations(corpus: Path, answer_chars: int) -> Iterator[list[dict[str, str]]]:
    """One to four exchanges each. A question is a fifth as long as an answer."""
    draw = random.Random(0)
    for line in lines_of(corpus):
        # transformers would take a quoted marker, such as SmolLM2's <filename>, for the real one.
        text, done = re.sub(r"<(\|?\w+\|?)>", r"[\1]", json.loads(line)["text"]), 0
        while done < len(text):
            messages = []
            for role, mean in [("user", 0.2), ("assistant", 1)] * draw.randint(1, 4):
                size = round(answer_chars * mean * draw.uniform(0.2, 1.8))
                messages.append({"role": role, "content": text[done : done + size].strip() or "."})
                done += size
            yield messages


def ids_in_order(folder: Path) -> tuple[int, int]:
    """The token count, and a hash of all the ids."""
    if (folder / "manifest.json").exists():
        train = prep.open_dataset(folder)["train"]
        parts = map(train.shard_tokens, range(len(train.shards)))
    else:
        batches = (
            b for file in sorted(folder.glob("ids*.arrow")) for b in pa.ipc.open_stream(file)
        )
        parts = (batch["ids"].flatten().to_numpy() for batch in batches)
    digest, tokens = xxhash.xxh3_64(), 0
    for ids in parts:
        digest.update(ids.astype(np.int32))
        tokens += len(ids)
    return tokens, digest.intdigest()


if __name__ == "__main__":
    main()
