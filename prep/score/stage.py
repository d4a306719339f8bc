"""Gives every shard a column for one entry of [score], and scores no text twice.

    look the shards up -> score the texts that are new -> look the remaining shards up again

Tasks hand their scores in as they go, and the driver commits them at once, so a build that fails
or is killed keeps what was done. remembered.py has the look-up, and task.py the worker's part.
"""

import hashlib
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from prep.core import keys
from prep.core.columns import Strings, encode
from prep.core.errors import DataError, TryLater
from prep.dataset.files import Kind
from prep.dataset.manifest import Shard
from prep.dataset.text import Decoder
from prep.score import task
from prep.score.remembered import MixedKinds, Run, Unscored, look_up
from prep.score.scorer import MIXED, Scorer, ValueKind
from prep.store import Mismatch
from prep.tasks.cache import Cache, CachedTasks, Job
from prep.tasks.executor import RAY_FROM_BYTES, OnProgress, Progress
from prep.tasks.progress import showing_progress
from prep.tasks.results import Scores, TaskResult

_LEAST_TASK_BYTES = 250_000
_RAY_FROM_SECONDS = 30  # Of work that is left for this process alone.

Products = dict[str, TaskResult]  # By their keys in the cache. Each has `scores`.


@dataclass(frozen=True)
class Surroundings:
    """What the stage needs from the build."""

    decoder: Decoder
    origin: Callable[[Shard, Any], str]  # Of an entry in a shard's `.docs` file.
    check_kind: Callable[[str, ValueKind], None]  # Raises if [select] cannot use such a column.
    distinct: bool  # Whether it is known that no two documents have one text.
    show_progress: bool
    other_caches: Callable[[], Sequence[Cache]]  # Loads those of the other sources of a mix.


class ScoreStage:
    def __init__(self, scorer: Scorer, tasks: CachedTasks) -> None:
        self.scorer, self._tasks, self._cache = scorer, tasks, tasks.cache
        self._key = keys.key_of("scorer", scorer.key())
        self._is_unchanged = cache(scorer.is_unchanged)
        self._prepare = cache(scorer.prepare)
        self._kind: ValueKind | None = None  # Of the values that this build has seen.
        self.scored = 0  # The documents that it had to score.

    def start(self) -> None:
        """Before any source is read."""
        remembered = self._valid_in(self._cache)
        self._tasks.executor.expects_more_jobs = True
        # gc keeps what the last build used, even if that one fails before it gets to scoring.
        self._cache.needed.used |= remembered.keys() & self._cache.known.used
        if not remembered:
            self._prepare()  # There will be work, and a mistake is best found now.

    def add_column(self, shards: Sequence[Shard], around: Surroundings) -> list[Shard]:
        try:
            columns = self._columns(shards, around)
        except MixedKinds:
            raise self._mixed() from None
        except Mismatch as mismatch:
            for other in around.other_caches():
                if any(mismatch.name in each.paths() for each in self._valid_in(other).values()):
                    other.mark_damaged(mismatch.name)
            raise
        finally:
            task.forget_model()
        kinds = set(filter(None, map(_kind_of, columns.values())))
        if len(kinds) > 1:
            raise self._mixed()
        for kind in kinds:
            around.check_kind(self.scorer.column, kind)
        is_text = "text" in {*kinds, self.scorer.gives()}

        def with_column(shard: Shard) -> Shard:
            scores = columns[shard.docs]
            file = self._null_texts(shard) if is_text and not _kind_of(scores) else scores.column
            files = {**(shard.columns or {}), self.scorer.column: file}
            return replace(shard, columns=dict(sorted(files.items())))

        return list(map(with_column, shards))

    def _columns(self, shards: Sequence[Shard], around: Surroundings) -> dict[str, Scores]:
        """By each shard's `.docs` file."""
        by_docs = {shard.docs: shard for shard in shards}
        remembered = self._valid_in(self._cache)  # Another entry may have had the same model.
        done = {key: each for key, each in remembered.items() if _scores(each).docs in by_docs}
        known = [
            (self._cache, product)
            for key, product in remembered.items()
            if not (around.distinct and key in done)
        ]
        if by_docs.keys() - {_scores(product).docs for product in done.values()}:
            for other in around.other_caches():
                known += ((other, product) for product in self._valid_in(other).values())

        def fill() -> list[Unscored]:
            """Adds to `done` what it can, and gives what must be scored for the rest."""
            have = {_scores(product).docs for product in done.values()}
            if not (missing := [shard for docs, shard in by_docs.items() if docs not in have]):
                return []
            runs = [Run(cache.store, _scores(product)) for cache, product in known]
            store, executor = self._cache.store, self._tasks.executor
            # Even a small corpus is cut up, so that every worker has a part of it.
            share = sum(shard.text_bytes for shard in missing) // (4 * executor.workers)
            task_bytes = min(self.scorer.task_bytes, max(share, _LEAST_TASK_BYTES))
            found, work = look_up(self._key, missing, runs, store, executor, task_bytes)
            reads = sorted({read for _, product in known for read in product.files_read})
            done.update(self._commit(TaskResult({}, scores=s, files_read=reads) for s in found))
            return work

        if work := fill():
            partial = self._score(work, around)
            known += ((self._cache, product) for product in partial.values())
            if fill():
                raise AssertionError("some texts have no score, though all were scored")
            for key in partial.keys() - done.keys():  # The shards' columns hold the same.
                del self._cache.known.products[key]
            remembered |= partial
        self._cache.needed.used -= remembered.keys()
        self._cache.needed.used |= done.keys()
        return {scores.docs: scores for scores in map(_scores, done.values())}

    def _valid_in(self, cache: Cache) -> Products:
        return {
            key: product
            for key, product in sorted(cache.known.products.items())
            if product.scores and product.scores.scorer == self._key
            if all(cache.is_whole(name, None) for name in product.paths())
            if all(map(self._is_unchanged, product.files_read))
        }

    def _commit(self, products: Iterable[TaskResult]) -> Products:
        committed = {keys.scores(self._key, *each.paths()): each for each in products}
        for key, product in committed.items():
            self._cache.commit(key, product, {})
        return committed

    def _score(self, work: list[Unscored], around: Surroundings) -> Products:
        self._prepare()
        scorer, saved, total = self.scorer, Products(), sum(each.documents for each in work)
        work = sorted(work, key=lambda each: -each.text_bytes)
        jobs = [Job(each, None, each.text_bytes) for each in work]
        context = task.Context(
            self._cache.store, around.decoder, scorer, self._key, uuid.uuid4().hex
        )

        def describe(done: Progress, seconds: float) -> str:
            rate = done.count / seconds
            return f"{done.count:,} of {total:,} documents, {rate:,.{int(rate < 10)}f} a second"

        def fail(position: int, entry: Any, problem: str) -> DataError:
            origin = around.origin(work[position].shard, entry)
            return DataError(
                f"{origin}: {scorer.where} failed: {problem}. The scores so far are kept."
            )

        def on_progress(position: int, progress: Progress) -> None:
            advance(position, progress)
            if not isinstance(progress, task.Saved):
                return
            if not all(map(self._is_unchanged, progress.product.files_read)):
                raise TryLater(
                    f"{scorer.where}: a file that it reads changed during the build, or is not "
                    "the same on every node. Build again once it is."
                )
            kind = _kind_of(_scores(progress.product))
            if kind and self._kind not in (None, kind):
                raise fail(position, progress.example, MIXED)
            saved.update(self._commit([progress.product]))
            if kind and not self._kind:
                self._kind = kind
                around.check_kind(scorer.column, kind)

        title = f"Scoring {total:,} documents for {scorer.column}"
        sizes = [job.work for job in jobs]
        with (
            showing_progress(title, sizes, describe, around.show_progress) as advance,
            closing(self._outcomes(context, jobs, on_progress)) as outcomes,
        ):
            for position, failed in outcomes:
                if failed:
                    raise fail(position, failed.entry, failed.problem)
        self.scored = total
        return saved

    def _outcomes(
        self, context: task.Context, jobs: list[Job[Unscored]], on_progress: OnProgress
    ) -> Generator[tuple[int, task.Failed | None], None, None]:
        """Too little text for Ray may still take a function hours. Its first job's time tells."""
        executor, store, gpus = self._tasks.executor, self._cache.store, self.scorer.local_gpus()
        sizes = [job.work for job in jobs]

        def run(first: int, stop: int) -> Iterator[tuple[int, task.Failed | None]]:
            def report(position: int, progress: Progress) -> None:
                on_progress(first + position, progress)

            outcomes = self._tasks.execute(
                task.score_documents, context, jobs[first:stop], report, slow=True, gpus=gpus
            )
            with closing(outcomes):
                yield from ((first + position, failed) for position, failed in outcomes)

        executor.expect(sizes, store, slow=True, gpus=gpus)
        timed = int(self.scorer.may_be_slow and executor.name == "inline")
        if timed:
            started = time.monotonic()
            yield from run(0, 1)
            if (time.monotonic() - started) * sum(sizes[1:]) > _RAY_FROM_SECONDS * sizes[0]:
                executor.expect([RAY_FROM_BYTES] * len(sizes[1:]), store)
        yield from run(timed, len(jobs))

    def _null_texts(self, shard: Shard) -> str:
        """For a shard with no value to tell its column's type by."""
        data = encode(Strings.of([None] * shard.documents))
        name = Kind.COLUMN.named(hashlib.sha256(data).hexdigest(), type=Strings.type)
        return self._cache.ensure(name, data)

    def _mixed(self) -> DataError:
        return DataError(f"{self.scorer.where} failed: {MIXED}.")


def _scores(product: TaskResult) -> Scores:
    assert product.scores
    return product.scores


def _kind_of(scores: Scores) -> ValueKind | None:
    if scores.nulls == scores.documents:
        return None
    return "text" if scores.are_text else "number"
