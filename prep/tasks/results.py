"""What tasks hand back, in the form in which the cache stores it."""

import msgspec

from prep.core.documents import FunnelRow
from prep.dataset.manifest import Shard


class TaskResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one task made: a unit's shards, a filtered copy of a shard, or a row plan."""

    shards: dict[str, list[Shard]]
    # The rest is for units only. This is their key, leaving out the content.
    settings_key: str | None = msgspec.field(default=None, name="shape")
    lines: tuple[int, ...] = ()  # In each of the unit's ranges.
    members: dict[int, list[tuple[str, str]]] = {}  # `RangeReader.members`, by range.
    read: int = 0
    dropped: dict[str, int] = {}
    repaired: int = 0
    rejects: str | None = None
    by_reference: bool = False  # Whether the fast engine is known to have had no part in it.
    drops: str | None = None
    signatures: dict[str, str] = {}  # A shard's `.docs` file -> its documents' MinHash bands.
    funnel: list[FunnelRow] = []  # Only for a recipe that lists steps.
    excluded: list[str] = []  # The hashes that it left out for clean.exclude.
    excluded_bytes: int = 0
    exclusions_digest: str = ""  # Of the last list that it was found to agree with.

    def all_shards(self) -> list[Shard]:
        return [shard for shards in self.shards.values() for shard in shards]

    def paths(self) -> list[str]:
        paths = [path for shard in self.all_shards() for path in shard.paths()]
        return [*paths, *self.signatures.values(), *filter(None, [self.rejects, self.drops])]


class Selection(msgspec.Struct, frozen=True):
    """What the selectors made of the shards that `key` stands for."""

    key: str
    dropped: dict[str, int]
    copies: dict[int, str]  # A shard's position -> the key of its filtered copy.
    lists: dict[int, tuple[str, int]] = {}  # Likewise -> its list of duplicates, and their number.
    bytes: dict[str, int] = {}  # Of the text that was dropped for each reason.
