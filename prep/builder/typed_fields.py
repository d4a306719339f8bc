"""Gives each kept field one type in all shards, once every unit has said what it holds.

steps/kept_fields.py has the rules. A field that is text stays as its units stored it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from prep import readers
from prep.builder.units import Unit
from prep.core import keys
from prep.core.columns import encode
from prep.core.documents import WHOLE_RECORD
from prep.core.errors import DataError
from prep.dataset.columns import read_column
from prep.dataset.files import Kind
from prep.dataset.manifest import Shard
from prep.readers import field_names
from prep.steps.kept_fields import KeptFields, common_type, parse
from prep.store import Mismatch, Store
from prep.tasks.cache import CachedTasks, Job
from prep.tasks.results import TaskResult

_WORK_BYTES = 100  # Parsing one value takes about as long as tokenizing this much text.


def with_typed_fields(
    units: Sequence[Job[Unit]], kept: KeptFields, tasks: CachedTasks
) -> list[Job[Unit]]:
    """The same units, whose shards have their final columns."""
    shards = [shard for unit in units for shard in unit.result().all_shards()]
    types = _types(units, kept) if shards else {}
    if not (types := {name: type for name, type in types.items() if type != "text"}):
        return list(units)
    jobs = [
        Job(shard, keys.typed_fields(shard, types), _WORK_BYTES * shard.documents * len(types))
        for shard in shards
    ]
    try:
        typed = iter(tasks.run(_convert, (tasks.cache.store, types), jobs))
    except Mismatch as mismatch:
        tasks.cache.mark_damaged(mismatch.name)
        raise

    def with_typed(result: TaskResult) -> TaskResult:
        splits = result.shards.items()
        shards = {split: [next(typed).shards["typed"][0] for _ in old] for split, old in splits}
        return msgspec.structs.replace(result, shards=shards)

    return [replace(unit, product=with_typed(unit.result())) for unit in units]


def _types(units: Sequence[Job[Unit]], kept: KeptFields) -> dict[str, str]:
    met = {each for unit in units for each in unit.result().field_kinds}
    types = {}
    for name, field in kept.fields.items():
        if not (kinds := [kind for column, kind in met if column == name]):
            unit = next(unit for unit in units if unit.result().all_shards())
            advice = ' For the language, add the step "language".' * (field == "language")
            raise DataError(
                f'source.keep_fields names "{field}", which no kept record has '
                f"({_first_fields(unit.input)}). Correct the name, or remove it.{advice}"
            )
        types[name] = common_type(kinds)
    return types


def _first_fields(unit: Unit) -> str:
    for each in unit.ranges:
        with readers.open_range(each.file, each.options, each.start, each.end) as reader:
            for batch in filter(len, readers.read(reader, [WHOLE_RECORD])):
                found = field_names.listed(field_names.flatten(batch.fields[WHOLE_RECORD][0]))
                return f"found in {each.file.shown}: {found}"
    return "found: none"


def _convert(context: tuple[Store, Mapping[str, str]], job: Job[Shard]) -> TaskResult:
    (store, types), shard = context, job.input
    columns = dict(shard.columns or {})
    for name, type in types.items():
        column = parse(read_column(store, shard, name), type)
        columns[name] = Kind.COLUMN.put(store, encode(column), type=type)
    return TaskResult({"typed": [replace(shard, columns=columns)]})
