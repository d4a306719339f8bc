"""The script to beat: gigatoken reads and encodes on all cores; add EOS, write, fsync."""

import os
import sys
from pathlib import Path

import gigatoken
import numpy as np

corpus, out, tokenizer_json = map(Path, sys.argv[1:])
tokenizer = gigatoken.Tokenizer(tokenizer_json)
files = sorted(corpus.rglob("*.jsonl"))
with open(out / "tokens.bin", "wb") as sink:
    for start in range(0, len(files), 4):
        documents = tokenizer.encode_files(gigatoken.JsonlFileSource(files[start : start + 4]))
        ids, ends = documents.layout.content.data, documents.layout.offsets.data[1:]
        np.insert(ids.astype("<u2"), ends, 50256).tofile(sink)
    os.fsync(sink.fileno())
