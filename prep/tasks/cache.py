"""The cache, and the one way in which work gets done: look its key up, run it, commit it.

The cache holds what earlier runs have worked out. Losing it costs time, never correctness. It is
the union of the files in `cache/`. Each finished task adds a small one, so a killed run loses
nothing, and the end of a run compacts them into one.
"""

import contextlib
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import msgspec

from prep.dataset.index import ShardFormat
from prep.readers import Survey
from prep.sources import SourceFile
from prep.store import Mismatch, Store
from prep.tasks.executor import Executor, OnProgress, Task
from prep.tasks.results import Selection, TaskResult

FOLDER = "cache"
_DAMAGE_REPORT = f"{FOLDER}/damaged.txt"

Input = TypeVar("Input")


class Entries(msgspec.Struct, omit_defaults=True):
    # These three are keyed by a file's path and signature, and the reading settings.
    surveys: dict[str, Survey] = {}
    digests: dict[str, str] = {}
    damaged_sources: dict[str, str] = {}
    products: dict[str, TaskResult] = {}
    selection: Selection | None = msgspec.field(default=None, name="duplicates")
    distrusted: set[str] = set()  # Fingerprints of tokenizers that the fast engine got wrong.
    pins: dict[str, str] = {}  # The commit that a model's name stood for when it was first used.
    # The last attempt: the products it used, and enough to say why a unit is built again.
    used: set[str] = set()
    paths: set[str] = set()
    settings: dict[str, str] = {}

    def update(self, other: "Entries") -> None:
        for name in self.__struct_fields__:
            if name == "selection":
                self.selection = other.selection or self.selection
            else:
                getattr(self, name).update(getattr(other, name))


class Cache:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.known = Entries()
        self.needed = Entries()  # The part of `known` that this run has a use for.
        self._made: set[str] = set()
        self._segments = sorted(name for name in store.sizes(FOLDER) if name.endswith(".cache"))
        for name in self._segments:
            with contextlib.suppress(msgspec.MsgspecError):
                self.known.update(msgspec.json.decode(store.read(name) or b"", type=Entries))
        self.needed.distrusted |= self.known.distrusted  # For as long as its products may be here.
        self.needed.pins |= self.known.pins

    def find(self, key: str, shard_format: ShardFormat) -> TaskResult | None:
        """The product with this key, if all its files are still whole."""
        product = self.known.products.get(key)
        if product is None:
            return None
        sizes: dict[str, int] = {}
        for shard in product.all_shards():
            sizes |= shard.sizes(shard_format.dtype, shard_format.per_document)
        if not all(self.is_whole(name, sizes.get(name)) for name in product.paths()):
            return None
        self.needed.used.add(key)
        return product

    def is_whole(self, name: str, size: int | None) -> bool:
        if name in self._made:
            return True
        if name in self._damaged or name not in self._sizes:
            return False
        return size in (None, self._sizes[name])

    def ensure(self, name: str, data: bytes) -> str:
        """Write a file whose name stands for its content, unless it is there already."""
        if not self.is_whole(name, len(data)):
            self.store.put(name, data)
            self._made.add(name)
        return name

    def add(self, entries: Entries) -> None:
        """Keep these, in memory until `compact`."""
        self.known.update(entries)
        self.needed.update(entries)

    def commit(self, key: str, product: TaskResult, digests: dict[str, str]) -> None:
        """Record a finished task. Only the driver does this, so orphaned tasks change nothing."""
        entries = Entries(products={key: product}, used={key}, digests=digests)
        self.store.put_expendable(self._new_segment(), msgspec.json.encode(entries))
        self.add(entries)
        self.mark_written(product.paths())

    def mark_written(self, names: Iterable[str]) -> None:
        self._made.update(names)

    def distrust(self, fingerprint: str) -> None:
        self._keep(Entries(distrusted={fingerprint}))

    def pin(self, name: str, look_up: Callable[[], str]) -> str:
        """What `look_up` gave the first time that this folder was asked about the name."""
        if name not in self.known.pins:
            self._keep(Entries(pins={name: look_up()}))
        return self.known.pins[name]

    def _keep(self, entries: Entries) -> None:
        """Unlike other entries, these must not be lost while the products remain."""
        self.store.put(self._new_segment(), msgspec.json.encode(entries))
        self.store.flush()
        self.add(entries)

    def mark_damaged(self, name: str) -> None:
        """Have the next build write this file again."""
        self._damaged.add(name)
        self._made.discard(name)
        report_damage(self.store, self._damaged)

    @contextlib.contextmanager
    def ending_attempt(self) -> Iterator[None]:
        """Around the work that follows the units: note any damage that it meets, then compact."""
        try:
            yield
        except Mismatch as mismatch:
            self.mark_damaged(mismatch.name)
            raise
        finally:
            with contextlib.suppress(OSError):  # If this fails, the per-task files remain valid.
                self.compact()

    def compact(self) -> None:
        """End an attempt. Tokens and scores stay until gc; whatever else it did not use goes."""
        used, known = self.needed.used, self.known.products.items()
        products = {k: p for k, p in known if p.settings_key or p.scores or k in used}
        self.rewrite(msgspec.structs.replace(self.needed, products=products))
        if self._damaged & self._made:
            report_damage(self.store, self._damaged - self._made)

    def rewrite(self, entries: Entries) -> None:
        old, self._segments = self._segments, []
        self.store.put(self._new_segment(), msgspec.json.encode(entries))
        self.store.delete(old)

    def _new_segment(self) -> str:
        self._segments.append(f"{FOLDER}/{time.time_ns()}-{uuid.uuid4().hex[:8]}.cache")
        return self._segments[-1]

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return self.store.sizes()

    @cached_property
    def _damaged(self) -> set[str]:
        return reported_damage(self.store)


@dataclass(frozen=True, slots=True)
class Job(Generic[Input]):
    """One call of a task."""

    input: Input
    key: str | None  # None if only the task can tell, as for a file that was never hashed.
    work: int  # The bytes that it reads, once decompressed.
    threads: int = 1
    among_last: bool = False  # Other workers may run out of jobs, and leave their cores idle.
    product: TaskResult | None = None  # Once it is found or made.

    def result(self) -> TaskResult:
        assert self.product, "the job has not run"
        return self.product


@dataclass(frozen=True)
class CachedTasks:
    cache: Cache
    executor: Executor
    shard_format: ShardFormat

    def run(
        self,
        task: Callable[[Any, Job[Input]], TaskResult],
        context: object,
        jobs: Sequence[Job[Input]],
        slow: bool = False,
    ) -> list[TaskResult]:
        """Each job's result, from the cache or else from `task(context, job)`."""
        results = [self.find(job) for job in jobs]
        missing = [number for number, found in enumerate(results) if not found]
        made = self.execute(task, context, [jobs[n] for n in missing], slow=slow)
        with contextlib.closing(made):
            for position, result in made:
                results[missing[position]] = result
                if key := jobs[missing[position]].key:
                    self.cache.commit(key, result, {})
        return [result for result in results if result]

    def find(self, job: Job[Input]) -> TaskResult | None:
        return self.cache.find(job.key, self.shard_format) if job.key else None

    def execute(
        self,
        task: Task[Any, Job[Input], Any],
        context: object,
        jobs: Sequence[Job[Input]],
        on_progress: OnProgress = lambda *_: None,
        inputs: Sequence[SourceFile] = (),
        slow: bool = False,  # See `needs_ray`.
        gpus: int | None = None,  # See `Executor.expect`.
    ) -> Generator[tuple[int, Any], None, None]:
        """Run every job, and commit nothing. Yields each one's position and result as it ends."""
        executor, total = self.executor, max(1, sum(job.work for job in jobs))
        executor.expect([job.work for job in jobs], self.cache.store, inputs, slow, gpus)
        # The largest go first, so that no worker is left alone with one at the end.
        order = sorted(range(len(jobs)), key=lambda position: -jobs[position].work)
        queue = [
            replace(
                job,
                threads=executor.threads(job.work / total),
                among_last=len(jobs) - turn < executor.workers - 1,
            )
            for turn, job in enumerate((jobs[position] for position in order), 1)
        ]
        results = executor.map(
            task, context, queue, lambda n, now: on_progress(order[n], now), gpus is not None
        )
        with contextlib.closing(results):
            for turn, result in results:
                yield order[turn], result


def reported_damage(store: Store) -> set[str]:
    """The files that `prep verify` has faulted and no build has written since."""
    return set((store.read(_DAMAGE_REPORT) or b"").decode(errors="replace").split())


def report_damage(store: Store, names: set[str]) -> None:
    if names:
        store.put(_DAMAGE_REPORT, "\n".join(sorted(names)).encode())
    else:
        store.delete([_DAMAGE_REPORT])
