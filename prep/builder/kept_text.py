"""Makes cached units fit a recipe that needs their text, or one that no longer does.

That need is in no unit's key, so adding a score reads no source where the ids decode. A unit that
was built without its text is decoded once to find that out, and is built again only if they do not.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import TypeVar

import msgspec

from prep.core.columns import TEXT
from prep.dataset.manifest import Shard
from prep.dataset.text import Decoder, TextNotKept, read_text
from prep.store import Mismatch, Store
from prep.tasks.cache import CachedTasks, Entries, Job
from prep.tasks.results import TaskResult

Input = TypeVar("Input")


def only_with_text(
    jobs: Sequence[Job[Input]], tasks: CachedTasks, decoder: Decoder
) -> list[Job[Input]]:
    """The jobs, less each cached result from which the exact text cannot be had."""
    jobs = list(jobs)
    doubted = [n for n, job in enumerate(jobs) if job.product and not job.product.has_text]
    if not doubted:
        return jobs
    checks = [Job(jobs[n].result().all_shards(), None, jobs[n].work) for n in doubted]
    with closing(tasks.execute(_decodes, (tasks.cache.store, decoder), checks)) as answers:
        for position, decodes in answers:
            job = jobs[doubted[position]]
            product = msgspec.structs.replace(job.result(), has_text=True)
            jobs[doubted[position]] = replace(job, product=product if decodes else None)
            if decodes and job.key:
                tasks.cache.add(Entries(products={job.key: product}))
    return jobs


def _decodes(context: tuple[Store, Decoder], job: Job[list[Shard]]) -> bool:
    store, decoder = context
    try:
        for shard in job.input:
            for _ in read_text(store, shard, decoder):
                pass
    except (TextNotKept, Mismatch):
        return False
    return True


def without_text(result: TaskResult) -> TaskResult:
    """As a recipe that needs no text would have built it."""
    if not result.has_text:
        return result
    shards = {split: [*map(without_kept_text, each)] for split, each in result.shards.items()}
    return msgspec.structs.replace(result, shards=shards, has_text=False)


def without_kept_text(shard: Shard) -> Shard:
    columns = {name: file for name, file in (shard.columns or {}).items() if name != TEXT}
    return replace(shard, columns=columns or None)
