"""Finds the long lines that occurred earlier in the corpus.

A cached task for each shard lists its long lines, with their hashes. The lines are then numbered
through the corpus, and linked to the first with their hash exactly as documents are. So the work is
shared out by lines, and no task holds more than a chunk of them, however long the documents.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.core import keys
from prep.dataset.files import Kind
from prep.dataset.index import LINE
from prep.dataset.manifest import Shard
from prep.dataset.text import Decoder, read_text
from prep.select.duplicates import StoredHashes, link_same_hashes, read_links
from prep.select.selector import Corpus, Partition
from prep.select.shuffle import Entries, Part, Shuffle
from prep.store import Store, read_by_content
from prep.tasks.cache import CachedTasks, Job
from prep.tasks.executor import Executor
from prep.tasks.results import RepeatedLine, SourceShards, TaskResult

MOST_REPEATED = 10  # The lines that a version remembers.
_LINES = "lines"


def list_lines(shards: Sequence[Shard], decoder: Decoder, tasks: CachedTasks) -> SourceShards:
    """The shards as the search for lines sees them: each of their `documents` is a long line."""
    jobs = [Job(shard, keys.long_lines(shard), shard.text_bytes) for shard in shards]
    store = tasks.cache.store
    if not all(map(tasks.find, jobs)):
        from prep.steps.kernels import decoding, lines  # Late, since numba is slow to load.

        lines.compile_kernel()
        decoder = decoding.compiled_decoder(decoder)
    results = tasks.run(_list_lines, (store, decoder), jobs)
    listed = [
        replace(shard, documents=result.read, columns={_LINES: result.files[0]})
        for shard, result in zip(shards, results, strict=True)
    ]
    return SourceShards(store, listed, val_shards=0, border=None)


def _list_lines(context: tuple[Store, Decoder], job: Job[Shard]) -> TaskResult:
    from prep.steps.kernels.lines import long_lines

    (store, decoder), listed = context, bytearray()
    for rows, documents in read_text(store, job.input, decoder):
        lines = long_lines(documents.texts)
        lines["document"] += rows.start
        listed += lines.tobytes()
    name = Kind.LINES.put(store, bytes(listed))
    return TaskResult({}, read=len(listed) // LINE.itemsize, files={0: name})


def lines_file(listed: Shard) -> str:
    return (listed.columns or {})[_LINES]


def read_lines(store: Store, name: str) -> NDArray[Any]:
    return np.frombuffer(read_by_content(store, name), LINE)


def find_repeats(lines: Corpus, executor: Executor) -> TaskResult:
    """A file of the lines to cut for each shard that has any, and the most repeated of them."""
    if not any(shard.documents for shard in lines.own.shards):
        return TaskResult({})
    stored = StoredHashes(lines.files(lines_file), 1, 2, _hashes)
    links = link_same_hashes(lines, stored, executor)
    # An entry of `counts` is a line's first place, how often it is cut, and the first such place.
    counts = replace(lines.links, words=3)
    jobs = [(partition, links[n]) for n, partition in lines.own_partitions() if n in links]
    try:
        found = executor.results(_write_cuts, counts, jobs)
    finally:
        lines.links.delete(links.values())
    sent = list(counts.by_partition([p for _, parts in found for p in parts], executor).values())
    try:
        leaders = [entry for each in executor.results(_most_cut, counts, sent) for entry in each]
    finally:
        counts.delete(sent)
    most = heapq.nsmallest(MOST_REPEATED, leaders, lambda entry: (-entry[1], entry[0]))
    return TaskResult(
        {},
        files={position: name for files, _ in found for position, name in files.items()},
        repeated=[_located(lines, number, times) for _, times, number in most],
    )


def _hashes(blocks: Iterator[bytes]) -> Iterator[Entries]:
    return (np.frombuffer(block, LINE, len(block) // LINE.itemsize)["hash"] for block in blocks)


def _write_cuts(
    counts: Shuffle, job: tuple[Partition, list[Part]]
) -> tuple[dict[int, str], list[Part]]:
    (partition, found), store = job, counts.store
    is_repeat, sent = np.zeros(len(partition.documents), bool), []
    for repeats, firsts in read_links(partition, found):
        own = repeats >= partition.documents.start  # The earlier sources of a mix lose nothing.
        is_repeat[repeats[own] - partition.documents.start] = True
        entries = np.column_stack([firsts, np.ones_like(firsts), repeats])[own]
        sent += counts.write(_added_up(entries.astype(np.uint64)))
    files, start = {}, 0
    for position, shard in partition.shards.items():
        cut, start = is_repeat[start : start + shard.documents], start + shard.documents
        if cut.any():
            cuts = read_lines(store, lines_file(shard)).compress(cut)
            files[position] = Kind.LINES.put(store, cuts.tobytes())
    return files, sent


def _most_cut(counts: Shuffle, parts: list[Part]) -> list[list[int]]:
    totals = np.empty((0, counts.words), np.uint64)
    for chunk in counts.read(parts, counts.chunk_entries):
        totals = _added_up(np.concatenate([totals, chunk]))
    order = (-totals[:, 1].astype(np.int64)).argsort(kind="stable")
    return list(totals[order[:MOST_REPEATED]].tolist())


def _added_up(entries: Entries) -> Entries:
    """One entry of `counts` for each line, in order."""
    entries = entries[entries[:, 0].argsort()]
    firsts, starts = np.unique(entries[:, 0], return_index=True)
    times, places = entries[:, 1], entries[:, 2]
    return np.column_stack(
        [firsts, np.add.reduceat(times, starts), np.minimum.reduceat(places, starts)]
    )


def _located(lines: Corpus, number: int, times: int) -> RepeatedLine:
    position = int(lines.first_documents.searchsorted(number, "right")) - 1
    with lines.store.open(lines_file(lines.shards[position])) as file:
        file.seek((number - int(lines.first_documents[position])) * LINE.itemsize)
        (line,) = np.frombuffer(file.read(LINE.itemsize), LINE)
    position -= len(lines.shards) - len(lines.own.shards)
    return RepeatedLine(times, position, *line[["document", "start", "end"]].item())
