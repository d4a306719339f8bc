"""Copying runs of tokens out of the shards, and laying them in padded rows."""

import numpy as np

from prep.packing.layout import Array, Batch, Corpus, count_within, locate


def gather(corpus: Corpus, shards: Array, starts: Array, lengths: Array) -> Array:
    """The runs end to end, made in one copy however many shards they lie in."""
    tokens = corpus.shard_tokens
    runs = zip(shards.tolist(), starts.tolist(), (starts + lengths).tolist(), strict=True)
    return np.concatenate([tokens(shard)[start:stop] for shard, start, stop in runs])


def gather_truncated(
    corpus: Corpus, shards: Array, starts: Array, lengths: Array, kept: Array
) -> Array:
    """The first `kept` tokens of each run. One that is cut short still ends in its EOS."""
    ids = gather(corpus, shards, starts, kept)
    if corpus.end_id is not None:
        ids[np.cumsum(kept)[kept < lengths] - 1] = corpus.end_id
    return ids


def find_sequences(corpus: Corpus, documents: Array) -> tuple[Array, Array, Array]:
    """Each document's shard, its first token there, and a row with its sequences' lengths."""
    shards, numbers = locate(corpus.first_documents, documents)
    starts, sizes = [], []
    firsts = numbers * corpus.per_document
    for shard, first in zip(shards.tolist(), firsts.tolist(), strict=True):
        lengths, offsets = corpus.shard_index(shard)
        starts.append(offsets[first])
        sizes.append(lengths[first : first + corpus.per_document])
    return shards, np.array(starts) // corpus.dtype.itemsize, np.array(sizes, np.int64)


def filled(row_lengths: Array, width: int) -> Array:
    """A mask of the positions that hold tokens."""
    mask: Array = np.arange(width, dtype=np.int32) < row_lengths.astype(np.int32)[:, None]
    return mask


def padded(values: Array, mask: Array, padding: int, dtype: type = np.int64) -> Array:
    rows: Array = np.full(mask.shape, padding, dtype)
    rows[mask] = values
    return rows


def causal_rows(
    ids: Array, lengths: Array, following: Array | int, mask: Array, pad_id: int, ignore: int
) -> Batch:
    """Lay pieces of these lengths where the mask is set. `following` is each one's last target."""
    ids = ids.astype(np.int64)
    targets = np.roll(ids, -1)
    real = lengths > 0
    targets[np.cumsum(lengths)[real] - 1] = np.broadcast_to(following, lengths.shape)[real]
    return {
        "input_ids": padded(ids, mask, pad_id),
        "targets": padded(targets, mask, ignore),
        "attention_mask": mask,
        "position_ids": padded(count_within(lengths), mask, 0),
    }
