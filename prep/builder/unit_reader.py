"""Reads the ranges of a unit, and puts their documents through the recipe's steps."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from prep import readers
from prep.builder import source_ids, tails
from prep.builder.units import FileRange, Unit
from prep.core.documents import MISSING, WHOLE_RECORD, Documents
from prep.core.errors import DataError
from prep.core.printable import one_line
from prep.core.ragged import gather
from prep.readers import field_names
from prep.steps import Curator
from prep.steps.step import Funnel, StepFailed

_MOST_STEP_THREADS = 4  # One thread reads, and cannot feed more.
_THREAD_BATCH_BYTES = 4_000_000
_RECORDS_TO_FIND_A_FIELD = 10_000

_ThreadedMap = Callable[[Callable[[Documents], Any], Iterator[Documents], int], Iterator[Any]]


class UnitReader:
    def __init__(self, unit: Unit, curator: Curator) -> None:
        self._unit, self._curator = unit, curator
        self.range = 0  # The one being read.
        self.lines = [0] * len(unit.ranges)
        self.members: dict[int, list[tuple[str, str]]] = {}
        self.digests: dict[str, str] = {}
        self.read = self.bytes_read = 0
        self.funnel = curator.funnel()

    def curated(
        self, batch_bytes: int, in_threads: _ThreadedMap | None = None, cores: int = 1
    ) -> Iterator[Documents]:
        """Batches of about this much text, up to the unit's limit. Slow steps use threads."""
        if self._unit.limit is not None:
            return self._curated_up_to(self._unit.limit)
        if in_threads and cores > 1 and self._curator.thread_safe:
            batches = self._gathered(_THREAD_BATCH_BYTES)
            curated = in_threads(self._curate, batches, min(cores, _MOST_STEP_THREADS))
        else:
            curated = map(self._curate, self._gathered(batch_bytes))
        return (self._count(*each) for each in curated)

    def _gathered(self, batch_bytes: int) -> Iterator[Documents]:
        batches = map(Documents.concatenate, gather(self.batches(), batch_bytes, _memory))
        return (tails.cut(each, self._unit) for each in batches) if self._unit.tail else batches

    def _curated_up_to(self, left: int) -> Iterator[Documents]:
        rest: Documents | None
        for rest in self.batches():
            while rest is not None:
                # No step sees more documents than could still be kept.
                head, rest = _split(rest, left) if len(rest) >= left else (rest, None)
                yield (kept := self._count(*self._curate(head)))
                if not (left := left - len(kept)):
                    return

    def batches(self) -> Iterator[Documents]:
        """As the source has them, before any step."""
        fields, limited = self._curator.fields, self._unit.limit is not None
        small, required = readers.SmallFiles(fields), self._curator.required_fields
        # A limit must open no file too many, and a named field is looked for in each file.
        gathering = not limited and set(required) <= {WHOLE_RECORD}
        files = 0  # In the ranges so far.
        for number, each in enumerate(self._unit.ranges):
            self.range, before = number, self.bytes_read
            with readers.open_range(each.file, each.options, each.start, each.end) as reader:
                if gathering and small.add(files, reader):
                    self._note_progress(number, reader, before)
                    yield from small.take() if small.is_full else ()
                else:
                    yield from small.take()
                    for documents in _requiring(required, readers.read(reader, fields), each):
                        for origins in (documents.origins, *(d.origins for d in documents.drops)):
                            origins["file"] += files
                        self._note_progress(number, reader, before)
                        yield documents
                if not limited:
                    self.digests[each.name] = each.digest(reader)
            files += len(self.members.get(number, [each]))
        yield from small.take()

    def _note_progress(self, number: int, reader: readers.RangeReader, bytes_before: int) -> None:
        self.lines[number], self.bytes_read = reader.lines_read, bytes_before + reader.bytes_read
        if reader.members:
            self.members[number] = reader.members

    def _count(self, read: int, left: Documents, funnel: Funnel) -> Documents:
        self.read += read
        self.funnel.merge(funnel.stages)
        return left

    def _curate(self, documents: Documents) -> tuple[int, Documents, Funnel]:
        """What to give `_count`. Several threads may be in here, and only one in there."""
        funnel, file = self._curator.funnel(), self._unit.ranges[0].file
        if file.stored:
            documents = source_ids.with_markers(documents, file, self._curator.markers)
        try:
            left = self._curator.apply(documents, funnel, self._unit.val_fraction)
            return documents.records, left, funnel
        except StepFailed as failure:  # From a user's function, which runs in the reading thread.
            number, line = failure.origin.tolist()
            culprit = self._unit.files(self.members)[number]
            self.range, each = culprit.range, self._unit.ranges[culprit.range]
            if culprit.range not in self.members:
                line += readers.lines_before(each.file, each.options, each.start)
            place = f"{culprit.shown}, {culprit.position} {line + (culprit.first or 1)}"
            raise DataError(f"{place}: {failure}") from failure


def _requiring(
    fields: tuple[str, ...], batches: Iterator[Documents], each: FileRange
) -> Iterator[Documents]:
    """Stop if a file has no such field at all: a typo must not drop its records in silence.

    Each member of an archive is a file.
    """
    needed = [] if each.start else [name for name in fields if name != WHOLE_RECORD]
    member, unseen, count = 0, needed, 0
    for documents in batches:
        if len(documents) and documents.origins["file"][0] != member:
            if unseen and count:
                break
            member, unseen, count = int(documents.origins["file"][0]), needed, 0
        unseen = [name for name in unseen if all(v is MISSING for v in documents.fields[name])]
        count += len(documents)
        if unseen and count >= _RECORDS_TO_FIND_A_FIELD:
            break
        yield documents
    if unseen and count:
        shown, found = _describe_fields(each, member)
        raise DataError(
            f'{shown}: clean.where or a step needs the field "{unseen[0]}", which none of the '
            f"first {count:,} records has (found: {found}). Correct the name, or use a function "
            "step for a field that may be absent."
        )


def _describe_fields(each: FileRange, member: int) -> tuple[str, str]:
    """The name of the file or of that member of it, and the fields of its first record."""
    with readers.open_range(each.file, each.options, each.start, each.end) as reader:
        batches = filter(len, readers.read(reader, [WHOLE_RECORD]))
        first = next(batch for batch in batches if batch.origins["file"][0] == member)
        inner = f"/{one_line(reader.members[member][0])}" if reader.members else ""
    found = field_names.listed(field_names.flatten(first.fields[WHOLE_RECORD][0]))
    return each.file.shown + inner, found


def _memory(documents: Documents) -> int:
    """A guess. Dropped records count too, since a file may hold nothing else."""
    bad = sum(len(drops.problems) for drops in documents.drops)
    overhead = documents.records * (4000 if documents.fields else 32) + bad * 500
    return len(documents.segments.values) + overhead


def _split(documents: Documents, count: int) -> tuple[Documents, Documents]:
    """The first `count` documents with the bad records among them, and everything else."""
    first, last = np.arange(len(documents)) < count, documents.origins["line"][count - 1]
    before, after = [], []
    for drops in documents.drops:
        cut = int(drops.origins["line"].searchsorted(last)) if drops.problems else 0
        before.append(replace(drops, origins=drops.origins[:cut], problems=drops.problems[:cut]))
        after.append(replace(drops, origins=drops.origins[cut:], problems=drops.problems[cut:]))
    head = replace(documents.select(first), drops=tuple(before), repaired=0)
    return head, replace(documents.select(~first), drops=tuple(after))
