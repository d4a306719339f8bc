"""The [select] stage: keeps documents by their stored columns, and reads no text.

First the borders of `top` and `tokens` are found over the whole training split. Then a task for
each shard applies the rules, and copies the shard without what they drop. All of it is cached.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import accumulate

import numpy as np

from prep.core import keys
from prep.core.ragged import gather
from prep.dataset.index import DOCS, DTYPES, ShardFormat
from prep.dataset.manifest import Shard
from prep.select import threshold
from prep.select.decisions import Decisions, Table
from prep.select.drop_log import Cutoff
from prep.select.rewrite import copy_without
from prep.select.rules import REASONS, Placed, Rules, ShardColumns
from prep.select.stages import StageDrops, added_up
from prep.select.threshold import Rank, Ranked
from prep.store import Store
from prep.tasks.cache import CachedTasks, Job
from prep.tasks.results import Borders, TaskResult

# Ray starts by the bytes of a task's input, and this copies many times faster than text is encoded.
_COPY_SPEED = 8

Splits = dict[str, list[Shard]]


def select_by_columns(
    splits: Splits, rules: Rules, tasks: CachedTasks
) -> tuple[Splits, StageDrops]:
    firsts = accumulate((shard.documents for shard in splits["train"]), initial=0)
    train = list(map(Placed, splits["train"], firsts))
    placed = [*(Placed(shard, None) for shard in splits["val"]), *train]
    rules = _with_borders(rules, train, tasks)

    borders = [rules.top_borders, rules.tokens_border, rules.cutoffs]
    key = keys.select_rules(rules.groups, borders)
    is_ranked = bool(rules.settings.top or rules.tokens_border)
    token_bytes = DTYPES[tasks.shard_format.dtype].itemsize
    jobs = [
        Job(
            each,
            keys.selected_copy(each.shard, tasks.shard_format, key, is_ranked and each.first),
            work=each.shard.tokens * token_bytes // _COPY_SPEED,
        )
        for each in placed
    ]
    results = tasks.run(_select_in_shard, (tasks.cache.store, tasks.shard_format, rules), jobs)

    left, tables = Splits(train=[], val=[]), {}
    for position, ((shard, first), result) in enumerate(zip(placed, results, strict=True)):
        copies = result.shards["copy"] if result.drops else [shard]
        left["val" if first is None else "train"] += (replace(c, unit=shard.unit) for c in copies)
        if result.drops:
            tables[position] = result.drops, shard.documents - sum(c.documents for c in copies)
    cutoffs = [Cutoff("where", *condition) for condition in rules.conditions]
    cutoffs += (Cutoff("top", n, ">=", low) for n, low in rules.cutoffs.items() if low is not None)
    amounts = added_up(result.amounts for result in results)
    shards = [each.shard for each in placed]
    return left, StageDrops("select", shards, len(splits["val"]), tables, amounts, cutoffs=cutoffs)


def _with_borders(rules: Rules, train: Sequence[Placed], tasks: CachedTasks) -> Rules:
    settings = rules.settings
    if not (settings.top or settings.tokens):
        return rules
    asked = keys.select_rules(rules.groups, [settings.top, settings.tokens])
    key = keys.select_borders([each.shard for each in train], asked)
    if not (product := tasks.cache.find(key, tasks.shard_format)):
        product = TaskResult({}, borders=_find_borders(rules, train, tasks))
        tasks.cache.commit(key, product, {})
    assert product.borders
    found = product.borders
    cutoffs = {name: None if low is None else _number(low) for name, low in found.cutoffs.items()}
    return replace(rules, top_borders=found.top, tokens_border=found.tokens, cutoffs=cutoffs)


def _number(spelled: str) -> float:
    return int(spelled) if spelled.lstrip("-").isdecimal() else float(spelled)


def _find_borders(rules: Rules, train: Sequence[Placed], tasks: CachedTasks) -> Borders:
    """Each column of `top` ranks the same documents: those that meet `where`."""
    store, executor, settings = tasks.cache.store, tasks.executor, rules.settings
    jobs = list(gather(train, threshold.MOST_SORTED, lambda each: each.shard.documents))
    sizes = [sum(each.shard.documents for each in job) for job in jobs]
    executor.expect([DOCS.itemsize * size for size in sizes], store)

    def border(rules: Rules, name: str | None, limit: Callable[[int], int]) -> Rank | None:
        rank = partial(_ranked, store, rules, name)
        return threshold.first_left_out(rank, jobs, sum(sizes), limit, executor)

    top, cutoffs = {}, dict[str, str | None]()
    for name, share in sorted(settings.top.items()):
        top[name] = border(rules, name, partial(_share_of, share))
        rules = replace(rules, top_borders=top)
        lows = [low for its in executor.results(_lowest, (store, rules, name), jobs) for low in its]
        cutoffs[name] = repr(min(lows)) if lows else None
    budget = int(settings.tokens or 0)
    return Borders(top, cutoffs, border(rules, None, lambda _: budget) if budget else None)


def _share_of(share: float, documents: int) -> int:
    return math.ceil(Fraction(str(share)) * documents)


def _ranked(store: Store, rules: Rules, name: str | None, placed: Placed) -> Ranked:
    columns = ShardColumns(store, rules, placed)
    return columns.ranked_by(name) if name else columns.ranked_at_random()


def _lowest(context: tuple[Store, Rules, str], job: Sequence[Placed]) -> list[float]:
    store, rules, name = context
    lows = (ShardColumns(store, rules, each).lowest_in_top(name) for each in job)
    return [low for low in lows if low is not None]


def _select_in_shard(context: tuple[Store, ShardFormat, Rules], job: Job[Placed]) -> TaskResult:
    """Its table and its copy, unless it loses nothing."""
    (store, shard_format, rules), shard = context, job.input.shard
    columns = ShardColumns(store, rules, job.input)
    verdicts = columns.verdicts()
    decisions = (Decisions(why, np.flatnonzero(verdicts == n)) for n, why in enumerate(REASONS))
    table = Table.merged(decisions, range(shard.documents), 0).of_shard(0, shard.documents)
    if not len(table.rows):
        return TaskResult({})
    name, amounts = table.save(store), table.amounts(columns.docs["text_bytes"])
    copied = {"copy": list[Shard]()}
    if len(table.rows) < shard.documents:
        copied = copy_without((store, shard_format), Job((shard, name), None, 0)).shards
    return TaskResult(copied, drops=name, amounts=amounts)
