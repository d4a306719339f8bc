"""How well a batch is mixed at each size of window, on a dataset whose shards differ in topic.

    python -m benchmarks.mixing DATASET

The distance is the total variation between the token frequencies of a batch and of the whole split:
the share of its tokens that would have to change. The global shuffle's is chance alone.
"""

import argparse

import numpy as np

import prep

ROWS, SEQ_LEN, BATCHES = 256, 1024, 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", metavar="DIR")
    dataset = prep.open_dataset(parser.parse_args().dataset)
    split, vocabulary = dataset["train"], dataset.tokenizer.vocab_size
    rows = split.rows(mode="concat", seq_len=SEQ_LEN)
    shards = map(split.shard_tokens, range(len(split.shards)))
    whole = sum(np.bincount(ids, minlength=vocabulary) for ids in shards) / split.tokens

    print(f"{split.tokens:,} tokens in {len(split.shards):,} shards; {ROWS} x {SEQ_LEN:,} a batch")
    print("window   shards in a batch   mean distance   worst")
    for window in 1, 8, 32, 128, 0:
        batches = prep.Batches(rows, ROWS, shuffle_window=window, positions=False)
        distances, spans = [], []
        for number in np.linspace(0, batches.batches_per_epoch - 1, BATCHES, dtype=int):
            ids = batches[number]["input_ids"].ravel()
            distances.append(
                abs(np.bincount(ids, minlength=vocabulary) / len(ids) - whole).sum() / 2
            )
            spans.append(
                len(set(rows.first_rows.searchsorted(batches.samples(number)[1], "right")))
            )
        figures = f"{np.mean(spans):20.0f}{np.mean(distances):16.3f}{max(distances):8.3f}"
        print(f"{window or 'all':>6}{figures}")


if __name__ == "__main__":
    main()
