"""A source of a mix as the later sources must see it, if it has a [select].

A later source drops its copy of any text that an earlier one has. If [select] then dropped the
earlier copy too, the text would be lost to both, and of two buckets of one pool the second would be
empty. So such a source displaces only with the documents that it publishes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from prep.core import keys
from prep.core.columns import MINHASH, SKETCH
from prep.dataset.files import Kind, read_checked
from prep.dataset.index import DOCS
from prep.dataset.manifest import Shard
from prep.select.decisions import read_shard_table
from prep.select.drop_log import DropLog
from prep.store import Store
from prep.tasks.cache import CachedTasks, Job
from prep.tasks.results import SourceShards, TaskResult


def survivors(own: SourceShards, log: DropLog, tasks: CachedTasks) -> SourceShards:
    """The hashes and signatures that its units stored, for just the documents that it publishes.

    Only those files of the shards are cut down. Their ids must not be read.
    """
    left = list(_with_tables(own.shards, log))
    jobs = [
        Job((shard, tables), keys.survivors(shard, tables), DOCS.itemsize * shard.documents)
        for _, shard, tables, _ in left
    ]
    shards = []
    for (_, shard, _, documents), result in zip(
        left, tasks.run(_cut_down, own.store, jobs), strict=True
    ):
        docs, *signatures = result.files.values()
        columns = dict(zip(_signatures(shard), signatures, strict=True))
        shards.append(replace(shard, docs=docs, documents=documents, columns=columns or None))
    val_shards = sum(position < own.val_shards for position, *_ in left)
    return replace(own, shards=shards, val_shards=val_shards)


def _with_tables(
    shards: Sequence[Shard], log: DropLog
) -> Iterator[tuple[int, Shard, list[str], int]]:
    """Each that keeps any documents: its position, the tables that it passes, and how many."""
    stages = [iter(log.shards), *(iter(stage.shards) for stage in log.stages)]
    for position, shard in enumerate(shards):
        tables, documents = list[str](), shard.documents
        for stage in stages:
            if documents:
                logged = next(stage)
                tables += filter(None, [logged.decisions])
                documents -= logged.dropped
        if documents:
            yield position, shard, tables, documents


def _signatures(shard: Shard) -> dict[str, str]:
    return {name: file for name, file in (shard.columns or {}).items() if name in (MINHASH, SKETCH)}


def _cut_down(store: Store, job: Job[tuple[Shard, list[str]]]) -> TaskResult:
    shard, tables = job.input
    rows = np.arange(shard.documents)
    for table in tables:
        rows = np.delete(rows, read_shard_table(store, table).rows["document"])

    def cut(kind: Kind, name: str) -> str:
        data = np.frombuffer(read_checked(store, shard, name), np.uint8)
        return kind.put(store, data.reshape(shard.documents, -1)[rows].tobytes())

    signatures = (cut(Kind.SIGNATURES, name) for name in _signatures(shard).values())
    return TaskResult({}, files=dict(enumerate([cut(Kind.DOCS, shard.docs), *signatures])))
