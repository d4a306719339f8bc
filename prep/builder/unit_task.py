"""The task for one unit: read -> curate -> encode -> split -> write.

Where a core may be free, reading runs a batch ahead of the tokenizer, and writing a batch behind.
Slow steps that allow it work on several batches at once.
"""

import io
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from prep import tokenization
from prep.builder.bad_records import MOST_LISTED, gave_up, give_up_after, save_rejects
from prep.builder.cached_task import Job
from prep.builder.executor.inline import Progress
from prep.builder.shard_writer import ShardWriter
from prep.builder.unit_reader import MOST_STEP_THREADS, UnitReader
from prep.builder.units import Unit
from prep.cache import Product
from prep.curate import Curator
from prep.dataset.index import DOCS, DTYPES, ShardFormat
from prep.documents import RENDERED, Documents
from prep.drop_log import DropWriter
from prep.errors import DataError
from prep.exclusions import REASON, Hashes, hex_of
from prep.ragged import Mask, Ragged
from prep.readers import BadRecord, bad_records
from prep.recipe import Recipe
from prep.storage import Storage


@dataclass(frozen=True)
class UnitContext:
    storage: Storage
    tokenizer: tokenization.Tokenizer
    curator: Curator
    shard_format: ShardFormat
    shard_bytes: int
    excluded: Hashes
    most_bad: float

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        storage: Storage,
        tokenizer: tokenization.Tokenizer,
        curator: Curator,
        excluded: Hashes,
    ) -> "UnitContext":
        per_document = 1 if recipe.source.target_field is None else 2
        shard_format = ShardFormat(
            tokenizer.dtype, per_document, tokenizer.info.unk_id, bool(tokenizer.chat)
        )
        if tokenizer.chat:
            from prep.curate.chat import Render  # Late, since plain text needs no jinja2.
            from prep.tokenization.chat.encoding import between_markers

            curator, tokenizer = curator.then(Render(tokenizer.chat)), between_markers(tokenizer)
        shard_bytes, most_bad = recipe.shard.unit_bytes, give_up_after(recipe.source)
        return cls(storage, tokenizer, curator, shard_format, shard_bytes, excluded, most_bad)


@dataclass(frozen=True)
class Built:
    product: Product
    digests: dict[str, str]  # By the name of each range, as it was read.
    engine: str


@dataclass(frozen=True)
class Failed:
    """A range could not be read. Only the driver can tell whether that ends the build."""

    range: int
    error: DataError | OSError


def build_unit(context: UnitContext, job: Job[Unit]) -> Generator[Progress, None, Built | Failed]:
    unit, threads = job.input, job.threads
    reader, encoder = UnitReader(unit, context.curator), tokenization.encoder(context.tokenizer)
    dropped, rejects, read, repaired, tokens = DropWriter(), list[BadRecord](), 0, 0, 0
    excluded, excluded_bytes = set[str](), 0
    with (
        ShardWriter(context.storage, context.shard_format, context.shard_bytes) as train,
        ShardWriter(context.storage, context.shard_format, context.shard_bytes) as val,
        ThreadPoolExecutor(2 + MOST_STEP_THREADS) as pool,
    ):

        def prefetch(batches: Iterator[Documents]) -> Iterator[Documents]:
            # On one core the threads would only take turns, and spoil the CPU's cache.
            return _one_ahead(batches, pool) if threads > 1 or job.among_last else batches

        try:
            curated = prefetch(reader.curated(encoder.batch_bytes(threads), pool, threads))
            for documents in prefetch(map(_encoding(context.tokenizer, encoder, threads), curated)):
                # Last, so that whether a document is listed affects no other count, nor --limit.
                docs = docs_entries(documents)
                if (listed := context.excluded.among(docs)).any():
                    excluded.update(map(hex_of, docs[listed]))
                    excluded_bytes += documents.text_bytes(listed)
                    documents, docs = documents.drop(listed, REASON), docs[~listed]
                in_val = (docs["hash"][:, 0] >> 11) < unit.val_fraction * 2**53
                signatures, learned = context.curator.signatures(documents), documents.learned
                for writer, keep in (train, ~in_val), (val, in_val):
                    segments = keep.repeat(context.shard_format.per_document)
                    ids = _with_markers(documents, segments, context.tokenizer)
                    tokens += len(ids.values)
                    writer.add(
                        ids,
                        docs.compress(keep),  # Indexing copies a record one field at a time.
                        None if signatures is None else signatures[keep],
                        None if learned is None else learned.select(keep).values,
                    )
                rejects += islice(bad_records(documents), MOST_LISTED - len(rejects))
                for drops in documents.drops:
                    dropped.add(drops)
                read += documents.records
                if (bad := dropped.counts.get("bad", 0)) > context.most_bad:
                    raise gave_up(unit, unit.files(reader.members), rejects, bad, read)
                repaired += documents.repaired
                yield Progress(reader.bytes_read, tokens)
            # A slow step in the next unit would hold up the news that this one is done.
            if not context.curator.cost:
                yield Progress(reader.bytes_read, tokens, only_writes_left=True)
            finishing = {"train": pool.submit(train.finish), "val": pool.submit(val.finish)}
        except (DataError, FileNotFoundError) as error:
            return Failed(reader.range, error)
        product = Product(
            shards={split: shards.result() for split, shards in finishing.items()},
            signatures=train.signatures | val.signatures,
            lines=tuple(reader.lines),
            members=reader.members,
            read=reader.read,
            dropped=dropped.counts,
            repaired=repaired,
            rejects=save_rejects(rejects, context.storage),
            drops=dropped.save(context.storage),
            funnel=reader.funnel.stages if context.curator.has_funnel else [],
            excluded=sorted(excluded),
            excluded_bytes=excluded_bytes,
            exclusions_digest=context.excluded.digest,
        )
        return Built(product, reader.digests, encoder.engine)


def _one_ahead(batches: Iterator[Documents], pool: ThreadPoolExecutor) -> Iterator[Documents]:
    coming = pool.submit(next, batches, None)
    while (documents := coming.result()) is not None:
        coming = pool.submit(next, batches, None)
        yield documents


def _encoding(
    tokenizer: tokenization.Tokenizer, encoder: tokenization.Encoder, threads: int
) -> Callable[[Documents], Documents]:
    if not tokenizer.chat:
        return partial(_encode, encoder=encoder, threads=threads)
    from prep.tokenization.chat.encoding import ChatEncoder

    chat_encoder = ChatEncoder(tokenizer, encoder)

    def encode(documents: Documents) -> Documents:
        ids, learned = chat_encoder.encode(documents.fields[RENDERED].tolist(), threads)
        return replace(documents, ids=ids, learned=learned)

    return encode


def _encode(documents: Documents, encoder: tokenization.Encoder, threads: int) -> Documents:
    ids = encoder.encode(documents.segments, threads)
    no_tokens = documents.sum_by_document(ids.lengths == 0) > 0
    return replace(documents, ids=ids).drop(no_tokens, "no_tokens")


def docs_entries(documents: Documents) -> NDArray[Any]:
    """Each document's entry in its shard's `.docs` file."""
    texts = segments = documents.segments.buffers()
    if documents.are_chats:
        # Not the template's text, so that another template keeps the splits and the exclusions.
        encode = msgspec.json.Encoder(order="sorted").encode
        texts = (encode([each.messages, each.tools]) for each in documents.conversations())
    elif len(documents.segments) > len(documents):
        # No UTF-8 text holds this byte.
        texts = (b"\xff".join(islice(segments, n)) for n in documents.segment_counts.tolist())
    docs, hashes = np.empty(len(documents), DOCS), io.BytesIO()
    hashes.writelines(map(xxhash.xxh3_128_digest, texts))
    docs["hash"] = np.frombuffer(hashes.getvalue(), "<u8").reshape(-1, 2)
    docs["file"], docs["line"] = documents.origins["file"], documents.origins["line"]
    docs["text_bytes"] = documents.sum_by_document(documents.segments.lengths)
    return docs


def _with_markers(
    documents: Documents, segments: Mask, tokenizer: tokenization.Tokenizer
) -> Ragged:
    """The ids of those segments in the shard's type, with BOS and EOS as the recipe asks."""
    assert documents.ids is not None
    dtype = DTYPES[tokenizer.dtype]
    return documents.ids.wrapped(tokenizer.prefix, tokenizer.suffix, dtype, segments)
