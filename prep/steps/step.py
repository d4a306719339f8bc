"""What every step has in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from prep.core.documents import Documents, FunnelRow
from prep.steps.funnel import empty_stage


class Step(ABC):
    """One rule or rewrite that needs only one document at a time.

    The driver makes it and calls `load`, and workers get it pickled.
    """

    name: ClassVar[str]
    cost: float = 0  # Its CPU time, in multiples of tokenizing the same text.
    thread_safe: ClassVar[bool] = False  # Whether it may work on several batches at once.

    def record_fields(self) -> tuple[str, ...]:
        """The fields that it needs. No others are read."""
        return ()

    def load(self) -> Self:
        """With the files that it names read or hashed. Every build waits for this."""
        return self

    def prepare(self) -> None:  # noqa: B027 (most steps have nothing to prepare)
        """Slow set-up, such as compiling. The driver runs it only if there are units to build."""

    def empty_stage(self) -> FunnelRow:
        """Its row of the funnel, before any document has come."""
        return empty_stage(self.name)

    @abstractmethod
    def key(self) -> Mapping[str, object]:
        """Its part of the cache key: the settings and file contents that decide its output."""

    @abstractmethod
    def apply(self, documents: Documents) -> Documents:
        """The batch after `Documents.with_texts`, `drop` or `drop_by_rule`."""


class StepFailed(Exception):
    """A step could not handle one document. The unit's task adds the file and the line."""

    def __init__(self, origin: Any, problem: str) -> None:
        super().__init__(problem)
        self.origin = origin
