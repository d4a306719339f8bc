"""Stops a taken-down document from coming back because its record is now read differently.

Another `text_field`, or a release that extracts pages better, gives it hashes that no record knows.
But the cache still has the unit that left it out, and that says where in the same bytes it lies.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from prep.builder.units import Unit
from prep.core import keys
from prep.core.errors import DataError
from prep.dataset.files import read_checked
from prep.dataset.index import DOCS
from prep.select.decisions import read_unit_table
from prep.tasks.cache import Cache, Job
from prep.tasks.results import TaskResult
from prep.versions.exclusions import REASON
from prep.versions.marks import Hashes


def check_none_returns(jobs: Sequence[Job[Unit]], cache: Cache, marks: Hashes) -> None:
    earlier = defaultdict[tuple[int, ...], dict[str, TaskResult]](dict)  # By their ranges' lines.
    for key, result in cache.known.products.items():
        if result.excluded and key not in cache.needed.used:
            earlier[result.lines][key] = result
    lines = {
        line: None
        for job in jobs
        for key, old in earlier.get(job.result().lines, {}).items()
        if keys.unit(old.settings_key or "", job.input.content(cache.known.digests)) == key
        # If one of its documents was restored, nothing tells which place is that one's.
        if marks.matching([*map(bytes.fromhex, old.excluded)]).all()
        for line in _kept_in_place_of(old, job, cache)
    }
    if lines:
        raise DataError(
            "Records that were taken down are now read differently, and would come back with new "
            "hashes. Add these lines to your list of takedowns, and build again:\n"
            + "\n".join(lines)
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
