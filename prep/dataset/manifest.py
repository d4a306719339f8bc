"""`manifest.json`: the description of one version. See docs/format.md."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from prep.core.documents import FunnelRow
from prep.core.errors import DataError
from prep.core.frozen import to_table
from prep.dataset.index import DOCS, DTYPES, index_size

FORMAT = 2  # A dataset that a reader of format 1 would read correctly still declares format 1.
MANIFEST = "manifest.json"
MIX = "mix.json"  # What a mix of datasets has in its place.
SPLITS = ("train", "val")

_INSIDE = re.compile(r"(\w[\w.-]*/)*\w[\w.-]*")
_VERSION = re.compile(rb'"version":"(\w*)"')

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

    def paths(self) -> list[str]:
        return [self.bin, self.idx, self.docs, *filter(None, (self.plan, self.mask))]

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


@dataclass(frozen=True, slots=True, kw_only=True)
class Manifest:
    FROZEN_FIELDS = "format version dtype pairs tokenizer pack records skipped_files origins splits"

    format: int = 1
    version: str = ""
    dtype: Literal["uint16", "int32"]
    pairs: bool  # Whether each document is two sequences: an input and a target.
    tokenizer: TokenizerInfo
    pack: Mapping[str, Any]  # The recipe's [pack] table.
    records: RecordCounts
    skipped_files: tuple[str, ...] = field(default=())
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

    def with_version(self) -> "Manifest":
        """This manifest with its version filled in."""
        return replace(self, version=version_of(self.to_bytes()))

    def to_bytes(self) -> bytes:
        return json.dumps(self, default=to_table, separators=(",", ":")).encode() + b"\n"

    @classmethod
    def parse(cls, data: bytes, where: object) -> "Manifest":
        try:
            table = json.loads(data)
            check_format(table["format"], FORMAT, where)
            manifest = _from_table(
                cls,
                table,
                tokenizer=_from_table(TokenizerInfo, table["tokenizer"]),
                records=_from_table(RecordCounts, table["records"]),
                skipped_files=tuple(table["skipped_files"]),
                splits={name: _parse_split(split) for name, split in table["splits"].items()},
            )
            paths = [version_path(manifest.version), *manifest.paths()]
            outside = next((path for path in paths if not _INSIDE.fullmatch(path)), None)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DataError(
                f"{where} is damaged or is not a shardmill manifest ({error!r}). "
                "If the folder is a shardmill dataset, build it again."
            ) from error
        if outside is not None:
            raise DataError(
                f"{where} names {outside!r}, which is outside the dataset's folder. "
                "Refusing to read it; build the dataset again."
            )
        return manifest


def check_format(number: int, highest: int, where: object) -> None:
    if number > highest:
        raise NewerFormat(
            f"{where} has format {number}, and this shardmill reads up to format {highest}. "
            "Upgrade shardmill."
        )


def version_of(manifest: bytes) -> str:
    """The hash of a manifest's bytes, taken with its version left empty."""
    unversioned = _VERSION.sub(b'"version":""', manifest, count=1)
    return hashlib.sha256(unversioned).hexdigest()[:16]


def stated_version(manifest: bytes) -> str | None:
    """The version that a manifest's bytes claim, without the cost of parsing them."""
    match = _VERSION.search(manifest)
    return match[1].decode() if match else None


def version_path(version: str) -> str:
    return f"versions/{version}.json"


def _from_table(kind: type[T], table: dict[str, Any], **parsed: Any) -> T:
    # Later releases may add keys without a new format number.
    known: tuple[str, ...] = kind.__slots__  # type: ignore[attr-defined]
    return kind(**{key: table[key] for key in known if key in table} | parsed)


def _parse_split(table: dict[str, Any]) -> SplitInfo:
    shards = tuple(_from_table(Shard, shard) for shard in table["shards"])
    return _from_table(SplitInfo, table, shards=shards)
