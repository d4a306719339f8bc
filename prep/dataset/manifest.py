"""The description of one version: `manifest.json` for a dataset, and `mix.json` for a mix.

A dataset's manifest names shards, and a mix's names a version of each source. Both have `shards()`
and `sources`, one of them empty, so that code which walks a version need not ask which it has.
A version is the hash of its manifest. See docs/format.md.
"""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal, Self, TypeVar

from prep.core.documents import FunnelRow
from prep.core.errors import DataError
from prep.core.frozen import to_table
from prep.dataset.index import DOCS, DTYPES, index_size

FORMAT = 2  # A dataset that a reader of format 1 would read correctly still declares format 1.
MIX_FORMAT = 1
MANIFEST = "manifest.json"
MIX = "mix.json"  # What a mix of datasets has in its place.
SPLITS = ("train", "val")
SOURCE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")  # It is the name of a folder.
VERSION = re.compile(r"[0-9a-f]{16}")

_INSIDE = re.compile(r"(\w[\w.-]*/)*\w[\w.-]*")
_STATED_VERSION = re.compile(rb'"version":"(\w*)"')

T = TypeVar("T")


class NewerFormat(DataError):
    """A later release wrote this, so we must neither read it nor write over it."""


@dataclass(frozen=True, slots=True)
class TokenizerInfo:
    FROZEN_FIELDS = "name vocab_size eos_id bos_id pad_id unk_id appends_eos identity path files"

    name: str
    vocab_size: int  # The highest id plus one.
    eos_id: int | None  # The tokenizer's EOS, whether or not documents end in it.
    bos_id: int | None  # Set only when every sequence starts with it.
    pad_id: int | None
    unk_id: int | None
    appends_eos: bool
    identity: str  # Equal for two tokenizers whose ids mean the same.
    path: str  # A folder that transformers loads.
    files: Mapping[str, str]  # Name in that folder -> SHA-256.


@dataclass(frozen=True, slots=True)
class Shard:
    FROZEN_FIELDS = "bin idx docs documents tokens sha256 text_bytes unknown_tokens unit plan rows"

    bin: str
    idx: str
    docs: str
    documents: int
    tokens: int
    sha256: str
    text_bytes: int
    unknown_tokens: int
    unit: int = 0  # Its entry in the origins file.
    plan: str | None = None  # The row plan for the manifest's `pack`, in layouts that have one.
    rows: int | None = None  # The rows in that plan.
    mask: str | None = None  # A bit for each token, set where it is learned.
    learned_tokens: int | None = None  # The bits that are set in that mask.
    columns: Mapping[str, str] | None = None  # A column's name -> its file.

    def paths(self) -> list[str]:
        optional = filter(None, (self.plan, self.mask))
        return [self.bin, self.idx, self.docs, *optional, *(self.columns or {}).values()]

    def file(self, kind: str) -> str:
        """By its key in the manifest, such as "bin" or "columns.url"."""
        key, _, column = kind.partition(".")
        name: str = getattr(self, key)[column] if column else getattr(self, key)
        return name

    def sizes(self, dtype: str, per_document: int) -> dict[str, int]:
        """The bytes that its counts call for in each file."""
        return {
            self.bin: self.tokens * DTYPES[dtype].itemsize,
            self.idx: index_size(self.documents, per_document),
            self.docs: self.documents * DOCS.itemsize,
            **({self.mask: -(-self.tokens // 8)} if self.mask else {}),
        }


@dataclass(frozen=True, slots=True)
class SplitInfo:
    FROZEN_FIELDS = "documents tokens text_bytes shards"

    documents: int
    tokens: int
    text_bytes: int
    shards: tuple[Shard, ...]

    @classmethod
    def of(cls, shards: list[Shard]) -> "SplitInfo":
        return cls(
            documents=sum(shard.documents for shard in shards),
            tokens=sum(shard.tokens for shard in shards),
            text_bytes=sum(shard.text_bytes for shard in shards),
            shards=tuple(shards),
        )


@dataclass(frozen=True, slots=True)
class RecordCounts:
    FROZEN_FIELDS = "read kept dropped repaired"

    read: int
    kept: int
    dropped: Mapping[str, int]
    repaired: int = 0
    funnel: Sequence[FunnelRow] = ()  # Only for a recipe that lists steps.


@dataclass(frozen=True, slots=True)
class Member:
    """The dataset that one source of a mix was built into."""

    FROZEN_FIELDS = "name version weight"

    name: str
    version: str
    weight: float  # 0 for a source that only a later stage of training reads.


@dataclass(frozen=True, slots=True, kw_only=True)
class _Versioned:
    FILE: ClassVar[str]  # The file that holds the current version.

    format: int = 1
    version: str = ""

    def with_version(self) -> Self:
        """This manifest with its version filled in."""
        return replace(self, version=version_of(self.to_bytes()))

    def to_bytes(self) -> bytes:
        return json.dumps(self, default=to_table, separators=(",", ":")).encode() + b"\n"


@dataclass(frozen=True, slots=True, kw_only=True)
class Manifest(_Versioned):
    FROZEN_FIELDS = "format version dtype pairs tokenizer pack records skipped_files origins splits"
    FILE = MANIFEST
    sources: ClassVar[tuple[Member, ...]] = ()

    dtype: Literal["uint16", "int32"]
    pairs: bool  # Whether each document is two sequences: an input and a target.
    tokenizer: TokenizerInfo
    pack: Mapping[str, Any]  # The recipe's [pack] table.
    records: RecordCounts
    skipped_files: tuple[str, ...] = ()
    origins: str
    splits: Mapping[str, SplitInfo]

    @property
    def masked(self) -> bool:
        """Whether only some tokens are learned, as in conversations."""
        return any(shard.mask for shard in self.shards())

    def shards(self) -> Iterator[Shard]:
        for split in self.splits.values():
            yield from split.shards

    def paths(self) -> Iterator[str]:
        """Every file that this version names."""
        yield self.origins
        yield from (f"{self.tokenizer.path}/{name}" for name in self.tokenizer.files)
        for shard in self.shards():
            yield from shard.paths()

    @classmethod
    def parse(cls, data: bytes, where: object) -> "Manifest":
        with _reporting_damage(where, "manifest"):
            return _parse_dataset(json.loads(data), where)


@dataclass(frozen=True, slots=True, kw_only=True)
class MixManifest(_Versioned):
    FROZEN_FIELDS = "format version sources"
    FILE = MIX

    sources: tuple[Member, ...]  # In the order of the recipe.

    def shards(self) -> Iterator[Shard]:
        return iter(())

    @classmethod
    def parse(cls, data: bytes, where: object) -> "MixManifest":
        with _reporting_damage(where, "mix"):
            return _parse_mix(json.loads(data), where)


AnyManifest = Manifest | MixManifest


def parse_manifest(data: bytes, where: object) -> AnyManifest:
    """A dataset's or a mix's, whichever it is."""
    with _reporting_damage(where, "manifest"):
        table = json.loads(data)
        is_mix = "sources" in table and "splits" not in table
        return _parse_mix(table, where) if is_mix else _parse_dataset(table, where)


def check_format(number: int, highest: int, where: object) -> None:
    if number > highest:
        raise NewerFormat(
            f"{where} has format {number}, and this shardmill reads up to format {highest}. "
            "Upgrade shardmill."
        )


def version_of(manifest: bytes) -> str:
    """The hash of a manifest's bytes, taken with its version left empty."""
    unversioned = _STATED_VERSION.sub(b'"version":""', manifest, count=1)
    return hashlib.sha256(unversioned).hexdigest()[:16]


def stated_version(manifest: bytes) -> str | None:
    """The version that a manifest's bytes claim, without the cost of parsing them."""
    match = _STATED_VERSION.search(manifest)
    return match[1].decode() if match else None


def version_path(version: str) -> str:
    return f"versions/{version}.json"


@contextlib.contextmanager
def _reporting_damage(where: object, expected: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(
            f"{where} is damaged or is not a shardmill {expected} ({error!r}). "
            "If the folder is a shardmill dataset, build it again."
        ) from error


def _parse_dataset(table: dict[str, Any], where: object) -> Manifest:
    check_format(table["format"], FORMAT, where)
    manifest = _from_table(
        Manifest,
        table,
        tokenizer=_from_table(TokenizerInfo, table["tokenizer"]),
        records=_from_table(RecordCounts, table["records"]),
        skipped_files=tuple(table["skipped_files"]),
        splits={name: _parse_split(split) for name, split in table["splits"].items()},
    )
    for path in version_path(manifest.version), *manifest.paths():
        if not _INSIDE.fullmatch(path):
            raise DataError(
                f"{where} names {path!r}, which is outside the dataset's folder. "
                "Refusing to read it; build the dataset again."
            )
    return manifest


def _parse_split(table: dict[str, Any]) -> SplitInfo:
    shards = tuple(_from_table(Shard, shard) for shard in table["shards"])
    return _from_table(SplitInfo, table, shards=shards)


def _parse_mix(table: dict[str, Any], where: object) -> MixManifest:
    check_format(table["format"], MIX_FORMAT, where)
    members = tuple(_from_table(Member, member) for member in table["sources"])
    names, weights = [m.name for m in members], [m.weight for m in members]
    if not all(map(SOURCE_NAME.fullmatch, names)) or len(set(names)) < len(names):
        raise ValueError(f"the sources {names} are not different folders inside it")
    if not all(map(VERSION.fullmatch, [table["version"], *(m.version for m in members)])):
        raise ValueError("a version is not 16 hex digits")
    if not (all(0 <= weight < math.inf for weight in weights) and any(weights)):
        raise ValueError(f"the weights are {weights}")
    return _from_table(MixManifest, table, sources=members)


def _from_table(kind: type[T], table: dict[str, Any], **parsed: Any) -> T:
    # Later releases may add keys without a new format number.
    known = (each.name for each in fields(kind))  # type: ignore[arg-type]
    return kind(**{key: table[key] for key in known if key in table} | parsed)
