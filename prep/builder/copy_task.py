"""The task for a shard of another dataset, when no step reads it and its tokenizer stays.

Nothing is decoded or encoded. If all of the shard goes to one split, its files are taken as they
are, and on one disk they are linked. So any number of buckets of a pool store its ids only once.
"""

import os
from collections import deque
from contextlib import ExitStack, suppress

import numpy as np

from prep.builder.kept_text import without_kept_text
from prep.builder.source_ids import has_same_ids
from prep.builder.unit_task import Built, UnitContext
from prep.builder.units import Unit
from prep.core.documents import Drops, held_out
from prep.core.ragged import Mask
from prep.dataset.files import checksum_of, read_checked
from prep.dataset.index import DOCS
from prep.dataset.manifest import SPLITS, Shard
from prep.dataset.text import read_text
from prep.select.decisions import DropWriter
from prep.select.rewrite import read_rows
from prep.sources import built
from prep.store import Disk, Store, checked_blocks
from prep.tasks.cache import Job
from prep.tasks.results import MarkerCount, TaskResult
from prep.tasks.shard_writer import Rows, ShardWriter
from prep.versions.exclusions import REASON
from prep.versions.marks import find_by_hash


def can_copy(unit: Unit, context: UnitContext) -> bool:
    curator = context.curator
    needs_text = curator.steps or curator.annotators or curator.fields or unit.tail
    return not needs_text and has_same_ids(unit.ranges[0].file, context.tokenizer)


def copy_unit(context: UnitContext, job: Job[Unit]) -> Built:
    unit, (whole,) = job.input, job.input.ranges
    assert whole.file.stored
    source, shard = built.store_of(whole.file), whole.file.stored.shard
    with built.explaining_failures(source, whole.file.stored.version):
        if context.keeps_text:  # This raises unless all of it can be had.
            deque(read_text(source, shard, context.tokenizer.decoder), maxlen=0)
        else:
            shard = without_kept_text(shard)
        docs = np.frombuffer(read_checked(source, shard, shard.docs), DOCS)[: unit.limit]
        listed, excluded = find_by_hash(context.excluded, docs["hash"])
        in_val = held_out(docs["hash"], unit.val_fraction)
        kept = {"train": ~in_val & ~listed, "val": in_val & ~listed}
        shards = {split: _copy(source, shard, kept[split], context) for split in SPLITS}

    drops, excluded_bytes = DropWriter(), int(docs["text_bytes"][listed].sum(dtype=np.int64))
    if excluded:
        drops.add(Drops(REASON, docs[["file", "line"]][listed], (), excluded_bytes))
    result = TaskResult(
        shards=shards,
        lines=(len(docs),),
        members_checked=True,
        read=len(docs),
        dropped=drops.counts,
        drops=drops.save(context.store),
        excluded=sorted({marks.hex() for marks in excluded}),
        excluded_bytes=excluded_bytes,
        exclusions_digest=context.excluded.digest,
        knows_text_as_read=True,
        has_text=context.keeps_text,
        # The source's build has settled what its markers are, and any document may hold one.
        markers=MarkerCount(context.tokenizer.markers.digest, len(docs), 0, ""),
    )
    return Built(result, {} if unit.limit else {whole.name: whole.digest()}, "copy")


def _copy(source: Store, shard: Shard, keep: Mask, context: UnitContext) -> list[Shard]:
    """`keep` may end before the shard does."""
    if not keep.any():
        return []
    keep = np.pad(keep, (0, shard.documents - len(keep)))
    if keep.all():
        for name in shard.paths():
            _take_file(source, shard, name, context.store)
        return [shard]
    with ShardWriter(context.store, context.shard_format) as writer:
        for block, rows in read_rows(source, shard, context.shard_format):
            kept = keep[block]
            columns = {name: column.select(kept) for name, column in rows.columns.items()}
            writer.add(Rows(rows.sequences.select(kept), rows.docs[kept], columns))
        return writer.finish()


def _take_file(source: Store, shard: Shard, name: str, output: Store) -> None:
    blocks = checked_blocks(source, checksum_of(shard, name))
    if isinstance(source, Disk) and isinstance(output, Disk):
        scratch = output.scratch()
        with ExitStack() as cleanup:
            # A rename does nothing if the output already has this very file.
            cleanup.callback(scratch.unlink, missing_ok=True)
            with suppress(OSError):  # Another file system, or another user's file.
                os.link(os.path.realpath(source.root / name), scratch)
            if scratch.exists():
                deque(blocks, maxlen=0)
                output.put_file(name, scratch)
                return
    with output.writing(name) as file:
        file.writelines(blocks)
