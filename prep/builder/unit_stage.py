"""Gives every unit of the source its shards, or in a dry run says which it would build."""

import logging
import time
from dataclasses import replace

import msgspec

from prep import tokenization
from prep.builder.planning import Planner, SourceChanged, recipe_keys
from prep.builder.progress import show_progress
from prep.builder.takedowns import forget_outdated
from prep.builder.unit_task import Built, Failed, UnitContext, build_unit
from prep.builder.units import Unit
from prep.core.keys import RecipeKeys
from prep.core.printable import some_of
from prep.recipe.loading import Recipe
from prep.sources import Listing, is_unchanged, list_sources
from prep.steps import Curator
from prep.tasks.cache import Entries, TaskResult
from prep.tasks.cached_task import CachedTasks, Job
from prep.tasks.executor.inline import Progress

log = logging.getLogger(__name__)

_TRIES = 3  # When the source changes under the build.
# What one process's threads get done, as a share of what as many Ray workers would.
_EFFICIENCY_OF_STEPS, _EFFICIENCY_OF_TOKENIZING = 0.95, 2 / 3
_MOST_BUSY_CORES = 3  # A third of their work holds the interpreter's lock.
_DOUBTED = "the fast engine gave wrong ids, and may have made this unit"


class UnitStage:
    def __init__(
        self, recipe: Recipe, context: UnitContext, tasks: CachedTasks, shown: bool
    ) -> None:
        self._recipe, self._context, self._tasks = recipe, context, tasks
        self.keys, self._shown = recipe_keys(recipe, context), shown and not recipe.source.limit
        self.built: list[Job[Unit]] = []  # By this run.
        self.engines: set[str] = set()

    def run(self, listing: Listing) -> list[Job[Unit]]:
        """The finished jobs, in source order."""
        cache, tries = self._tasks.cache, 1
        self.planner = Planner(self._recipe, listing, self.keys, cache)
        while True:
            try:
                rounds = self.planner.rounds(self._tasks.executor.workers)
                jobs = [job for more in rounds for job in self._build(more)]
                # If not, a file turned out to be damaged, and the next plan leaves it out.
                if all(job.product for job in jobs):
                    break
            except tokenization.EnginesDisagree as disagreement:
                self._distrust_fast_engine(disagreement)
            except SourceChanged as change:
                if tries == _TRIES:
                    raise
                log.info("%s changed while it was being read. Looking again.", change.shown)
                time.sleep(tries)
                listing, tries = (
                    list_sources(self._recipe.source, self._recipe.top_folder),
                    tries + 1,
                )
                self.planner = Planner(self._recipe, listing, self.keys, cache)
        for notice, files in self.planner.notices.items():
            log.info("%s: %s", some_of(list(files), 1), notice)
        for message in self.planner.skipped.values():
            log.warning("Skipped a damaged file. %s", message)
        paths = {each.file.path for job in jobs for each in job.input.ranges}
        cache.add(Entries(paths=paths, settings=self.keys.by_topic))  # For a later --dry-run.
        return jobs

    def pending(self, listing: Listing) -> tuple[list[dict[str, object]], int]:
        """The units that `run` would build, and why, and how many it would reuse."""
        cache, pending, total = self._tasks.cache, list[dict[str, object]](), 0
        planner = Planner(self._recipe, listing, self.keys, cache)
        for jobs in planner.rounds(self._tasks.executor.workers):
            total += len(jobs)
            reasons = dict.fromkeys(self._forget_doubted(jobs), _DOUBTED)
            reasons |= dict.fromkeys(self._forget_outdated(jobs), "clean.exclude changed")
            for job in self._tasks.missing(jobs):
                reason = reasons.get(job.key or "") or _why(job, self.keys, cache.known)
                pending.append({"unit": str(job.input), "bytes": job.input.size, "reason": reason})
        return pending, total - len(pending)

    def _build(self, jobs: list[Job[Unit]]) -> list[Job[Unit]]:
        self._forget_doubted(jobs)
        self._forget_outdated(jobs)
        if missing := self._tasks.missing(jobs):
            self._context.curator.prepare()
            units, tokenizer = [job.input for job in missing], self._context.tokenizer
            if not self._is_distrusted():
                tokenizer = tokenization.prepare(tokenizer, sum(u.text_bytes for u in units))
            self._by_reference = tokenizer.suspects is None
            cost = _cost(units, tokenizer, self._context.curator, self._tasks.executor.workers)
            for job in missing:
                job.work *= cost
            context = replace(self._context, tokenizer=tokenizer)
            files = [unit.ranges[0].file for unit in units]
            with show_progress(sum(unit.size for unit in units), self._shown) as self._advance:
                self._tasks.run(build_unit, context, missing, self._accept, self._advance, files)
        return jobs

    def _accept(self, job: Job[Unit], outcome: Built | Failed) -> TaskResult | None:
        """Keep a unit that was just built, unless one of its files changed meanwhile."""
        unit, hashed_before = job.input, self._tasks.cache.known.digests
        if isinstance(outcome, Failed):
            failed = unit.ranges[outcome.range]
            self.planner.skip_or_raise(failed.file, failed.file_key, outcome.error)
            return None
        for each in unit.ranges:
            before, after = hashed_before.get(each.name), outcome.digests.get(each.name)
            if (before and after and before != after) or not is_unchanged(each.file):
                raise SourceChanged(each.file)
        job.key, job.digests = unit.key(self.keys.encoding, outcome.digests), outcome.digests
        self.built.append(job)
        self.engines.add(outcome.engine)
        self._advance(job, Progress(unit.size, sum(s.tokens for s in outcome.product.all_shards())))
        settings_key = unit.settings_key(self.keys.encoding)
        return msgspec.structs.replace(
            outcome.product, settings_key=settings_key, by_reference=self._by_reference
        )

    def _distrust_fast_engine(self, disagreement: tokenization.EnginesDisagree) -> None:
        self._tasks.cache.distrust(self._context.tokenizer.fingerprint)
        self.built = [job for job in self.built if job.result().by_reference]
        log.warning(
            "%s. It is now off for this dataset and tokenizer, and every unit that it may have "
            "made is built again. Earlier versions may hold wrong ids.",
            disagreement,
        )

    def _is_distrusted(self) -> bool:
        return self._context.tokenizer.fingerprint in self._tasks.cache.known.distrusted

    def _forget_outdated(self, jobs: list[Job[Unit]]) -> set[str]:
        return forget_outdated(self._tasks.cache, self._context.excluded, (job.key for job in jobs))

    def _forget_doubted(self, jobs: list[Job[Unit]]) -> set[str]:
        """Drop the cached products that a distrusted engine may have made, and give their keys."""
        if not self._is_distrusted():
            return set()
        products, keys = self._tasks.cache.known.products, {job.key for job in jobs}
        doubted = {key for key, made in products.items() if key in keys and not made.by_reference}
        for key in doubted:
            del products[key]
        return doubted


def _cost(
    units: list[Unit], tokenizer: tokenization.Tokenizer, curator: Curator, cores: int
) -> float:
    """What a byte of text counts for, when the executor asks whether Ray would repay its start.

    Ray can gain only the share of the machine that this process's threads would leave idle.
    """
    tokenizing, efficiency = tokenization.relative_cost(tokenizer), 0.0
    only_tokenizing = tokenizing == 1 and not (curator.steps or curator.cost)
    if curator.thread_safe and curator.cost > tokenizing:
        efficiency = _EFFICIENCY_OF_STEPS
    elif only_tokenizing and all(unit.is_quick_to_read for unit in units):
        efficiency = _EFFICIENCY_OF_TOKENIZING
    return (tokenizing + curator.cost) * (1 - min(efficiency, _MOST_BUSY_CORES / cores))


def _why(job: Job[Unit], keys: RecipeKeys, last: Entries) -> str:
    changed = [topic for topic, key in keys.by_topic.items() if last.settings.get(topic) != key]
    if job.key in last.products:
        return "its shards are missing or damaged"
    if last.settings and changed:
        return f"{' and '.join(changed)} changed"
    if any(each.file.path not in last.paths for each in job.input.ranges):
        return "new file"
    return "content changed"
