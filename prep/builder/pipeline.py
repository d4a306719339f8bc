"""One build, from a recipe to a published version. `_build` reads as the whole flow."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from prep import tokenization
from prep.builder import checks, takedowns
from prep.builder.assembly import make_drop_log, make_manifest, shards_by_split
from prep.builder.bad_records import check_bad_records
from prep.builder.result import BuildResult, summarize
from prep.builder.row_plans import add_row_plans
from prep.builder.tokenizer_training import model_path, saved_tokenizer, train_tokenizer
from prep.builder.unit_stage import Units, UnitStage
from prep.builder.unit_task import UnitContext
from prep.builder.units import Unit
from prep.core.errors import Locked, ShardmillError, UsageError
from prep.dataset.manifest import MANIFEST, Manifest, Shard
from prep.recipe.loading import Recipe
from prep.recipe.settings import TokenizerSettings
from prep.select.drop_log import LoggedSource
from prep.sources import Listing, list_sources
from prep.steps import Curator
from prep.store import Store, open_store, translate_os_errors
from prep.tasks.cache import CachedTasks, Job, Selection
from prep.tasks.executor import Executor, ExecutorKind
from prep.versions import runlog
from prep.versions.exclusions import read_list
from prep.versions.publishing import (
    check_writable,
    is_dataset,
    parse_or_none,
    publish,
    reporting_failure,
    write_lock,
)

if TYPE_CHECKING:
    from prep.select import SourceShards

log = logging.getLogger(__name__)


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
    stored: "SourceShards"


def build_dataset(
    recipe: Recipe, options: Options, executor: Executor, earlier: Sequence[PrecedingSource] = ()
) -> tuple[BuildResult, Sequence[Job[Unit]]]:
    """The result, and the units that went into it."""
    store = open_store(recipe.out)
    check_writable(store)
    if options.dry_run:
        with translate_os_errors(store.url):
            return _dry_run(recipe, store, executor), ()
    with logging_failure(store):
        return _build(recipe, options, store, executor, earlier)


@contextlib.contextmanager
def logging_failure(store: Store) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(OSError, ShardmillError):  # The log may be what cannot be written.
            if not isinstance(error, Locked) and is_dataset(store):
                message = str(error) or repr(error)
                runlog.record(store, command="build", status="failed", error=message)
        raise


def _dry_run(recipe: Recipe, store: Store, executor: Executor) -> BuildResult:
    listing = list_sources(recipe.source, exclude=recipe.top_folder)
    settings = saved_tokenizer(recipe)
    recipe = recipe.with_source(listing.card_settings)
    if (model := model_path(recipe)) and not model.exists():
        # A tokenizer that is yet to be trained has no cached units, and nor has this stand-in.
        settings = TokenizerSettings("bytes", bos="<untrained>")
    context = UnitContext.of(
        recipe,
        store,
        tokenization.resolve(settings, chats=bool(recipe.source.messages_field)),
        Curator.of(recipe.clean),
        read_list(recipe.clean.exclude),
    )
    pending, reused = UnitStage(recipe, context, executor).pending(listing)
    units = {"built": len(pending), "reused": reused}
    return BuildResult(status="dry_run", path=store.url, units=units, pending=pending)


def _build(
    recipe: Recipe,
    options: Options,
    store: Store,
    executor: Executor,
    earlier: Sequence[PrecedingSource],
) -> tuple[BuildResult, Sequence[Job[Unit]]]:
    started = time.monotonic()
    curator, excluded = Curator.of(recipe.clean), read_list(recipe.clean.exclude)
    listing = list_sources(recipe.source, exclude=recipe.top_folder)
    recipe = recipe.with_source(listing.card_settings)
    with write_lock(store):
        replacing = store.read(MANIFEST)
        current = parse_or_none(replacing, store)
        exclusions = takedowns.record_exclusions(store, excluded, recipe.clean.exclude)
        guarded = None if options.allow_shrink else current  # The version not to fall short of.
        if guarded:
            checks.check_passed_over(listing, guarded, store)
        tokenizer = _load_tokenizer(recipe, listing)
        context = UnitContext.of(recipe, store, tokenizer, curator, excluded)
        stage = UnitStage(recipe, context, executor)
        tasks, cache = stage.tasks, stage.tasks.cache
        earlier_sources = [each.source for each in earlier]
        selection_key = stage.keys.selecting(
            recipe.clean.dedup, recipe.source.limit, [each.name for each in earlier_sources]
        )
        same_selection = checks.is_same_selection(selection_key, recipe, stage.keys, current, cache)

        with executor.for_one_dataset():
            made = stage.build(listing, options.show_progress)
            units = made.jobs
            with cache.ending_attempt():
                check_bad_records(units, recipe.source.max_bad, store)
                splits, selection = _deduplicate(recipe, units, tasks, earlier)
                splits = add_row_plans(splits, recipe.pack, tasks)
                skipped = made.skipped
                new = make_manifest(recipe, tokenizer, units, splits, selection, skipped, cache)

        checks.check_documents(new)
        if guarded and not checks.took_crawls_for_text(guarded, units, store):
            checks.check_shrinkage(new, guarded, same_selection)
        make_drop_log(units, selection, earlier_sources).save(store, new.version)
        if exclusions:
            takedowns.report(store, exclusions, units, new, current, recipe.in_mix)
        data = new.to_bytes()
        # This reads the indexes, and nothing that can fail a build may come after publishing.
        summary = summarize(new, recipe.pack, data != replacing, store)
        status = publish(store, new.version, data, replacing)

        if status != "unchanged":
            checks.warn_of_surprises(new, current, recipe, units)
            checks.warn_of_cut_conversations(summary, recipe.pack)
        result = replace(
            summary,
            status=status,
            executor=executor.name,
            units=made.counts(),
            source_bytes=sum(job.input.size for job in made.built),
            seconds=round(time.monotonic() - started, 2),
        )
        with reporting_failure("write the run log"):
            facts = _facts(result, recipe, current, made, executor) | {
                "cleaning": stage.keys.cleaning
            }
            runlog.record(store, **facts, selection=selection_key)
        # A mix clears out old versions once it no longer names them.
        if not recipe.in_mix and (options.keep or status == "built"):
            from prep.versions.gc import collect, warn_of_old_versions

            with reporting_failure("clear out old versions"):
                if options.keep:
                    collect(store, options.keep)
                else:
                    warn_of_old_versions(store, new, store.url)
        return result, units


def _deduplicate(
    recipe: Recipe,
    units: Sequence[Job[Unit]],
    tasks: CachedTasks,
    earlier: Sequence[PrecedingSource],
) -> tuple[dict[str, list[Shard]], Selection | None]:
    if not recipe.clean.dedup:
        return shards_by_split(units), None
    from prep.select.rewrite import apply_selectors  # Late, so that no other build waits.

    return apply_selectors(recipe, units, tasks, [each.stored for each in earlier])


def _load_tokenizer(recipe: Recipe, listing: Listing) -> tokenization.Tokenizer:
    if (model := model_path(recipe)) and not model.exists():
        train_tokenizer(recipe, listing, model)
    tokenizer = tokenization.resolve(
        saved_tokenizer(recipe), chats=bool(recipe.source.messages_field)
    )
    for warning in tokenizer.warnings:
        log.warning("%s", warning)
    return tokenizer


def _facts(
    result: BuildResult,
    recipe: Recipe,
    previous: Manifest | None,
    made: Units,
    executor: Executor,
) -> dict[str, object]:
    """A build's line in the run log."""
    listing = made.listing
    facts = {"command": "build", **asdict(result)}
    facts |= {"previous": previous and previous.version, "commit": listing.commit}
    facts["passed_over"] = len(listing.passed_over)
    if made.built:
        facts |= {"workers": executor.workers, "engines": made.engines}
        facts["libraries"] = runlog.library_versions()
    return {name: fact for name, fact in facts.items() if fact} | {"max_bad": recipe.source.max_bad}
