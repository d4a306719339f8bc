"""The scores that earlier work has found, and how a shard gets its column from them.

The cache holds runs of scores: a `.docs` file and a column, for a whole shard or for what a task
had finished at some moment. A shard that has such a run needs nothing more. The others find their
documents by hash, with the shuffle that finds exact duplicates, so no process holds all the hashes.
Neither depends on ids or on a document's place, and so a score outlives any change but its text's.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.core.columns import Column, ColumnEncoder, Numbers, Strings, decode
from prep.core.ragged import Mask, Texts
from prep.dataset.columns import type_of
from prep.dataset.files import Kind, read_checked
from prep.dataset.index import DOCS
from prep.dataset.manifest import Shard
from prep.select.duplicates import link_same_texts, read_links
from prep.select.selector import Corpus, Partition, ShardFile
from prep.select.shuffle import Part
from prep.store import Checksum, Store, read_by_content
from prep.tasks.executor import Executor
from prep.tasks.results import Scores, SourceShards

_REMEMBERED = 2**62  # The documents of the runs are outside the corpus, and numbered from here.


class Run(NamedTuple):
    store: Store  # In a mix, it may be that of an earlier source.
    scores: Scores


@dataclass(frozen=True)
class Unscored:
    """Some of a shard's documents, which are one task's work."""

    shard: Shard
    rows: range
    bits: bytes  # One for each of `rows`, set if it needs a score.
    documents: int
    text_bytes: int

    def mask(self) -> Mask:
        """Over all the shard's rows."""
        mask = np.zeros(self.shard.documents, bool)
        bits = np.unpackbits(np.frombuffer(self.bits, np.uint8), count=len(self.rows))
        mask[self.rows.start : self.rows.stop] = bits
        return mask


class MixedKinds(Exception):
    """Some of a shard's scores are numbers, and some text."""


def look_up(
    scorer: str,
    shards: list[Shard],
    runs: Sequence[Run],
    store: Store,
    executor: Executor,
    task_bytes: int,
) -> tuple[list[Scores], list[Unscored]]:
    """The column of each shard whose texts are all in `runs`, and the texts that are not.

    Of several documents with one text, only the first is given.
    """
    corpus = Corpus(SourceShards(store, shards, val_shards=0, border=None))
    firsts = _REMEMBERED + np.cumsum([0, *(run.scores.documents for run in runs)])
    files = [
        ShardFile(run.store, Checksum.by_name(run.scores.docs), int(first), run.scores.documents)
        for run, first in zip(runs, firsts[:-1], strict=True)
    ]
    links = link_same_texts(corpus, files + corpus.files(lambda shard: shard.docs), executor)
    jobs = [(partition, links.get(number, [])) for number, partition in corpus.own_partitions()]
    try:
        found = executor.results(_fill, _Context(store, scorer, runs, firsts, task_bytes), jobs)
    finally:
        corpus.links.delete(links.values())
    return [s for scores, _ in found for s in scores], [u for _, work in found for u in work]


def save_scores(store: Store, scorer: str, docs_file: str, column: Column) -> Scores:
    encoder = ColumnEncoder()
    data = b"".join([encoder.add(column), encoder.finish()])
    store.put(name := Kind.COLUMN.named(hashlib.sha256(data).hexdigest(), type=column.type), data)
    return Scores(scorer, docs_file, name, len(column.values), nulls=encoder.bits_set)


class _Context(NamedTuple):
    store: Store
    scorer: str
    runs: Sequence[Run]
    firsts: NDArray[np.int64]  # The number of each run's first document.
    task_bytes: int


def _fill(
    context: _Context, job: tuple[Partition, list[Part]]
) -> tuple[list[Scores], list[Unscored]]:
    (partition, parts), start = job, job[0].documents.start
    own = np.arange(start, partition.documents.stop)
    sources = own.copy()  # For each document, the first one with its text.
    for copies, firsts in read_links(partition, parts):
        sources[copies[copies < _REMEMBERED] - start] = firsts[copies < _REMEMBERED]
    shards = partition.shards.values()
    spans = starmap(slice, pairwise(accumulate((shard.documents for shard in shards), initial=0)))
    whole, unscored = [], list[Unscored]()
    for shard, rows in zip(shards, spans, strict=True):
        if (sources[rows] >= _REMEMBERED).all():
            whole.append((shard, rows))
        else:
            unscored += _in_tasks(shard, sources[rows] == own[rows], context)
            sources[rows] = 0  # Its values are not needed yet.
    values = _Values(sources, context)
    return [
        save_scores(context.store, context.scorer, shard.docs, values.column(rows))
        for shard, rows in whole
    ], unscored


def _in_tasks(shard: Shard, is_new: Mask, context: _Context) -> Iterator[Unscored]:
    docs = np.frombuffer(read_checked(context.store, shard, shard.docs), DOCS)
    sizes, new = docs["text_bytes"].astype(np.int64) * is_new, np.flatnonzero(is_new)
    tasks = (np.cumsum(sizes) - sizes)[new] // context.task_bytes
    for start, stop in pairwise([*np.unique(tasks, return_index=True)[1], len(new)]):
        first, end = int(new[start]), int(new[stop - 1]) + 1
        bits, size = np.packbits(is_new[first:end]).tobytes(), int(sizes[first:end].sum())
        yield Unscored(shard, range(first, end), bits, int(stop - start), size)


class _Values:
    """The remembered scores of a partition's documents. Each run is read once."""

    def __init__(self, sources: NDArray[np.int64], context: _Context) -> None:
        self._numbers, self._dtype = np.full(len(sources), np.nan), "float64"
        self._texts: NDArray[Any] = np.full(len(sources), None, object)
        order = sources.argsort(kind="stable")
        borders = sources[order].searchsorted(context.firsts)
        for number in np.flatnonzero(np.diff(borders)).tolist():
            store, scores = context.runs[number]
            places = order[borders[number] : borders[number + 1]]
            data, rows = read_by_content(store, scores.column), np.empty(scores.documents, np.int64)
            column = decode(type_of(scores.column), data, rows)
            assert column.nulls is not None
            rows = sources[places] - context.firsts[number]
            places, rows = places[~column.nulls[rows]], rows[~column.nulls[rows]]
            if isinstance(column, Strings):
                self._texts[places] = np.array([column.values[row] for row in rows], object)
            else:
                self._numbers[places], self._dtype = column.values[rows], column.type

    def column(self, rows: slice) -> Column:
        """One that is all nulls holds numbers."""
        numbers, texts = self._numbers[rows], self._texts[rows]
        no_number, no_text = np.isnan(numbers), np.equal(texts, np.array(None))
        if no_text.all():
            return Numbers(numbers.astype(self._dtype), no_number)
        if not no_number.all():
            raise MixedKinds
        return Strings(Texts.of(text or b"" for text in texts), no_text)
