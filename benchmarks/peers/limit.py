"""The limit: the fastest engine on all cores, with the text in memory. Prints its own seconds."""

import sys
import time
from pathlib import Path

import gigatoken
import orjson

corpus, _, tokenizer_json = map(Path, sys.argv[1:])
tokenizer, seconds = gigatoken.Tokenizer(tokenizer_json), 0.0
tokenizer.encode_batch(["imports what it needs"])
for file in sorted(corpus.rglob("*.jsonl")):
    texts = [orjson.loads(line)["text"].encode() for line in file.read_bytes().splitlines()]
    started = time.perf_counter()
    tokenizer.encode_batch(texts)
    seconds += time.perf_counter() - started
print(seconds)
