"""The task for one unit: read -> clean -> split -> tokenize -> write.

Given more than one core, reading runs a batch ahead of the tokenizer, and writing a batch behind.
"""

from collections import Counter
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import compress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from prep import tokenization
from prep.builder.executor.inline import Progress
from prep.builder.shard_writer import ShardWriter
from prep.builder.unit_reader import Batch, UnitReader
from prep.builder.units import Unit
from prep.cache import Product
from prep.clean import Cleaner
from prep.dataset.index import DTYPES, ShardFormat
from prep.errors import DataError
from prep.recipe import Recipe
from prep.storage import Storage

_T = TypeVar("_T")

_LONG_SEQUENCE = 1000  # Tokens. Past this, a copy for each beats one masked copy for all.


@dataclass(frozen=True)
class UnitContext:
    storage: Storage
    tokenizer: tokenization.Tokenizer
    cleaner: Cleaner
    form: ShardFormat
    shard_bytes: int

    @classmethod
    def of(
        cls, recipe: Recipe, storage: Storage, tokenizer: tokenization.Tokenizer, cleaner: Cleaner
    ) -> "UnitContext":
        per_document = 1 if recipe.source.target_field is None else 2
        form = ShardFormat(tokenizer.dtype, per_document, tokenizer.info.unk_id)
        return cls(storage, tokenizer, cleaner, form, recipe.shard.unit_bytes)


@dataclass(frozen=True)
class Built:
    product: Product
    digests: list[str]  # Of each piece, taken after it was read.
    engine: str


@dataclass(frozen=True)
class Failed:
    """A piece could not be read. Only the driver can tell whether that ends the build."""

    piece: int
    error: DataError | OSError


def build_unit(
    context: UnitContext, job: tuple[Unit, int]
) -> Generator[Progress, None, Built | Failed]:
    unit, threads = job
    encoder = tokenization.encoder(context.tokenizer)
    per_document = context.form.per_document
    with (
        UnitReader(unit, context.cleaner, context.storage) as reader,
        ShardWriter(context.storage, context.form, context.shard_bytes) as train,
        ShardWriter(context.storage, context.form, context.shard_bytes) as val,
        ThreadPoolExecutor(2) as pool,
    ):

        def ahead(items: Iterator[_T]) -> Iterator[_T]:
            # On one core the threads would only take turns, and spoil the CPU's cache.
            return _ahead(items, pool) if threads > 1 else items

        batches = ahead(reader.batches(encoder.batch_bytes(threads)))
        parted = (_train_first(batch, unit.val_fraction, per_document) for batch in batches)
        encoded = ((b.docs, n, *encoder.encode(b.sequences, threads)) for b, n in parted)
        tokens = no_tokens = 0
        try:
            for docs, in_train, ids, lengths in ahead(encoded):
                border = in_train * per_document
                cut = int(lengths[:border].sum())
                no_tokens += _store(train, context, docs[:in_train], ids[:cut], lengths[:border])
                no_tokens += _store(val, context, docs[in_train:], ids[cut:], lengths[border:])
                tokens += len(ids)
                yield Progress(reader.bytes_read, tokens)
            # The user's function may take any time, and would hold up the news of this unit.
            if not context.cleaner.needs_fields:
                yield Progress(reader.bytes_read, tokens, only_writes_left=True)
            finishing = {"train": pool.submit(train.finish), "val": pool.submit(val.finish)}
            digests = unit.digests()  # While those wait for the disk.
        except (DataError, FileNotFoundError) as error:
            return Failed(reader.piece, error)
        product = Product(
            shards={split: shards.result() for split, shards in finishing.items()},
            lines=tuple(reader.lines),
            read=reader.read,
            dropped=dict(reader.dropped + Counter(no_tokens=no_tokens)),
            repaired=reader.repaired,
            rejects=reader.save_rejects(),
        )
        return Built(product, digests, encoder.engine)


def _ahead(items: Iterator[_T], pool: ThreadPoolExecutor) -> Iterator[_T]:
    coming = pool.submit(next, items, None)
    while item := coming.result():
        coming = pool.submit(next, items, None)
        yield item


def _train_first(batch: Batch, val_fraction: float, per_document: int) -> tuple[Batch, int]:
    """The batch with its training documents in front, and how many those are."""
    in_val = (batch.docs["hash"][:, 0] >> 11) < val_fraction * 2**53
    in_train = len(in_val) - int(in_val.sum())
    if in_train in (0, len(in_val)):
        return batch, in_train
    flags = np.repeat(in_val, per_document)
    sequences = list(compress(batch.sequences, (~flags).tolist()))
    sequences += compress(batch.sequences, flags.tolist())
    return Batch(sequences, batch.docs[np.argsort(in_val, kind="stable")]), in_train


def _store(
    writer: ShardWriter,
    context: UnitContext,
    docs: NDArray[Any],
    ids: NDArray[Any],
    lengths: NDArray[Any],
) -> int:
    """Add the markers and write. Returns how many documents gave no tokens and were left out."""
    if not len(docs):
        return 0
    lengths = lengths.astype(np.int64)
    keep = lengths.reshape(len(docs), -1).min(axis=1) > 0
    if not keep.all():
        sequences = np.repeat(keep, context.form.per_document)
        ids, lengths, docs = ids[np.repeat(sequences, lengths)], lengths[sequences], docs[keep]
    tokenizer = context.tokenizer
    marked = _marked(ids, lengths, tokenizer.prefix, tokenizer.suffix, DTYPES[tokenizer.dtype])
    writer.add(marked, lengths + len(tokenizer.prefix) + len(tokenizer.suffix), docs)
    return len(keep) - len(docs)


def _marked(
    ids: NDArray[Any],
    lengths: NDArray[np.int64],
    prefix: tuple[int, ...],
    suffix: tuple[int, ...],
    dtype: np.dtype[Any],
) -> NDArray[Any]:
    """The ids in the shard's type, with the markers around each sequence."""
    ends = np.cumsum(lengths)
    starts = ends - lengths
    shifts = np.arange(len(lengths)) * (len(prefix) + len(suffix)) + len(prefix)
    marked = np.empty(len(ids) + len(lengths) * (len(prefix) + len(suffix)), dtype)
    markers = [(starts + shifts + n, marker) for n, marker in enumerate(prefix, -len(prefix))]
    markers += [(ends + shifts + n, marker) for n, marker in enumerate(suffix)]
    for positions, marker in markers:
        marked[positions] = marker
    if len(ids) > _LONG_SEQUENCE * len(lengths):
        for start, end, shift in zip(starts.tolist(), ends.tolist(), shifts.tolist(), strict=True):
            marked[start + shift : end + shift] = ids[start:end]
    else:
        is_text = np.ones(len(marked), bool)
        for positions, _ in markers:
            is_text[positions] = False
        marked[is_text] = ids.astype(dtype, copy=False)
    return marked
