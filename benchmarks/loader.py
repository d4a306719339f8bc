"""Shuffled batches from the loader, against a loop that slices a memmap row by row.

    python benchmarks/loader.py [DIR]

Without DIR it reads 100 million random tokens in 200 shards. Both sides read warm pages and end
with int64 tensors; the loader also makes the attention mask and, unless it says otherwise, the
position ids. Padding counts as tokens.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import prep

ROWS, SEQ_LEN = 64, 1024


def random_dataset(folder: Path, tokens: int, shards: int) -> Path:
    """Documents of 240 tokens on average, as in TinyStories."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.support.by_hand import write_dataset

    random = np.random.default_rng(0)
    size = tokens // shards

    def shard() -> list[np.ndarray]:
        borders = np.unique(random.integers(1, size, size // 240))
        return np.split(random.integers(0, 50257, size, np.uint16), borders)

    return write_dataset(folder, (shard() for _ in range(shards)), vocab_size=50257, eos_id=50256)


def row_by_row(split: prep.Split, path: Path) -> Callable[[int], object]:
    """nanoGPT's way, on one file that holds all the tokens, mapped just once."""
    with path.open("wb") as file:
        for shard in split.shards:
            file.write((split.dataset.path / shard.bin).read_bytes())
    data = np.memmap(path, split.dtype, "r")

    def stack(starts: list[int]) -> torch.Tensor:
        return torch.stack(
            [torch.from_numpy(data[i : i + SEQ_LEN].astype(np.int64)) for i in starts]
        )

    def batch(_: int) -> object:
        starts = torch.randint(len(data) - SEQ_LEN, (ROWS,))
        return stack(starts), stack(starts + 1)

    return batch


def loader(split: prep.Split, mode: str, positions: bool = True) -> Callable[[int], object]:
    batches = prep.Batches(split.rows(mode=mode, seq_len=SEQ_LEN), ROWS, positions=positions)
    return lambda number: {name: torch.from_numpy(rows) for name, rows in batches[number].items()}


def tokens_per_second(batch: Callable[[int], object], numbers: range) -> float:
    began = time.process_time()
    for number in numbers:
        batch(number)
    return len(numbers) * ROWS * SEQ_LEN / (time.process_time() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", nargs="?", metavar="DIR")
    parser.add_argument("--tokens", type=int, default=100_000_000)
    parser.add_argument("--shards", type=int, default=200)
    parser.add_argument("--batches", type=int, default=400, help="in each of seven repeats")
    args = parser.parse_args()
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.dataset or random_dataset(Path(scratch), args.tokens, args.shards)
        split = prep.open_dataset(folder)["train"]
        readers = {"row by row": row_by_row(split, Path(scratch, "all.bin"))}
        readers["concat, no positions"] = loader(split, "concat", positions=False)
        readers |= {mode: loader(split, mode) for mode in ("concat", "best_fit", "document")}
        speeds: dict[str, list[float]] = {name: [] for name in readers}
        for repeat in range(8):
            numbers = range(repeat * args.batches, (repeat + 1) * args.batches)
            for name, batch in readers.items():
                speeds[name].append(tokens_per_second(batch, numbers))

    print(f"{split.tokens:,} tokens in {len(split.shards):,} shards; {ROWS} x {SEQ_LEN:,} a batch")
    # The first repeat only warms the pages.
    medians = {name: statistics.median(repeats[1:]) for name, repeats in speeds.items()}
    for name, speed in medians.items():
        ratio = speed / medians["row by row"]
        print(f"{name:<22}{speed / 1e6:7.0f}M tokens per CPU second{ratio:7.1f}x")


if __name__ == "__main__":
    main()
