"""Writes each shard's row plan, for the layouts that have one."""

from dataclasses import replace

from prep import packing
from prep.builder.executor import Executor
from prep.cache import Cache, Product, key_of
from prep.dataset.index import ShardFormat, decode_index
from prep.dataset.manifest import Shard
from prep.maintenance.checksums import read_checked
from prep.packing.settings import PackSettings
from prep.storage import Storage, put_by_content


def add_row_plans(
    splits: dict[str, list[Shard]],
    pack: PackSettings,
    form: ShardFormat,
    cache: Cache,
    executor: Executor,
) -> dict[str, list[Shard]]:
    if not packing.needs_plan(pack):
        return splits
    keyed = {key_of(shard.idx, pack): shard for shards in splits.values() for shard in shards}
    missing = [key for key in keyed if not cache.find(key, form)]
    jobs = [keyed[key] for key in missing]
    executor.expect([100 * shard.documents for shard in jobs], cache.storage)
    for job, product in executor.map(_plan, (cache.storage, pack, form), jobs):
        cache.commit(missing[job], product)

    def with_plan(shard: Shard) -> Shard:
        (planned,) = cache.known.products[key_of(shard.idx, pack)].shards["planned"]
        return replace(shard, plan=planned.plan, rows=planned.rows)

    return {name: list(map(with_plan, shards)) for name, shards in splits.items()}


def _plan(context: tuple[Storage, PackSettings, ShardFormat], shard: Shard) -> Product:
    storage, pack, form = context
    lengths, _ = decode_index(read_checked(storage, shard, shard.idx), shard.idx)
    plan, rows = packing.plan_shard(lengths, pack, form.per_document)
    name = put_by_content(storage, "plans", ".plan", plan)
    return Product({"planned": [replace(shard, plan=name, rows=rows)]})
