"""Near deduplication with Daft's MinHash and a little NumPy. Prints how many documents it keeps.

It drops a document if an earlier one shares any of its 14 bands of 8, and verifies nothing.
"""

import os
import sys

os.environ["DO_NOT_TRACK"] = "1"  # Or importing Daft calls its makers' servers.

import daft
import numpy as np
from daft.functions import minhash, normalize

BANDS, ROWS = 14, 8

if __name__ == "__main__":
    corpus, out = sys.argv[1:3]
    words = normalize(
        daft.col("text"), remove_punct=True, lowercase=True, nfd_unicode=True, white_space=True
    )
    signature = minhash(words, num_hashes=BANDS * ROWS, ngram_size=5, hash_function="xxhash")
    pages = daft.read_json(f"{corpus}/**/*.jsonl").select("text", signature.alias("signature"))
    table = pages.to_arrow()
    hashes = table["signature"].combine_chunks().values.to_numpy().reshape(-1, BANDS, ROWS)
    mixers = np.random.default_rng(0).integers(2**64, size=ROWS, dtype=np.uint64)
    times_first = np.zeros(len(table), int)
    for band in (hashes @ mixers).T:
        times_first[np.unique(band, return_index=True)[1]] += 1
    kept = table.select(["text"]).filter(times_first == BANDS)
    daft.from_arrow(kept).write_parquet(out, compression="uncompressed")
    print(len(kept))
