"""litdata's token format: `write DATASET FOLDER CHUNK_BYTES`, or `read URL CACHE_BYTES WORKERS`.

Reading prints the tokens a second of one shuffled epoch, without the time to import.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import downloader
from litdata.streaming.cache import Cache

ROWS, SEQ_LEN = 256, 1024


def write(dataset: str, folder: str, chunk_bytes: str) -> None:
    Path(folder).mkdir()
    cache = Cache(folder, chunk_bytes=int(chunk_bytes), item_loader=TokensLoader())
    shards = (np.fromfile(path, np.uint16) for path in sorted(Path(dataset).rglob("*.bin")))
    for number, ids in enumerate(part for shard in shards for part in np.array_split(shard, 16)):
        cache[number] = ids
    cache.done()
    cache.merge()


def read(url: str, cache_bytes: str, workers: str) -> None:
    torch.set_num_threads(1)
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # It has no setting for this.
    with tempfile.TemporaryDirectory() as cache:
        began, tokens = time.perf_counter(), 0
        dataset = StreamingDataset(
            url,
            cache_dir=cache,
            item_loader=TokensLoader(block_size=SEQ_LEN + 1),
            shuffle=True,
            max_cache_size=int(cache_bytes),
        )
        for rows in StreamingDataLoader(dataset, batch_size=ROWS, num_workers=int(workers)):
            tokens += rows.long()[:, 1:].numel()
        print(tokens / (time.perf_counter() - began))


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](*sys.argv[2:])
