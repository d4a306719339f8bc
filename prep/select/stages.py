"""How the stages that follow deduplication are chained, and account for what they drop.

A stage takes the shards of each split, and gives the shards that remain and a `StageDrops`. It
keeps the order of the documents, and gives at most one shard for each that it got. So the tables of
the stages alone tell where any document ends up. The counts, the funnel and the drop log are all
made from the list of a build's `StageDrops`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from prep.core.documents import Amount
from prep.dataset.manifest import Shard
from prep.select.drop_log import Cutoff, LoggedShard, LoggedSource, LoggedStage
from prep.tasks.results import RepeatedLine


@dataclass(frozen=True)
class StageDrops:
    step: str  # Its row in the funnel. Neighbouring stages may share one.
    shards: Sequence[Shard]  # As it got them, validation first.
    val_shards: int
    # A shard's position -> its table of decisions, and the rows in that. Any `displaced_by` counts
    # through `shards`, and below 0 back from the end of `earlier`.
    tables: Mapping[int, tuple[str, int]]
    amounts: Mapping[str, Amount]  # The sums of the tables, by reason.
    cut_bytes: int = 0  # The text that it took out of documents that stay.
    earlier: Sequence[LoggedSource] = ()
    cutoffs: Sequence[Cutoff] = ()
    repeated: Sequence[RepeatedLine] = ()

    def logged(self) -> LoggedStage:
        shards = [
            LoggedShard.of(shard, n < self.val_shards, *self.tables.get(n, (None, 0)))
            for n, shard in enumerate(self.shards)
        ]
        rest = [*self.earlier], [*self.cutoffs], [*self.repeated]
        return LoggedStage(self.step, shards, [*self.shards], *rest)


def added_up(amounts: Iterable[Mapping[str, Amount]]) -> dict[str, Amount]:
    """In order of reason, and without those that dropped nothing."""
    sums: dict[str, Amount] = {}
    for reason, amount in (item for each in amounts for item in each.items()):
        total = sums.setdefault(reason, Amount(documents=0, bytes=0))
        total["documents"] += amount["documents"]
        total["bytes"] += amount["bytes"]
    return {reason: sums[reason] for reason in sorted(sums) if sums[reason]["documents"]}
