"""The [clean] table, as steps that each document goes through before it is tokenized."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from prep.core import keys
from prep.core.columns import Numbers
from prep.core.documents import Documents, held_out
from prep.core.errors import TryLater
from prep.core.ragged import Mask
from prep.recipe.settings import CleanSettings
from prep.steps.by_name import parse_step
from prep.steps.kept_fields import KeptFields
from prep.steps.markers import apply_step
from prep.steps.minhash import MinHash
from prep.steps.plain import Length, Template, Tidy, is_blank
from prep.steps.step import Funnel, Step, empty_stage
from prep.steps.where import Where
from prep.tokenization.marker_table import MarkerTable

if TYPE_CHECKING:
    from prep.steps.user_code import UserCode

FileRead = tuple[bytes, bytes, str]  # A function's file, a path that it opened, and the digest.


@dataclass(frozen=True)
class Curator:
    """A recipe's steps, in order."""

    listed: tuple[Step, ...] = ()  # From `where` and `steps`.
    plain: tuple[Step, ...] = ()  # From the other keys.
    # These only add columns, to the documents that are stored, so they have no row in the funnel.
    annotators: tuple[Step, ...] = ()
    markers: MarkerTable = field(default_factory=MarkerTable)  # Those that a step writes are noted.
    kept: KeptFields = field(default_factory=KeptFields)

    @classmethod
    def of(cls, settings: CleanSettings) -> "Curator":
        listed: list[Step] = [Where.parse(settings.where)] if settings.where else []
        listed += map(parse_step, settings.steps)
        annotators = [MinHash(settings.minhash)] if settings.dedup == "near" else []
        groups = listed, _plain(settings), annotators
        first, second, third = (tuple(step.load() for step in group) for group in groups)
        return cls(first, second, third)

    def then(self, step: Step) -> "Curator":
        return replace(self, plain=(*self.plain, step))

    @property
    def has_funnel(self) -> bool:
        """A recipe that the first release could build must keep its manifest, which has none."""
        return bool(self.listed or self.annotators)

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.listed + self.plain

    @property
    def rewrites(self) -> bool:
        return any(step.rewrites for step in self.steps)

    @property
    def fields(self) -> tuple[str, ...]:
        """Those to read from each record."""
        return tuple(sorted({*self.required_fields, *self.kept.record_fields()}))

    @property
    def required_fields(self) -> tuple[str, ...]:
        return tuple(sorted({name for step in self.steps for name in step.record_fields()}))

    @property
    def thread_safe(self) -> bool:
        """Whether there are slow steps, and several threads can share their work."""
        has_slow_steps = bool(self.steps and (self.listed or self.annotators))
        return has_slow_steps and all(step.thread_safe for step in self.steps)

    @property
    def reads_path(self) -> bool:
        return self.kept.reads_path() or any(step.reads_path() for step in self.steps)

    def files_read(self) -> list[FileRead]:
        """What its functions have opened in this process, other than the files in its key."""
        return [
            (os.fsencode(code.file), os.fsencode(path), digest)
            for code in self._functions()
            for path, digest in code.read_later().items()
        ]

    def changed(self, reads: Iterable[FileRead]) -> dict[FileRead, TryLater]:
        """Those that would now give something else. A function that has moved may read others."""
        codes, changed = {os.fsencode(code.file): code for code in self._functions()}, {}
        for read in set(reads):
            code, path = codes.get(read[0]), os.fsdecode(read[1])
            if not code or code.digest(path) != read[2]:
                changed[read] = (code or next(iter(codes.values()))).changed(path)
        return changed

    def _functions(self) -> list["UserCode"]:
        return [step.code for step in self.steps if hasattr(step, "code")]

    def key(self) -> object:
        listed = [(step.name, step.key()) for step in self.listed]
        plain = [step.key() for step in self.plain + self.annotators]
        return keys.cleaning([*plain, keys.kept_fields(self.kept.fields)], listed)

    def prepare(self) -> None:
        for step in self.steps + self.annotators:
            step.prepare()

    def funnel(self) -> Funnel:
        """An empty one, for `apply` to fill."""
        return Funnel([empty_stage("read"), *(step.empty_stage() for step in self.steps)])

    def apply(self, documents: Documents, funnel: Funnel, val_fraction: float = 0) -> Documents:
        """No step is given a blank text, and no pair is left with a blank side."""
        documents, counted = documents.with_read_hashes() if self.rewrites else documents, 0
        for position, step in enumerate((None, *self.steps)):
            if step and step.training_only and val_fraction:
                documents = _sparing(
                    held_out(documents.read_hashes(), val_fraction), step, documents
                )
            elif step:
                documents = apply_step(step, documents, self.markers)
            empty = documents.are_empty(is_blank(documents.segments), position == len(self.steps))
            documents = documents.drop(empty, "empty")
            funnel.count(position, documents, documents.drops[counted:])
            counted = len(documents.drops)
        return documents

    def annotate(self, documents: Documents) -> Documents:
        """Call this once no more documents will be dropped. Several threads may."""
        for step in self.annotators:
            documents = step.apply(documents)
        return documents


def _sparing(spared: Mask, step: Step, documents: Documents) -> Documents:
    """The batch after a step that only drops, and is not shown the `spared` documents."""
    numbered = documents.with_column("row", Numbers(np.arange(len(documents))))
    judged, keep = step.apply(numbered.select(~spared)), spared.copy()
    keep[judged.columns["row"].values] = True
    return replace(documents.select(keep), drops=judged.drops)


def _plain(settings: CleanSettings) -> Iterator[Step]:
    if settings.function:
        from prep.steps.function import FunctionStep

        yield FunctionStep(settings.function)
    if settings.normalize or settings.lowercase or settings.strip:
        yield Tidy(settings.normalize, settings.lowercase, settings.strip)
    if settings.min_chars is not None or settings.max_chars is not None:
        yield Length(settings.min_chars, settings.max_chars)
    if settings.template:
        yield Template(settings.template)
