"""Brings every unit of the source to a finished product, building those that have none."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from prep import tokenization
from prep.builder.executor import Executor
from prep.builder.executor.inline import Progress
from prep.builder.plan import Entry, Planner
from prep.builder.unit_task import Built, Failed, UnitContext, build_unit
from prep.sources import Listing

# Given the bytes to read, opens a display; what it yields takes further bytes and tokens.
Meter = Callable[[int], AbstractContextManager[Callable[[int, int], None]]]

_FUNCTION_COST = 10  # The user's Python is that much slower than the tokenizer, or more.


@contextmanager
def no_meter(total_bytes: int) -> Iterator[Callable[[int, int], None]]:
    yield lambda source_bytes, tokens: None


class UnitBuilder:
    def __init__(
        self, planner: Planner, context: UnitContext, executor: Executor, meter: Meter
    ) -> None:
        self._planner, self._context = planner, context
        self._executor, self._meter = executor, meter
        self.engines: set[str] = set()
        self.built = self.source_bytes = 0

    def everything(self, listing: Listing) -> list[Entry]:
        while True:
            entries = self._planner.entries(listing, self._executor.workers)
            if self._build([entry for entry in entries if entry.product is None], self._meter):
                return entries

    def first(self, listing: Listing, limit: int) -> list[Entry]:
        while True:
            entries = []
            for entry in self._planner.first(listing, limit):
                if entry.product is None and not self._build([entry], no_meter):
                    break
                entries.append(entry)
            else:
                return entries

    def _build(self, entries: list[Entry], meter: Meter) -> bool:
        """False if a damaged file was set aside, which calls for a new plan."""
        if not entries:
            return True
        # The largest go first, so that no worker is left alone with one at the end.
        entries = sorted(entries, key=lambda entry: -entry.unit.work)
        work = [entry.unit.work for entry in entries]
        total, executor = sum(work), self._executor
        files = [entry.unit.pieces[0].file for entry in entries]
        tokenizer = tokenization.prepare(self._context.tokenizer, total)
        has_function = self._context.cleaner.needs_fields
        cost = _FUNCTION_COST if has_function else tokenization.relative_cost(tokenizer)
        executor.expect([size * cost for size in work], self._context.storage, files)
        jobs = [(e.unit, executor.threads(e.unit.work / max(total, 1))) for e in entries]
        complete = True
        with meter(sum(entry.unit.size for entry in entries)) as advance:
            reached: dict[int, Progress] = {}

            def on_progress(job: int, now: Progress) -> None:
                last, reached[job] = reached.get(job, Progress(0, 0)), now
                advance(now.source_bytes - last.source_bytes, now.tokens - last.tokens)

            context = replace(self._context, tokenizer=tokenizer)
            outcomes: Iterator[tuple[int, Built | Failed]]
            outcomes = executor.map(build_unit, context, jobs, on_progress)
            for job, outcome in outcomes:
                entry = entries[job]
                if isinstance(outcome, Failed):
                    piece = entry.unit.pieces[outcome.piece]
                    self._planner.reject(piece.file, piece.stamp, outcome.error)
                    complete = False
                    continue
                self._planner.accept(entry, outcome.product, outcome.digests)
                self.engines.add(outcome.engine)
                self.built += 1
                self.source_bytes += entry.unit.size
                on_progress(job, Progress(entry.unit.size, outcome.product.tokens))
        return complete
