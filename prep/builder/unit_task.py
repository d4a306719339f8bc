"""The task for one unit: read -> curate -> encode -> split -> write.

Where a core may be free, one thread reads ahead, two encode a batch each, and the task's own
thread writes. Slow steps that allow it also work on several batches at once.
"""

import io
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from prep import tokenization
from prep.builder.bad_records import MOST_LISTED, gave_up, give_up_after, save_rejects
from prep.builder.threads import Threads
from prep.builder.unit_reader import UnitReader
from prep.builder.units import Unit
from prep.core.documents import RENDERED, Documents
from prep.core.errors import DataError
from prep.core.ragged import Mask, Ragged
from prep.dataset.index import DOCS, DTYPES, ShardFormat
from prep.readers import BadRecord, bad_records
from prep.recipe.loading import Recipe
from prep.select.drop_log import DropWriter
from prep.steps import Curator
from prep.store import Store
from prep.tasks.cached_task import Job
from prep.tasks.executor.inline import Progress
from prep.tasks.results import TaskResult
from prep.tasks.shard_writer import ShardWriter
from prep.versions.exclusions import REASON, Hashes, hex_of

# While one batch is in the engine, which has threads of its own, the other is on its way in or out.
_BATCHES_AT_ONCE = 2


@dataclass(frozen=True)
class UnitContext:
    store: Store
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
        store: Store,
        tokenizer: tokenization.Tokenizer,
        curator: Curator,
        excluded: Hashes,
    ) -> "UnitContext":
        per_document = 1 if recipe.source.target_field is None else 2
        shard_format = ShardFormat(
            tokenizer.dtype, per_document, tokenizer.info.unk_id, bool(tokenizer.chat)
        )
        if tokenizer.chat:
            from prep.steps.chat import Render  # Late, since plain text needs no jinja2.
            from prep.tokenization.chat.encoding import between_markers

            curator, tokenizer = curator.then(Render(tokenizer.chat)), between_markers(tokenizer)
        shard_bytes, most_bad = recipe.shard.unit_bytes, give_up_after(recipe.source)
        return cls(store, tokenizer, curator, shard_format, shard_bytes, excluded, most_bad)


@dataclass(frozen=True)
class Built:
    product: TaskResult
    digests: dict[str, str]  # By the name of each range, as it was read.
    engine: str


@dataclass(frozen=True)
class Failed:
    """A range could not be read. Only the driver can tell whether that ends the build."""

    range: int
    error: DataError | OSError


class _Rows(NamedTuple):
    """The arguments of `ShardWriter.add`."""

    sequences: Ragged
    docs: NDArray[Any]
    signatures: NDArray[Any] | None
    learned: Mask | None


class _Ready(NamedTuple):
    """A batch that has only to be written and counted."""

    documents: Documents  # Without their ids, which are in the rows.
    train: _Rows
    val: _Rows
    excluded: list[str]  # The hashes of the documents that `clean.exclude` lists.
    excluded_bytes: int


def build_unit(context: UnitContext, job: Job[Unit]) -> Generator[Progress, None, Built | Failed]:
    unit = job.input
    reader, encoder = UnitReader(unit, context.curator), tokenization.encoder(context.tokenizer)
    encode = _encoding(context.tokenizer, encoder, job.threads)
    dropped, rejects, read, repaired, tokens = DropWriter(), list[BadRecord](), 0, 0, 0
    excluded, excluded_bytes = set[str](), 0

    def make_ready(documents: Documents) -> _Ready:
        return _split(encode(documents), context, unit.val_fraction)

    with (
        ShardWriter(context.store, context.shard_format, context.shard_bytes) as train,
        ShardWriter(context.store, context.shard_format, context.shard_bytes) as val,
        ThreadPoolExecutor(2) as pool,
        closing(Threads()) as threads,
    ):
        try:
            curated = reader.curated(encoder.batch_bytes(job.threads), threads, job.threads)
            if job.threads > 1 or job.among_last:
                batches = threads.map(make_ready, curated, _BATCHES_AT_ONCE)
            else:  # On one core the threads would only take turns, and spoil the CPU's cache.
                batches = map(make_ready, curated)
            for batch in batches:
                for writer, rows in (train, batch.train), (val, batch.val):
                    writer.add(*rows)
                    tokens += len(rows.sequences.values)
                excluded.update(batch.excluded)
                excluded_bytes += batch.excluded_bytes
                documents = batch.documents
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
        product = TaskResult(
            shards={split: shards.result() for split, shards in finishing.items()},
            signatures=train.signatures | val.signatures,
            lines=tuple(reader.lines),
            members=reader.members,
            read=reader.read,
            dropped=dropped.counts,
            repaired=repaired,
            rejects=save_rejects(rejects, context.store),
            drops=dropped.save(context.store),
            funnel=reader.funnel.stages if context.curator.has_funnel else [],
            excluded=sorted(excluded),
            excluded_bytes=excluded_bytes,
            exclusions_digest=context.excluded.digest,
        )
        return Built(product, reader.digests, encoder.engine)


def _split(documents: Documents, context: UnitContext, val_fraction: float) -> _Ready:
    """Sends each encoded document to a split, by its hash, unless that hash is excluded."""
    docs, excluded, excluded_bytes = docs_entries(documents), [], 0
    # Last, so that whether a document is listed affects no other count, nor --limit.
    if (listed := context.excluded.among(docs)).any():
        excluded, excluded_bytes = list(map(hex_of, docs[listed])), documents.text_bytes(listed)
        documents, docs = documents.drop(listed, REASON), docs[~listed]
    signatures, learned = context.curator.signatures(documents), documents.learned

    def rows(keep: Mask) -> _Rows:
        segments = keep.repeat(context.shard_format.per_document)
        return _Rows(
            _with_markers(documents, segments, context.tokenizer),
            docs.compress(keep),  # Indexing copies a record one field at a time.
            None if signatures is None else signatures[keep],
            None if learned is None else learned.select(keep).values,
        )

    in_val = (docs["hash"][:, 0] >> 11) < val_fraction * 2**53
    train, val = rows(~in_val), rows(in_val)
    return _Ready(replace(documents, ids=None, learned=None), train, val, excluded, excluded_bytes)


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
