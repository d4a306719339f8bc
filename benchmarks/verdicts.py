"""Are `trainer.compare`'s verdicts right? Exits 1 if too many are not.

    .venv/bin/python -m benchmarks.verdicts CORPUS.jsonl [--same 20] [--junk 5]

Two orders of the same documents should be "unclear", and a copy in which a fifth of the documents
are base64 of the same size should be "worse". No two comparisons share a document or a seed.
"""

import argparse
import base64
import contextlib
import io
import json
import random
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import prep
from trainer import compare

# Each run's loss.png would take longer than its training. The workers import this file too.
sys.modules["matplotlib.figure"] = None

TRAINING, HELD_OUT, CHARACTERS = 300, 50, 400  # Documents in a comparison, and the size of each.
STEPS = 60
FLAGS = ["--layers", 1, "--width", 32, "--heads", 2, "--ffn", 64, "--lr", 0.003]
FLAGS += ["--seq-len", 32, "--global-batch", 32, "--steps", STEPS, "--checkpoint-every", STEPS]
FLAGS += ["--jobs", 2, "--skip-seen", "--device", "cpu", "--json"]


def passages(corpus):
    """One from the middle of each document, with runs of white space made single."""
    with open(corpus, "rb") as file:
        texts = (" ".join(json.loads(line)["text"].split()) for line in file)
        found = (text[len(text) // 2 :][:CHARACTERS] for text in texts)
        return list(dict.fromkeys(text for text in found if len(text) == CHARACTERS))


def reordered(texts, rng):
    return rng.sample(texts, len(texts))


def with_junk(texts, rng):
    def junk(text):
        return base64.b64encode(rng.randbytes(len(text.encode()) * 3 // 4)).decode()

    return reordered([text if n % 5 else junk(text) for n, text in enumerate(texts)], rng)


def write(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def comparisons(work, held_out, sides, first_seed, seed_counts):
    """The result for each number of seeds. A greater number reuses the runs of a smaller one."""
    for name, texts in sides.items():
        settings = {"tokenizer.name": "bytes", "source.val_fraction": 0}
        prep.build(write(work / f"{name}.jsonl", texts), work / name, set=settings)
    argv = [*(work / name for name in sides), "--on", write(work / "held-out.jsonl", held_out)]
    argv += ["--out", work / "out", "--seed", first_seed, *FLAGS]
    for seeds in seed_counts:
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = compare.main(list(map(str, [*argv, "--seeds", seeds])))
        if code:
            sys.exit(err.getvalue())
        yield seeds, json.loads(out.getvalue().splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="+", help="JSON Lines of text")
    parser.add_argument("--same", type=int, default=20, help="comparisons of two orders")
    parser.add_argument("--junk", type=int, default=5, help="comparisons with junk")
    args = parser.parse_args()

    rng, size = random.Random(0), TRAINING + HELD_OUT
    cases = [(reordered, [3])] * args.same + [(with_junk, [3, 5])] * args.junk
    pool = list(dict.fromkeys(text for path in args.corpus for text in passages(path)))
    if len(pool) < size * len(cases):
        sys.exit(f"That needs {size * len(cases):,} documents, and there are {len(pool):,}.")
    rng.shuffle(pool)

    verdicts = defaultdict(Counter)
    for number, (change, seed_counts) in enumerate(cases):
        texts = pool[number * size : (number + 1) * size]
        held_out, training = texts[:HELD_OUT], texts[HELD_OUT:]
        sides = {"first": training, "other": change(training, rng)}
        with tempfile.TemporaryDirectory() as work:
            for seeds, result in comparisons(Path(work), held_out, sides, 10 * number, seed_counts):
                verdicts[change, seeds][result["verdict"]] += 1
                low, high = result["interval"]
                print(
                    f"{change.__name__}, {seeds} seeds: {result['bits_per_byte']:.3f} bits a byte, "
                    f"{result['difference']:+.3f} ({low:+.3f} to {high:+.3f}) {result['verdict']}",
                    flush=True,
                )
    for (change, seeds), counts in verdicts.items():
        print(f"{change.__name__}, {seeds} seeds: {dict(counts)}")
    unclear, worse = verdicts[reordered, 3]["unclear"], verdicts[with_junk, 5]["worse"]
    return 0 if unclear >= 0.9 * args.same and worse >= 0.8 * args.junk else 1


if __name__ == "__main__":
    sys.exit(main())
