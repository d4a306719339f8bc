"""What a version of a mix holds: a version of each source, and its weight. See docs/format.md."""

import json
import math
import re
from dataclasses import dataclass, replace

from prep.core.errors import DataError
from prep.core.frozen import to_table
from prep.dataset.manifest import check_format, version_of

MIX_FORMAT = 1
SOURCE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")  # It is the name of a folder.
_VERSION = re.compile(r"[0-9a-f]{16}")


@dataclass(frozen=True, slots=True)
class Member:
    """The dataset that one source was built into."""

    FROZEN_FIELDS = "name version weight"

    name: str
    version: str
    weight: float  # 0 for a source that only a later stage of training reads.


@dataclass(frozen=True, slots=True, kw_only=True)
class MixManifest:
    FROZEN_FIELDS = "format version sources"

    format: int = MIX_FORMAT
    version: str = ""
    sources: tuple[Member, ...]  # In the order of the recipe.

    def with_version(self) -> "MixManifest":
        return replace(self, version=version_of(self.to_bytes()))

    def to_bytes(self) -> bytes:
        return json.dumps(self, default=to_table, separators=(",", ":")).encode() + b"\n"

    @classmethod
    def parse(cls, data: bytes, where: object) -> "MixManifest":
        try:
            table = json.loads(data)
            check_format(table["format"], MIX_FORMAT, where)
            members = (Member(m["name"], m["version"], m["weight"]) for m in table["sources"])
            mix = cls(format=table["format"], version=table["version"], sources=tuple(members))
            mix._check()
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(
                f"{where} is damaged or is not a shardmill mix ({error!r}). "
                "If the folder is a shardmill mix, build it again."
            ) from error
        return mix

    def _check(self) -> None:
        names = [member.name for member in self.sources]
        if not all(map(SOURCE_NAME.fullmatch, names)) or len(set(names)) < len(names):
            raise ValueError(f"the sources {names} are not different folders inside it")
        if not all(map(_VERSION.fullmatch, [self.version, *(m.version for m in self.sources)])):
            raise ValueError("a version is not 16 hex digits")
        weights = [member.weight for member in self.sources]
        if not (all(0 <= weight < math.inf for weight in weights) and any(weights)):
            raise ValueError(f"the weights are {weights}")
