"""The rows of a dataset of conversations: their length, their plans, and what does not fit."""

import logging
from dataclasses import asdict, replace
from hashlib import sha256
from typing import Any

import numpy as np

from prep.dataset import packing
from prep.dataset.files import Kind, read_checked
from prep.dataset.index import decode_index
from prep.dataset.manifest import Manifest, Shard, SplitInfo
from prep.dataset.packing import PackSettings, whole_answers
from prep.dataset.packing.layout import Array
from prep.dataset.packing.whole_answers import TOO_LONG, Cuts
from prep.recipe.loading import Recipe
from prep.tasks.cache import Cache

log = logging.getLogger(__name__)

_ROW_STEP = 256
_UNKNOWN_CONTEXT = 32_768  # One stray conversation must not make rows that no model can take.


def with_rows(manifest: Manifest, recipe: Recipe, context: int | None, cache: Cache) -> Manifest:
    """`context` is the model's, if it is known. Raises UsageError if too much does not fit."""
    lengths = {
        name: [decode_index(read_checked(cache.store, s, s.idx), s.idx)[0] for s in split.shards]
        for name, split in manifest.splits.items()
    }
    pack = recipe.pack
    if recipe.sizes_rows:
        longest = max((int(each.max()) for split in lengths.values() for each in split), default=0)
        most = context or _UNKNOWN_CONTEXT
        if longest > min(pack.seq_len, most):
            pack = replace(pack, seq_len=min(-(-longest // _ROW_STEP) * _ROW_STEP, most))
    splits, too_long = {}, dict[str, Any]()
    for name, split in manifest.splits.items():
        splits[name], cuts = _planned(split, lengths[name], pack, cache)
        if cuts:
            too_long[name] = asdict(cuts)
        if cuts and name == "train":
            _report(cuts, split, pack, context)
    table = {**manifest.pack, "seq_len": pack.seq_len} | ({TOO_LONG: too_long} if too_long else {})
    return replace(manifest, pack=table, splits=splits).with_version()


def _planned(
    split: SplitInfo, lengths: list[Array], pack: PackSettings, cache: Cache
) -> tuple[SplitInfo, Cuts]:
    def mask_of(number: int) -> Array:
        shard = split.shards[number]
        return np.frombuffer(read_checked(cache.store, shard, shard.mask or ""), np.uint8)

    def with_plan(shard: Shard, its_lengths: Array, its_kept: Array) -> Shard:
        plan = packing.make_plan(its_lengths, pack, 1, its_kept)
        name = Kind.PLAN.named(sha256(data := plan.to_bytes()).hexdigest())
        return replace(shard, plan=cache.ensure(name, data), rows=len(plan))

    kept, cuts = whole_answers.fit(lengths, mask_of, pack.seq_len)
    if packing.needs_plan(pack):
        split = replace(split, shards=tuple(map(with_plan, split.shards, lengths, kept)))
    return split, cuts


def _report(cuts: Cuts, split: SplitInfo, pack: PackSettings, context: int | None) -> None:
    learned = sum(shard.learned_tokens or 0 for shard in split.shards)
    advice = f"--set pack.seq_len={cuts.longest} keeps them all whole, and tokenizes nothing again."
    if context and context < cuts.longest:
        advice += f" But the tokenizer's own model reads at most {context:,} tokens."
    cuts.check(pack, split.documents, learned, advice)
    log.warning("%s %s", cuts.describe(pack.seq_len, split.documents, learned), advice)
