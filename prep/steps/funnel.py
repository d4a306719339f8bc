"""How many documents and bytes are left after each step, and what each of its rules dropped."""

from collections.abc import Sequence
from copy import deepcopy

from prep.core.documents import Amount, Documents, Drops, FunnelRow


def empty_stage(step: str) -> FunnelRow:
    return FunnelRow(step=step, documents=0, bytes=0, dropped={})


class Funnel:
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
    if reason not in stage["dropped"] and amount["documents"]:
        # In order of name, since the manifest must not depend on which batch met a rule first.
        added = stage["dropped"] | {reason: Amount(documents=0, bytes=0)}
        stage["dropped"] = dict(sorted(added.items()))
    if amount["documents"]:
        _add(stage["dropped"][reason], amount)
