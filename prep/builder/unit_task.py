"""The task for one unit: read -> curate -> encode -> split -> write.

`build_unit` reads as that line. unit_reader.py does its first two parts, and shard_writer.py its
last. Where a core may be free, one thread reads ahead, two encode a batch each, and the task's own
thread writes. Slow steps that allow it also work on several batches at once.
"""

from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from prep import tokenization
from prep.builder import source_ids
from prep.builder.bad_records import MOST_LISTED, gave_up, give_up_after, save_rejects
from prep.builder.unit_reader import UnitReader
from prep.builder.units import Unit
from prep.core.columns import READ_HASH
from prep.core.documents import Documents, held_out
from prep.core.errors import DataError
from prep.core.ragged import Mask
from prep.dataset.index import DOCS, DTYPES, ShardFormat
from prep.dataset.manifest import Shard
from prep.dataset.text import Decoder, with_kept_text
from prep.readers import BadRecord, bad_records
from prep.recipe.loading import Recipe
from prep.select.decisions import DropWriter
from prep.steps import Curator, markers
from prep.steps.kept_fields import KeptFields, Kinds
from prep.store import Store
from prep.tasks.cache import Job
from prep.tasks.executor import LastWrites, Progress
from prep.tasks.results import MarkerCount, TaskResult
from prep.tasks.shard_writer import Rows, ShardWriter
from prep.versions.exclusions import REASON
from prep.versions.marks import Hashes, Marks, find_in_batch

# While one batch is in the engine, which has threads of its own, the other is on its way in or out.
_BATCHES_AT_ONCE = 2

Batch = TypeVar("Batch")
Result = TypeVar("Result")


@dataclass(frozen=True)
class UnitContext:
    store: Store
    tokenizer: tokenization.Tokenizer
    curator: Curator
    shard_format: ShardFormat
    shard_bytes: int
    excluded: Hashes  # The marks of the documents that were taken down.
    most_bad: float
    keeps_text: bool = False
    decoder: Decoder | None = None  # A faster one than the tokenizer's own.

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

            tokenizer = between_markers(tokenizer)
            curator = curator.then(Render(tokenizer))
        kept = KeptFields(recipe.source.kept_columns)
        curator = replace(curator, markers=tokenizer.markers, kept=kept)
        shard_bytes, most_bad = recipe.shard.unit_bytes, give_up_after(recipe.source)
        keeps_text = recipe.needs_text
        return cls(
            store, tokenizer, curator, shard_format, shard_bytes, excluded, most_bad, keeps_text
        )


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


def build_unit(
    context: UnitContext, job: Job[Unit]
) -> Generator[Progress, None, Built | LastWrites[Built] | Failed]:
    unit, tally = job.input, _Tally()
    reader, encoder = UnitReader(unit, context.curator), tokenization.encoder(context.tokenizer)

    file, rewrites = unit.ranges[0].file, context.curator.rewrites or unit.tail
    copies_ids = not rewrites and source_ids.has_same_ids(file, context.tokenizer)

    def encode_and_split(documents: Documents) -> _Split:
        documents, ids = source_ids.taken_out(documents) if file.stored else (documents, None)
        if copies_ids:
            documents = replace(documents, ids=ids)
        else:
            documents = markers.encode(documents, context.tokenizer, encoder, job.threads)
        return _split(documents, context, unit.val_fraction)

    with ExitStack() as writers, closing(Threads()) as threads:
        layout = context.store, context.shard_format, None if file.stored else context.shard_bytes
        train, val = (writers.enter_context(ShardWriter(*layout)) for _ in range(2))
        try:
            curated = reader.curated(encoder.batch_bytes(job.threads), threads.map, job.threads)
            if job.threads > 1 or job.among_last:
                batches = threads.map(encode_and_split, curated, _BATCHES_AT_ONCE)
            else:  # On one core the threads would only take turns, and spoil the CPU's cache.
                batches = map(encode_and_split, curated)
            for batch in batches:
                train.add(batch.train)
                val.add(batch.val)
                tally.add(batch)
                if (bad := tally.drops.counts.get("bad", 0)) > context.most_bad:
                    raise gave_up(unit, unit.files(reader.members), tally.rejects, bad, tally.read)
                yield Progress(reader.bytes_read, tally.tokens)
        except (DataError, FileNotFoundError) as error:
            return Failed(reader.range, error)
        unfinished = writers.pop_all()

    def finish() -> Built:
        with unfinished, ThreadPoolExecutor(1) as pool:
            val_shards = pool.submit(val.finish)
            shards = {"train": train.finish(), "val": val_shards.result()}
        return Built(_result(shards, reader, tally, context), reader.digests, encoder.engine)

    # A slow step in the next unit would hold up the news that this one is done.
    return finish() if context.curator.steps else LastWrites(finish)


class _Split(NamedTuple):
    """A batch that has only to be written and counted."""

    documents: Documents  # Without their ids and columns, which are in the rows.
    train: Rows
    val: Rows
    excluded: list[Marks]
    redealt: bool  # As in `TaskResult`.
    field_kinds: Kinds


def _split(documents: Documents, context: UnitContext, val_fraction: float) -> _Split:
    """Sends each encoded document to a split, by its hash as read, unless it is excluded."""
    docs, tokenizer = docs_entries(documents), context.tokenizer
    documents, field_kinds = context.curator.kept.apply(context.curator.annotate(documents))
    # Last, so that whether a document is listed affects no other count, nor --limit.
    listed, excluded = find_in_batch(context.excluded, documents, docs["hash"])
    if excluded:
        documents, docs = documents.drop(listed, REASON), docs[~listed]
    if context.keeps_text:
        documents = with_kept_text(documents, context.decoder or tokenizer.decoder)

    def rows(keep: Mask) -> Rows:
        assert documents.ids is not None
        sequences, dtype = keep.repeat(documents.sequences_each), DTYPES[tokenizer.dtype]
        return Rows(
            documents.ids.wrapped(tokenizer.prefix, tokenizer.suffix, dtype, sequences),
            docs.compress(keep),  # Indexing copies a record one field at a time.
            {name: column.select(keep) for name, column in documents.columns.items()},
        )

    in_val = by_cleaned_text = held_out(docs["hash"], val_fraction)
    if READ_HASH in documents.columns:
        in_val = held_out(documents.read_hashes(), val_fraction)
    redealt = not np.array_equal(in_val, by_cleaned_text)
    counted = replace(documents, ids=None, columns={})
    return _Split(counted, rows(~in_val), rows(in_val), excluded, redealt, field_kinds)


def docs_entries(documents: Documents) -> NDArray[Any]:
    """Each document's entry in its shard's `.docs` file."""
    docs = np.empty(len(documents), DOCS)
    docs["hash"] = documents.hashes()
    docs["file"], docs["line"] = documents.origins["file"], documents.origins["line"]
    docs["text_bytes"] = documents.sum_by_document(documents.segments.lengths)
    return docs


@dataclass
class _Tally:
    """What has become of a unit's records so far."""

    read: int = 0
    repaired: int = 0
    tokens: int = 0
    redealt: bool = False
    marked: int = 0  # Documents with a marker as a token.
    quoted: Counter[str] = field(default_factory=Counter)  # Those with one as text, by marker.
    drops: DropWriter = field(default_factory=DropWriter)
    rejects: list[BadRecord] = field(default_factory=list)
    excluded: set[str] = field(default_factory=set)
    field_kinds: Kinds = field(default_factory=set)

    def add(self, batch: _Split) -> None:
        self.read += batch.documents.records
        self.repaired += batch.documents.repaired
        self.tokens += len(batch.train.sequences.values) + len(batch.val.sequences.values)
        for drops in batch.documents.drops:
            self.drops.add(drops)
        self.rejects += islice(bad_records(batch.documents), MOST_LISTED - len(self.rejects))
        self.excluded.update(marks.hex() for marks in batch.excluded)
        self.redealt |= batch.redealt
        self.field_kinds |= batch.field_kinds
        marked, quoted = markers.count(batch.documents)
        self.marked += marked
        self.quoted.update(quoted)


def _result(
    shards: dict[str, list[Shard]], reader: UnitReader, tally: _Tally, context: UnitContext
) -> TaskResult:
    """Also writes the unit's lists of what it dropped."""
    return TaskResult(
        shards=shards,
        lines=tuple(reader.lines),
        members=reader.members,
        has_current_pages=bool(reader.members),
        members_checked=True,
        read=reader.read,  # Not the tally's, so that a step that loses records is found out.
        dropped=tally.drops.counts,
        repaired=tally.repaired,
        files_read=context.curator.files_read(),
        rejects=save_rejects(tally.rejects, context.store),
        drops=tally.drops.save(context.store),
        funnel=reader.funnel.stages if context.curator.has_funnel else [],
        excluded=sorted(tally.excluded),
        excluded_bytes=tally.drops.text_bytes[REASON],
        exclusions_digest=context.excluded.digest,
        knows_text_as_read=True,
        field_kinds=sorted(tally.field_kinds),
        has_text=context.keeps_text,
        redealt=tally.redealt,
        markers=MarkerCount(
            context.tokenizer.markers.digest,
            as_tokens=tally.marked,
            as_text=tally.quoted.total(),
            example=max(tally.quoted, key=tally.quoted.__getitem__, default=""),
        ),
    )


def has_outdated_split(unit: Unit, result: TaskResult, curator: Curator) -> bool:
    """Earlier releases split by the cleaned text, and decontaminated validation documents too."""
    if result.knows_text_as_read or not unit.val_fraction:
        return False
    sparing = {step.name for step in curator.steps if step.training_only}
    has_dropped = any(reason.partition(".")[0] in sparing for reason in result.dropped)
    return has_dropped or (curator.rewrites and unit.val_fraction < 1)


class Threads:
    """Lets one task work on several batches at once."""

    def __init__(self) -> None:
        self._pools: list[ThreadPoolExecutor] = []

    def close(self) -> None:
        """Starts no more batches, and waits for those in hand."""
        for wait in (False, True):
            for pool in self._pools:
                pool.shutdown(wait, cancel_futures=True)

    def map(
        self, work: Callable[[Batch], Result], batches: Iterator[Batch], count: int
    ) -> Iterator[Result]:
        """The built-in `map`, with `count` threads that do the work and one that reads for them.

        Results and errors come in the order of the batches. Neither a batch nor a result is None.
        """
        reading, working = ThreadPoolExecutor(1), ThreadPoolExecutor(count)
        self._pools += reading, working

        def work_on(coming: Future[Batch | None]) -> Result | None:
            return None if (batch := coming.result()) is None else work(batch)

        def start() -> Future[Result | None]:
            return working.submit(work_on, reading.submit(lambda: next(batches, None)))

        def results() -> Iterator[Result]:
            pending = deque(start() for _ in range(count + 1))
            while (result := pending.popleft().result()) is not None:
                pending.append(start())
                yield result

        return results()
