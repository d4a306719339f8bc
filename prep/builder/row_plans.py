"""Writes each shard's row plan, for the layouts that have one."""

from dataclasses import replace

from prep.core import keys
from prep.dataset import packing
from prep.dataset.index import decode_index
from prep.dataset.manifest import Shard
from prep.dataset.packing.settings import PackSettings
from prep.store import Store, put_by_content
from prep.store.checked import read_checked
from prep.tasks.cache import CachedTasks, Job
from prep.tasks.results import TaskResult

_INDEX_BYTES = 20  # For each document.


def add_row_plans(
    splits: dict[str, list[Shard]], pack: PackSettings, tasks: CachedTasks
) -> dict[str, list[Shard]]:
    if not packing.needs_plan(pack):
        return splits
    shards = list({shard.idx: shard for each in splits.values() for shard in each}.values())
    jobs = [
        Job(shard, key, work=_INDEX_BYTES * shard.documents)
        for shard, key in zip(shards, keys.row_plans(shards, pack), strict=True)
    ]
    context = tasks.cache.store, pack, tasks.shard_format.per_document
    results = tasks.run(_plan, context, jobs, slow=True)
    by_index = {shard.idx: result for shard, result in zip(shards, results, strict=True)}

    def with_plan(shard: Shard) -> Shard:
        (planned,) = by_index[shard.idx].shards["planned"]
        return replace(shard, plan=planned.plan, rows=planned.rows)

    return {name: list(map(with_plan, shards)) for name, shards in splits.items()}


def _plan(context: tuple[Store, PackSettings, int], job: Job[Shard]) -> TaskResult:
    (store, pack, per_document), shard = context, job.input
    lengths, _ = decode_index(read_checked(store, shard, shard.idx), shard.idx)
    plan, rows = packing.plan_shard(lengths, pack, per_document)
    name = put_by_content(store, "plans", ".plan", plan)
    return TaskResult({"planned": [replace(shard, plan=name, rows=rows)]})
