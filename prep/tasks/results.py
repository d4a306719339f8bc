"""What tasks hand back, in the form in which the cache stores it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import msgspec

from prep.core.columns import MINHASH, READ_HASH, SKETCH
from prep.core.documents import Amount, FunnelRow
from prep.dataset.manifest import SPLITS, Shard
from prep.store import Store


class MarkerCount(msgspec.Struct, frozen=True):
    """How many of a unit's documents spell a special token."""

    table: str  # The digest of the special tokens that were looked for.
    as_tokens: int
    as_text: int
    example: str  # One of those that stayed text.


class RepeatedLine(msgspec.Struct, frozen=True, array_like=True):
    """A line that is often cut, and the first place from which it is."""

    times: int
    shard: int  # Its position among the shards before the cut.
    document: int
    start: int  # In bytes of that document.
    end: int


class Scores(msgspec.Struct, frozen=True, array_like=True):
    """One model's scores for some documents."""

    scorer: str  # Its key.
    docs: str  # A `.docs` file, with their hashes.
    column: str
    documents: int
    nulls: int

    @property
    def are_text(self) -> bool:
        return self.column.endswith(".text")


class Borders(msgspec.Struct, frozen=True):
    """Where `top` and `tokens` stop. See select/threshold.py."""

    top: dict[str, tuple[int, ...] | None]
    cutoffs: dict[str, str | None]  # The lowest value that is kept. As text, since JSON has no inf.
    tokens: tuple[int, ...] | None


class TaskResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one task made: a unit's shards, a filtered copy of a shard, or a row plan."""

    shards: dict[str, list[Shard]]
    # The rest is for units only. This is their key, leaving out the content.
    settings_key: str | None = msgspec.field(default=None, name="shape")
    lines: tuple[int, ...] = ()  # In each of the unit's ranges.
    members: dict[int, list[tuple[str, str]]] = {}  # `RangeReader.members`, by range.
    members_checked: bool = False  # False in older caches, whose members other rules chose.
    read: int = 0
    dropped: dict[str, int] = {}
    repaired: int = 0
    rejects: str | None = None
    by_reference: bool = False  # Whether the fast engine is known to have had no part in it.
    drops: str | None = None
    funnel: list[FunnelRow] = []  # Only for a recipe that lists steps.
    excluded: list[str] = []  # The marks, in hex, of each document that it left out as taken down.
    excluded_bytes: int = 0
    exclusions_digest: str = ""  # Of the last set of marks that it was found to agree with.
    # False in older caches, where a shard lacks `READ_HASH` even if its texts were rewritten.
    knows_text_as_read: bool = False
    redealt: bool = False  # Whether the cleaned text would put any document in the other split.
    files_read: list[tuple[bytes, bytes, str]] = []  # `Curator.files_read`
    # Whether crawls inside its archives were read as they are now. No survey sees a member.
    has_current_pages: bool = False
    markers: MarkerCount | None = None
    chats_checked: bool = False  # False in older caches, whose conversations may lack a part.
    field_kinds: list[tuple[str, str]] = []  # The kinds of value in each kept field.
    has_text: bool = False  # Whether it is known to give every exact text, decoded or kept.
    # These are for the work on repeated lines. See select/paragraphs.py.
    files: dict[int, str] = {}  # Tables of lines, by the position of the shard that each is about.
    repeated: list[RepeatedLine] = []
    amounts: dict[str, Amount] = {}  # The sums of `drops`.
    selection: "Selection | None" = None
    scores: Scores | None = None
    borders: Borders | None = None
    # Only read from older caches, where a shard's `.docs` file led to its MinHash column.
    _old_signatures: dict[str, str] = msgspec.field(default={}, name="signatures")

    def __post_init__(self) -> None:
        for shards in self.shards.values() if self._old_signatures else ():
            shards[:] = [
                replace(shard, columns={MINHASH: name})
                if (name := self._old_signatures.get(shard.docs))
                else shard
                for shard in shards
            ]
        self._old_signatures.clear()

    def all_shards(self) -> list[Shard]:
        return [shard for shards in self.shards.values() for shard in shards]

    def paths(self) -> list[str]:
        paths = [path for shard in self.all_shards() for path in shard.paths()]
        paths += [*self.files.values(), *(self.selection.paths() if self.selection else ())]
        paths += [self.scores.docs, self.scores.column] if self.scores else []
        return [*paths, *filter(None, [self.rejects, self.drops])]

    def docs_with_text(self) -> list[str]:
        """The `.docs` files of the documents whose text it holds. A score may quote it."""
        quoting = [self.scores.docs] if self.scores and self.scores.are_text else []
        return [*(shard.docs for shard in self.all_shards()), *quoting]


class Selection(msgspec.Struct, frozen=True):
    """What the selectors made of the shards that `key` stands for."""

    key: str
    dropped: dict[str, int]
    copies: dict[int, str]  # A shard's position -> the key of its filtered copy.
    lists: dict[int, tuple[str, int]] = {}  # Likewise -> its table of decisions, and its rows.
    bytes: dict[str, int] = {}  # Of the text that was dropped for each reason.
    counts: list[str] = []  # By position, the file of the column `copies`, if a recipe needed it.

    def amounts(self) -> dict[str, Amount]:
        """The sums of its tables, by reason."""
        return {r: Amount(documents=n, bytes=self.bytes[r]) for r, n in self.dropped.items()}

    def paths(self) -> list[str]:
        """The filtered copies are not among them: those are results of their own."""
        return [*(name for name, _ in self.lists.values()), *filter(None, self.counts)]


@dataclass(frozen=True)
class SourceShards:
    """What one source's units stored."""

    store: Store
    shards: list[Shard]  # Validation first.
    val_shards: int
    border: float | None  # The `val_fraction`, if the stored hashes alone tell the split.

    @classmethod
    def of(
        cls, store: Store, units: Sequence[TaskResult], val_fractions: Collection[float]
    ) -> "SourceShards":
        splits = shards_by_split(units)
        by_hash = len(val_fractions) == 1 and not any(unit.redealt for unit in units)
        border = min(val_fractions) if by_hash else None
        return cls(store, splits["val"] + splits["train"], len(splits["val"]), border)

    def has_column(self, name: str) -> bool:
        return any(name in (shard.columns or {}) for shard in self.shards)

    def may_train_on(self, other: "SourceShards") -> bool:
        """Whether its training split could hold a copy of one of `other`'s validation documents."""
        if not other.val_shards or len(self.shards) == self.val_shards:
            return False
        return self.border is None or other.border is None or self.border < other.border


def published_shards(units: Sequence[TaskResult]) -> dict[str, list[Shard]]:
    """`shards_by_split`, without the columns that only the build reads.

    The hashes as read stay if the split cannot be told without them.
    """
    working = {MINHASH, SKETCH, *([] if any(unit.redealt for unit in units) else [READ_HASH])}

    def published(shard: Shard) -> Shard:
        columns = {
            name: file for name, file in (shard.columns or {}).items() if name not in working
        }
        return replace(shard, columns=columns or None) if shard.columns else shard

    return {name: list(map(published, each)) for name, each in shards_by_split(units).items()}


def shards_by_split(units: Sequence[TaskResult]) -> dict[str, list[Shard]]:
    """The units' shards in source order, each with the number of its unit."""
    return {
        split: [
            replace(shard, unit=number)
            for number, result in enumerate(units)
            for shard in result.shards[split]
        ]
        for split in SPLITS
    }
