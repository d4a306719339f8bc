"""`clean.dedup_paragraphs`: cuts each long line that occurred earlier in the corpus.

    list each shard's lines -> find the repeats -> cut, and tokenize again -> drop the new copies
    repeated_lines.py                              cutting.py

The last pass is there because a cut can leave two documents equal, or a training document equal to
one for validation. Each part is cached, under a key that holds only what decides it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from prep.core import keys
from prep.core.columns import COPIES
from prep.dataset.manifest import Shard
from prep.select.cutting import CutContext, cut_shard
from prep.select.decisions import Decisions
from prep.select.duplicates import IN_VALIDATION, ExactDuplicates, read_links
from prep.select.repeated_lines import find_repeats, lines_file
from prep.select.rewrite import select_again
from prep.select.selector import Corpus, Partition, Selector
from prep.select.shuffle import Part
from prep.select.stages import StageDrops, added_up
from prep.select.validation_copies import ValidationCopies
from prep.tasks.cache import CachedTasks, Job
from prep.tasks.results import SourceShards, TaskResult
from prep.tokenization import Tokenizer

STEP = "paragraphs"

Splits = dict[str, list[Shard]]


def cut_repeats(
    splits: Splits,
    lines: Corpus,
    tokenizer_key: object,
    tokenizer_for: Callable[[int], Tokenizer],
    tasks: CachedTasks,
) -> tuple[Splits, StageDrops]:
    """`lines` has `list_lines` of these shards, after that of any earlier sources.

    `tokenizer_for` takes a number of bytes. It is slow, and called only if a shard is to be cut.
    """
    shards, cache = splits["val"] + splits["train"], tasks.cache
    key = keys.repeats(map(lines_file, lines.shards), len(shards))
    if not (repeats := cache.find(key, tasks.shard_format)):
        cache.commit(key, repeats := find_repeats(lines, tasks.executor), {})
    jobs = {
        n: Job((shards[n], cuts), keys.cut(shards[n], cuts, tokenizer_key), shards[n].text_bytes)
        for n, cuts in repeats.files.items()
    }
    missing = sum(job.work for job in jobs.values() if not tasks.find(job))
    context = CutContext.of(tasks, tokenizer_for(missing)) if missing else None
    copies = dict(zip(jobs, tasks.run(cut_shard, context, [*jobs.values()]), strict=True))

    left, amounts = _replaced(splits, copies), added_up(each.amounts for each in copies.values())
    tables = {
        position: (copy.drops, sum(amount["documents"] for amount in copy.amounts.values()))
        for position, copy in copies.items()
        if copy.drops
    }
    cut_bytes = _text_bytes(splits) - _text_bytes(left) - sum(a["bytes"] for a in amounts.values())
    drops = StageDrops(STEP, shards, len(splits["val"]), tables, amounts, cut_bytes)
    return left, replace(drops, repeated=repeats.repeated)


def drop_new_copies(
    splits: Splits,
    dedup: bool,
    earlier: Sequence[SourceShards],
    later: Sequence[SourceShards],
    tasks: CachedTasks,
) -> tuple[Splits, StageDrops]:
    """`earlier` has what the sources before it publish, and `later` is as for `select`."""
    shards, val_shards = splits["val"] + splits["train"], len(splits["val"])
    selectors: list[Selector] = [ExactDuplicates() if dedup else _CopiesAcrossSplits()]
    selectors += [ValidationCopies(later, after_dedup=True)] if later else []
    own = SourceShards(tasks.cache.store, shards, val_shards, border=None)
    counts = dedup and own.has_column(COPIES)  # A source of a mix that cuts nothing may lack it.
    left, selection = select_again(Corpus(own, earlier), selectors, tasks, counts_copies=counts)
    step = "dedup" if dedup else "validation"
    drops = StageDrops(step, shards, val_shards, selection.lists, selection.amounts())
    return left, drops


class _CopiesAcrossSplits(ExactDuplicates):
    """Without deduplication, a copy goes only if the first is in the other split."""

    def key(self) -> tuple[object, ...]:
        return (keys.ACROSS_SPLITS,)

    def decide(self, partition: Partition, found: list[Part]) -> Iterator[Decisions]:
        for copies, firsts in read_links(partition, found):
            in_val, first_in_val = map(partition.in_validation, (copies, firsts))
            leaked = ~in_val & first_in_val
            yield Decisions(IN_VALIDATION, copies[leaked], firsts[leaked])
            # An earlier source is published by now, so the validation document has to give way.
            trained_on = in_val & ~first_in_val
            yield Decisions("duplicate", copies[trained_on], firsts[trained_on])


def _replaced(splits: Splits, copies: Mapping[int, TaskResult]) -> Splits:
    """With these copies in place of the shards at their positions, validation first."""
    left: Splits = {"train": [], "val": []}
    for position, shard in enumerate(splits["val"] + splits["train"]):
        its = copies[position].shards["copy"] if position in copies else [shard]
        split = "val" if position < len(splits["val"]) else "train"
        left[split] += (replace(each, unit=shard.unit) for each in its)
    return left


def _text_bytes(splits: Splits) -> int:
    return sum(shard.text_bytes for shards in splits.values() for shard in shards)
