"""Builds each source of a mix into its own dataset, and then publishes `mix.json`."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import partial
from itertools import pairwise
from typing import Any

from prep.builder.checks import as_earlier_source
from prep.builder.inputs import MixInputs
from prep.builder.pipeline import (
    Draft,
    Options,
    OtherSources,
    PrecedingSource,
    build_dataset,
    build_units,
    finish_build,
    paragraphs_for,
)
from prep.builder.result import BuildResult
from prep.builder.tokenizer_training import model_path, train_on_mix
from prep.core.alerts import recording
from prep.core.errors import DataError, TryLater
from prep.dataset.manifest import SPLITS, Member, MixManifest
from prep.recipe.mix import MixRecipe, naming_source
from prep.select.sharing import Following, SharedSearches
from prep.store import Mismatch, Store, open_output
from prep.tasks.cache import report_damage, reported_damage
from prep.tasks.executor import Executor
from prep.tasks.results import SourceShards
from prep.versions.folder import check_writable, source_folders
from prep.versions.pins import pin_for_mix
from prep.versions.publishing import Publisher, logging_failure, publishing
from prep.versions.takedowns import Takedowns
from prep.versions.version import load_dataset

log = logging.getLogger(__name__)


def build_mix(recipe: MixRecipe, options: Options) -> BuildResult:
    with MixInputs(recipe) as inputs:
        return _lock_and_build(inputs, options)


def _lock_and_build(inputs: MixInputs, options: Options) -> BuildResult:
    recipe = inputs.recipe
    store = open_output(recipe.out)
    check_writable(store, recipe.sources)
    executor = Executor(options.executor, options.workers, options.address, mix=store)
    exclude, sources = recipe.first.clean.exclude, recipe.sources
    if options.dry_run:
        results, takedowns = {}, Takedowns.for_build(store, exclude)
        for name, source in recipe.sources.items():
            with naming_source(name):
                results[name] = build_dataset(source, options, executor, takedowns)
        return _added_up(results, store)
    with (
        logging_failure(store),
        publishing(store, MixManifest, exclude=exclude, keep=options.keep, sources=sources) as out,
    ):
        if inputs.pass_on_takedowns(out.takedowns):
            out.takedowns.save()
        return _build(recipe, options, out, executor)


def _build(
    recipe: MixRecipe, options: Options, out: Publisher[MixManifest], executor: Executor
) -> BuildResult:
    started, store = time.monotonic(), out.store
    if (model := model_path(recipe.first)) and not model.exists():
        train_on_mix(recipe, model)

    drafts, paragraphs = dict[str, Draft](), paragraphs_for([*recipe.sources.values()])
    results, earlier = dict[str, BuildResult](), list[PrecedingSource]()
    members, manifests, marks = [], {}, set[str]()
    warnings = {name: list[str]() for name in recipe.sources}
    with executor, contextlib.ExitStack() as unfinished:
        for name, source in recipe.sources.items():
            log.info("Source %s", name)
            folder = store.child(name)
            with naming_source(name), recording(warnings[name]), logging_failure(folder):
                before = [as_earlier_source(each, recipe.sources[each]) for each in drafts]
                beside = partial(_folders_beside, store, name)
                draft = build_units(
                    source, options, folder, executor, before, out.takedowns, beside
                )
                drafts[name] = unfinished.enter_context(contextlib.closing(draft))
            marks.add(out.takedowns.marks.digest)
        if len(marks) > 1:
            # A later source had an excluded document, and an earlier one may have kept a copy.
            unfinished.close()
            return _build(recipe, options, out, executor)
        stored = {name: draft.shards for name, draft in drafts.items()}
        unfinished.callback((searches := SharedSearches()).release)
        for number, name in enumerate(drafts, 1):
            folder, after = store.child(name), list(drafts)[number:]
            later = [stored[each] for each in after if not recipe.sources[each].clean.dedup]
            # It must not train on the validation documents that an earlier [select] dropped either.
            later += (stored[each] for each in results if recipe.sources[each].select)
            others = OtherSources(earlier, later, _following(drafts, name), searches, paragraphs)
            read = [*stored.values(), *(paragraphs.stored() if paragraphs else ())]
            read += (each.stored for each in earlier)
            with naming_source(name), _reporting_damage(read):
                with recording(warnings[name]), logging_failure(folder):
                    results[name] = finish_build(drafts[name], others, executor)
                version = _published_version(results[name])
                pin_for_mix(folder, version)
            earlier.append(drafts[name].as_preceding(name, version))
            members.append(Member(name, version, recipe.weights[name]))
            manifests[name] = load_dataset(folder, version)[0]
    if len({(m.tokenizer.identity, m.tokenizer.path) for m in manifests.values()}) > 1:
        raise TryLater("The tokenizer changed between one source and the next. Run this again.")

    mix = MixManifest(sources=tuple(members)).with_version()
    limited = any(source.source.limit is not None for source in recipe.sources.values())
    status = out.publish(mix, limited=limited)
    result = replace(
        _added_up(results, store),
        status=status,
        version=mix.version,
        executor=executor.name,
        seconds=round(time.monotonic() - started, 2),
    )
    facts = asdict(result) | {"sources": {member.name: member.version for member in members}}
    out.finish({name: fact for name, fact in facts.items() if fact})
    return result


def _folders_beside(mix: Store, name: str) -> list[Store]:
    """With those that have left the recipe, as when a source is renamed."""
    return [folder for other, folder in source_folders(mix).items() if other != name]


def _following(drafts: Mapping[str, Draft], name: str) -> Following:
    """Up to one with [select]: what that leaves decides the duplicates of the sources after it."""
    following = []
    for before, draft in pairwise(list(drafts.values())[list(drafts).index(name) :]):
        if before.recipe.select:
            break
        following.append((draft.shards, draft.recipe.clean))
    return following


def _published_version(result: BuildResult) -> str:
    if result.status == "held":
        raise DataError(
            f"A rollback holds {result.path}, and a mix is rolled back only as a whole. "
            f"Run `prep rollback {result.path} --release`, and build again."
        )
    assert result.version
    return result.version


@contextlib.contextmanager
def _reporting_damage(sources: Iterable[SourceShards]) -> Iterator[None]:
    """Selection reads the other sources' files, and only their own builds can mend them."""
    try:
        yield
    except Mismatch as mismatch:
        for stored in sources:
            if any(mismatch.name in shard.paths() for shard in stored.shards):
                report_damage(stored.store, reported_damage(stored.store) | {mismatch.name})
        raise


def _added_up(results: Mapping[str, BuildResult], store: Store) -> BuildResult:
    """As a dry run's result. A real build fills in the rest."""
    each = results.values()
    records: dict[str, Any] = {}
    splits = {}
    if all(result.records for result in each):
        records = {key: sum(r.records[key] for r in each) for key in ("read", "kept", "repaired")}
        records["dropped"] = _sums([result.records["dropped"] for result in each])
        splits = {split: _sums([result.splits[split] for result in each]) for split in SPLITS}
        for counts in splits.values():
            counts.pop("learned_tokens", None)  # Only sources of conversations count them.
    return BuildResult(
        status="dry_run",
        path=store.url,
        units=_sums([result.units for result in each]),
        records=records,
        splits=splits,
        skipped_files=tuple(file for result in each for file in result.skipped_files),
        source_bytes=sum(result.source_bytes for result in each),
        pending=[u | {"source": name} for name, r in results.items() for u in r.pending],
        sources=dict(results),
    )


def _sums(counts: list[dict[str, int]]) -> dict[str, int]:
    total = Counter[str]()
    for each in counts:
        total.update(each)
    return dict(total)
