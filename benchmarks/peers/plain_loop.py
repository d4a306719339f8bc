"""One process a core, each calling `tokenizers` on its share of the files."""

import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

os.environ["TOKENIZERS_PARALLELISM"] = "false"
corpus, out, tokenizer_json = map(Path, sys.argv[1:])
tokenizer = Tokenizer.from_file(str(tokenizer_json))


def tokenize(number, file):
    with open(file, "rb") as lines, open(out / f"{number}.bin", "wb") as sink:
        for line in lines:
            (encoded,) = tokenizer.encode_batch_fast([json.loads(line)["text"]])
            sink.write(np.array([*encoded.ids, 50256], "<u2").data)


if __name__ == "__main__":
    files = sorted(corpus.rglob("*.jsonl"))
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(tokenize, range(len(files)), files))
