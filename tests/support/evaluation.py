"""Small texts and a small model, for the tests of evaluating and comparing."""

import json
import random

SMALL_RUN = ["--layers", 1, "--width", 16, "--heads", 2, "--ffn", 32, "--lr", 0.02]
SMALL_RUN += ["--seq-len", 32, "--global-batch", 8, "--steps", 20, "--device", "cpu"]
_WORDS = "the cat dog sees likes a small old house tree near and runs to river"


def sentences(count, seed, words=40):
    rng = random.Random(seed)
    return [" ".join(rng.choices(_WORDS.split(), k=words)) + "." for _ in range(count)]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_texts(path, texts):
    return write_lines(path, [{"text": text} for text in texts])
