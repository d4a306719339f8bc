"""Runs `clean.dedup_paragraphs` in a build, and in a mix carries it from one source to the next.

The work itself is in select/paragraphs.py. This module gives it what only a build knows: the
tokenizer, the takedowns, and the other sources.
"""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Protocol

from prep.builder.unit_stage import UnitStage
from prep.core import keys
from prep.core.errors import MissingExtra, StartOver
from prep.dataset.manifest import Manifest, Shard
from prep.recipe.loading import Recipe
from prep.select.drop_log import LoggedSource
from prep.select.paragraphs import Splits, cut_repeats, drop_new_copies
from prep.select.repeated_lines import list_lines
from prep.select.selector import Corpus
from prep.select.stages import StageDrops
from prep.tasks.results import SourceShards, TaskResult
from prep.tokenization import EnginesDisagree, Tokenizer
from prep.versions.marks import MarkFiles, find_stored
from prep.versions.publishing import Publisher


class _Draft(Protocol):
    """What this needs of a build whose units are done."""

    @property
    def recipe(self) -> Recipe: ...
    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def stage(self) -> UnitStage: ...
    @property
    def folder(self) -> Publisher[Manifest]: ...


class Paragraphs:
    """For each source in turn, call `cut` and then `note_published`."""

    def __init__(self, cutting: Sequence[bool]) -> None:
        """`cutting` says for each source whether its recipe has the setting."""
        if not find_spec("numba"):
            raise MissingExtra("clean.dedup_paragraphs", "curate")
        self._cutting, self._was_cut = cutting, False
        # Of the sources so far.
        self._lines: list[SourceShards] = []
        self._published: list[SourceShards] = []

    def stored(self) -> list[SourceShards]:
        """What the next source reads of those before it."""
        return self._lines + self._published

    def cut(
        self,
        draft: _Draft,
        splits: Splits,
        earlier: Sequence[LoggedSource],
        later: Sequence[SourceShards],
    ) -> tuple[Splits, list[StageDrops]]:
        stages, tasks = [], draft.stage.tasks
        if draft.recipe.clean.dedup_paragraphs:
            own = list_lines(splits["val"] + splits["train"], draft.tokenizer.decoder, tasks)
            splits, drops = _cut(draft, splits, Corpus(own, [*self._lines]))
            stages.append(drops)
            self._was_cut |= bool(drops.cut_bytes)
            self._lines += [] if draft.recipe.select else [own]
        # Even a source that cuts nothing may have a copy of what an earlier one was left with.
        if self._was_cut and any(splits.values()):
            logged = [  # Their documents are numbered as their last stage left them.
                LoggedSource(each.name, each.version, _documents(its), -1)
                for each, its in zip(earlier, self._published, strict=True)
            ]
            dedup = bool(draft.recipe.clean.dedup)
            splits, drops = drop_new_copies(splits, dedup, self._published, later, tasks)
            stages += [replace(drops, earlier=logged)] if drops.tables else []
        return splits, stages

    def note_published(self, draft: _Draft, splits: Splits) -> None:
        """A later source loses no line to a document that [select] has left out."""
        recipe, tasks, shards = draft.recipe, draft.stage.tasks, splits["val"] + splits["train"]
        self._published.append(SourceShards(tasks.cache.store, shards, len(splits["val"]), None))
        is_listed = recipe.clean.dedup_paragraphs and not recipe.select
        is_plain = not (recipe.source.holds_chats or recipe.source.target_field)
        if any(self._cutting[len(self._published) :]) and is_plain and not is_listed:
            self._lines.append(list_lines(shards, draft.tokenizer.decoder, tasks))


def _documents(source: SourceShards) -> int:
    return sum(shard.documents for shard in source.shards)


def _cut(draft: _Draft, splits: Splits, lines: Corpus) -> tuple[Splits, StageDrops]:
    stage = draft.stage
    markers = draft.tokenizer.markers.digest
    key = keys.cutting_tokenizer(stage.keys.encoding, markers, stage.is_distrusted())
    try:
        left, drops = cut_repeats(splits, lines, key, stage.tokenizer_for, stage.tasks)
    except EnginesDisagree as disagreement:
        stage.distrust_fast_engine(disagreement)
        raise StartOver from None
    whole = {shard.docs for shard in drops.shards}
    _check_takedowns(draft, [s for shards in left.values() for s in shards if s.docs not in whole])
    return left, drops


def _check_takedowns(draft: _Draft, copies: list[Shard]) -> None:
    """A listed hash may be that of a text as it is cut, which no unit can know.

    Then the whole document goes, and its lines must displace no others, so the build starts over.
    """
    takedowns, tasks = draft.folder.takedowns, draft.stage.tasks
    key = keys.free_of_takedowns(copies, takedowns.marks.digest)
    if not takedowns.marks or tasks.cache.find(key, tasks.shard_format):
        return
    holding = find_stored(takedowns.marks, tasks.cache.store, [*map(MarkFiles.of, copies)])
    if takedowns.learn_marks({marks for held in holding.values() for marks in held}):
        raise StartOver
    if not holding:
        tasks.cache.commit(key, TaskResult({}), {})
