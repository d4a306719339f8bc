"""One dataset's build, from its recipe to a published version.

    units -> [ read -> steps -> encode -> write ] -> dedup -> score -> select -> pack -> publish
               one task a unit                       cached tasks over the stored shards

`build_units` is the part up to the closing bracket, and `finish_build` the rest. Each part looks in
the cache first, so a change redoes only its own part and what follows.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from prep.builder import checks, default_folder
from prep.builder.assembly import make_drop_log, make_manifest
from prep.builder.bad_records import check_bad_records
from prep.builder.chat_rows import with_rows
from prep.builder.emptied import check_documents
from prep.builder.inputs import Input
from prep.builder.language_check import check_language
from prep.builder.reread import check_places
from prep.builder.result import BuildResult, run_facts, summarize
from prep.builder.token_checks import check_tokens
from prep.builder.tokenizer_pin import pin_key
from prep.builder.tokenizer_training import load_tokenizer, tokenizer_for_dry_run
from prep.builder.unit_stage import Units, UnitStage
from prep.builder.unit_task import UnitContext
from prep.core import keys
from prep.core.errors import UsageError
from prep.dataset import packing
from prep.dataset.files import Kind, read_checked
from prep.dataset.index import decode_index
from prep.dataset.manifest import Manifest, Shard
from prep.dataset.packing.settings import PackSettings
from prep.recipe.loading import Recipe
from prep.recipe.public import public_text
from prep.select.drop_log import DropLog, LoggedSource
from prep.select.sharing import Following, SharedSearches
from prep.select.stages import StageDrops
from prep.steps import Curator
from prep.store import Store, open_output, translate_os_errors
from prep.tasks.cache import CachedTasks, Job
from prep.tasks.executor import Executor, ExecutorKind
from prep.tasks.results import Selection, SourceShards, TaskResult, published_shards
from prep.tokenization import Tokenizer
from prep.versions.folder import check_writable
from prep.versions.publishing import Publisher, logging_failure, publishing
from prep.versions.takedowns import Takedowns

if TYPE_CHECKING:
    from prep.builder.paragraphs import Paragraphs
    from prep.builder.scoring import Scoring

_INDEX_BYTES = 20  # For each document.

Splits = dict[str, list[Shard]]


@dataclass(frozen=True)
class Options:
    """How to run. None of this affects a byte of the result."""

    executor: ExecutorKind = "auto"
    workers: int | None = None
    address: str | None = None
    dry_run: bool = False
    keep: int | None = None
    allow_shrink: bool = False
    show_progress: bool = False

    def __post_init__(self) -> None:
        if self.keep is not None and self.keep < 1:
            raise UsageError("The number of versions to keep must be 1 or more.")


class PrecedingSource(NamedTuple):
    """A source that comes before this one in a mix, and so keeps any text that both have."""

    source: LoggedSource
    stored: SourceShards


class OtherSources(NamedTuple):
    """The rest of a mix, as one source's selection sees it."""

    earlier: Sequence[PrecedingSource] = ()
    # Only those without `dedup`. One with it gives up the validation documents that we have too.
    later: Sequence[SourceShards] = ()
    following: Following = ()  # The next sources, which its search for duplicates may take in.
    searches: SharedSearches | None = None
    paragraphs: "Paragraphs | None" = None  # If it or any other source cuts repeated lines.


@dataclass(frozen=True)
class Draft:
    """A build whose units are done. Its folder stays locked until `finish_build`, or `close`.

    A mix makes a draft of every source first, since none may train on another's validation split.
    """

    recipe: Recipe
    folder: Publisher[Manifest]
    tokenizer: Tokenizer
    curator: Curator
    stage: UnitStage
    scoring: "Scoring | None"  # If the recipe has a [score] or a [select].
    units: Units
    shards: SourceShards
    guard: checks.ShrinkGuard
    selection_key: str
    is_same_selection: bool  # As the current version's.
    seconds: float
    running: ExitStack  # Scratch input, the executor and the cache's attempt end before publishing.
    locked: ExitStack

    def as_preceding(self, name: str, version: str) -> PrecedingSource:
        """Once it is finished."""
        stored, stages = (self.scoring and self.scoring.survivors) or (self.shards, 0)
        documents = sum(shard.documents for shard in stored.shards)
        return PrecedingSource(LoggedSource(name, version, documents, stages), stored)

    def close(self) -> None:
        self.locked.close()


def build_dataset(
    recipe: Recipe, options: Options, executor: Executor, of_mix: Takedowns | None = None
) -> BuildResult:
    store = open_output(recipe.out)
    check_writable(store)
    default_folder.check_input(recipe, store)
    if options.dry_run:
        with translate_os_errors(store.url):
            return _dry_run(recipe, store, executor, of_mix)
    with logging_failure(store):
        others = OtherSources(paragraphs=paragraphs_for([recipe]))
        return finish_build(build_units(recipe, options, store, executor), others, executor)


def paragraphs_for(sources: Sequence[Recipe]) -> "Paragraphs | None":
    if not any(cutting := [recipe.clean.dedup_paragraphs for recipe in sources]):
        return None
    from prep.builder.paragraphs import Paragraphs  # Late, so that no other build waits.

    return Paragraphs(cutting)


def build_units(
    recipe: Recipe,
    options: Options,
    store: Store,
    executor: Executor,
    earlier_names: Sequence[str] = (),
    of_mix: Takedowns | None = None,
    other_folders: Callable[[], list[Store]] = list,
) -> Draft:
    started, curator = time.monotonic(), Curator.of(recipe.clean)
    exclude = recipe.clean.exclude
    with ExitStack() as locked:
        source = locked.enter_context(Input(recipe))
        recipe = source.recipe
        scoring = _scoring(source, options.show_progress)
        folder = locked.enter_context(
            publishing(store, Manifest, exclude=exclude, keep=options.keep, of_mix=of_mix)
        )
        if source.pass_on_takedowns(folder.takedowns):
            folder.takedowns.save()
        running = locked.enter_context(ExitStack())
        listing = running.enter_context(source.listing(curator, store))
        guard = checks.ShrinkGuard(None if options.allow_shrink else folder.current, store)
        guard.check_listing(listing)
        tokenizer = load_tokenizer(recipe, listing)
        context = UnitContext.of(recipe, store, tokenizer, curator, folder.takedowns.marks)
        stage = UnitStage(recipe, context, executor)
        key, is_same = checks.selection_key(recipe, stage, earlier_names, folder.selection)
        if scoring:
            scoring.start(stage.tasks, other_folders)

        running.enter_context(executor.for_one_dataset())
        units = stage.build(listing, options.show_progress, folder.takedowns)
        running.enter_context(stage.cache.ending_attempt())
        check_bad_records(units.jobs, recipe.source.max_bad, store)
        check_language(curator, units.jobs)
        if scoring:
            scoring.check_columns([shard for unit in units.results for shard in unit.all_shards()])

        fractions = {job.input.val_fraction for job in units.jobs}
        return Draft(
            recipe=recipe,
            folder=folder,
            tokenizer=tokenizer,
            curator=curator,
            stage=stage,
            scoring=scoring,
            units=units,
            shards=SourceShards.of(store, units.results, fractions),
            guard=guard,
            selection_key=key,
            is_same_selection=is_same,
            seconds=time.monotonic() - started,
            running=running,
            locked=locked.pop_all(),
        )


def finish_build(draft: Draft, others: OtherSources, executor: Executor) -> BuildResult:
    started, earlier = time.monotonic() - draft.seconds, [each.source for each in others.earlier]
    with draft.locked:
        with draft.running:
            splits, selection = _select(draft, others)
            stages: list[StageDrops] = []
            if others.paragraphs:
                splits, stages = others.paragraphs.cut(draft, splits, earlier, others.later)
            if scoring := draft.scoring:
                splits = scoring.score(splits, draft.units, draft.tokenizer.decoder)
                splits, stages = scoring.select(splits, stages)
            if others.paragraphs:
                others.paragraphs.note_published(draft, splits)
            new = _pack(draft, splits, selection, stages)
            drops = make_drop_log(draft.units.jobs, selection, stages, earlier, draft.curator)
            if scoring:
                scoring.finish(draft.shards, drops)
        _check(draft, new, drops)
        return _publish(draft, new, drops, executor, started)


def _scoring(source: Input, show_progress: bool = False) -> "Scoring | None":
    if not (source.recipe.score or source.recipe.select):
        return None
    from prep.builder.scoring import Scoring  # Late, so that no other build waits.

    return Scoring(source, show_progress)


def _dry_run(
    recipe: Recipe, store: Store, executor: Executor, of_mix: Takedowns | None
) -> BuildResult:
    with Input(recipe) as source:
        recipe = source.recipe
        _scoring(source)  # For its checks.
        tokenizer, curator = tokenizer_for_dry_run(recipe), Curator.of(recipe.clean)
        takedowns = of_mix or Takedowns.for_build(store, recipe.clean.exclude)
        source.pass_on_takedowns(takedowns)
        context = UnitContext.of(recipe, store, tokenizer, curator, takedowns.marks)
        with source.listing(curator, None) as listing:
            pending, reused = UnitStage(recipe, context, executor).pending(listing)
    units = {"built": len(pending), "reused": reused}
    return BuildResult(status="dry_run", path=store.url, units=units, pending=pending)


def _select(draft: Draft, others: OtherSources) -> tuple[Splits, Selection | None]:
    """The shards that remain, and what was dropped from them."""
    clean, results, own = draft.recipe.clean, draft.units.results, draft.shards
    earlier = [each.stored for each in others.earlier]
    later = list(filter(own.may_train_on, others.later))
    if not (clean.dedup or later or any(map(own.may_train_on, [*earlier, own]))):
        return published_shards(results), None
    from prep.select.rewrite import select  # Late, so that no other build waits.

    return select(
        clean,
        results,
        draft.stage.tasks,
        own,
        earlier,
        later,
        counts_copies=draft.recipe.counts_copies,
        following=others.following,
        searches=others.searches or SharedSearches(),
    )


def _pack(
    draft: Draft, splits: Splits, selection: Selection | None, stages: Sequence[StageDrops]
) -> Manifest:
    """The new version. Rows of conversations are sized to the data, so they are planned last."""
    recipe, tokenizer, units, cache = draft.recipe, draft.tokenizer, draft.units, draft.stage.cache
    if not tokenizer.chat:
        splits = _with_row_plans(splits, recipe.pack, draft.stage.tasks)
    new = make_manifest(
        recipe, tokenizer, units.jobs, splits, selection, stages, units.skipped, cache
    )
    return with_rows(new, recipe, tokenizer.chat.context, cache) if tokenizer.chat else new


def _with_row_plans(splits: Splits, pack: PackSettings, tasks: CachedTasks) -> Splits:
    """The shards with their row plans, if the layout needs them."""
    if not packing.needs_plan(pack):
        return splits
    shards = list({shard.idx: shard for each in splits.values() for shard in each}.values())
    jobs = [
        Job(shard, key, work=_INDEX_BYTES * shard.documents)
        for shard, key in zip(shards, keys.row_plans(shards, pack), strict=True)
    ]
    context = tasks.cache.store, pack, tasks.shard_format.per_document
    results = tasks.run(_plan_rows, context, jobs, slow=True)
    by_index = {shard.idx: result for shard, result in zip(shards, results, strict=True)}

    def with_plan(shard: Shard) -> Shard:
        (planned,) = by_index[shard.idx].shards["planned"]
        return replace(shard, plan=planned.plan, rows=planned.rows)

    return {name: list(map(with_plan, each)) for name, each in splits.items()}


def _plan_rows(context: tuple[Store, PackSettings, int], job: Job[Shard]) -> TaskResult:
    (store, pack, per_document), shard = context, job.input
    lengths, _ = decode_index(read_checked(store, shard, shard.idx), shard.idx)
    plan, rows = packing.plan_shard(lengths, pack, per_document)
    return TaskResult({"planned": [replace(shard, plan=Kind.PLAN.put(store, plan), rows=rows)]})


def _check(draft: Draft, new: Manifest, drops: DropLog) -> None:
    """Raises if the new version must not be published."""
    folder, units = draft.folder, draft.units
    check_documents(new, drops, folder.store)
    # The key also differs if an earlier release made the current version.
    if folder.current and folder.selection != draft.selection_key:
        check_places(units.jobs, folder.current, draft.stage.cache, folder.takedowns)
    check_tokens(new, units.results, draft.recipe.tokenizer)
    draft.guard.check_version(new, units.jobs, draft.is_same_selection)


def _publish(
    draft: Draft, new: Manifest, drops: DropLog, executor: Executor, started: float
) -> BuildResult:
    recipe, folder, units, key = draft.recipe, draft.folder, draft.units, draft.selection_key
    default_folder.record_input(recipe, folder.store, folder.current, new)
    drops.save(folder.store, new.version)
    # This reads the indexes, and nothing that can fail a build may come after publishing.
    result = summarize(new, recipe.pack, folder.is_new(new), units, folder.store)
    if draft.scoring:
        cutoffs = {each.column: each.value for each in drops.cutoffs if each.key == "top"}
        result = replace(result, scored=draft.scoring.scored(), cutoffs=cutoffs)
    limited = recipe.source.limit is not None
    status = folder.publish(
        new, limited=limited, selection=key, tokenizer=pin_key(recipe), recipe=public_text(recipe)
    )
    seconds = round(time.monotonic() - started, 2)
    result = replace(result, status=status, executor=executor.name, seconds=seconds)
    if status != "unchanged":
        checks.warn_of_surprises(new, folder.current, recipe)
    # The key goes in the run log too, which is where an earlier release looks for it.
    folder.finish(run_facts(result, recipe, units, executor.workers) | {"selection": key})
    return result
