"""The CPU time of `prep export --format text`, beside the tokenizer's library decoding the ids.

python -m benchmarks.text_export CORPUS [--mb 500]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import pyarrow.parquet as pq

import prep
from benchmarks.harness import even_slice
from prep.tokenization import load_codec

REPEATS = 3
DECODED_DOCUMENTS = 2_000


def exported(data: Path, out: Path, *flags: str) -> tuple[float, float]:
    """The whole command's CPU seconds, and its peak memory in MB."""
    command = [sys.executable, "-m", "prep", "export", data, "--format", "text", "--to", out]
    with subprocess.Popen([*command, *flags], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("The export failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpus", type=Path, help="a folder of JSON Lines")
    parser.add_argument("--mb", type=float, default=500, help="about how much of it to use")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        source = even_slice(args.corpus, args.mb * 1e6, Path(folder, "source"))
        data, out = Path(folder, "data"), Path(folder, "out")
        build = [sys.executable, "-m", "prep", "build", source, "--out", data, "--quiet"]
        subprocess.run(build, check=True)  # Apart, since a child's peak memory starts at ours.
        dataset = prep.open_dataset(data)
        size = sum(dataset[name].text_bytes for name in dataset) / 1e6
        print(f"{size:,.0f} MB of text, {dataset.tokenizer.name}\n")
        print("| Work | MB a CPU second | Peak memory, MB |\n|---|--:|--:|")
        for flags in (), ("--shuffle", "1"):
            runs = [exported(data, out, *flags) for _ in range(REPEATS)]
            seconds, peak = map(statistics.median, zip(*runs, strict=True))
            print(f"| {' '.join(['The export', *flags])} | {size / seconds:.0f} | {peak:.0f} |")
        rows = sum(pq.read_metadata(file).num_rows for file in out.glob("*.parquet"))
        assert rows == dataset.manifest.records.kept

        codec, started = load_codec(dataset.tokenizer_path), time.process_time()
        sample = islice(dataset["train"], DECODED_DOCUMENTS)
        decoded = sum(len(codec.decode(ids).encode()) for ids in sample) / 1e6
        print(
            f"| `tokenizers`, decoding only | {decoded / (time.process_time() - started):.0f} | |"
        )


if __name__ == "__main__":
    main()
