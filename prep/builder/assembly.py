"""Adds the finished units up into the manifest of a version, and its log of drops."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import groupby

from prep.builder.units import Unit, UnitFile
from prep.core.documents import Amount, FunnelRow
from prep.core.frozen import to_table
from prep.dataset.files import Kind
from prep.dataset.manifest import Manifest, RecordCounts, Shard, SplitInfo
from prep.recipe.loading import Recipe
from prep.select.drop_log import DropLog, LoggedRange, LoggedShard, LoggedSource, LoggedUnit
from prep.select.stages import StageDrops, added_up
from prep.steps import Curator
from prep.steps.replay import logged_steps
from prep.steps.step import Funnel
from prep.tasks.cache import Cache, Job
from prep.tasks.results import Selection, TaskResult, shards_by_split
from prep.tokenization import Tokenizer
from prep.versions.exclusions import REASON


def files_by_unit(units: Sequence[Job[Unit]]) -> Iterator[list[tuple[UnitFile, int]]]:
    """Each unit's files, and the true number of the line at which the unit enters each."""
    line = 1
    for job in units:
        unit, result, files = job.input, job.result(), []
        for file in unit.files(result.members):
            continues = unit.ranges[file.range].start and file.range not in result.members
            line = line if continues else file.first or 1
            files.append((file, line))
            line += result.lines[file.range]
        yield files


def make_manifest(
    recipe: Recipe,
    tokenizer: Tokenizer,
    units: Sequence[Job[Unit]],
    splits: dict[str, list[Shard]],
    selection: Selection | None,
    stages: Sequence[StageDrops],
    skipped_files: list[str],
    cache: Cache,
) -> Manifest:
    """Also writes the files that only the manifest names: the tokenizer's, and the origins."""
    for name, data in tokenizer.files.items():
        cache.ensure(f"{tokenizer.info.path}/{name}", data)
    origins = [[(f.path, line, f.position) for f, line in files] for files in files_by_unit(units)]
    data = json.dumps(origins, separators=(",", ":")).encode()
    return Manifest(
        format=2 if tokenizer.chat else 1,  # A reader of format 1 would ignore the loss masks.
        dtype=tokenizer.dtype,
        pairs=recipe.source.target_field is not None,
        tokenizer=tokenizer.info,
        pack=to_table(recipe.pack),
        records=_count_records(units, splits, selection, stages, bool(recipe.clean.dedup)),
        skipped_files=tuple(sorted(skipped_files)),
        origins=cache.ensure(Kind.ORIGINS.named(sha256(data).hexdigest()), data),
        splits={name: SplitInfo.of(shards) for name, shards in splits.items()},
    ).with_version()


def _count_records(
    units: Sequence[Job[Unit]],
    splits: dict[str, list[Shard]],
    selection: Selection | None,
    stages: Sequence[StageDrops],
    dedup: bool,
) -> RecordCounts:
    results = [job.result() for job in units]
    dropped = Counter({"empty": 0} | (selection.dropped if selection else {}))
    for result in results:
        dropped.update(result.dropped)
    for stage in stages:
        dropped.update({reason: amount["documents"] for reason, amount in stage.amounts.items()})
    read = sum(result.read for result in results)
    kept = sum(shard.documents for shards in splits.values() for shard in shards)
    if read != kept + dropped.total():
        raise AssertionError(f"read {read} records, but kept {kept} and dropped {dict(dropped)}")
    repaired = sum(result.repaired for result in results)
    funnel = _funnel(results, selection, stages, dedup)
    return RecordCounts(read, kept, dict(sorted(dropped.items())), repaired, funnel)


def _funnel(
    results: Sequence[TaskResult],
    selection: Selection | None,
    stages: Sequence[StageDrops],
    dedup: bool,
) -> tuple[FunnelRow, ...]:
    """Only for a recipe that lists steps, or has a stage after deduplication."""
    if not (results and (results[0].funnel or stages)):
        return ()
    funnel = _funnel_of_steps(results) if results[0].funnel else _funnel_of_reading(results)
    if selection and (dedup or selection.dropped):
        funnel.append("dedup" if dedup else "validation", selection.amounts())
    for step, neighbours in groupby(stages, lambda stage: stage.step):
        together = list(neighbours)
        funnel.append(step, added_up(stage.amounts for stage in together))
        funnel.stages[-1]["bytes"] -= sum(stage.cut_bytes for stage in together)
    return tuple(funnel.stages)


def _funnel_of_reading(results: Sequence[TaskResult]) -> Funnel:
    """One row for all that the units did. Without steps they do not weigh what they drop."""
    shards = [shard for result in results for shard in result.all_shards()]
    counts = (result.dropped.items() for result in results)
    dropped = added_up({r: Amount(documents=n, bytes=0) for r, n in each} for each in counts)
    left = SplitInfo.of(shards)
    return Funnel(
        [FunnelRow(step="read", documents=left.documents, bytes=left.text_bytes, dropped=dropped)]
    )


def _funnel_of_steps(results: Sequence[TaskResult]) -> Funnel:
    funnel = Funnel(results[0].funnel)
    for result in results[1:]:
        funnel.merge(result.funnel)
    shards = [shard for result in results for shard in result.all_shards()]
    last = funnel.stages[-1]
    excluded = Amount(
        documents=sum(result.dropped.get(REASON, 0) for result in results),
        bytes=sum(result.excluded_bytes for result in results),
    )
    if no_tokens := sum(result.dropped.get("no_tokens", 0) for result in results):
        size = last["bytes"] - sum(shard.text_bytes for shard in shards) - excluded["bytes"]
        funnel.append("tokenize", {"no_tokens": Amount(documents=no_tokens, bytes=size)})
    if excluded["documents"]:
        funnel.append("exclude", {REASON: excluded})
    return funnel


def make_drop_log(
    units: Sequence[Job[Unit]],
    selection: Selection | None,
    stages: Sequence[StageDrops],
    earlier: Sequence[LoggedSource],
    curator: Curator,
) -> DropLog:
    log, tables = DropLog(steps=logged_steps(curator)), selection.lists if selection else {}
    splits = shards_by_split([job.result() for job in units])
    for split in "val", "train":
        for shard in splits[split]:
            table = tables.get(len(log.shards), (None, 0))
            log.shards.append(LoggedShard.of(shard, split == "val", *table))
    log.stages += (stage.logged() for stage in stages)
    if tables:
        log.earlier += earlier
    elif not (stages or any(shard.read_hashes for shard in log.shards)):
        log.shards.clear()
    with_decisions = {shard.unit for shard in log.shards_of_all_stages() if shard.decisions}
    # The report page samples all the units for these steps, not just those that lost records.
    is_measured = any(step.replayable for step in curator.steps)
    for number, job in enumerate(units):
        # The report heeds the takedowns of a dataset that is the source, so one unit must name it.
        names_dataset = number == 0 and any(each.file.stored for each in job.input.ranges)
        if job.result().drops or number in with_decisions or is_measured or names_dataset:
            ranges = [LoggedRange.of(r.file, r.options, r.start, r.end) for r in job.input.ranges]
            records = 0 if job.input.tail else job.result().read
            log.units[number] = LoggedUnit(ranges, job.result().drops, records)
    return log
