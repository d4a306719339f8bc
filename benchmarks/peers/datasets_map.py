"""The usual one-off script: `datasets.map` with tiktoken, then one file of ids."""

import json
import os
import sys
from pathlib import Path

import datasets
import numpy as np
import tiktoken
from tiktoken_ext.openai_public import r50k_pat_str


def gpt2(tokenizer_json):
    """tiktoken's GPT-2, from the same file that the others read."""
    visible = [n for n in range(256) if chr(n).isprintable() and n != 32]
    hidden = [n for n in range(256) if n not in visible]
    byte = {chr(n): n for n in visible} | {chr(256 + k): n for k, n in enumerate(hidden)}
    vocabulary = json.loads(tokenizer_json.read_bytes())["model"]["vocab"]
    ranks = {bytes(map(byte.get, token)): n for token, n in vocabulary.items() if n < 50256}
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


corpus, out, tokenizer_json = map(Path, sys.argv[1:])
encoding, cores = gpt2(tokenizer_json), len(os.sched_getaffinity(0))
files = sorted(map(str, corpus.rglob("*.jsonl")))
rows = datasets.Dataset.from_json(files, cache_dir=str(out / "cache"), num_proc=cores)
rows = rows.map(
    lambda row: {"ids": [*encoding.encode_ordinary(row["text"]), 50256]},
    remove_columns=rows.column_names,
    num_proc=cores,
)
with open(out / "tokens.bin", "wb") as sink:
    for batch in rows.with_format("numpy").iter(1024):
        np.concatenate(batch["ids"]).astype("<u2").tofile(sink)
