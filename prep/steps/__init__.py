"""The [clean] table, as steps that each document goes through before it is tokenized."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from prep.core.documents import Documents
from prep.core.ragged import Texts
from prep.recipe.settings import CleanSettings, MinHashSettings
from prep.steps import minhash
from prep.steps.by_name import parse_step
from prep.steps.funnel import Funnel, empty_stage
from prep.steps.plain import Length, Template, Tidy, is_blank
from prep.steps.step import Step
from prep.steps.where import Where

# The key of a recipe with no step. Every cache holds it, so nothing here may ever change.
_BASE_KEY: dict[str, object] = {
    **dict.fromkeys(["function", "normalize", "min_chars", "max_chars", "template", "dedup"]),
    **dict.fromkeys(["lowercase", "strip"], False),
}


@dataclass(frozen=True)
class Curator:
    """A recipe's steps, in order."""

    listed: tuple[Step, ...] = ()  # From `where` and `steps`.
    plain: tuple[Step, ...] = ()  # From the other keys.
    minhash: MinHashSettings | None = None  # If units store signatures, for near duplicates.

    @classmethod
    def of(cls, settings: CleanSettings) -> "Curator":
        listed: list[Step] = [Where.parse(settings.where)] if settings.where else []
        listed += map(parse_step, settings.steps)
        if near := settings.dedup == "near":
            minhash.require()
        return cls(
            tuple(step.load() for step in listed),
            tuple(step.load() for step in _plain(settings)),
            settings.minhash if near else None,
        )

    def then(self, step: Step) -> "Curator":
        return replace(self, plain=(*self.plain, step))

    @property
    def has_funnel(self) -> bool:
        """A recipe that the first release could build must keep its manifest, which has none."""
        return bool(self.listed or self.minhash)

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.listed + self.plain

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(sorted({name for step in self.steps for name in step.record_fields()}))

    @property
    def cost(self) -> float:
        return sum(step.cost for step in self.steps) + bool(self.minhash)

    @property
    def thread_safe(self) -> bool:
        """Whether there are slow steps, and several threads can share their work."""
        return bool(self.cost and self.steps) and all(step.thread_safe for step in self.steps)

    def key(self) -> object:
        key = _BASE_KEY | {"dedup": self.minhash}
        for step in self.plain:
            key |= step.key()
        if self.listed:
            key["steps"] = [(step.name, dict(step.key())) for step in self.listed]
        code = key.pop("code", None)
        return key, code

    def prepare(self) -> None:
        for step in self.steps:
            step.prepare()
        if self.minhash:
            minhash.band_hashes(Texts.of([]), self.minhash)

    def signatures(self, documents: Documents) -> NDArray[np.uint64] | None:
        """A row of band hashes for each document. A pair counts as one text."""
        if not self.minhash:
            return None
        if documents.are_chats:
            return minhash.band_hashes(documents.texts, self.minhash)
        borders = documents.segments.offsets[np.append(documents.first_segments, -1)]
        return minhash.band_hashes(Texts(documents.segments.values, borders), self.minhash)

    def funnel(self) -> Funnel:
        """An empty one, for `apply` to fill."""
        return Funnel([empty_stage("read"), *(step.empty_stage() for step in self.steps)])

    def apply(self, documents: Documents, funnel: Funnel) -> Documents:
        """No step is given a blank text, and no pair is left with a blank side."""
        counted = 0
        for position, step in enumerate((None, *self.steps)):
            documents = step.apply(documents) if step else documents
            if documents.are_chats:  # One blank message does not make a conversation empty.
                blank = documents.sum_by_document(~is_blank(documents.segments)) == 0
            elif position < len(self.steps):
                blank = is_blank(documents.texts)
            else:  # Until now, a step could still have filled in or emptied a pair's target.
                blank = documents.sum_by_document(is_blank(documents.segments)) > 0
            documents = documents.drop(blank, "empty")
            funnel.count(position, documents, documents.drops[counted:])
            counted = len(documents.drops)
        return documents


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
