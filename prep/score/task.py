"""A worker's part: run the model over some stored documents, and save the scores as they come."""

import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.core.columns import Column, Numbers, Strings
from prep.core.documents import Documents, Pairs
from prep.core.errors import ShardmillError
from prep.core.ragged import Texts
from prep.dataset.files import Kind, read_checked
from prep.dataset.index import DOCS
from prep.dataset.text import Decoder, read_text
from prep.score.remembered import Unscored, save_scores
from prep.score.scorer import BadScores, Model, Scorer
from prep.steps.user_code import describe_error
from prep.store import Store
from prep.tasks.cache import Job
from prep.tasks.executor import Checkpoint, Progress
from prep.tasks.results import TaskResult

_LONGEST_UNSAVED_SECONDS = 60
_WORK_PER_SAVE = 20  # Saving takes no more than a twentieth of a task's time.

_Batch = tuple[NDArray[Any], Texts]  # `.docs` entries, and their texts.
_models: dict[str, Model] = {}  # By `Context.instance`. A process holds one at a time.


@dataclass(frozen=True)
class Context:
    store: Store
    decoder: Decoder
    scorer: Scorer
    key: str
    instance: str  # New for each score of each build.


@dataclass(frozen=True)
class Saved(Checkpoint):
    """The newest scores. Its counts are of all that the job has done: bytes, and documents."""

    product: TaskResult
    example: Any  # The `.docs` entry of one of these documents whose score is not null.


@dataclass(frozen=True)
class Failed:
    entry: Any  # The `.docs` entry of the document, or of the first in its batch.
    problem: str


def forget_model() -> None:
    _models.clear()


def score_documents(
    context: Context, job: Job[Unscored]
) -> Generator[Progress, None, Failed | None]:
    if context.instance not in _models:
        _models.clear()
        _models[context.instance] = context.scorer.load()
    saver = _Saver(context)
    try:
        failed = yield from _run(_models[context.instance], _batches(context, job.input), saver)
    except ShardmillError:
        yield from saver.save()
        raise
    yield from saver.save()
    return failed


def _run(
    model: Model, batches: Generator[_Batch, None, None], saver: "_Saver"
) -> Generator[Progress, None, Failed | None]:
    with closing(batches), ThreadPoolExecutor(1) as reader:
        ahead = reader.submit(next, batches, None)  # So that the model never waits for text.
        while batch := ahead.result():
            ahead = reader.submit(next, batches, None)
            for scored in _scored(model, *batch):
                if isinstance(scored, Failed):
                    return scored
                yield from saver.add(*scored)
    return None


def _batches(context: Context, work: Unscored) -> Generator[_Batch, None, None]:
    store, shard, keep, scorer = context.store, work.shard, work.mask(), context.scorer
    docs = np.frombuffer(read_checked(store, shard, shard.docs), DOCS)
    for rows, documents in read_text(store, shard, context.decoder, scorer.batch_bytes, keep):
        entries, texts = docs[rows][keep[rows]], whole_texts(documents)
        for start in range(0, len(texts), scorer.batch_documents):
            some = slice(start, start + scorer.batch_documents)
            yield entries[some], texts.view(some)
        if rows.stop >= work.rows.stop:
            break


def whole_texts(documents: Documents) -> Texts:
    """Both sides of a pair, joined as the turns of a conversation are."""
    if not isinstance(documents, Pairs):
        return documents.texts
    sides = iter(documents.segments)
    return Texts.of(map(b"\n\n".join, zip(sides, sides, strict=True)))


def _scored(
    model: Model, entries: NDArray[Any], texts: Texts
) -> Iterator[tuple[NDArray[Any], Column] | Failed]:
    """A batch's scores. If it fails: those before the document at fault, which halving finds."""
    outcome = _attempt(model, texts)
    if isinstance(outcome, Column):
        yield entries, outcome
        return
    start, stop, failure = 0, len(texts), outcome
    while failure.row is None and stop - start > 1:
        middle = (start + stop) // 2
        half = _attempt(model, texts.view(slice(start, middle)))
        if isinstance(half, Column):
            yield entries[start:middle], half
            start = middle
        elif half.row is None:
            stop = middle
        else:
            failure = half
    if failure.row is None and len(texts) > 1:
        alone = _attempt(model, texts.view(slice(start, stop)))
        if isinstance(alone, Column):
            yield Failed(entries[0], f"{outcome}, in the batch of {len(texts):,} that starts here")
            return
        failure = alone
    yield Failed(entries[start + (failure.row or 0)], str(failure))


def _attempt(model: Model, texts: Texts) -> Column | BadScores:
    try:
        column = model(texts)
    except BadScores as error:
        return error
    except ShardmillError:
        raise
    except (Exception, SystemExit) as error:
        return BadScores(describe_error(error))
    if len(column.values) != len(texts):
        return BadScores(f"it gave {len(column.values):,} values for {len(texts):,} texts")
    nulls = np.zeros(len(texts), bool) if column.nulls is None else column.nulls
    if isinstance(column, Strings):
        return Strings(column.values, nulls)
    return Numbers(column.values, nulls | np.isnan(column.values))


class _Saver:
    """Saves often at first and then more seldom, so that a kill loses little of any task."""

    def __init__(self, context: Context) -> None:
        self._context, self._unsaved = context, list[tuple[NDArray[Any], Column]]()
        self._started = self._due = time.monotonic()
        self._bytes = self._documents = 0

    def add(self, entries: NDArray[Any], column: Column) -> Iterator[Progress]:
        if self._unsaved and self._unsaved[0][1].type != column.type:
            yield from self.save()  # A batch of nothing but nulls may have another type.
        self._unsaved.append((entries, column))
        self._bytes += int(entries["text_bytes"].sum(dtype=np.int64))
        self._documents += len(entries)
        if time.monotonic() >= self._due:
            yield from self.save()
        else:
            yield Progress(self._bytes, self._documents)

    def save(self) -> Iterator[Saved]:
        if not self._unsaved:
            return
        context, before = self._context, time.monotonic()
        entries = np.concatenate([each for each, _ in self._unsaved])
        column = Column.concatenate([each for _, each in self._unsaved])
        assert column.nulls is not None
        docs = Kind.DOCS.put(context.store, entries.tobytes())
        scores = save_scores(context.store, context.key, docs, column)
        product = TaskResult({}, scores=scores, files_read=context.scorer.files_read())
        self._unsaved, now = [], time.monotonic()
        wait = max(_WORK_PER_SAVE * (now - before), (now - self._started) / 10)
        self._due = now + min(wait, _LONGEST_UNSAVED_SECONDS)
        yield Saved(self._bytes, self._documents, product, entries[column.nulls.argmin()])
