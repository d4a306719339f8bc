"""Stops a taken-down document from coming back because its record is now read differently.

Another `text_field`, or a release that extracts pages better, gives it hashes that no record knows.
But the cache may still have the unit that left it out, and that says where in the same bytes it
lies. Failing that, the current version says in which file and line it was.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.builder.assembly import files_by_unit
from prep.builder.units import Unit
from prep.core import keys
from prep.core.documents import Origin
from prep.core.errors import DataError
from prep.dataset.files import read_checked
from prep.dataset.index import DOCS
from prep.dataset.manifest import Manifest
from prep.select.decisions import read_unit_table
from prep.select.drop_log import VersionDrops, read_hashes
from prep.store import Mismatch, Store
from prep.tasks.cache import Cache, Job
from prep.tasks.results import TaskResult
from prep.versions.exclusions import REASON
from prep.versions.marks import HASH_BYTES, Hashes
from prep.versions.takedowns import Takedowns


def check_none_returns(jobs: Sequence[Job[Unit]], cache: Cache, marks: Hashes) -> None:
    earlier = defaultdict[tuple[int, ...], dict[str, TaskResult]](dict)  # By their ranges' lines.
    for key, result in cache.known.products.items():
        if result.excluded and key not in cache.needed.used:
            earlier[result.lines][key] = result
    found = [
        (line, job)
        for job in jobs
        for key, old in earlier.get(job.result().lines, {}).items()
        if keys.unit(old.settings_key or "", job.input.content(cache.known.digests)) == key
        # If one of its documents was restored, nothing tells which place is that one's.
        if marks.matching([*map(bytes.fromhex, old.excluded)]).all()
        for line in _kept_in_place_of(old, job, cache)
    ]
    _refuse(found, cache)


def check_places(
    jobs: Sequence[Job[Unit]], current: Manifest, cache: Cache, takedowns: Takedowns
) -> None:
    """For the first build after an upgrade or an edit to the recipe.

    It stops if a hash has ceased to match, and a new text stands where a taken-down one stood.
    """
    if not takedowns.unmatched() - takedowns.record.unmatched:
        return
    store = cache.store
    with contextlib.suppress(Mismatch):  # A damaged version must not block the build that mends it.
        old = VersionDrops(store, current)
        found = list(_kept_at(_places(old, store, takedowns.marks), jobs, store))
        # If the record was deleted from its file, a known one has moved up into its place.
        hashes = np.frombuffer(b"".join(its for its, _, _ in found), "<u8").reshape(-1, 4)
        is_new = np.ones(len(found), bool)
        for _, _, theirs in _documents(old, store) if found else ():
            is_new &= ~_among(Hashes.of([theirs.tobytes().hex()]), hashes)
        new = compress(found, is_new)
        _refuse([(f"{its[:HASH_BYTES].hex()}  # {place}", job) for its, place, job in new], cache)


def _refuse(found: Sequence[tuple[str, Job[Unit]]], cache: Cache) -> None:
    """Takes the lines for the list, each with the unit that keeps that document."""
    if found:
        # A purge does not know these hashes yet, but it removes any unit that no build claims.
        saved, shapes = Cache(cache.store), {job.result().lines for _, job in found}
        saved.known.used -= {
            key for key in cache.needed.used if cache.known.products[key].lines in shapes
        }
        saved.rewrite(saved.known)
        raise DataError(
            "Records that were taken down are now read differently, and would come back with new "
            "hashes. Add these lines to your list of takedowns, and build again:\n"
            + "\n".join(dict(found))
        )


def _kept_in_place_of(old: TaskResult, job: Job[Unit], cache: Cache) -> Iterator[str]:
    """The documents that a unit now keeps where it used to exclude one, as lines of a list."""
    if not (old.drops and cache.is_whole(old.drops, None)):
        return
    table, files = read_unit_table(cache.store, old.drops), job.input.files(job.result().members)
    places = set(table.rows[["file", "line"]][table.has_reason([REASON])].tolist())
    for shard in job.result().all_shards():
        docs = np.frombuffer(read_checked(cache.store, shard, shard.docs), DOCS)
        for entry in docs[np.isin(docs["line"], [line for _, line in places])]:
            if (entry["file"], entry["line"]) in places:
                yield f"{entry['hash'].tobytes().hex()}  # {files[entry['file']].shown}"


def _among(marks: Hashes, hashes: NDArray[Any]) -> NDArray[np.bool_]:
    return marks.among(hashes.view(f"S{HASH_BYTES}"))


def _documents(old: VersionDrops, store: Store) -> Iterator[tuple[int, Any, NDArray[Any]]]:
    """Each shard's unit, its `.docs` entries, and their hashes as cleaned and as read."""
    for position, shard in enumerate(old.shards):
        docs = old.docs(position)
        yield shard.unit, docs, np.hstack([docs["hash"], read_hashes(store, shard, docs)])


def _places(old: VersionDrops, store: Store, marks: Hashes) -> dict[str, list[Origin]]:
    """By path, where a version left a document out, or holds one that was taken down since."""
    rows = [(unit, row) for unit in old.log.units for row in old.of_unit(unit, [REASON])]
    for unit, docs, hashes in _documents(old, store):
        rows += [(unit, row) for row in docs[_among(marks, hashes)]]
    places = defaultdict(list)
    for origin in (old.origin(*each) for each in rows):
        places[origin.path].append(origin)
    return places


def _kept_at(
    places: dict[str, list[Origin]], jobs: Sequence[Job[Unit]], store: Store
) -> Iterator[tuple[bytes, Origin, Job[Unit]]]:
    """The two hashes of each document that is now kept at one of these places."""
    for job, files in zip(jobs, files_by_unit(jobs), strict=True):
        wanted = [
            (number, place.number - first_line, place)
            for number, (file, first_line) in enumerate(files)
            for place in places.get(file.path, ())
        ]
        shards = list(job.result().all_shards()) if wanted else []
        if not shards:
            continue
        parts = [np.frombuffer(read_checked(store, shard, shard.docs), DOCS) for shard in shards]
        as_read = [read_hashes(store, *each) for each in zip(shards, parts, strict=True)]
        docs = np.concatenate(parts)
        hashes = np.hstack([docs["hash"], np.concatenate(as_read)])
        drops = read_unit_table(store, job.result().drops).rows
        for number, line, place in wanted:
            index = files[number][0].range
            span = job.input.ranges[index]
            if span.end < span.file.size and line >= job.result().lines[index]:
                continue
            if ".txt" in place.path.lower():  # The line may now be part of a longer document.
                starts = (each["line"][each["file"] == number].tolist() for each in (docs, drops))
                line = max((start for start in chain(*starts) if start <= line), default=line)
            here = (docs["file"] == number) & (docs["line"] == line)
            yield from ((each.tobytes(), place, job) for each in hashes[here])
