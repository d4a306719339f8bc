"""Gives every unit of a source its shards: plan, look up, run what is missing, commit.

Four things can turn up while units run: a damaged file, a file that has changed, wrong ids from
the fast engine, and new marks of an excluded document. Each is noted, and the stage starts over
from the plan. That is cheap, since the look-up then finds every unit that is done and still valid.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from prep import tokenization
from prep.builder.archives import has_misread_members, refuse_held_out_archives
from prep.builder.kept_text import only_with_text, without_text
from prep.builder.recheck import is_still_right
from prep.builder.reread import check_none_returns
from prep.builder.tails import units_with_tails
from prep.builder.token_checks import outdated_by_markers
from prep.builder.typed_fields import with_typed_fields
from prep.builder.unit_task import Built, Failed, UnitContext, build_unit, has_outdated_split
from prep.builder.units import Planner, SourceChanged, Unit, raise_unless_skipped
from prep.core.documents import WHOLE_RECORD
from prep.core.errors import UsageError
from prep.core.interrupts import thread_pool
from prep.core.keys import RecipeKeys
from prep.core.printable import one_line, some_of
from prep.core.tables import size
from prep.readers import misread_crawls
from prep.readers.text import NO_SEPARATOR
from prep.recipe.loading import Recipe
from prep.sources import Listing, is_unchanged, list_sources
from prep.tasks.cache import Cache, CachedTasks, Entries, Job
from prep.tasks.executor import Executor, OnProgress, Progress, Task
from prep.tasks.progress import showing_progress
from prep.tasks.results import TaskResult
from prep.versions.exclusions import REASON
from prep.versions.takedowns import Takedowns, outdated_units

log = logging.getLogger(__name__)

_TRIES = 3  # When the source changes under the build.

Jobs = list[Job[Unit]]


@dataclass(frozen=True)
class Units:
    """What the stage gives to the rest of the build."""

    jobs: Jobs  # Every unit with its result, in source order.
    built: Jobs  # Those that this run made.
    engines: list[str]  # The tokenizer engines that it used.
    listing: Listing  # Newer than the one given, if the source changed meanwhile.
    skipped: list[str]  # The paths of damaged files.

    @property
    def results(self) -> list[TaskResult]:
        return [job.result() for job in self.jobs]

    def counts(self) -> dict[str, int]:
        built = {job.key for job in self.built}
        return {"built": len(self.built), "reused": sum(job.key not in built for job in self.jobs)}


class UnitStage:
    def __init__(self, recipe: Recipe, context: UnitContext, executor: Executor) -> None:
        self._recipe, self._context, self.cache = recipe, context, Cache(context.store)
        self.tasks = CachedTasks(self.cache, executor, context.shard_format)
        self.keys = RecipeKeys.of(
            recipe.source,
            recipe.shard.unit_bytes,
            context.tokenizer.fingerprint,
            context.shard_format,
            context.curator.key(),
            WHOLE_RECORD in context.curator.fields or context.curator.fields,
        )
        self._built: Jobs = []  # Over all attempts.
        self._engines: set[str] = set()

    def build(self, listing: Listing, show_progress: bool, takedowns: Takedowns) -> Units:
        planner, tries = self._planner(listing), 1
        shown = show_progress and not self._recipe.source.limit
        while True:
            try:
                jobs = self._in_rounds(planner, partial(self._find_or_run, planner.listing, shown))
                if all(job.product for job in jobs):
                    refuse_held_out_archives(jobs)
                    self._refuse_unused_separator(jobs, planner)
                    jobs = self._with_tails(jobs, planner.listing)
                if takedowns.learn(job.product for job in jobs if job.product):
                    self._context = replace(self._context, excluded=takedowns.marks)
                # If not, a file turned out to be damaged, and the next plan leaves it out.
                elif all(job.product for job in jobs):
                    break
            except tokenization.EnginesDisagree as disagreement:
                self.distrust_fast_engine(disagreement)
            except SourceChanged as change:
                if tries == _TRIES:
                    raise
                log.info("%s changed while it was being read. Looking again.", change.shown)
                time.sleep(tries)
                tries += 1
                planner = self._planner(list_sources(self._recipe.source, self._recipe.top_folder))
        check_none_returns(jobs, self.cache, takedowns.marks)
        for notice, files in planner.notices.items():
            log.info("%s: %s", some_of(list(files), 1), notice)
        for file, message in planner.skipped.items():
            log.warning("Skipped a damaged file, %s.\n%s", file.shown, message)
        paths = {each.file.path for job in jobs for each in job.input.ranges}
        self.cache.add(Entries(paths=paths, settings=self.keys.by_topic))  # For a later dry run.
        skipped = [file.path for file in planner.skipped]
        if not self._context.keeps_text:
            jobs = [replace(job, product=without_text(job.result())) for job in jobs]
        if (kept := self._context.curator.kept).fields:
            jobs = with_typed_fields(jobs, kept, self.tasks)
        return Units(jobs, self._built, sorted(self._engines), planner.listing, skipped)

    def pending(self, listing: Listing) -> tuple[list[dict[str, object]], int]:
        """The units that `build` would make, and why, and how many it would reuse."""
        jobs = self._in_rounds(self._planner(listing), self._look_up)
        missing = [job for job in jobs if not job.product]
        invalid = self._invalid(missing)
        pending: list[dict[str, object]] = [
            {"unit": str(job.input), "bytes": job.input.size, "reason": self._why(job, invalid)}
            for job in missing
        ]
        return pending, len(jobs) - len(missing)

    # Plan

    def _planner(self, listing: Listing) -> Planner:
        return Planner(self._recipe, listing, self.keys.detection, self.cache)

    def _in_rounds(self, planner: Planner, results_for: Callable[[list[Unit]], Jobs]) -> Jobs:
        """All the units go in one round, unless there is a limit.

        Then how far a unit is read depends on those before it, so each is a round of its own. A
        split ends at a unit that is left without a result.
        """
        splits, limit = sorted(planner.listing.splits), self._recipe.source.limit
        if limit is None:
            return results_for([unit for split in splits for unit in planner.units(split)])
        jobs: Jobs = []
        for split in splits:
            left = limit
            for unit in planner.units(split):
                jobs += results_for([replace(unit, limit=left)])
                if product := jobs[-1].product:
                    left -= sum(shard.documents for shard in product.all_shards())
                    left -= product.dropped.get("no_tokens", 0) + product.dropped.get(REASON, 0)
                if left <= 0 or not product:
                    break
        return jobs

    def _refuse_unused_separator(self, jobs: Jobs, planner: Planner) -> None:
        """A survey sees only a file's start, so the count of records has the last word."""
        if not (separator := self._recipe.source.separator) or self._recipe.source.limit:
            return
        ranges = [each for job in jobs for each in job.input.ranges]
        files = {
            each.file.shown
            for each in ranges
            if each.file.shown
            in planner.notices.get(NO_SEPARATOR.format(each.options.separator), ())
        }
        if ranges and len(files) == len(ranges) >= sum(job.result().read for job in jobs):
            raise UsageError(
                f"No line that is just {one_line(separator)} parts {some_of(sorted(files))}. "
                "Correct --separator (source.separator), or give --text-mode file in its place to "
                "read each file as one document."
            )

    def _with_tails(self, jobs: Jobs, listing: Listing) -> Jobs:
        source = self._recipe.source
        units = [] if len(source.fields) > 1 or source.messages_field else units_with_tails(jobs)
        if not units:
            return jobs
        log.info("The documents are few and long, so the end of each is held out for validation.")
        self._built.clear()
        return self._find_or_run(listing, False, units)

    # Look up

    def _look_up(self, units: list[Unit]) -> Jobs:
        """A job for each unit, with its cached result if that is valid and its files are whole."""
        if self._context.curator.reads_path:
            units = [replace(unit, reads_path=True) for unit in units]
        digests = self._digests(units)
        jobs = [Job(unit, unit.key(self.keys.encoding, digests), unit.text_bytes) for unit in units]
        invalid = self._invalid(jobs)
        jobs = [
            job if job.key in invalid else replace(job, product=self.tasks.find(job))
            for job in jobs
        ]
        jobs = self._rechecked(jobs) if self._context.tokenizer.chat else jobs
        if self._context.keeps_text:
            jobs = only_with_text(jobs, self.tasks, self._context.tokenizer.decoder)
        # Note which results agree with this exclusion list, so that no later build checks again.
        digest = self._context.excluded.digest
        checked = {
            job.key: msgspec.structs.replace(
                job.product, exclusions_digest=digest, members_checked=True
            )
            for job in jobs
            if job.key
            and job.product
            and (job.product.exclusions_digest != digest or not job.product.members_checked)
        }
        self.cache.add(Entries(products=checked))
        return jobs

    def _rechecked(self, jobs: Jobs) -> Jobs:
        """Without the results in which an earlier release got a conversation wrong."""
        old = [n for n, job in enumerate(jobs) if job.product and not job.product.chats_checked]
        if not old:
            return jobs
        context, doubted = self._prepared(sum(jobs[n].work for n in old)), [jobs[n] for n in old]
        files = [job.input.ranges[0].file for job in doubted]
        checks = self.tasks.execute(is_still_right, context, doubted, inputs=files, slow=True)
        with closing(checks):
            for position, is_right in checks:
                job = doubted[position]
                product = msgspec.structs.replace(job.result(), chats_checked=True)
                jobs[old[position]] = replace(job, product=product if is_right else None)
                if is_right and job.key:
                    self.cache.add(Entries(products={job.key: product}))
        return jobs

    def _invalid(self, jobs: Jobs) -> dict[str, str]:
        """The keys whose cached results may not be used, each with the reason.

        These conditions are not part of a unit's key, because a change in one would then
        rebuild every unit, and not just those that it affects.
        """
        known = self.cache.known.products
        cached = {job.key: known[job.key] for job in jobs if job.key in known}
        outdated = outdated_units(
            self.cache.store, self._context.excluded, cached, self._context.curator
        )
        invalid = dict.fromkeys(outdated, "clean.exclude changed")
        for job in jobs:
            if job.key in cached and has_outdated_split(
                job.input, cached[job.key], self._context.curator
            ):
                invalid[job.key] = "an earlier release chose its validation documents"
        changed = self._context.curator.changed(r for p in cached.values() for r in p.files_read)
        stale = (key for key, result in cached.items() if changed.keys() & result.files_read)
        invalid |= dict.fromkeys(stale, "a file that a function reads changed")
        for key, result in cached.items():
            if not result.has_current_pages and any(map(misread_crawls, result.members.values())):
                invalid[key] = "web pages are now read differently"
        for job in jobs:
            if job.key in cached and has_misread_members(job.input, cached[job.key]):
                invalid[job.key] = "an earlier release chose or cut its archive's members"
        if self.is_distrusted():
            doubted = (key for key, result in cached.items() if not result.by_reference)
            reason = "the fast engine gave wrong ids, and may have made this unit"
            invalid |= dict.fromkeys(doubted, reason)
        valid = {key: result for key, result in cached.items() if key not in invalid}
        outdated_ids = outdated_by_markers(self.cache, self._context, valid)
        invalid |= dict.fromkeys(outdated_ids, "its special tokens may now get other ids")
        return invalid

    def is_distrusted(self) -> bool:
        return self._context.tokenizer.fingerprint in self.cache.known.distrusted

    def _digests(self, units: list[Unit]) -> dict[str, str]:
        """The hashes of the ranges' content, as far as the look-up needs them.

        A unit's task hashes it while reading. So it is read beforehand only if a cached result
        could match it, or if it may still be changing.
        """
        known = self.cache.known
        if unhashed := [unit for unit in units if not unit.is_hashed(known.digests)]:
            cached = {result.settings_key for result in known.products.values()}
            to_hash = [
                unit
                for unit in unhashed
                if unit.settings_key(self.keys.encoding) in cached or not unit.settled
            ]
            with thread_pool(self.tasks.executor.workers) as pool:
                for digests in pool.map(_hash, to_hash):
                    known.digests.update(digests)
        names = (each.name for unit in units for each in unit.ranges)
        digests = {name: known.digests[name] for name in names if name in known.digests}
        self.cache.add(Entries(digests=digests))
        return digests

    def _why(self, job: Job[Unit], invalid: dict[str, str]) -> str:
        last, topics = self.cache.known, self.keys.by_topic
        changed = [topic for topic, key in topics.items() if last.settings.get(topic) != key]
        if job.key in last.products:
            if self._context.tokenizer.chat and not last.products[job.key].chats_checked:
                return invalid.get(job.key, "an earlier release got some conversations wrong")
            if self._context.keeps_text and not last.products[job.key].has_text:
                return invalid.get(job.key, "its text is needed, and its ids do not decode to it")
            return invalid.get(job.key, "its shards are missing or damaged")
        if last.settings and changed:
            return f"{' and '.join(changed)} changed"
        if any(each.file.path not in last.paths for each in job.input.ranges):
            return "new file"
        return "content changed"

    # Run and commit

    def _find_or_run(self, listing: Listing, shown: bool, units: list[Unit]) -> Jobs:
        """A job for each unit, with its result unless one of its files proved to be damaged."""
        jobs = self._look_up(units)
        missing = [job for job in jobs if not job.product]
        made = iter(self._run(missing, listing, shown) if missing else ())
        return [job if job.product else next(made) for job in jobs]

    def _run(self, missing: Jobs, listing: Listing, shown: bool) -> Jobs:
        task, context = self._task_for(missing)
        jobs = list(missing)
        files = [job.input.ranges[0].file for job in jobs]
        has_slow_step = not all(step.thread_safe for step in context.curator.steps)
        slow = has_slow_step or any(job.input.has_html for job in jobs)
        with (
            _showing_progress([job.input.size for job in jobs], shown) as advance,
            closing(self.tasks.execute(task, context, missing, advance, files, slow)) as ran,
        ):
            for position, outcome in ran:
                unit = missing[position].input
                if isinstance(outcome, Failed):
                    self._note_damage(unit, outcome, listing)
                    continue
                jobs[position] = self._commit(unit, outcome, context.tokenizer)
                tokens = sum(shard.tokens for shard in outcome.product.all_shards())
                advance(position, Progress(unit.size, tokens))
        return jobs

    def _task_for(self, jobs: Jobs) -> tuple[Task[UnitContext, Job[Unit], Any], UnitContext]:
        if jobs[0].input.ranges[0].file.stored:
            from prep.builder import copy_task  # Late, so that no other build waits for it.

            if all(copy_task.can_copy(job.input, self._context) for job in jobs):
                return copy_task.copy_unit, self._context
        return build_unit, self._prepared(sum(job.work for job in jobs))

    def _prepared(self, text_bytes: int) -> UnitContext:
        """With the slow set-up done that only a build with units to run has to wait for."""
        self._context.curator.prepare()
        context = replace(self._context, tokenizer=self.tokenizer_for(text_bytes))
        if self._recipe.clean.dedup_paragraphs:
            from prep.steps.kernels.decoding import compiled_decoder  # Late: it loads numba.

            return replace(context, decoder=compiled_decoder(context.tokenizer.decoder))
        return context

    def tokenizer_for(self, text_bytes: int) -> tokenization.Tokenizer:
        """With the fast engine, if that is trusted and worth its set-up for so much text."""
        tokenizer = self._context.tokenizer
        return tokenizer if self.is_distrusted() else tokenization.prepare(tokenizer, text_bytes)

    def _commit(self, unit: Unit, built: Built, tokenizer: tokenization.Tokenizer) -> Job[Unit]:
        """Keep a unit that was just built, unless one of its files changed meanwhile."""
        for each in unit.ranges:
            before, after = self.cache.known.digests.get(each.name), built.digests.get(each.name)
            if (before and after and before != after) or not is_unchanged(each.file):
                raise SourceChanged(each.file)
        for error in self._context.curator.changed(built.product.files_read).values():
            raise error
        key = unit.key(self.keys.encoding, built.digests)
        assert key, "the task hashes every range"
        product = msgspec.structs.replace(
            built.product,
            settings_key=unit.settings_key(self.keys.encoding),
            chats_checked=bool(tokenizer.chat),
            by_reference=tokenizer.suspects is None,
        )
        self.cache.commit(key, product, built.digests)
        self._built.append(Job(unit, key, unit.text_bytes, product=product))
        self._engines.add(built.engine)
        return self._built[-1]

    def _note_damage(self, unit: Unit, failed: Failed, listing: Listing) -> None:
        culprit = unit.ranges[failed.range]
        raise_unless_skipped(culprit.file, failed.error, self._recipe.source, listing)
        self.cache.add(Entries(damaged_sources={culprit.file_key: str(failed.error)}))

    def distrust_fast_engine(self, disagreement: tokenization.EnginesDisagree) -> None:
        self.cache.distrust(self._context.tokenizer.fingerprint)
        self._built = [job for job in self._built if job.result().by_reference]
        log.warning(
            "%s. It is now off for this dataset and tokenizer, and every unit that it may have "
            "made is built again. Earlier versions may hold wrong ids.",
            disagreement,
        )


def _hash(unit: Unit) -> dict[str, str]:
    try:
        return {each.name: each.digest() for each in unit.ranges}
    finally:
        for each in unit.ranges:
            if not each.file.remote and not is_unchanged(each.file):
                raise SourceChanged(each.file)


def _showing_progress(sizes: Sequence[int], shown: bool) -> AbstractContextManager[OnProgress]:
    total = sum(sizes)

    def describe(done: Progress, seconds: float) -> str:
        mb, tokens = done.source_bytes / 1e6, done.count / 1e6
        return (
            f"{mb:,.0f} of {total / 1e6:,.0f} MB, {mb / seconds:,.1f} MB/s, "
            f"{tokens / seconds:,.1f}M tokens/s"
        )

    return showing_progress(f"Tokenizing {size(total)}", sizes, describe, shown)
