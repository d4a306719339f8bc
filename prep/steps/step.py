"""What every step has in common, and the funnel that counts what each of them drops."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, ClassVar, NamedTuple, Self

from numpy.typing import NDArray

from prep.core.documents import Amount, Documents, Drops, FunnelRow
from prep.core.ragged import Mask


class Measure(NamedTuple):
    """What one rule found in each document, and the limit that it holds them to."""

    setting: str  # The key that sets the limit. A lower limit's starts with "min_".
    values: NDArray[Any]  # NaN where the rule does not apply.
    limit: float

    @property
    def is_lower_limit(self) -> bool:
        return self.setting.startswith("min_")

    @property
    def broken(self) -> Mask:
        return self.values < self.limit if self.is_lower_limit else self.values > self.limit


class Step(ABC):
    """One rule or rewrite that needs only one document at a time.

    The driver makes it and calls `load`, and workers get it pickled.
    """

    name: ClassVar[str]
    thread_safe: ClassVar[bool] = False  # Whether it may work on several batches at once.
    rewrites: ClassVar[bool] = False  # Whether it may change a text.
    training_only: ClassVar[bool] = False  # Whether validation documents skip it. It only drops.

    @property
    def replayable(self) -> bool:
        """Whether the report page may run it. See replay.py."""
        return False

    def record_fields(self) -> tuple[str, ...]:
        """The fields that it needs. No others are read."""
        return ()

    def reads_path(self) -> bool:
        """Whether it may look at a file's path, so that renaming the file changes its output."""
        return False

    def load(self) -> Self:
        """With the files that it names read or hashed. Every build waits for this."""
        return self

    def prepare(self) -> None:  # noqa: B027 (most steps have nothing to prepare)
        """Slow set-up, such as compiling. The driver runs it only if there are units to build."""

    def empty_stage(self) -> FunnelRow:
        """Its row of the funnel, before any document has come."""
        return empty_stage(self.name)

    def measure(self, documents: Documents) -> Mapping[str, Measure]:
        """For the report page: by the reason that `apply` gives, in the order of its rules."""
        return {}

    @abstractmethod
    def key(self) -> Mapping[str, object]:
        """Its part of the cache key: the settings and file contents that decide its output."""

    @abstractmethod
    def apply(self, documents: Documents) -> Documents:
        """The batch after `Documents.with_texts`, `with_column`, `drop` or `drop_by_rule`."""


class StepFailed(Exception):
    """A step could not handle one document. The unit's task adds the file and the line."""

    def __init__(self, origin: Any, problem: str) -> None:
        super().__init__(problem)
        self.origin = origin


def empty_stage(step: str) -> FunnelRow:
    return FunnelRow(step=step, documents=0, bytes=0, dropped={})


class Funnel:
    """How many documents and bytes are left after each step, and what each of its rules dropped."""

    def __init__(self, stages: Sequence[FunnelRow]) -> None:
        self.stages = deepcopy(list(stages))

    def count(self, position: int, left: Documents, dropped: Sequence[Drops]) -> None:
        """Add one batch, as the step at this position left it."""
        stage = self.stages[position]
        _add(stage, Amount(documents=len(left), bytes=len(left.segments.values)))
        for drops in dropped:
            amount = Amount(documents=len(drops.origins), bytes=drops.text_bytes)
            _add_dropped(stage, drops.reason, amount)

    def merge(self, stages: Sequence[FunnelRow]) -> None:
        """Add the funnel of another unit."""
        for stage, other in zip(self.stages, stages, strict=True):
            _add(stage, other)
            for reason, amount in other["dropped"].items():
                _add_dropped(stage, reason, amount)

    def append(self, step: str, dropped: dict[str, Amount]) -> None:
        """Add a last step that only drops."""
        last = self.stages[-1]
        documents = last["documents"] - sum(amount["documents"] for amount in dropped.values())
        size = last["bytes"] - sum(amount["bytes"] for amount in dropped.values())
        dropped = dict(sorted(dropped.items()))
        self.stages.append(FunnelRow(step=step, documents=documents, bytes=size, dropped=dropped))


def _add(total: Amount, more: Amount) -> None:
    total["documents"] += more["documents"]
    total["bytes"] += more["bytes"]


def _add_dropped(stage: FunnelRow, reason: str, amount: Amount) -> None:
    if not amount["documents"]:
        return
    if reason not in stage["dropped"]:
        # In order of name, since the manifest must not depend on which batch met a rule first.
        added = stage["dropped"] | {reason: Amount(documents=0, bytes=0)}
        stage["dropped"] = dict(sorted(added.items()))
    _add(stage["dropped"][reason], amount)
