"""A split seen through a packing layout."""

import logging
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from prep.errors import UsageError
from prep.packing import PackSettings, make_plan, needs_plan, unplanned_layout
from prep.packing.layout import Array, Batch, Layout
from prep.packing.plan import Plan, Planned

if TYPE_CHECKING:
    from prep.dataset.reader import Split

log = logging.getLogger(__name__)

_MANY_DOCUMENTS = 5_000_000


def open_rows(split: "Split", pack: PackSettings) -> "Rows":
    kind = EncoderDecoderRows if pack.mode == "pairs" and not pack.causal else Rows
    return kind(split, pack)


class Rows:
    """Rows of `input_ids`, `targets` (already shifted), `attention_mask` and `position_ids`."""

    causal = True

    def __init__(self, split: "Split", pack: PackSettings) -> None:
        self.split = split
        self.pack = pack
        self._layout = _planned(split, pack) if needs_plan(pack) else unplanned_layout(split, pack)
        self._count = len(self._layout)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> Batch:
        return {name: array[0] for name, array in self.batch([operator.index(row)]).items()}

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return open_rows, (self.split, self.pack)

    def __repr__(self) -> str:
        # grain checks a resumed source by its repr, so this holds all that decides the rows.
        dataset = self.split.dataset
        return f"<{len(self):,} rows of {self.split.name}@{dataset.version}: {self.pack}>"

    def batch(self, indices: Sequence[int] | Array, *, positions: bool = True) -> Batch:
        """These rows, stacked in new arrays. Leaving out the position ids is quicker."""
        return self._layout.batch(self._checked(indices), positions)

    def documents(self, row: int) -> list[int]:
        """The numbers, in the split, of the documents that this row holds."""
        return self._layout.documents(int(self._checked([row])[0]))

    def _checked(self, indices: Sequence[int] | Array) -> Array:
        rows = np.asarray(indices)
        if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu":
            raise UsageError("A batch needs a flat list of one or more whole row numbers.")
        low, high = int(rows.min()), int(rows.max())
        if low < -len(self) or high >= len(self):
            worst = high if high >= len(self) else low
            raise IndexError(f"{self.split.name} has {len(self):,} rows; {worst} is out of range")
        return rows.astype(np.int64) % len(self)


class EncoderDecoderRows(Rows):
    """Rows of unshifted int32 `inputs` and `targets`, with `inputs_mask` and `targets_mask`."""

    causal = False


def _planned(split: "Split", pack: PackSettings) -> Layout:
    dataset = split.dataset
    built = PackSettings.recorded(dataset.manifest.pack)
    counts = [shard.rows for shard in split.shards if shard.plan and shard.rows is not None]
    if replace(pack, ignore=built.ignore) == built and len(counts) == len(split.shards):
        return Planned(split, pack, counts, split.stored_plan)

    if len(split) >= _MANY_DOCUMENTS:
        log.info(
            "Planning rows for %s documents in memory. Put these settings in the recipe's [pack] "
            "table and build again to open them at once; nothing will be tokenized.",
            f"{len(split):,}",
        )
    plans: list[Plan] = [
        make_plan(split.shard_index(shard)[0], pack, split.per_document)
        for shard in range(len(split.shards))
    ]
    return Planned(split, pack, [len(plan) for plan in plans], plans.__getitem__)
